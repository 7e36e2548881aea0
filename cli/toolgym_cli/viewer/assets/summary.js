// What each run is, how it stands and what it learnt, in words; its settings; and its warnings.

const MOST_DIFFERENCES = 3; // beside a run's name
const signed = (value) => `${value > 0 ? "+" : ""}${Number(value.toPrecision(3))}`;

function stateOf(run) {
  const steps = `step ${run.step} of ${run.settings.steps ?? "?"}`;
  if (run.state === "finished") return `Finished ${run.step < run.settings.steps ? "early, " : ""}at ${steps}`;
  const word = { training: "Training", stopped: "Stopped", dead: "Dead" }[run.state] ?? "Unreadable";
  return `${word} at ${steps}${run.cause ? `: ${run.cause}` : ""}`;
}

function beforeAndAfter({ steps, values }) {
  const last = `${shown(values.at(-1))} at step ${steps.at(-1)}`;
  if (steps[0] !== 0) return last;
  return `${shown(values[0])} before training${steps.length > 1 ? `, ${last}` : ""}`;
}

function changeOf({ difference, interval, better, worse }) {
  if (!better && !worse) return "No task's reward changed.";
  const isNoise = !interval || (interval[0] <= 0 && interval[1] >= 0);
  const range = interval ? ` (95% interval ${interval.map(signed).join(" to ")})` : "";
  const verdict = isNoise ? "The change could be noise" : `It got ${difference > 0 ? "better" : "worse"}`;
  return `${verdict}: ${signed(difference)}${range}, with ${counted(better, "task")} up and ${worse} down.`;
}

function learningOf(run) {
  const lines = (title, takes) =>
    run.series.filter(({ path }) => takes(path)).map((own) => `${title(own.path)} ${beforeAndAfter(own)}.`);
  const main = [
    ...lines(() => "Evaluation", ([name]) => name === "eval_reward"),
    ...lines(() => "Held-out loss", ([name]) => name === "eval_loss"),
  ];
  const more = lines(
    ([, name]) => `${name}:`,
    ([name, , field]) => name === "eval_reward_by_task" || (name === "eval_reward_sets" && field === "reward"),
  );
  const change = run.outcome?.change;
  return [
    element("div", {}, main.join(" ") || "No evaluation yet."),
    element("small", {}, [change && changeOf(change), ...more].filter(Boolean).join(" ")),
  ];
}

function scoreOf(run) {
  const scores = run.outcome?.scores;
  if (!scores) return [element("div", {}, run.outcome ? "No episode has a score." : "Reading the episodes.")];
  const range = scores.interval ? ` (95% interval ${scores.interval.map(shown).join(" to ")})` : "";
  const passes = Object.entries(scores.pass_at).slice(1).map(([k, rate]) => `pass@${k} ${shown(rate)}`);
  const stops = Object.entries(scores.stops).map(([stop, count]) => `${count} ${stop}`);
  return [
    element("div", {}, `Score ${shown(scores.mean)}${range}.`),
    element("small", {}, [...passes, `${counted(scores.episodes, "episode")}: ${stops.join(", ")}`].join(" · ")),
  ];
}

function extentOf(run) {
  if (!run.outcome) return "An evaluation";
  const tasks = run.outcome.scores?.tasks ?? 0;
  return tasks < run.tasks ? `Evaluated on ${tasks} of ${run.tasks} tasks` : `Evaluated on ${counted(tasks, "task")}`;
}

function failuresOf(run) {
  const { failed, failures } = run.outcome ?? {};
  if (!failed) return null;
  const item = ({ line, index, question, reason }) =>
    element(
      "li",
      {},
      element("button", goingTo({ run: run.name, open: `saved:${line}` }), `Task ${index}`),
      ` ${question} `,
      element("i", {}, reason),
    );
  return element(
    "details",
    { class: "failures", open: runs.length === 1 },
    element("summary", {}, `${counted(failed, "episode")} without full reward`),
    element("ul", {}, failures.map(item)),
    element("button", goingTo({ ...NO_FILTERS, run: run.name, outcome: "failed" }), "List them all"),
  );
}

// Those that most often explain a difference come first.
function differingKeys(among) {
  const keys = [...new Set(among.flatMap((run) => Object.keys(run.settings)))];
  const rank = (key) => (/^(algorithm\.name|optimizer\.learning_rate|lora\.rank)$/.test(key) ? 0 : 1);
  return keys.filter((key) => new Set(among.map((run) => run.settings[key])).size > 1).sort((a, b) => rank(a) - rank(b));
}

function runEntry(run, differing) {
  const others = address().getAll("hide").filter((name) => name !== run.name);
  const box = element("input", {
    type: "checkbox",
    checked: isShown(run),
    style: { "accent-color": run.kind === "eval" ? "grey" : colourOf(run) },
    ...goingTo({ hide: isShown(run) ? [...others, run.name] : others }),
  });
  const own = differing.filter((key) => key in run.settings).map((key) => `${key} ${run.settings[key]}`);
  const more = own.length > MOST_DIFFERENCES ? [`${own.length - MOST_DIFFERENCES} more`] : [];
  const isEval = run.kind === "eval";
  const [model, task] = ["model", "task"].map((key) => run[key] || run.outcome?.[key]);
  return element(
    "li",
    { "data-key": run.name },
    element(
      "div",
      {},
      element("label", {}, box, " ", element("b", {}, run.name)),
      element("small", {}, [...own.slice(0, MOST_DIFFERENCES), ...more].join(" · ")),
    ),
    element(
      "div",
      {},
      element("div", { "data-state": run.state }, isEval ? extentOf(run) : stateOf(run)),
      element("small", {}, [model, task].filter(Boolean).join(" on ")),
    ),
    element("div", {}, isEval ? scoreOf(run) : learningOf(run)),
    isEval && failuresOf(run),
  );
}

function namedTable(title, header, rows) {
  const head = element("tr", {}, header.map((name) => element("th", {}, name)));
  const row = ([key, ...cells]) =>
    element("tr", { "data-key": key }, element("th", { scope: "row" }, key), cells.map((cell) => element("td", {}, cell)));
  const table = element("table", {}, element("thead", {}, head), element("tbody", {}, rows.map(row)));
  return element("div", { class: "scrolls", tabindex: 0, role: "region", "aria-label": title }, table);
}

// A suite saves MODEL/TASK.jsonl, so files of one name in several folders make a table.
function scoresTable(among) {
  const files = among.filter((run) => run.kind === "eval").flatMap((run) => {
    const [, model, task] = run.name.match(/^(.+)[/\\](.+)\.jsonl$/s) ?? [];
    return model ? { run, model, task } : [];
  });
  const byTask = Map.groupBy(files, (file) => file.task);
  const models = [...new Set(files.map((file) => file.model))];
  const cell = ({ run } = {}) => {
    const scores = run?.outcome?.scores;
    if (!scores) return "";
    const range = scores.interval ? ` (${scores.interval.map(shown).join(" to ")})` : "";
    const button = element("button", goingTo({ ...NO_FILTERS, run: run.name }), shown(scores.mean));
    return [button, range, scores.tasks < run.tasks && `, on ${scores.tasks} of ${run.tasks} tasks`];
  };
  const rows = [...byTask].map(([task, own]) => [task, ...models.map((model) => cell(own.find((file) => file.model === model)))]);
  return byTask.size < files.length && namedTable("Scores by task and model", ["Score (95% interval)", ...models], rows);
}

function settingsTable(id, title, keys, among, ...below) {
  const rows = keys.map((key) => [key, ...among.map((run) => run.settings[key])]);
  const region = namedTable(title, ["Setting", ...among.map((run) => run.name)], rows);
  return keys.length > 0 && element("details", { id, "data-key": id }, element("summary", {}, title), region, below);
}

function warningBox(run, { step, kind, task, text, examples }) {
  const buttons = (Array.isArray(examples) ? examples : []).map((example, place) =>
    element("button", goingTo({ run: run.name, open: `${example?.file}:${example?.line}` }), `Example ${place + 1}`),
  );
  const key = [run.name, step, kind, task].join(" ");
  return element("p", { class: "warning", "data-key": key }, element("b", {}, `${run.name}, step ${step}: `), String(text), buttons);
}

function drawSummary() {
  const among = runs.filter(isShown);
  const isNews = (key) => !/^(versions\.|(model|weights|task|env\.id)$)/.test(key);
  // An evaluation's settings have other names than a run's, so each kind is compared with its own.
  const kinds = Map.groupBy(among.filter((run) => Object.keys(run.settings).length), (run) => run.kind);
  const differing = new Map([...kinds].map(([kind, alike]) => [kind, differingKeys(alike)]));
  const nothing = element("li", {}, `There is no run here${IS_LIVE ? " yet. One that starts will appear" : ""}.`);
  patch(byId("scores"), [scoresTable(among)]);
  patch(byId("runs"), runs.length ? runs.map((run) => runEntry(run, differing.get(run.kind)?.filter(isNews) ?? [])) : [nothing]);
  const changes = among.flatMap((run) =>
    run.changes.map((own) => element("p", {}, `${run.name}, after step ${own.step}: ${own.key} went from ${own.from} to ${own.to}.`)),
  );
  const all = [...new Set(among.flatMap((run) => Object.keys(run.settings)))];
  const title = `All settings${changes.length ? `, and ${counted(changes.length, "change")} on the way` : ""}`;
  patch(byId("settings"), [
    ...[...differing].map(([kind, keys]) =>
      settingsTable(`${kind}-differences`, `Settings that differ between ${kind}s (${keys.length})`, keys, kinds.get(kind)),
    ),
    settingsTable("all-settings", title, all, among, changes),
  ]);
  const faults = among.flatMap((run) => {
    const [first, ...others] = [...run.faults, ...(run.outcome?.faults ?? [])];
    const text = `Left out: ${first}${others.length ? `, and ${others.length} more` : ""}`;
    return first ? element("p", { class: "warning", "data-key": run.name }, text) : [];
  });
  patch(byId("warnings"), [...faults, ...among.flatMap((run) => run.warnings.map((own) => warningBox(run, own)).reverse())]);
}
