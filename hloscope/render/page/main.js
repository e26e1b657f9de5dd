// Links the answer to the views, and starts the page.
function unpack(side) {
  for (const bands of Object.values(side.bands)) {
    bands.forEach((band, at) => {
      let held = 0;
      band.ceiling = band.changes.map((change, step) => (held += change) + (at ? bands[at - 1].ceiling[step] : 0));
    });
  }
  side.buffers = side.buffers.map((row, index) => {
    const buffer = { index };
    DATA.buffer_fields.forEach((field, at) => (buffer[field] = row[at]));
    buffer.bands = {
      cause: side.bands.cause.find((band) => band.finding === buffer.finding) || side.bands.cause.find((band) => band.kind === buffer.kind),
      role: side.bands.role.find((band) => band.role === side.strings[buffer.role]),
    };
    for (const by of ["cause", "role"]) buffer.bands[by] ||= { color: DATA.kind_colors[buffer.kind] }; // it never holds bytes of its own
    return buffer;
  });
}

function chooseBand(band, how = toggle) {
  if (isStriped(band)) chooseFinding(band.finding, how);
  else how(state.side.buffers.filter((buffer) => bandOf(buffer) === band), band.label);
}

function colorBy(by) {
  state.colorBy = byId("color-by").value = by;
  byId("bands").replaceChildren(...[...state.side.bands[by]].reverse().map((band) => {
    const label = isStriped(band) ? `finding ${band.finding + 1}` : band.label;
    return make("button", { data: { label }, onclick: () => chooseBand(band) }, swatch(band.color, isStriped(band)), band.label);
  }));
}

function drawChoice() {
  for (const card of byId("findings").children) card.classList.toggle("chosen", Number(card.dataset.finding) === state.finding);
  for (const button of byId("bands").children) button.setAttribute("aria-pressed", button.dataset.label === state.label);
}

function showSide(position) {
  const side = DATA.sides[position], answers = document.querySelectorAll("template");
  Object.assign(state, NO_CHOICE, { side, group: null, from: 0, to: side.timeline.live.length });
  if (answers.length) byId("answer").replaceChildren(answers[position].content.cloneNode(true));
  document.querySelectorAll("#sides button").forEach((button, at) => button.setAttribute("aria-pressed", at === position));
  byId("legend").replaceChildren(...side.legend.map(([color, label]) => make("span", {}, swatch(color), label)));
  byId("eager").hidden = !side.eager;
  goTo(side.timeline.peak_step);
  side.layers ||= layerNode("", side.buffers, []);
  colorBy(side.bands.cause.some(isStriped) ? "cause" : "role");
  loadDiagram();
  redraw();
  revealLine(state.live.keys());
}

function showViews() {
  byId("search").value = ""; // it would hide the buffers that were asked for
  drawTable();
  byId("views").scrollIntoView();
  byId("timeline").focus({ preventScroll: true });
}

// Goes to a step at which the line holds memory. A finding's line that holds none at its step stands for the finding.
function followLine(line, card) {
  const position = card && Number(card.dataset.finding), made = state.side.buffers.filter((buffer) => buffer.source === line);
  if (card) goTo(state.side.findings[position].step);
  if (!liveBytes(made)) {
    if (card) return chooseFinding(position, (buffers, label, extras) => choose(buffers, label, { ...extras, line }));
    const [largest] = made.flatMap((buffer) => buffer.spans).sort((a, b) => b[2] - a[2]);
    if (largest) goTo(largest[0]);
  }
  chooseLine(line, choose);
}

// Opens the quoted code at the line, and narrows the table to the buffers that it makes.
function openLine(link) {
  if (link.dataset.side) showSide(Number(link.dataset.side));
  const line = state.side.sources.findIndex((source) => source.full === link.dataset.line);
  byId("search").value = "";
  if (line >= 0) followLine(line, link.closest("[data-finding]"));
  byId("source-section").scrollIntoView({ block: "nearest" });
  const quoted = byId("source").querySelector(".lead") || itemsOf(byId("buffers"))[0];
  quoted?.focus();
}

function openRole(link) {
  colorBy("role");
  goTo(state.side.timeline.peak_step);
  chooseBand(state.side.bands.role.find((band) => band.role === link.dataset.role), choose);
  showViews();
}

addEventListener("click", (event) => {
  const link = event.target.closest("a[data-line], a[data-role]"), card = event.target.closest("[data-finding]");
  if (link) {
    event.preventDefault(); // in a notebook's frame, an anchor would load the notebook
    (link.dataset.line ? openLine : openRole)(link);
  } else if (card && event.target.matches(".show")) {
    chooseFinding(Number(card.dataset.finding), choose);
    showViews();
  } else if (card && !event.target.closest("details") && getSelection().isCollapsed) chooseFinding(Number(card.dataset.finding));
});

addEventListener("keydown", (event) => {
  if (event.defaultPrevented) return; // a list has used the key
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("#search, select")) return;
  const how = { "+": "in", "=": "in", "-": "out", 0: "all" }[event.key], direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.key === "Escape") clearChoice();
  else if (how && !event.target.closest("#diagram")) zoom(how);
  else if (direction && !event.target.closest(".scroll, #diagram, pre")) { // those scroll sideways
    event.preventDefault();
    goTo(state.step + direction * (event.shiftKey ? 10 : 1));
    redraw();
  }
});

byId("to-peak").onclick = () => {
  goTo(state.side.timeline.peak_step);
  redraw();
};
byId("color-by").onchange = (event) => {
  colorBy(event.target.value);
  redraw();
};
byId("clear").onclick = clearChoice;
document.querySelectorAll("#sides button").forEach((button, at) => (button.onclick = () => showSide(at)));
let drawnWidth = innerWidth; // a phone changes its height whenever it scrolls
addEventListener("resize", () => {
  if (innerWidth !== drawnWidth) redraw();
  drawnWidth = innerWidth;
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
views.push(drawChoice, ...(byId("both") ? [drawBoth] : []));
DATA.sides.forEach(unpack);
showSide(0);
