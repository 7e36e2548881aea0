// The address holds all that the reader has chosen, after its #, and the page is drawn from it.

const address = () => new URLSearchParams(location.hash.slice(1));
const chosen = (name) => address().get(name) ?? "";
const isShown = (run) => !address().getAll("hide").includes(run.name);

// An empty value removes its name.
function go(changes, { replace = false } = {}) {
  const next = address();
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat()) if (value !== "") next.append(name, value);
  }
  next.sort();
  if (String(next) !== String(address())) history[replace ? "replaceState" : "pushState"](null, "", `#${next}`);
  draw();
}

// A button or a row with this attribute goes there, so that it needs no handler of its own.
const goingTo = (changes) => ({ "data-go": JSON.stringify(changes) });

function follow(target) {
  const changes = JSON.parse(target.dataset.go);
  go(changes, { replace: Boolean(changes.open && chosen("open")) }); // so that Back leaves a group
  if (changes.run && !changes.open) revealEpisodes();
}

// Fields show the address's values, and typing in one makes a single entry in the history.
function bindFields(form, more = () => ({})) {
  let edited = null;
  form.addEventListener("input", ({ target }) => {
    const value = target.type === "checkbox" ? (target.checked ? "1" : "") : target.value;
    const isBlank = target.type === "range" && value === "0";
    go({ ...more(), [target.name]: isBlank ? "" : value }, { replace: edited === target });
    edited = target.matches("select, [type=checkbox]") ? null : target;
  });
  for (const kind of ["focusout", "popstate"]) addEventListener(kind, () => (edited = null));
  form.addEventListener("submit", (event) => event.preventDefault());
}

function fillFields(form, given = {}) {
  for (const field of form.querySelectorAll("[name]")) {
    const value = given[field.name] ?? chosen(field.name);
    if (field.type === "checkbox") field.checked = Boolean(value);
    else if (field.type === "range") field.value = value || 0;
    else if (field.value !== value) field.value = value;
  }
}
