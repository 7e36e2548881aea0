// A branch's exact tokens. Each is a box, which is darker the less likely it was.

const MOST_TOKENS_AT_ONCE = 4000; // more are drawn when the reader opens them
const DARKEST_LOGPROB = -6;

function tokenBoxes(spans, pattern) {
  const matches = matchesIn(spans.flatMap((span) => span.pieces).join(""), pattern);
  let [offset, next] = [0, 0];
  return spans.map(({ pieces, logprobs }) => {
    const boxes = pieces.map((piece, place) => {
      while (matches[next]?.index + matches[next]?.[0].length <= offset) next++;
      offset += piece.length;
      const logprob = logprobs?.[place];
      const style = logprob == null ? {} : { "--surprise": Math.min(Number(logprob) / DARKEST_LOGPROB, 1) };
      return element(matches[next]?.index < offset ? "mark" : "span", { "data-logprob": logprob, style }, piece);
    });
    return element("span", { class: logprobs ? "sampled" : "context" }, boxes);
  });
}

function describeToken(box) {
  const { logprob } = box.dataset;
  const odds = logprob ? `logprob ${shown(logprob)}, probability ${shown(Math.exp(logprob))}` : "no logprob was saved";
  const text = box.textContent ? JSON.stringify(box.textContent) : "Part of the next character";
  return `${text}: ${box.parentNode.className === "sampled" ? odds : "context, which was not sampled"}`;
}

function tokenView(spans, pattern) {
  const view = element("pre", { class: "tokens", tabindex: 0 }, tokenBoxes(spans, pattern));
  const readout = element("small", { class: "readout", "aria-live": "polite" }, "Point at a token, or use ← and →, for its logprob.");
  const boxes = [...view.querySelectorAll(":scope > * > *")];
  let current = null;
  const choose = (box) => {
    current?.classList.remove("current");
    (current = box).classList.add("current");
    readout.textContent = describeToken(box);
  };
  view.onpointerover = ({ target }) => target.parentNode.parentNode === view && choose(target);
  view.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const box = !event.altKey && !event.shiftKey && boxes[boxes.indexOf(current) + step];
    if (!box) return;
    event.preventDefault();
    choose(box);
    box.scrollIntoView({ block: "nearest" });
  };
  return [view, readout];
}

function lazyDetails(summary, isOpen, content) {
  const details = element("details", { open: isOpen }, element("summary", {}, summary), isOpen && content());
  details.ontoggle = () => details.children.length === 1 && details.append(...content());
  return details;
}

function branchBox({ prompt, spans }, prompts, trained, pattern) {
  const count = spans.reduce((sum, span) => sum + span.pieces.length, 0);
  const isInPrompt = Boolean(pattern && chosen("prompts")) && prompts[prompt].join("").search(pattern) >= 0;
  return element(
    "div",
    { class: trained ? "branch trained" : "branch" },
    lazyDetails("The prompt's tokens", isInPrompt, () => tokenView([{ pieces: prompts[prompt] }], pattern)),
    lazyDetails(`The tokens after it, with the ${trained ? "trained" : "sampled"} ones shaded`, count <= MOST_TOKENS_AT_ONCE, () =>
      tokenView(spans, pattern),
    ),
  );
}
