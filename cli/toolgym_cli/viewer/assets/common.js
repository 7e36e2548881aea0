// Building and updating elements, and writing numbers. Strings become text nodes, and never markup.

const byId = (id) => document.getElementById(id);
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const taskOf = (file, episode) => `${file.set || episode.task} ${episode.index}`.trim();
const placeOf = (file) => ({ step: `step ${file.step}`, eval: `eval at ${file.step}` })[file.kind] ?? "";

// Four digits, or as many more as it takes not to pass for a whole number: 0.99996 is no full reward.
function shown(value) {
  if (value == null) return "none";
  const exact = Number(Number(value).toPrecision(14));
  let digits = 4;
  const rounded = () => Number(exact.toPrecision(digits));
  while (digits < 14 && Number.isInteger(rounded()) && rounded() !== exact) digits++;
  return String(rounded());
}

const REORDERING = /[\u202a-\u202e\u2066-\u2069]/g; // they could make text read as what it is not
const spelled = (character) => `\\u${character.charCodeAt(0).toString(16)}`;

// An attribute that is false or missing is left out, and so is such a child.
function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") for (const rule of Object.entries(value)) made.style.setProperty(...rule);
    else if (value !== false && value != null) made.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(3)) if (child) made.append(child.replace?.(REORDERING, spelled) ?? child);
  return made;
}

const warning = (...children) => element("p", { class: "warning" }, ...children);

// Give `parent` these children, and keep every node that is there already, with its focus and selection.
function patch(parent, children) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const old = Map.groupBy([...parent.childNodes], keyOf);
  const nodes = children.filter(Boolean).map((made) => update(old.get(keyOf(made))?.shift(), made));
  for (const unused of old.values()) for (const node of unused) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(node, made) {
  if (!node) return made;
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== made.data) node.data = made.data;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...made.getAttributeNames()])) {
    const value = made.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue; // the reader opens and closes
    if (name === "style") node.style.cssText = made.style.cssText;
    else if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  if (node.type === "checkbox") node.checked = made.checked;
  patch(node, [...made.childNodes]);
  return node;
}

function isOnScreen(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight && bottom > top;
}

// Whatever `change` adds above, what is being read stays where it is on the screen.
function steadily(change) {
  const anchors = scrollY ? "#rows tr, figure, #runs > li" : "#rows tr";
  const visible = [...document.querySelectorAll(anchors)].filter(isOnScreen);
  const anchor = document.querySelector("#rows tr:hover") ?? visible.find((node) => node.matches("tr")) ?? visible[0];
  const before = anchor?.getBoundingClientRect().top;
  change();
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - before);
}

// Plain text, in any case. A pasted line break has become a space, so any spaces match any others.
function patternOf(text) {
  const words = text.trim().split(/\s+/).map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return words[0] ? new RegExp(words.join("\\s+"), "gi") : null;
}

const MOST_MARKS = 1000; // in one text
const matchesIn = (text, pattern) => (pattern ? [...text.matchAll(pattern)].slice(0, MOST_MARKS) : []);

function marked(text, pattern) {
  const pieces = [];
  let end = 0;
  for (const match of matchesIn(text, pattern)) {
    pieces.push(text.slice(end, match.index), element("mark", {}, match[0]));
    end = match.index + match[0].length;
  }
  return [...pieces, text.slice(end)];
}

function showTrouble(error) {
  Object.assign(byId("trouble"), { hidden: !error, textContent: error?.message ?? "" });
}
