// Reading the resources that runs.py lists, from the server or from this file's own elements.

const IS_LIVE = document.documentElement.dataset.source === "server";
const PART_BYTES = 2 ** 20;
const MOST_KEPT_BYTES = 2 ** 30; // of files whose rows are kept, which take about a third of that

let runs = [];

async function readAll(keys, text = "") {
  if (!IS_LIVE) return Promise.all(keys.map(readElement));
  const query = new URLSearchParams([...keys.map((key) => ["key", key]), ["text", text]]);
  const response = await fetch(`data?${query}`).catch(() => {
    throw new Error("toolgym view has stopped, so this page no longer follows the runs.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

async function readElement(key) {
  const isWhole = () => byId(`data/${key}`)?.nextSibling; // once something follows it
  while (!isWhole() && document.readyState === "loading") await pause(20);
  if (!isWhole()) return { fault: `This file lacks ${key}. It may have been cut short.` };
  return JSON.parse(byId(`data/${key}`).textContent);
}

async function read(key) {
  const [found] = await readAll([key]);
  if (found.fault) throw new Error(found.fault);
  return found;
}

// Return whether anything has changed. A run keeps its last outcome until the new one is read.
async function readRuns() {
  const before = runs;
  const listed = await read("runs");
  const reading = listed.map(async ({ name, stamp }) => {
    const known = before.find((run) => run.name === name);
    if (known?.stamp === stamp) return known;
    const [found] = await readAll([`run/${name}`]);
    const empty = { settings: {}, series: [], changes: [], warnings: [], files: [], faults: [found.fault] };
    return { ...empty, ...found, name, stamp, outcome: known?.outcome, outcomeStamp: known?.outcomeStamp };
  });
  runs = await Promise.all(reading);
  return runs.length !== before.length || runs.some((run, place) => run !== before[place]);
}

async function readOutcomes(onRead) {
  for (const run of runs) {
    const stamp = run.files.filter((file) => file.kind !== "step").map((file) => file.stamp).join();
    if (run.outcomeStamp === stamp) continue;
    [run.outcome] = await readAll([`outcome/${run.name}`]);
    run.outcomeStamp = stamp;
    onRead();
  }
}

function partsOf(run, file) {
  const bytes = Math.min(Number(file.stamp.split("-").at(-1)), PART_BYTES);
  return Array.from({ length: file.parts }, (_, part) => ({ file, bytes, key: `${file.name}/${part}/${run.name}` }));
}

const keptRows = new Map();
let keptBytes = 0;

function forgetRows(key) {
  keptBytes -= keptRows.get(key)?.bytes ?? 0;
  keptRows.delete(key);
}

// All that is not kept comes in one request. The server may pass over a part that lacks `text`, and that
// answer is of use only to the same search.
function readRows(parts, text) {
  const isKept = (kept, file) => kept?.stamp === file.stamp && ["", text].includes(kept.text);
  const missing = parts.filter(({ key, file }) => !isKept(keptRows.get(key), file));
  const request = missing.length && readAll(missing.map(({ key }) => `rows/${key}`), text);
  missing.forEach(({ key, file, bytes }, place) => {
    forgetRows(key);
    const rows = request.then((found) => ({ episodes: [], faults: [found[place].fault], ...found[place] }));
    const kept = { stamp: file.stamp, text, bytes, rows };
    rows.then(({ lacks }) => (kept.text = lacks ?? ""), () => forgetRows(key));
    keptRows.set(key, kept);
    keptBytes += bytes;
  });
  const found = Promise.all(parts.map(async (part) => ({ ...part, ...(await keptRows.get(part.key).rows) })));
  while (keptBytes > MOST_KEPT_BYTES) forgetRows(keptRows.keys().next().value);
  return found;
}

// Yield each part's rows. Requests grow from one part, and the server reads one while the last is filtered.
// With `text`, nearly all the work is the server's, and two requests at once would only slow it.
async function* rowsOf(parts, text = "") {
  const batches = [];
  let room = 0;
  for (const part of parts) {
    if (room <= 0 || batches.at(-1).length >= Math.min(2 ** (batches.length - 1), 64)) {
      batches.push([]);
      room = (text ? 16 : 4) * PART_BYTES;
    }
    batches.at(-1).push(part);
    room -= part.bytes;
  }
  for (const [place, batch] of batches.entries()) {
    const reading = readRows(batch, text);
    if (!text && place > 1 && batches[place + 1]) readRows(batches[place + 1], text).catch(() => {});
    yield* await reading;
  }
}
