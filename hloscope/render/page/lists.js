// The flame graph, the source, and the status bar.
const MIN_FLAME_SHARE = 0.002; // about two pixels
const MIN_LABELLED_WIDTH = 24; // pixels; a narrower box has no room for one letter
const MAX_FLAME_DEPTH = 14; // deeper scopes would fill the screen
const MOST_SIBLINGS = 24; // more numbered layers than this would be slivers, so they go together
const MOST_INDENT = 12; // letters
const FLAME_ROW = 23; // pixels

function flameChildren(buffers, nameOf) {
  const isCrowded = new Set(buffers.map(nameOf)).size > MOST_SIBLINGS;
  const groups = groupBy(buffers, (buffer) => (isCrowded ? nameOf(buffer)?.replace(/_\d+$/, "_*") : nameOf(buffer)));
  groups.delete(undefined);
  return [...groups].map(([name, group]) => [name, group, liveBytes(group)]).sort((a, b) => b[2] - a[2]);
}

function drawFlame() {
  const by = byId("flame-by").value, whole = state.side.timeline.live[state.step] || 1, boxes = [];
  let deepest = 0;
  const place = (buffers, size, path, left) => {
    const label = path.at(-1) ?? "all", words = `${label}  ${formatBytes(size)}`, depth = path.length, { color } = bandOf(buffers[0]);
    const background = buffers.every((buffer) => bandOf(buffer).color === color) ? `linear-gradient(#fff6, #fff6), ${color}` : "#cfd8e3";
    const box = make("div", {
      className: buffers.some((buffer) => state.chosen.has(buffer)) ? "chosen" : state.chosen.size ? "faded" : "",
      title: words,
      data: { key: JSON.stringify(path) },
      attributes: { role: "button" },
      style: { left: `${(100 * left) / whole}%`, width: `${(100 * size) / whole}%`, top: `${depth * FLAME_ROW}px`, background },
      onclick: () => toggle(buffers, label),
    }, words);
    if ((size / whole) * innerWidth < MIN_LABELLED_WIDTH) box.style.padding = box.style.fontSize = 0;
    boxes.push(box);
    deepest = Math.max(deepest, depth);
    for (const [name, group, bytes] of flameChildren(buffers, (buffer) => state.side.paths[buffer[by]][depth])) {
      if (bytes / whole > MIN_FLAME_SHARE && depth < MAX_FLAME_DEPTH) place(group, bytes, [...path, name], left);
      left += bytes;
    }
  };
  const live = [...state.live.keys()];
  if (live.length) place(live, liveBytes(live), [], 0);
  refill(byId("flame"), boxes);
  byId("flame").style.height = `${(deepest + 1) * FLAME_ROW}px`;
}

function drawSource() {
  const { files, why_no_source } = state.side;
  const live = groupBy(state.live.keys(), (buffer) => buffer.source);
  const chosen = new Set([...state.chosen].filter((buffer) => state.live.has(buffer) || state.chosen.size === 1).map((buffer) => buffer.source));
  const line = ([number, code, source], at, lines) => {
    const isNamed = source !== null, isLead = isNamed && source === state.line;
    const marks = ["line", isLead && "lead", (isLead || (isNamed && chosen.has(source))) && "chosen", at && lines[at - 1][0] < number - 1 && "after-gap"];
    const control = isNamed ? { data: { key: source }, attributes: { role: "button" }, onclick: () => getSelection().isCollapsed && chooseLine(source) } : {};
    const hang = Math.min(code.search(/\S|$/), MOST_INDENT) + 2; // a line that wraps goes on under its own start
    const size = isNamed && live.has(source) && formatBytes(liveBytes(live.get(source)));
    return make("div", { className: marks.filter(Boolean).join(" "), ...control }, make("b", {}, size), make("i", {}, `${number}`),
      make("span", { style: { paddingLeft: `${hang}ch`, textIndent: `${-hang}ch` } }, code));
  };
  refill(byId("source"), [make("p", { className: "muted" }, ...prose(why_no_source)), ...files.flatMap((file) => [make("h3", {}, file.name), ...file.lines.map(line)])]);
}

// The line that was asked for, or else the one that holds most of these buffers.
function revealLine(buffers) {
  const made = groupBy(buffers, (buffer) => buffer.source), box = byId("source");
  const weight = (line) => (line.matches(".lead") ? Infinity : liveBytes(made.get(Number(line.dataset.key)) || []));
  const [line] = itemsOf(box).sort((a, b) => weight(b) - weight(a));
  if (line && weight(line)) reveal(box, line);
}

function describeChoice() {
  const buffers = [...state.chosen], [first] = buffers, live = buffers.filter((buffer) => state.live.has(buffer));
  if (!buffers.length) return [state.hint || "It has no buffers of its own, so none is marked."];
  const unmapped = buffers.every((buffer) => buffer.offset === null) ? " Only temporaries are in the buffer map." : "";
  if (state.label !== first.name) {
    return [`${formatBytes(liveBytes(live))} live at this step, in ${live.length < buffers.length ? `${WHOLE.format(live.length)} of its ` : ""}${counted(buffers.length, "buffer")}.${unmapped} ${state.hint}`];
  }
  const layer = layerOf(first) && `, in ${layerOf(first)}`;
  return [`${formatBytes(first.bytes)}, ${text(first.shape)}, ${first.kind} (${text(first.role)})${layer}. Lives from step ${first.start} to ${first.end}.${unmapped}`];
}

function drawStatus() {
  const { timeline } = state.side, { step } = state, peak = step === timeline.peak_step ? " (the peak)" : "";
  const op = [timeline.names[step], text(timeline.ops[step])].filter(Boolean).join(" · ");
  const side = DATA.sides.length > 1 ? ["A (before). ", "B (after). "][DATA.sides.indexOf(state.side)] : "";
  byId("step").replaceChildren(make("b", {}, `${side}Step ${step}${peak}: ${formatBytes(timeline.live[step])} live`), " ",
    make("span", { title: op }, op), " ", sourceOf(timeline.sources[step])?.short || "");
  byId("details").className = state.label ? "" : "muted";
  byId("details").replaceChildren(...(state.label ? [make("b", {}, `${tail(state.label, 60)}: `), ...describeChoice()]
    : ["Choose a finding, a role, a layer, a line or a buffer. It is then marked in every view."]));
  byId("clear").setAttribute("aria-disabled", !state.label && !state.group);
}

byId("flame-by").onchange = drawFlame;
views.push(drawFlame, drawSource, drawStatus);
