// The runs' legend and warnings, and keeping everything up to date.

const POLL_MILLISECONDS = 2000;
const filters = byId("filters");
const hiddenRuns = new Set();
let runs = [];
let rowLimit = PAGE_ROWS;

const shownRuns = () => runs.filter((run) => !hiddenRuns.has(run.number));

function list(limit = PAGE_ROWS) {
  return listEpisodes(runs, (rowLimit = limit));
}

function goToStep(runNumber, step) {
  filters.elements.run.value = runNumber;
  filters.elements.first.value = filters.elements.last.value = step;
  list();
}

function legendEntry(run) {
  const box = element("input", { type: "checkbox", checked: !hiddenRuns.has(run.number) });
  box.style.accentColor = colourOf(run.number);
  box.onchange = () => {
    hiddenRuns[box.checked ? "delete" : "add"](run.number);
    drawOverview();
  };
  const progress = run.model ? `${run.model}, step ${run.metrics.length} of ${run.steps}` : "";
  return element("label", {}, box, " ", element("b", {}, run.name), " ", element("small", {}, progress));
}

function warningBox(run, warning) {
  const examples = warning.examples.map(({ file: name, line }, place) => {
    const file = run.files.find((each) => each.name === name);
    return file && element("button", { onclick: () => showGroup(run, file, line) }, `Example ${place + 1}`);
  });
  const where = element("b", {}, `${run.name}, step ${warning.step}: `);
  return element("p", { className: "warning" }, where, warning.text, examples);
}

function drawOverview() {
  const warnings = shownRuns().flatMap((run) => run.warnings.map((each) => warningBox(run, each)).reverse());
  const faults = shownRuns().flatMap((run) => run.faults);
  const notes = faults.map((fault) => element("p", { className: "warning" }, `Left out: ${fault}`));
  byId("warnings").replaceChildren(...notes, ...warnings);
  drawCharts(shownRuns(), goToStep);
}

async function follow() {
  let before;
  let listing = null;
  let isListStale = false;
  do {
    try {
      const text = await readText("runs");
      showTrouble(null);
      if (text !== before) {
        runs = JSON.parse(text).map((run, number) => ({ ...run, number }));
        const choice = filters.elements.run;
        choice.append(...runs.slice(choice.length).map((run) => new Option(run.name, run.number)));
        before = text;
        isListStale = true;
        byId("legend").replaceChildren(...runs.map(legendEntry));
        drawOverview();
      }
      if (isListStale && !listing) {
        isListStale = false;
        listing = list(rowLimit).finally(() => (listing = null));
      }
    } catch (error) {
      showTrouble(error);
    }
    await pause(POLL_MILLISECONDS);
  } while (IS_LIVE);
}

filters.oninput = () => list();
filters.onreset = () => {
  const run = filters.elements.run.value;
  setTimeout(() => goToStep(run, ""));
};
filters.onsubmit = (event) => event.preventDefault();
byId("more").onclick = () => list(2 * rowLimit);
byId("close").onclick = () => byId("group").close();
follow();
