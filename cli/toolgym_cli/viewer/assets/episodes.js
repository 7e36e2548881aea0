// The list of episodes. Files are read newest first, and only until the list is full.

const PAGE_ROWS = 50;
const MOST_SENT = 200; // characters of a search, which go in a request's address
const FULL_REWARD = 1;
const FILTERS = ["kind", "first", "last", "task", "least", "most", "outcome", "stop", "text", "prompts"];
const NO_FILTERS = Object.fromEntries(FILTERS.map((name) => [name, ""]));
const list = { wanted: null, stamp: null, limit: PAGE_ROWS, search: 0, isBusy: false, keys: [], waiting: null };
let firstRun = null; // it stays the default, even if a run that sorts before it starts

function listedRun() {
  if (!runs.some((run) => run.name === firstRun)) firstRun = runs.find(isShown)?.name ?? runs[0]?.name;
  return runs.find((run) => run.name === (chosen("run") || firstRun));
}

function readFilters() {
  const values = Object.fromEntries(FILTERS.map((name) => [name, chosen(name)]));
  const within = (value, least, most) =>
    (least === "" || (value != null && value >= Number(least))) && (most === "" || (value != null && value <= Number(most)));
  const [task, pattern] = [values.task.trim(), patternOf(values.text)];
  const outcomeOf = ({ reward, stop }) => {
    if (reward == null) return stop === "done" ? "neither" : "failed"; // the first is a conversation of SFT
    return reward >= FULL_REWARD ? "passed" : "failed";
  };
  return {
    pattern,
    takesFile: (file) => ["", file.kind].includes(values.kind) && within(file.step, values.first, values.last),
    takes: (file, episode) =>
      (!task || [file.set || episode.task, String(episode.index), taskOf(file, episode)].includes(task)) &&
      ["", episode.stop].includes(values.stop) &&
      ["", outcomeOf(episode)].includes(values.outcome) &&
      (within(episode.reward, values.least, values.most) || within(Number(shown(episode.reward)), values.least, values.most)),
    // The text that holds the match, or null.
    find: (episode, starts) =>
      [...episode.texts, ...(values.prompts ? starts[episode.start] : [])].find((text) => !pattern || text.search(pattern) >= 0) ?? null,
  };
}

function episodeRow(run, pattern, { file, episode, text }) {
  const at = pattern ? text.search(pattern) : -1;
  const around = () => `…${text.slice(Math.max(at - 16, 0), at + 240)}`;
  const isNearTheStart = (own) => own.search(pattern) >= 0 && own.search(pattern) < 24; // a cell is cut short
  const isInSight = at < 0 || [episode.question, episode.reply, episode.reason].some(isNearTheStart);
  const cell = (name, content) => element("td", { "data-name": name }, content);
  const open = `${file.name}:${episode.line}`;
  return element(
    "tr",
    { tabindex: 0, "data-key": `${run.name} ${open}`, ...goingTo({ run: run.name, open }) },
    cell("step", placeOf(file)),
    cell("task", `${taskOf(file, episode)} ${episode.seat}`),
    cell("reward", shown(episode.reward)),
    cell("stop", episode.stop),
    cell("tokens", String(episode.tokens)),
    cell("question", marked(episode.question, pattern)),
    cell("reply", marked(isInSight ? episode.reply : around(), pattern)),
    cell("reason", marked(episode.reason, pattern)),
  );
}

const keyOfRow = ({ file, episode }) => `${file.name}:${episode.line}`;

function showRows({ run, pattern, found, faults, state }) {
  const rows = found.slice(0, list.limit);
  patch(byId("rows"), rows.map((row) => episodeRow(run, pattern, row)));
  Object.assign(list, { keys: rows.map(keyOfRow), waiting: null });
  const more = faults.length > 1 ? `, and ${faults.length - 1} more` : "";
  patch(byId("left-out"), [faults.length > 0 && warning(`Left out: ${faults[0]}${more}`)]);
  patch(byId("found"), [new Text(state)]);
  byId("more").hidden = found.length <= list.limit;
  byId("newer").classList.add("unseen");
}

// New rows wait behind a button if they would push down rows that can be seen, or one that is in use.
function offerRows(result) {
  const keys = result.found.map(keyOfRow);
  const isInUse = [document.activeElement, getSelection().anchorNode].some((node) => byId("rows").contains(node));
  if (list.keys.every((key, place) => key === keys[place]) || !(isInUse || isOnScreen(byId("rows")))) {
    steadily(() => showRows(result));
  } else {
    list.waiting = result;
    byId("newer").classList.remove("unseen");
  }
}

async function findRows(run, isUpdate) {
  const search = ++list.search;
  const { pattern, takesFile, takes, find } = readFilters();
  const parts = run.files.filter(takesFile).flatMap((file) => partsOf(run, file));
  const result = { run, pattern, found: [], faults: [] };
  const sent = pattern ? [...chosen("text")].slice(0, MOST_SENT).join("") : "";
  let [done, shownAt] = [0, performance.now()];
  for await (const { file, episodes, starts, faults } of rowsOf(parts, sent)) {
    if (performance.now() - shownAt > 300) {
      if (!isUpdate && search === list.search) showRows({ ...result, state: `Searching: ${Math.floor((100 * done) / parts.length)}%` });
      await pause(0);
      shownAt = performance.now();
    }
    if (search !== list.search) return;
    done++;
    for (const fault of faults) result.faults.push(fault);
    for (const episode of episodes) {
      const text = result.found.length <= list.limit && takes(file, episode) ? find(episode, starts) : null;
      if (text !== null) result.found.push({ file, episode, text });
    }
    if (result.found.length > list.limit) break;
  }
  const which = run.kind === "eval" ? "first" : "newest";
  result.state = result.found.length > list.limit ? `The ${which} ${list.limit}.` : `${result.found.length} found.`;
  (isUpdate ? offerRows : showRows)(result);
}

function drawEpisodes({ limit } = {}) {
  const run = listedRun();
  const name = run?.name ?? chosen("run");
  const names = [...new Set([...runs.map((own) => own.name), name])].filter(Boolean);
  patch(byId("filters").elements.run, names.map((own) => element("option", { value: own, "data-key": own }, own)));
  fillFields(byId("filters"), { run: name });
  byId("episodes").hidden = !name;
  byId("episodes").dataset.kind = run?.kind ?? "";
  const wanted = JSON.stringify([name, Boolean(run), FILTERS.map(chosen)]);
  const stamp = run?.files.map((file) => file.stamp).join();
  const isUpdate = wanted === list.wanted && !limit;
  if (isUpdate && (stamp === list.stamp || list.isBusy)) return;
  Object.assign(list, { wanted, stamp, limit: limit ?? (isUpdate ? list.limit : PAGE_ROWS), isBusy: Boolean(run) });
  if (!run) {
    list.search++;
    return showRows({ found: [], faults: [], state: `There is no run ${name} any more.` });
  }
  const search = list.search + 1;
  findRows(run, isUpdate)
    .catch((error) => {
      list.stamp = null;
      showTrouble(error);
    })
    .finally(() => (list.isBusy &&= search !== list.search));
}

function revealEpisodes() {
  byId("episodes").scrollIntoView();
  byId("episodes-title").focus({ preventScroll: true });
}
