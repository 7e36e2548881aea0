// The list of episodes. Files are read newest first, and only until the list is full.

const PAGE_ROWS = 50;
let latestSearch = 0;

function readFilters() {
  const values = Object.fromEntries(new FormData(byId("filters")));
  const within = (value, least, most) =>
    (least === "" || (value != null && value >= Number(least))) &&
    (most === "" || (value != null && value <= Number(most)));
  const task = values.task.trim();
  const text = values.text.toLowerCase();
  const holds = (said) => said.toLowerCase().includes(text);
  return {
    run: Number(values.run),
    takesFile: (file) => ["", file.kind].includes(values.kind) && within(file.step, values.first, values.last),
    takesEpisode: (episode) =>
      (!task || [episode.task, String(episode.index), taskOf(episode)].includes(task)) &&
      ["", episode.stop].includes(values.stop) &&
      within(episode.reward, values.least, values.most) &&
      (holds(episode.reason) || episode.messages.some((each) => holds(each.text) || each.calls.some(holds))),
  };
}

function episodeRow(run, file, episode, line) {
  const reply = episode.messages.slice(episode.opening).findLast((message) => message.role === "assistant");
  const cells = [
    placeOf(file),
    `${taskOf(episode)} ${episode.seat}`,
    rounded(episode.reward),
    episode.stop,
    episode.sampled_tokens,
    episode.tool_calls,
    reply ? [reply.text, ...reply.calls].join(" ").slice(0, 300) : "",
  ];
  const open = () => showGroup(run, file, line);
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    open();
  };
  return element("tr", { tabIndex: 0, onclick: open, onkeydown }, cells.map((cell) => element("td", {}, String(cell))));
}

async function listEpisodes(runs, limit) {
  const search = ++latestSearch;
  const filters = readFilters();
  const run = runs[filters.run];
  const files = run.files.filter(filters.takesFile);
  const rows = [];
  const faults = [];
  const show = (state) => {
    byId("rows").replaceChildren();
    for (const row of rows.slice(0, limit)) byId("rows").append(row);
    byId("found").textContent = [state, ...faults.slice(0, 1)].join(" ");
    byId("more").hidden = rows.length <= limit;
  };
  let shownAt = performance.now();
  for (const [place, file] of files.entries()) {
    // The server reads the next file while this one is searched.
    if (place > 1 && files[place + 1]) readEpisodes(run, files[place + 1]).catch(() => {});
    const episodes = await readEpisodes(run, file).catch((error) => {
      faults.push(`Left out: ${error.message}`);
      return [];
    });
    if (performance.now() - shownAt > 300 && search === latestSearch) {
      show(`Searching: ${place} of ${files.length} steps.`);
      await pause(0);
      shownAt = performance.now();
    }
    if (search !== latestSearch) return;
    episodes.forEach((episode, line) => {
      if (rows.length <= limit && filters.takesEpisode(episode)) rows.push(episodeRow(run, file, episode, line));
    });
    if (rows.length > limit) break;
  }
  show(rows.length > limit ? `The newest ${limit}.` : `${rows.length} found.`);
}
