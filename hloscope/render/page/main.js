// The answer at the top of the page, and start-up.
const swatch = (background, label) => {
  const mark = make("i");
  mark.style.background = background;
  return make("span", {}, mark, label);
};
const tableRows = (rows) => rows.map((cells) => make("tr", {}, ...cells.map((cell, at) => make("td", { className: at ? "" : "number" }, cell))));

function findingCard(finding, position) {
  const card = make("article", { className: "finding panel", tabIndex: 0, onclick: () => chooseFinding(position) },
    make("h3", {}, `${position + 1}. ${finding.title} `, make("span", { className: "muted" }, finding.cause)),
    make("p", {}, make("b", {}, finding.figures)),
    ...finding.places.map(([where, code]) => make("p", { className: "mono" }, make("span", { className: "where" }, where), ` ${code}`)),
    make("p", {}, finding.summary),
    make("p", { className: "remedy" }, make("b", {}, "Remedy: "), finding.remedy, make("span", { className: "muted" }, ` See ${finding.docs}`)));
  card.onkeydown = (event) => event.key === "Enter" && chooseFinding(position);
  card.style.setProperty("--color", finding.color);
  return card;
}

function drawChoice() {
  [...byId("findings").children].forEach((card, position) => card.classList.toggle("chosen", position === state.finding));
  Object.assign(byId("clear"), { hidden: !state.label, textContent: `✕ ${state.label.slice(0, 40)}` });
}

function showSide(side) {
  Object.assign(state, { side, chosen: new Set(), finding: null, label: "" });
  for (const id of ["module", "headline", "caveat"]) byId(id).textContent = side[id];
  byId("bars").replaceChildren(...side.bars.flatMap((bar) => [bar.label, make("b", {}, bar.figure),
    make("div", { className: "bar" }, ...bar.parts.map(([size, color]) => {
      const part = make("span");
      Object.assign(part.style, { width: `${(100 * size) / side.top_bytes}%`, background: color });
      return part;
    })), make("span", { className: "muted" }, bar.note)].map((cell) => (typeof cell === "string" ? make("span", {}, cell) : cell))));
  byId("findings").replaceChildren(...side.findings.map(findingCard));
  if (!side.findings.length) byId("findings").append(make("p", { className: "healthy" }, side.remainder));
  byId("notes").replaceChildren(...side.notes.map((note) => make("li", {}, note)));
  byId("views").hidden = !side.timeline;
  byId("alone").hidden = !side.largest.length;
  byId("largest").replaceChildren(...tableRows(side.largest));
  [...byId("sides").children].forEach((button, at) => button.setAttribute("aria-pressed", DATA.sides[at] === side));
  if (side.timeline) {
    byId("legend").replaceChildren(...side.legend.map(([color, label, isStriped]) => swatch(isStriped ? `${STRIPES}, ${color}` : color, label)));
    Object.assign(state, { from: 0, to: side.timeline.live.length });
    goTo(side.timeline.peak_step);
    loadDiagram();
  }
  redraw();
}

for (const side of DATA.sides) side.buffers = side.buffers.map((row) => Object.fromEntries(DATA.buffer_fields.map((field, at) => [field, row[at]])));
if (DATA.diff) {
  byId("diff").hidden = false;
  byId("diff-headline").textContent = DATA.diff.headline;
  byId("changes").replaceChildren(...tableRows(DATA.diff.changes));
  byId("both-legend").append(swatch(`${STRIPES}, ${DATA.diff.colors[0]}`, "A"), swatch(DATA.diff.colors[1], "B"), "dashed: allocated");
  byId("sides").append(...DATA.sides.map((side, at) => make("button", { onclick: () => showSide(side) }, `Explore ${"AB"[at]}: ${formatBytes(side.allocated_bytes)}`)));
  views.push(drawBoth);
}
byId("to-peak").onclick = () => {
  goTo(state.side.timeline.peak_step);
  redraw();
};
byId("clear").onclick = () => choose([], state.label);
addEventListener("keydown", (event) => {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!state.side.timeline || event.altKey || event.metaKey || event.target.matches("#search, select")) return;
  if (event.key === "Escape") choose([], state.label);
  if (!direction) return;
  event.preventDefault();
  goTo(state.step + direction * (event.shiftKey ? 10 : 1));
  redraw();
});
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
showSide(DATA.sides[0]);
