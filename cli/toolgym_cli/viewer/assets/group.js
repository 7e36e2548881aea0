// One group's episodes, side by side.

const shownImages = new Map(); // a group's members often hold the same ones

function imageBox(name, role) {
  const box = element("div", { className: "image" }, "Loading an image.");
  if (!shownImages.has(name)) shownImages.set(name, readResource(`images/${name}`));
  shownImages.get(name).then(
    ({ url, size }) => {
      const alt = `An image from the ${role}, ${size.join(" × ")} pixels`;
      const image = element("img", { src: url, alt, title: `${alt}: ${name}` });
      const onclick = () => box.classList.toggle("whole");
      box.replaceChildren(element("button", { onclick }, image));
    },
    (error) => box.replaceChildren(element("p", { className: "warning" }, `Left out: ${error.message}`)),
  );
  return box;
}

function messageBox(message) {
  const partBox = ({ text, image }) => (image ? imageBox(image, message.role) : text && element("pre", {}, text));
  const box = element(
    "div",
    { className: "message" },
    element("div", { className: "role" }, message.role),
    (message.parts ?? [message]).map(partBox),
    message.calls.map((call) => element("pre", { className: "call" }, call)),
  );
  box.dataset.role = message.role;
  return box;
}

function branchBox([prompt, ...pieces], trained) {
  const piece = (text, place) =>
    place % 2
      ? element("span", { className: "context" }, text)
      : element("mark", { className: trained ? "trained" : "" }, text);
  const summary = `Exact tokens, with the ${trained ? "trained" : "sampled"} ones marked`;
  return element(
    "div",
    { className: "branch" },
    element("details", {}, element("summary", {}, summary), element("pre", { className: "context" }, prompt)),
    element("pre", {}, pieces.map(piece)),
  );
}

function memberColumn(episode, branches, shared, isChosen) {
  const parts = Object.entries(episode.parts).map(([name, score]) => `${name} ${rounded(score)}`);
  const turns = episode.rewards.length > 1 && `by turn ${episode.rewards.map(rounded).join(" ")}`;
  const facts = [episode.seat, episode.stop, episode.trained ? "trained" : "not trained", turns, ...parts];
  return element(
    "article",
    { className: isChosen ? "chosen" : "" },
    element("h3", {}, `Reward ${rounded(episode.reward)}`),
    element("small", {}, facts.filter(Boolean).join(" · ")),
    episode.reason && element("p", { className: "reason" }, episode.reason),
    episode.messages.slice(shared).map(messageBox),
    branches.map((branch) => branchBox(branch, episode.trained)),
  );
}

async function showGroup(run, file, line) {
  try {
    const episodes = await readEpisodes(run, file);
    let fault;
    const tokens = await readResource(`tokens/${run.number}/${file.name}`).catch((error) => {
      fault = element("p", { className: "warning" }, `Tokens are left out: ${error.message}`);
    });
    shownImages.clear();
    const chosen = episodes[line];
    const lines = [...episodes.keys()].filter((each) =>
      ["task", "group", "index"].every((key) => episodes[each][key] === chosen[key]),
    );
    const openingOf = (each) => episodes[each].messages.slice(0, episodes[each].opening);
    const openings = new Set(lines.map((each) => JSON.stringify(openingOf(each))));
    const opening = openings.size === 1 ? openingOf(line).map(messageBox) : [];
    const earlier = opening.slice(0, -1);
    byId("group-title").textContent = `${run.name}, ${placeOf(file)}, task ${taskOf(chosen)}`;
    const columns = lines.map((each) => memberColumn(episodes[each], tokens?.[each] ?? [], opening.length, each === line));
    byId("group-body").replaceChildren(
      element(
        "div",
        {},
        fault,
        earlier.length > 0 && element("details", {}, element("summary", {}, "The start of the prompt"), earlier),
        opening.slice(-1),
      ),
      element("div", { className: "members" }, columns),
    );
    byId("group").showModal();
    columns[lines.indexOf(line)].firstChild.scrollIntoView({ block: "nearest", inline: "center" });
  } catch (error) {
    showTrouble(error);
  }
}
