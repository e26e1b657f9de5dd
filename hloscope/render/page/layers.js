// The layer tree. Its order is that of the peak, so rows stay in place while the step moves.
const WRAPPER_SHARE = 0.6; // of its parent; such a layer starts open, since it is the model itself
const BY_NUMBER = new Intl.Collator("en", { numeric: true });

// Call this at the peak.
function layerNode(name, buffers, path) {
  const groups = groupBy(buffers, (buffer) => state.side.paths[buffer.layer][path.length]), own = groups.get(undefined);
  groups.delete(undefined);
  const node = { name, buffers, label: `layer ${path.join("/")}`, key: JSON.stringify(path), bytes: liveBytes(buffers) };
  node.children = [...groups].map(([child, inside]) => layerNode(child, inside, [...path, child]));
  for (const child of node.children) child.isOpen = child.bytes > WRAPPER_SHARE * node.bytes;
  if (own && node.children.length) {
    const [title, label] = path.length ? ["(its own)", `${node.label} itself`] : ["(in no layer)", "what is in no layer"];
    node.children.push({ name: title, buffers: own, label, key: `${node.key} own`, bytes: liveBytes(own), children: [] });
  }
  node.children.sort((a, b) => b.bytes - a.bytes || BY_NUMBER.compare(a.name, b.name));
  return node;
}

function setOpen(node, isOpen) {
  node.isOpen = isOpen;
  drawLayers();
}

function layerRow(node, level, parent) {
  const whole = state.side.timeline.live[state.step] || 1, size = liveBytes(node.buffers), canOpen = node.children.length > 0;
  const byBand = groupBy(node.buffers.filter((buffer) => state.live.has(buffer)), bandOf);
  const parts = state.side.bands[state.colorBy].filter((band) => byBand.has(band)).map((band) =>
    make("i", { style: { width: `${(100 * liveBytes(byBand.get(band))) / state.side.layerScale}%`, background: band.color } }));
  const twist = make("span", { className: "twist", attributes: { "aria-hidden": true } }, canOpen && (node.isOpen ? "▼" : "▶\ufe0e"));
  const isChosen = state.label === node.label;
  const [, stem, number] = node.name.match(/^(.*?)(\d*\W?)$/s); // only the stem is shortened, since the number tells like layers apart
  const row = make("div", {
    className: isChosen ? "layer chosen" : "layer",
    title: node.label,
    data: { key: node.key },
    attributes: { role: "treeitem", "aria-level": level + 1, "aria-selected": isChosen, "aria-expanded": canOpen ? Boolean(node.isOpen) : null },
  },
  make("span", { className: "name", style: { paddingLeft: `${level * 14}px` } }, twist, make("span", { className: "stem" }, stem), number),
  make("b", { className: "number" }, formatBytes(size)),
  make("span", { className: "number muted" }, `${Math.round((100 * size) / whole)}%`),
  make("span", { className: "bar" }, ...parts));
  row.onclick = (event) => (canOpen && event.target === twist ? setOpen(node, !node.isOpen) : toggle(node.buffers, node.label));
  row.onkeydown = (event) => {
    if (event.altKey || event.metaKey || !["ArrowLeft", "ArrowRight"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "ArrowLeft" && !(canOpen && node.isOpen)) parent?.focus();
    else setOpen(node, event.key === "ArrowRight");
  };
  return [row, ...(node.isOpen ? node.children.flatMap((child) => layerRow(child, level + 1, row)) : [])];
}

function drawLayers() {
  const { children } = state.side.layers;
  byId("layer-section").hidden = !children.length;
  state.side.layerScale = Math.max(1, ...children.map((child) => liveBytes(child.buffers)));
  refill(byId("layers"), children.flatMap((child) => layerRow(child, 0, null)));
}

views.push(drawLayers);
