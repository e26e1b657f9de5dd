// The Graphviz diagram, with pan and zoom.
const camera = { x: 0, y: 0, scale: 1 };
const frame = byId("diagram");
let dragged = 0;

function moveCamera(change) {
  Object.assign(camera, change);
  frame.querySelector("svg")?.style.setProperty("transform", `translate(${camera.x}px, ${camera.y}px) scale(${camera.scale})`);
}

function zoom(factor, x = frame.clientWidth / 2, y = frame.clientHeight / 2) {
  moveCamera({ x: x - (x - camera.x) * factor, y: y - (y - camera.y) * factor, scale: camera.scale * factor });
}

function loadDiagram() {
  const { svg, problem } = state.side.diagram;
  if (!svg) return frame.replaceChildren(make("p", {}, problem));
  const drawing = new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
  drawing.querySelectorAll("title").forEach((title) => title.remove());
  frame.replaceChildren(drawing);
  moveCamera({ x: 0, y: 0, scale: 1 });
}

const buffersIn = (node) => (state.side.diagram.boxes[node?.id] || []).map((index) => state.side.buffers[index]);

frame.onpointerdown = () => (dragged = 0);
frame.onpointermove = (event) => {
  if (!event.buttons) return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  moveCamera({ x: camera.x + event.movementX, y: camera.y + event.movementY });
};
frame.onclick = (event) => {
  const buffers = buffersIn(event.target.closest(".node")), culprit = event.target.closest("[id^=finding-]");
  if (dragged > 4) return;
  if (buffers.length) {
    goTo(state.side.timeline.peak_step);
    choose(buffers, buffers.length > 1 ? `${buffers.length} × ${text(buffers[0].shape)}` : buffers[0].name);
  } else if (culprit) chooseFinding(Number(culprit.id.slice("finding-".length)));
};
frame.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const { left, top } = frame.getBoundingClientRect();
  zoom(Math.exp(-event.deltaY / 300), event.clientX - left, event.clientY - top);
}, { passive: false });
byId("zoom-in").onclick = () => zoom(1.4);
byId("zoom-out").onclick = () => zoom(1 / 1.4);
byId("zoom-fit").onclick = () => moveCamera({ x: 0, y: 0, scale: 1 });
views.push(() => {
  for (const node of frame.querySelectorAll(".node")) node.classList.toggle("chosen", buffersIn(node).some((buffer) => state.chosen.has(buffer)));
});
