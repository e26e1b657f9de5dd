// What is chosen, and the small helpers that every view shares. Dump text reaches the page as text nodes only.
const DATA = JSON.parse(document.getElementById("data").textContent);
const state = { side: null, step: 0, from: 0, to: 1, chosen: new Set(), finding: null, label: "", live: new Map() };
const byId = (id) => document.getElementById(id);
const views = [];

function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== ""));
  return node;
}

function formatBytes(size) {
  const magnitude = Math.abs(size);
  if (magnitude < 1024) return `${Math.round(size)} B`;
  const [unit, name] = magnitude < 2 ** 20 ? [2 ** 10, "KiB"] : magnitude < 10 * 2 ** 30 ? [2 ** 20, "MiB"] : [2 ** 30, "GiB"];
  const digits = magnitude < 10 * unit || name === "GiB" ? 1 : 0;
  return `${(size / unit).toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })} ${name}`;
}

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const text = (index) => state.side.strings[index];
const sourceOf = (index) => (index === null ? null : state.side.sources[index]);
const colorOf = (buffer) => (buffer.finding === null ? DATA.kind_colors[buffer.kind] : state.side.findings[buffer.finding].color);
const STRIPES = "repeating-linear-gradient(135deg, #ffffff70 0 2px, transparent 2px 7px)";

function redraw() {
  if (state.side.timeline) views.forEach((view) => view());
  drawChoice();
}

function goTo(step) {
  const last = state.side.timeline.live.length - 1;
  state.step = Math.max(0, Math.min(last, step));
  if (state.step < state.from || state.step >= state.to) {
    const width = state.to - state.from;
    state.from = Math.max(0, Math.min(last + 1 - width, state.step - (width >> 1)));
    state.to = state.from + width;
  }
  state.live = new Map();
  for (const buffer of state.side.buffers) {
    const span = buffer.spans.find(([first, end]) => first <= state.step && state.step <= end);
    if (span) state.live.set(buffer, span[2]);
  }
}

// Choosing the same thing again clears the choice.
function choose(buffers, label, finding = null) {
  const isAgain = label === state.label && buffers.every((buffer) => state.chosen.has(buffer));
  Object.assign(state, isAgain ? { chosen: new Set(), label: "", finding: null } : { chosen: new Set(buffers), label, finding });
  const owners = new Set([...state.chosen].map((buffer) => buffer.finding));
  if (state.finding === null && owners.size === 1) [state.finding] = owners;
  redraw();
  for (const box of document.querySelectorAll(".scroll")) {
    const first = box.querySelector(".chosen");
    if (first && (first.offsetTop < box.scrollTop || first.offsetTop > box.scrollTop + box.clientHeight)) box.scrollTop = first.offsetTop - 80;
  }
}

function chooseFinding(position) {
  if (!state.side.timeline) return;
  goTo(state.side.timeline.peak_step);
  choose(state.side.buffers.filter((buffer) => buffer.finding === position), `finding ${position + 1}`, position);
}

function showTip(event, words) {
  const tip = Object.assign(byId("tip"), { hidden: !words, textContent: words || "" });
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${event.clientY + 16}px`;
}
