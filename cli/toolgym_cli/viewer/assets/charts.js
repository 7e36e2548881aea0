// Drawing the charts, and pointing at them. The pointer and the keys choose one point, which both the
// tooltip and a click use.

const MIN_DRAG_PIXELS = 8;
const views = new Map();
let drawnFor = null;
let emphasised = null;

function datasetsOf(plot) {
  return plot.lines.flatMap((line) => {
    const solid = COLOURS[line.number % COLOURS.length];
    const isDim = emphasised && !line.members.some((run) => run.name === emphasised);
    const colour = (alpha) => solid + (isDim ? "18" : alpha);
    const finite = line.points.map((point) => (Number.isFinite(point.y) ? point : { x: point.x, y: NaN }));
    const beside = (key, more) => ({ data: finite.map((point) => ({ x: point.x, y: point[key] ?? NaN })), pointRadius: 0, ...more });
    const odd = line.points.filter((point) => !Number.isFinite(point.y));
    const own = { line, label: line.label, borderColor: colour(""), backgroundColor: colour("") };
    const borderDash = DASHES[Math.floor(line.number / COLOURS.length) % DASHES.length];
    const isSparse = finite.length < 4 || (finite.length < 30 && plot.lines.length < 4);
    const isAlone = (place) => [place - 1, place + 1].every((next) => !Number.isFinite(finite[next]?.y));
    const pointRadius = isSparse ? 2 : odd.length ? finite.map((_, place) => 2 * isAlone(place)) : 0;
    return [
      { ...own, data: finite, borderDash, borderWidth: 1.6, pointRadius, clip: 4 },
      odd.length > 0 && {
        ...own,
        data: odd.map((point) => ({ ...point, y: 0.95, odd: point.y })),
        ...{ yAxisID: "marks", showLine: false, pointStyle: "crossRot", pointRadius: 5, borderWidth: 2, clip: false },
      },
      line.members.length > 1 && beside("low", { borderWidth: 0 }),
      line.members.length > 1 && beside("high", { borderWidth: 0, fill: "-1", backgroundColor: colour("30") }),
      plot.lines.length < 4 && finite.some((point) => "raw" in point) && beside("raw", { borderWidth: 1, borderColor: colour("38") }),
    ].filter(Boolean);
  });
}

function describePoint({ line }, { y, raw, odd, low, high }) {
  const range = low === undefined ? "" : ` (${shown(low)} to ${shown(high)})`;
  return `${line.label.slice(-60)}: ${shown(odd ?? raw ?? y)}${range}${raw === undefined ? "" : `, smoothed ${shown(y)}`}`;
}

// For each line, its point that is nearest to a step.
function candidates({ chart }, step) {
  return chart.data.datasets.flatMap(({ line, data }, datasetIndex) => {
    let best = null;
    data.forEach(({ x, y }, index) => {
      if (line && Number.isFinite(y) && !(Math.abs(best?.step - step) <= Math.abs(x - step))) best = { datasetIndex, index, step: x };
    });
    return best ?? [];
  });
}

function pointNear(view, { offsetX, offsetY }) {
  const distance = ({ datasetIndex, index }) => {
    const { x, y } = view.chart.getDatasetMeta(datasetIndex).data[index];
    return Math.hypot(x - offsetX, y - offsetY);
  };
  return candidates(view, view.chart.scales.x.getValueForPixel(offsetX)).sort((a, b) => distance(a) - distance(b))[0];
}

function pointByKey(view, key) {
  const lines = candidates(view, view.point?.step ?? Number.MAX_SAFE_INTEGER);
  const place = lines.findIndex((own) => own.datasetIndex === view.point?.datasetIndex);
  if (place < 0) return lines[0];
  if (key === "ArrowUp" || key === "ArrowDown") return lines.at((place + (key === "ArrowUp" ? -1 : 1)) % lines.length);
  const { datasetIndex, index } = lines[place];
  const all = view.chart.data.datasets[datasetIndex].data.map(({ x, y }, own) => ({ datasetIndex, index: own, step: x, y }));
  const ahead = all.filter((own) => Number.isFinite(own.y) && (["ArrowLeft", "Home"].includes(key) ? own.index < index : own.index > index));
  return ahead.at(["ArrowLeft", "End"].includes(key) ? -1 : 0) ?? lines[place];
}

function pointAt(view, point) {
  const { chart } = view;
  view.point = point;
  chart.setActiveElements(point ? [point] : []);
  chart.tooltip.setActiveElements(point ? [point] : [], { x: 0, y: 0 });
  chart.render();
}

function listEpisodesAt({ chart, plot, point }) {
  if (!point) return;
  const { line, data } = chart.data.datasets[point.datasetIndex];
  const kind = plot.isEval && plot.id !== "eval_loss" ? "eval" : "step";
  go({ ...NO_FILTERS, run: data[point.index].run, kind, first: point.step, last: point.step, task: line.task });
  revealEpisodes();
}

function listenTo(view, canvas, band) {
  let start = null;
  const isDragged = (event) => start !== null && Math.abs(event.offsetX - start) >= MIN_DRAG_PIXELS;
  const endDrag = () => ([start, band.hidden] = [null, true]);
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    start = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
    pointAt(view, pointNear(view, event));
  };
  canvas.onpointermove = (event) => {
    band.hidden = !isDragged(event);
    if (start === null) pointAt(view, pointNear(view, event));
    else Object.assign(band.style, { left: `${Math.min(start, event.offsetX)}px`, width: `${Math.abs(event.offsetX - start)}px` });
  };
  canvas.onpointerup = (event) => {
    if (isDragged(event)) {
      const { x } = view.chart.scales;
      const ends = [start, event.offsetX].map((pixel) => Math.min(Math.max(x.getValueForPixel(pixel), x.min), x.max));
      go({ from: Math.floor(Math.min(...ends)), to: Math.ceil(Math.max(...ends)) });
    } else if (start !== null) listEpisodesAt(view);
    endDrag();
  };
  canvas.onpointercancel = endDrag;
  canvas.onpointerleave = canvas.onblur = () => pointAt(view, null);
  canvas.onkeydown = (event) => {
    if (event.altKey || !/^(Arrow|Home|End|Enter)/.test(event.key)) return;
    event.preventDefault();
    if (event.key === "Enter") return listEpisodesAt(view);
    pointAt(view, pointByKey(view, event.key));
    const { title = [], body = [] } = view.chart.tooltip;
    byId("pointed").textContent = [...title, ...body.flatMap((own) => own.lines)].join(", ");
  };
}

function makeView(plot) {
  const canvas = element("canvas", { role: "img", tabindex: 0, "aria-label": `${plot.title} by step`, "aria-describedby": "chart-help" });
  const [caption, band] = [element("small"), element("div", { class: "band", hidden: true })];
  const figure = element("figure", {}, element("figcaption", {}, plot.title, caption), element("div", {}, canvas, band));
  const view = { canvas, caption, figure };
  listenTo(view, canvas, band);
  return view;
}

function makeChart(canvas) {
  const axis = (ticks) => ({ type: "linear", grid: { color: "#8882" }, ticks: { color: "#888", ...ticks } });
  return new Chart(canvas, {
    type: "line",
    options: {
      ...{ animation: false, parsing: false, maintainAspectRatio: false, events: [] },
      scales: {
        x: axis({ precision: 0, maxRotation: 0 }),
        y: axis({ maxTicksLimit: 6, callback: (value) => String(Number(value.toPrecision(6))) }),
        marks: { type: "linear", axis: "y", display: false, min: 0, max: 1 },
      },
      plugins: {
        legend: { display: false },
        tooltip: {
          callbacks: { title: ([item]) => `step ${item.raw.x}`, label: (item) => describePoint(item.dataset, item.raw) },
        },
      },
    },
  });
}

function captionOf(plot) {
  const key = plot.lines.filter((line) => line.name).map((line) =>
    element("span", {}, element("span", { style: { color: COLOURS[line.number % COLOURS.length] } }, "● "), line.name),
  );
  const odd = plot.lines.flatMap((line) => line.points.filter((point) => !Number.isFinite(point.y)).map((point) => point.x));
  return [...key, odd.length > 0 && element("span", { class: "odd" }, `× not finite, first at step ${Math.min(...odd)}`)];
}

function drawView(view, plot, last) {
  const chart = (view.chart ??= makeChart(view.canvas));
  const before = view.point;
  chart.setActiveElements([]);
  chart.tooltip.setActiveElements([], { x: 0, y: 0 });
  patch(view.caption, captionOf((view.plot = plot)));
  Object.assign(chart.options.scales.x, { min: Number(chosen("from")) || 0, max: Number(chosen("to")) || last });
  chart.options.scales.y.beginAtZero = !chosen("from") && !chosen("to");
  chart.data.datasets = datasetsOf(plot);
  chart.update();
  if (before) pointAt(view, candidates(view, before.step).find((own) => own.datasetIndex === before.datasetIndex));
}

function drawCharts() {
  const among = runs.filter((run) => isShown(run) && run.series.length);
  const choices = ["smooth", "seeds", "all", "from", "to"].map(chosen);
  const wanted = JSON.stringify([among.map((run) => [run.name, run.stamp]), choices, emphasised]);
  fillFields(byId("chart-choices"));
  if (wanted === drawnFor) return;
  drawnFor = wanted;
  byId("curves").hidden = !among.length;
  byId("seeds").hidden = !among.some((run) => seedsOf(run).length > 1);
  const plots = plotsOf(among);
  for (const [id, view] of views) {
    if (plots.some((plot) => plot.id === id)) continue;
    view.chart.destroy();
    view.figure.remove();
    views.delete(id);
  }
  plots.forEach((plot, place) => {
    if (views.has(plot.id)) return;
    views.set(plot.id, makeView(plot));
    byId("charts").insertBefore(views.get(plot.id).figure, byId("charts").children[place] ?? null);
  });
  for (const plot of plots) drawView(views.get(plot.id), plot, Math.max(1, ...among.map((run) => run.step)));
}

// Among many runs, the one whose entry is pointed at stands out.
function emphasise(node) {
  const name = node?.closest?.("#runs > li")?.dataset.key;
  const among = runs.filter((run) => isShown(run) && run.series.length);
  emphasised = among.length > 2 && among.some((run) => run.name === name) ? name : null;
  drawCharts();
}
