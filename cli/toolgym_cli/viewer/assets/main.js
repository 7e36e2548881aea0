// Drawing the page from the address and the runs, and keeping up with both.

const POLL_MILLISECONDS = 2000;
let hasRuns = false;

function draw() {
  if (!hasRuns) return;
  drawEpisodes();
  drawSummary();
  drawCharts();
  drawGroup();
}

async function followRuns() {
  do {
    const isOpening = !hasRuns; // then a page that has not been scrolled stays at its top
    try {
      const hasChanged = await readRuns();
      showTrouble(null);
      if (hasChanged || !hasRuns) {
        hasRuns = true;
        steadily(draw);
      } else drawEpisodes(); // a search that was under way has not seen the last change
      while (list.isBusy && !list.keys.length && runs.some((run) => !run.outcome)) await pause(20); // the first screen goes first
      await readOutcomes(() => (isOpening && !scrollY ? drawSummary() : steadily(drawSummary)));
    } catch (error) {
      showTrouble(error);
    }
    await pause(POLL_MILLISECONDS);
  } while (IS_LIVE);
}

addEventListener("popstate", draw);
addEventListener("click", ({ target }) => {
  const going = target.closest("[data-go]");
  const isSelecting = going?.matches("tr") && !getSelection().isCollapsed && going.contains(getSelection().anchorNode);
  if (going && !isSelecting) follow(going);
});
byId("rows").onkeydown = (event) => {
  const next = { ArrowUp: event.target.previousSibling, ArrowDown: event.target.nextSibling }[event.key];
  if (!next && !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  if (next) next.focus();
  else follow(event.target);
};
for (const kind of ["pointerover", "focusin"]) byId("runs").addEventListener(kind, ({ target }) => emphasise(target));
for (const kind of ["pointerleave", "focusout"]) byId("runs").addEventListener(kind, () => emphasise(null));
bindFields(byId("filters"), () => ({ run: listedRun()?.name ?? "" }));
bindFields(byId("chart-choices"));
byId("clear").onclick = () => go(NO_FILTERS);
byId("unzoom").onclick = () => go({ from: "", to: "" });
byId("skip").onclick = revealEpisodes;
byId("more").onclick = () => {
  byId("rows").lastChild.focus(); // the button may go
  drawEpisodes({ limit: 2 * list.limit });
};
byId("newer").onclick = () => {
  showRows(list.waiting);
  byId("rows").firstChild?.focus({ preventScroll: true });
};
byId("close").onclick = () => go({ open: "" });
byId("group").onclose = () => byId("group").open || go({ open: "" });
followRuns();
