// One group: its question, all its rewards, and its best and worst episodes beside the one that is open.

const MOST_REWARDS = 256;
const shownImages = new Map(); // a group's members often hold the same ones
let openedFor = "";

function imageBox(name, role) {
  const box = element("div", { class: "image" }, "Loading an image.");
  if (!shownImages.has(name)) shownImages.set(name, read(`images/${name}`));
  shownImages.get(name).then(
    ({ url, size }) => {
      const alt = `An image from the ${role}, ${size.join(" × ")} pixels`;
      const button = element("button", {}, element("img", { src: url, alt, title: `${alt}: ${name}` }));
      button.onclick = () => box.classList.toggle("whole");
      box.replaceChildren(button);
    },
    (error) => box.replaceChildren(warning(`Left out: ${error.message}`)),
  );
  return box;
}

function callBox({ name, arguments: given }, pattern) {
  const argument = ([key, value]) => [
    element("dt", {}, marked(key, pattern)),
    element("dd", { class: value.includes("\n") && "block" }, element("pre", {}, element("code", {}, marked(value, pattern)))),
  ];
  return element("div", { class: "call" }, element("b", {}, marked(name, pattern)), element("dl", {}, given.map(argument)));
}

function messageBox({ role, parts, calls }, pattern) {
  return element(
    "div",
    { class: "message", "data-role": role },
    element("div", { class: "role" }, role),
    parts.map(({ text, image }) => (image ? imageBox(image, role) : text && element("pre", {}, marked(text, pattern)))),
    calls.map((call) => callBox(call, pattern)),
  );
}

function promptBoxes({ messages, asked, opening }, pattern) {
  const earlier = messages.slice(0, asked).map((message) => messageBox(message, chosen("prompts") ? pattern : null));
  const open = earlier.some((box) => box.querySelector("mark"));
  return [
    asked > 0 && element("details", { open }, element("summary", {}, "The start of the prompt"), earlier),
    messages.slice(asked, opening).map((message) => messageBox(message, pattern)),
  ];
}

function memberColumn({ label, isOpen, episode, prompts }, hasOwnPrompt, isTraining, pattern) {
  const parts = Object.entries(episode.parts).map(([name, score]) => `${name} ${shown(score)}`);
  const turns = episode.rewards.length > 1 && `rewards by turn: ${episode.rewards.map(shown).join(", ")}`;
  const use = isTraining && (episode.trained ? "trained on" : "not trained on");
  const facts = [`sample ${episode.member}`, episode.seat, episode.stop, use, turns, ...parts];
  return element(
    "article",
    { class: isOpen && "chosen" },
    element("h3", {}, `${label}${label ? ": r" : "R"}eward ${shown(episode.reward)}`),
    element("small", {}, facts.filter(Boolean).join(" · ")),
    episode.why && element("p", { class: "why" }, episode.why),
    episode.reason && element("p", { class: "reason" }, marked(episode.reason, pattern)),
    hasOwnPrompt && promptBoxes(episode, pattern),
    episode.messages.slice(episode.opening).map((message) => messageBox(message, pattern)),
    episode.branches.map((branch) => branchBox(branch, prompts, episode.trained, pattern)),
  );
}

// Rewards are compared only within a seat. The open episode stands for any that it ties with.
function columnsOf(members, open) {
  const rivals = members.filter((own) => own.seat === open.seat && own.reward != null);
  const [best, worst] = [rivals[0], rivals.at(-1)].map((own) => (own?.reward === open.reward ? open : own));
  if (best === worst || best.reward === worst.reward) {
    const other = rivals.find((own) => own !== open) ?? members.find((own) => own !== open);
    return [open, other].filter(Boolean).map((row) => ({ row, label: "" }));
  }
  const ends = [{ row: best, label: "Best" }, { row: worst, label: "Worst" }];
  return [best, worst].includes(open) ? ends : [{ row: open, label: "" }, ...ends];
}

function rewardStrip(file, members, open) {
  const rewards = members.filter((own) => own.reward != null).map((own) => Number(own.reward));
  const [low, high] = [Math.min(0, rewards.at(-1)), Math.max(0, rewards[0])];
  const button = (own) => {
    const style = { "--share": own.reward == null ? 0 : (own.reward - low) / (high - low || 1) };
    const label = `sample ${own.member} ${own.seat}: reward ${shown(own.reward)}, ${own.stop}`;
    const attributes = { "data-key": own.line, "aria-label": label, title: label, "aria-pressed": String(own === open), style };
    const text = `${own.seat} ${shown(own.reward)}${own.stop === "done" ? "" : "*"}`.trim();
    return element("button", { ...attributes, ...goingTo({ open: `${file.name}:${own.line}` }) }, text);
  };
  const stride = Math.ceil(members.length / MOST_REWARDS);
  const facts = [
    rewards.length > 1 && (rewards[0] === rewards.at(-1) ? `All ${rewards.length} rewards are equal.` : `Mean ${shown(mean(rewards))}.`),
    stride > 1 && `One in ${stride} is shown.`,
    members.some((own) => own.stop !== "done") && "* met a limit, or failed.",
  ];
  const kept = members.filter((own, place) => own === open || place % stride === 0);
  return [...kept.map(button), element("small", {}, facts.filter(Boolean).join(" "))];
}

async function readGroup(run, [, name, line]) {
  const file = run?.files.find((own) => own.name === name);
  const rows = [];
  for await (const { key, episodes } of rowsOf(file ? partsOf(run, file) : [])) {
    for (const episode of episodes) rows.push([episode, key]);
  }
  const [open] = rows.find(([own]) => own.line === Number(line)) ?? [];
  if (!open) throw new Error("That episode is not there any more, or its line is damaged.");
  const partOf = new Map(rows.filter(([own]) => ["task", "group", "index"].every((key) => own[key] === open[key])));
  const members = [...partOf.keys()].sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || a.member - b.member);
  const columns = columnsOf(members, open);
  const keys = [...new Set(columns.map(({ row }) => partOf.get(row)))];
  const parts = await Promise.all(keys.map((key) => read(`episodes/${key}`)));
  for (const column of columns) {
    const { episodes, prompts } = parts[keys.indexOf(partOf.get(column.row))];
    Object.assign(column, { prompts, isOpen: column.row === open, episode: episodes.find((own) => own.line === column.row.line) });
    if (!column.episode) throw new Error(`Line ${column.row.line + 1} of this file cannot be shown.`);
  }
  return { file, open, members, columns, tokensFault: parts[0].tokens_fault };
}

function showGroup(run, { file, open, members, columns, tokensFault }) {
  const pattern = patternOf(chosen("text"));
  const prompts = new Set(columns.map(({ episode }) => JSON.stringify(episode.messages.slice(0, episode.opening))));
  const question = element("div", {}, promptBoxes(columns.find((own) => own.isOpen).episode, pattern));
  byId("group-title").textContent = [run.name, placeOf(file), `task ${taskOf(file, open)}`].filter(Boolean).join(", ");
  byId("question").replaceChildren(question);
  patch(byId("rewards"), rewardStrip(file, members, open));
  byId("group-body").replaceChildren(
    tokensFault ? warning(`Tokens are left out: ${tokensFault}`) : "",
    element("div", { class: "members" }, columns.map((column) => memberColumn(column, prompts.size > 1, file.kind === "step", pattern))),
  );
  byId("group-body").scrollTop = 0;
  byId("group-body").querySelector(".chosen mark")?.scrollIntoView({ block: "nearest" });
}

// An open group is left as it is when its run changes.
async function drawGroup() {
  const [dialog, run, open] = [byId("group"), listedRun(), chosen("open")];
  const wanted = open && JSON.stringify([chosen("run"), open]);
  if (wanted === openedFor) return;
  openedFor = wanted;
  if (!open) return dialog.close();
  if (!dialog.open) {
    shownImages.clear();
    byId("group-title").textContent = "Reading the group.";
    for (const id of ["question", "rewards", "group-body"]) byId(id).replaceChildren();
    dialog.showModal();
  }
  try {
    const group = await readGroup(run, open.match(/^(.*):(\d+)$/) ?? []);
    if (wanted === openedFor) showGroup(run, group);
  } catch (error) {
    if (wanted !== openedFor) return;
    byId("group-title").textContent = "No episode";
    byId("group-body").replaceChildren(warning(error.message));
  }
}
