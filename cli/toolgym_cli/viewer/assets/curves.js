// From the runs' numbers to the lines of each chart: grouping, smoothing, means over seeds, and thinning.

const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#7b4fd1", "#7f7f7f", "#c2185b"];
const DASHES = [[], [6, 3], [1, 3]]; // for when the colours have run out
const MOST_POINTS = 600;
// These are shown at first, in this order. The others go by their names in metrics.jsonl.
const MAIN_CHARTS = new Map([
  ["reward", "Reward"],
  ["eval_reward", "Evaluation"],
  ["eval_loss", "Held-out loss"],
  ["by_task reward", "Reward by task"],
  ["eval_reward_by_task", "Evaluation by task"],
  ["eval_reward_sets reward", "Evaluation sets"],
  ["by_seat", "Reward by seat"],
  ["parts", "Parts"],
  ["loss", "Loss"],
  ["sampled_tokens", "Sampled tokens"],
  ["cut_off", "Share cut off"],
  ["groups_trained", "Groups trained"],
  ["entropy", "Entropy"],
  ["kl", "KL to the reference"],
  ["grad_norm", "Gradient norm"],
  ["clip_fraction", "Clip fraction"],
  ["logprob_gap", "Sampler-learner gap"],
]);
const NOT_FOR_SFT = ["reward", "by_task reward", "sampled_tokens", "cut_off", "groups_trained", "clip_fraction"];

const colourNumbers = new Map(); // a run keeps its colour when others come and go

function numberOf(run) {
  for (const { name } of runs) if (!colourNumbers.has(name)) colourNumbers.set(name, colourNumbers.size);
  return colourNumbers.get((chosen("seeds") ? seedsOf(run)[0] ?? run : run).name);
}

const colourOf = (run) => COLOURS[numberOf(run) % COLOURS.length];

// The shown runs whose settings differ from this one's only in the seed, or in nothing that changes what is learnt.
function seedsOf(run) {
  const recipeOf = (own) =>
    (own.recipe ??= JSON.stringify(
      Object.entries(own.settings).filter(([key]) => !/^(seed|steps|trackers|checkpoint\..*|versions\..*)$/.test(key)),
    ));
  const alike = runs.filter((own) => own.kind === "run" && isShown(own) && recipeOf(own) === recipeOf(run));
  return new Set(alike.map((own) => own.settings.seed)).size > 1 ? alike : [run];
}

// An exponential moving average, without its pull towards 0 at the start.
function smoothed(points, weight) {
  let [sum, total] = [0, 0];
  return points.map((point) => {
    if (!Number.isFinite(point.y)) return point;
    [sum, total] = [weight * sum + point.y, weight * total + 1];
    return { ...point, y: sum / total, raw: point.y };
  });
}

function meanOverSeeds(lines) {
  const byStep = Map.groupBy(lines.flatMap((line) => line.points), (point) => point.x);
  const points = [...byStep].map(([x, own]) => {
    const values = own.map((point) => point.y);
    return { x, y: mean(values), low: Math.min(...values), high: Math.max(...values), run: own[0].run };
  });
  const label = `${lines.map((line) => line.run.name).join(", ")}: mean of ${lines.length} seeds`;
  return { ...lines[0], label, members: lines.map((line) => line.run), points: points.sort((a, b) => a.x - b.x) };
}

// Each stretch keeps its lowest and highest point, and one that is not finite.
function thinned(points) {
  if (points.length <= MOST_POINTS) return points;
  const size = Math.ceil((2 * points.length) / MOST_POINTS);
  const kept = new Set([points[0], points.at(-1)]);
  for (let start = 0; start < points.length; start += size) {
    const stretch = points.slice(start, start + size);
    const finite = stretch.filter((point) => Number.isFinite(point.y)).sort((a, b) => a.y - b.y);
    for (const point of [finite[0], finite.at(-1), stretch.find((own) => !Number.isFinite(own.y))]) kept.add(point);
  }
  return points.filter((point) => kept.has(point));
}

// A metric's path is its chart, or [chart, line], or [chart, line, ...more of the chart].
// One run's lines share a chart. With several, a colour means a run, so each line has its own chart.
function plotsOf(among) {
  const plots = new Map();
  const order = [...MAIN_CHARTS.keys()];
  const weight = Math.min(Math.max(Number(chosen("smooth")) || 0, 0), 0.99);
  for (const run of among) {
    const isSft = "algorithm.episodes" in run.settings;
    for (const { path: [first, name = "", ...rest], steps, values } of run.series) {
      const metric = [first, ...rest].join(" ");
      const isMain = MAIN_CHARTS.has(metric) && !(isSft ? NOT_FOR_SFT : ["loss"]).includes(metric);
      if (!isMain && !chosen("all")) continue;
      const apart = among.length > 1 && name ? `: ${name}` : "";
      const id = metric + apart;
      const rank = MAIN_CHARTS.has(metric) ? order.indexOf(metric) : order.length;
      const isEval = first.startsWith("eval_");
      if (!plots.has(id)) plots.set(id, { id, rank, isEval, title: (MAIN_CHARTS.get(metric) ?? metric) + apart, lines: [] });
      const raw = steps.map((x, place) => ({ x, y: Number(values[place]), run: run.name }));
      const points = weight && !isEval ? smoothed(raw, weight) : raw;
      const { lines } = plots.get(id);
      const isOfRun = among.length > 1 || !name;
      const number = isOfRun ? numberOf(run) : lines.length;
      const task = /by_task|_sets/.test(first) ? name : "";
      lines.push({ run, members: [run], name: isOfRun ? "" : name, label: isOfRun ? run.name : name, number, task, points });
    }
  }
  const [from, to] = [chosen("from") || -Infinity, chosen("to") || Infinity].map(Number);
  for (const plot of plots.values()) {
    if (chosen("seeds") && among.length > 1) {
      const families = [...Map.groupBy(plot.lines, (line) => line.number).values()];
      plot.lines = families.map((lines) => (lines.length > 1 ? meanOverSeeds(lines) : lines[0]));
    }
    for (const line of plot.lines) line.points = thinned(line.points.filter(({ x }) => x >= from && x <= to));
  }
  return [...plots.values()].sort((a, b) => a.rank - b.rank || a.id.localeCompare(b.id));
}
