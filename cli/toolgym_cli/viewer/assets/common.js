// Reading data, and building elements. Strings become text nodes, and never markup.

const IS_LIVE = document.documentElement.dataset.source === "server";
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f7f7f", "#8c6d31"];

const byId = (id) => document.getElementById(id);
const colourOf = (number) => COLOURS[number % COLOURS.length];
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const rounded = (value) => (value == null ? "none" : String(Number(value.toPrecision(3))));
const taskOf = (episode) => `${episode.task} ${episode.index}`.trim();
const placeOf = (file) => ({ step: `step ${file.step}`, eval: `test at ${file.step}` })[file.kind] ?? "saved";

const REORDERING = /[\u202a-\u202e\u2066-\u2069]/g; // they could make text read as what it is not
const spelled = (character) => `\\u${character.charCodeAt(0).toString(16)}`;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat(2)) if (child) made.append(child.replace?.(REORDERING, spelled) ?? child);
  return made;
}

async function readText(key) {
  if (IS_LIVE) {
    const response = await fetch(key).catch(() => {
      throw new Error("toolgym view has stopped, so this page no longer follows the runs.");
    });
    if (!response.ok) throw new Error(await response.text());
    return response.text();
  }
  // An element is whole once something follows it.
  while (!byId(key)?.nextSibling && document.readyState === "loading") await pause(20);
  if (!byId(key)) throw new Error(`This file lacks ${key}. It may have been cut short.`);
  return byId(key).textContent;
}

async function readResource(key) {
  const found = JSON.parse(await readText(key));
  if (found?.fault) throw new Error(found.fault);
  return found;
}

const loaded = new Map();

function readEpisodes(run, file) {
  const key = `episodes/${run.number}/${file.name}`;
  if (loaded.get(key)?.stamp !== file.stamp) {
    loaded.set(key, { stamp: file.stamp, episodes: readResource(key) });
    loaded.get(key).episodes.catch(() => loaded.delete(key));
  }
  return loaded.get(key).episodes;
}

function showTrouble(error) {
  Object.assign(byId("trouble"), { hidden: !error, textContent: error?.message ?? "" });
}
