// The curves. A run has a colour, and the lines within one chart differ by their dashes.

const metric = (name) => (run) => run.metrics.map((line) => [line.step, line[name]]);
const strictScores = (run) => run.metrics.map((line) => [line.step, line.parts?.strict_verifier]);

// A line for each name under a metric, such as each task of a mix.
function byName(key, valueOf) {
  return (run) => {
    const names = new Set(run.metrics.flatMap((line) => Object.keys(line[key] ?? {})));
    const points = (name) => () => run.metrics.map((line) => [line.step, valueOf(line[key]?.[name])]);
    return [...names].sort().map((name) => [name, points(name)]);
  };
}

const PLOTS = [
  { title: "Reward", lines: { reward: metric("reward"), "strict verifier": strictScores } },
  { title: "Test score", lines: { test: (run) => run.tests.map((test) => [test.step, test.reward]) } },
  { title: "Length", note: "sampled tokens an episode", lines: { tokens: metric("sampled_tokens") } },
  { title: "Entropy", lines: { entropy: metric("entropy") } },
  { title: "KL", note: "to the reference", lines: { KL: metric("kl") } },
  { title: "Sampler-learner gap", lines: { mean: metric("logprob_gap"), largest: metric("logprob_gap_max") } },
  { title: "Staleness", lines: { mean: metric("staleness"), most: metric("staleness_max") } },
  {
    title: "Seconds",
    lines: { sampling: metric("sample_seconds"), learning: metric("learn_seconds"), testing: metric("test_seconds") },
  },
  { title: "Reward by task", optional: true, linesOf: byName("by_task", (own) => own?.reward) },
  { title: "Reward by seat", optional: true, linesOf: byName("by_seat", (reward) => reward) },
  // Only where nothing is sampled does the loss tell of progress.
  { title: "Loss", optional: true, linesOf: (run) => (run.metrics[0]?.entropy === null ? [["loss", metric("loss")]] : []) },
];
const DASHES = [[[], "―"], [[6, 3], "‑ ‑"], [[1, 3], "···"], [[8, 3, 1, 3], "‑·‑"], [[14, 5], "—\u00a0—"]];

function makeChart(plot, onStep) {
  const canvas = element("canvas", { role: "img", ariaLabel: `${plot.title} by step` });
  plot.caption = element("small");
  plot.figure = element("figure", {}, element("figcaption", {}, plot.title, plot.caption), element("div", {}, canvas));
  byId("charts").append(plot.figure);
  const axis = (more) => ({ type: "linear", grid: { color: "#8882" }, ...more });
  return new Chart(canvas, {
    type: "line",
    options: {
      animation: false,
      parsing: false,
      maintainAspectRatio: false,
      interaction: { mode: "nearest", axis: "x", intersect: false },
      scales: {
        x: axis({ min: 0, bounds: "data", ticks: { precision: 0, maxRotation: 0, color: "#888" } }),
        y: axis({ beginAtZero: true, ticks: { maxTicksLimit: 6, callback: (value) => Number(value.toPrecision(6)).toString(), color: "#888" } }),
      },
      plugins: {
        legend: { display: false },
        decimation: { enabled: true },
        tooltip: {
          callbacks: {
            title: ([item]) => `step ${item.parsed.x}`,
            label: (item) => `${item.dataset.label}: ${rounded(item.parsed.y)}`,
          },
        },
      },
      onClick: (event, _, chart) => {
        const [hit] = chart.getElementsAtEventForMode(event, "nearest", { axis: "xy", intersect: false }, false);
        const dataset = hit && chart.data.datasets[hit.datasetIndex];
        if (hit) onStep(dataset.runNumber, dataset.data[hit.index].x);
      },
    },
  });
}

function drawCharts(runs, onStep) {
  byId("charts").hidden = runs.length > 0 && runs.every((run) => run.files[0]?.kind === "saved");
  for (const plot of PLOTS) {
    const datasets = [];
    const key = new Set();
    for (const run of runs) {
      (plot.linesOf?.(run) ?? Object.entries(plot.lines)).forEach(([name, pointsOf], place) => {
        const data = pointsOf(run).filter(([, y]) => Number.isFinite(y)).map(([x, y]) => ({ x, y }));
        if (!data.length) return;
        const [borderDash, sign] = DASHES[place % DASHES.length];
        const colour = colourOf(run.number);
        key.add(`${sign} ${name}`.replaceAll(" ", "\u00a0"));
        datasets.push({
          data, borderDash, label: `${run.name}, ${name}`, runNumber: run.number,
          borderColor: colour, backgroundColor: colour, borderWidth: 1.6, pointRadius: data.length < 30 ? 2 : 0,
        });
      });
    }
    if (plot.optional && !plot.chart && !datasets.length) continue;
    plot.chart ??= makeChart(plot, onStep);
    plot.caption.textContent = key.size > 1 ? [...key].join("\u2002") : (plot.note ?? "");
    plot.figure.classList.toggle("empty", !datasets.length);
    plot.chart.data.datasets = datasets;
    plot.chart.update();
  }
}
