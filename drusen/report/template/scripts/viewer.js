// The picture and its overlays. Overlays are in the image's own pixel coordinates.

const MAX_ZOOM = 40;
const GRID_RADII_UM = [500, 1500, 3000];
const RENDERINGS = { colour: "Colour", enhanced: "Enhanced", "red-free": "Red-free" };
const overlay = getElement("overlay");

const viewer = {
  view: null, // {box, picture, outlines}, and {new, regressed} for a comparison.
  picture: null,
  row: null, // Its landmarks are drawn.
  zoom: 1,
  centre: { x: 0, y: 0 },
};
// An asynchronous load is discarded if this has changed since it began.
let viewGeneration = 0;

/** Screen pixels per image pixel. */
function getScale(zoom = viewer.zoom) {
  const [, , width, height] = viewer.view.box;
  return zoom * Math.min(overlay.clientWidth / width, overlay.clientHeight / height);
}

function getVisibleBox() {
  const width = overlay.clientWidth / getScale();
  const height = overlay.clientHeight / getScale();
  return [viewer.centre.x - width / 2, viewer.centre.y - height / 2, width, height];
}

function toImagePoint({ clientX, clientY }) {
  const [left, top] = getVisibleBox();
  const bounds = overlay.getBoundingClientRect();
  return { x: left + (clientX - bounds.left) / getScale(), y: top + (clientY - bounds.top) / getScale() };
}

/** Set the zoom and centre, limited so that the picture stays in the frame. */
function setCamera(zoom, centre) {
  if (!viewer.view) return;
  const [left, top, width, height] = viewer.view.box;
  viewer.zoom = clamp(zoom, 1, MAX_ZOOM);
  const limitAxis = (value, start, size) => {
    const margin = size / 2 / viewer.zoom;
    return clamp(value, start + margin, start + size - margin);
  };
  viewer.centre = { x: limitAxis(centre.x, left, width), y: limitAxis(centre.y, top, height) };
  renderCamera();
}

/** Multiply the zoom by `factor`, keeping the image point `anchor` still. */
function zoomBy(factor, anchor = viewer.centre) {
  const ratio = viewer.zoom / clamp(viewer.zoom * factor, 1, MAX_ZOOM);
  const { x, y } = viewer.centre;
  setCamera(viewer.zoom / ratio, { x: anchor.x + (x - anchor.x) * ratio, y: anchor.y + (y - anchor.y) * ratio });
}

function zoomToGrid() {
  const fovea = viewer.row?.getPoint("fovea");
  const pixelSize = viewer.row?.getPixelSize();
  if (!viewer.view || !fovea || !pixelSize) return;
  const diameterPx = (2.1 * GRID_RADII_UM.at(-1)) / Math.min(pixelSize.x, pixelSize.y);
  setCamera(Math.min(overlay.clientWidth, overlay.clientHeight) / diameterPx / getScale(1), fovea);
}

const filteredPictures = new WeakMap();

/** `picture` under the selected rendering. The filter runs once, not at each pan or zoom. */
function getRenderedPicture(picture) {
  if (state.rendering === "colour" || !(state.rendering in RENDERINGS)) return picture;
  if (filteredPictures.get(picture)?.rendering !== state.rendering) {
    const canvas = Object.assign(document.createElement("canvas"), { width: picture.width, height: picture.height });
    getElement(state.rendering).querySelector("feGaussianBlur").setAttribute("stdDeviation", picture.width / 30);
    const context = canvas.getContext("2d");
    context.filter = `url(#${state.rendering})`;
    context.drawImage(picture, 0, 0);
    filteredPictures.set(picture, { rendering: state.rendering, canvas });
  }
  return filteredPictures.get(picture).canvas;
}

function renderPicture() {
  const canvas = getElement("picture");
  // Setting the size also clears the canvas.
  canvas.width = Math.round(overlay.clientWidth * devicePixelRatio);
  canvas.height = Math.round(overlay.clientHeight * devicePixelRatio);
  if (!viewer.view || !viewer.picture || !canvas.width) return;
  const [left, top] = getVisibleBox();
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "medium";
  context.scale(getScale() * devicePixelRatio, getScale() * devicePixelRatio);
  context.translate(-left, -top);
  context.drawImage(getRenderedPicture(viewer.picture), ...viewer.view.box);
}

function renderCamera() {
  renderPicture();
  if (viewer.view && overlay.clientWidth) overlay.setAttribute("viewBox", getVisibleBox().join(" "));
  overlay.classList.toggle("is-zoomed", viewer.zoom > 1);
  renderLandmarks();
  publish("camera");
}

function renderLandmarks(row = viewer.row) {
  const grid = getElement("grid");
  grid.replaceChildren();
  getElement("landmarks").replaceChildren();
  if (!viewer.view || !overlay.clientWidth) return;
  const radius = 7 / getScale();
  for (const name of ["fovea", "disc"]) {
    const point = row.getPoint(name);
    if (!point) continue;
    const d = `M${point.x - radius} ${point.y}h${2 * radius}M${point.x} ${point.y - radius}v${2 * radius}`;
    appendElement(getElement("landmarks"), "path", { class: "halo", d });
    appendElement(getElement("landmarks"), "path", { id: name, d });
  }
  const fovea = row.getPoint("fovea");
  const pixelSize = row.getPixelSize();
  if (!fovea || !pixelSize) return;
  // The grid is drawn in micrometres, so non-square pixels make it an ellipse.
  grid.setAttribute("transform", `translate(${fovea.x} ${fovea.y}) scale(${1 / pixelSize.x} ${1 / pixelSize.y})`);
  for (const r of GRID_RADII_UM) appendElement(grid, "circle", { r });
  for (const angle of [45, 135, 225, 315]) {
    appendElement(grid, "path", { d: `M${GRID_RADII_UM[0]} 0H${GRID_RADII_UM.at(-1)}`, transform: `rotate(${angle})` });
  }
}

function renderOverlays() {
  for (const name of ["outlines", "new", "regressed"]) getElement(name).setAttribute("d", viewer.view?.[name] ?? "");
  renderLandmarks();
}

function renderLayers() {
  for (const id of ["segmentation", "change"]) getElement(id).style.display = state.outlines === "on" ? "" : "none";
  for (const id of ["grid", "landmarks"]) getElement(id).style.display = state.grid === "on" ? "" : "none";
}

/** The view, picture and row to display for `entry`. */
async function loadScene(entry) {
  const view = await source.loadView(entry);
  if (getComparedPair()) return loadComparison(getComparedPair());
  return { view, picture: await loadPicture(view.picture), row: entry };
}

async function showSelectedEntry() {
  const generation = ++viewGeneration;
  const entry = getSelectedEntry();
  Object.assign(viewer, { view: null, picture: null, row: entry });
  getElement("notice").textContent = entry ? "" : "No image matches.";
  getElement("frame").setAttribute("aria-busy", true);
  renderPicture();
  renderOverlays();
  publish("view");
  const scene = entry && (await loadScene(entry).catch((error) => error));
  if (generation !== viewGeneration) return;
  if (scene instanceof Error) getElement("notice").textContent = scene.message;
  else Object.assign(viewer, scene);
  setCamera(1, viewer.centre);
  renderOverlays();
  getElement("frame").setAttribute("aria-busy", false);
  publish("view");
}

function createDisplayControls() {
  const group = "Display";
  Object.entries(RENDERINGS).forEach(([rendering, label], index) => {
    const command = { group, keys: [String(index + 1)], title: `${label} view`, run: () => setState({ rendering }) };
    const button = appendStateButton(getElement("renderings"), label, "rendering", rendering, command);
    if (index && !("filter" in CanvasRenderingContext2D.prototype)) {
      Object.assign(button, { disabled: true, title: "This browser has no canvas filters" });
    }
  });
  for (const [layer, label] of [["outlines", "Outlines"], ["grid", "Grid"]]) {
    const command = { group, keys: [layer[0]], title: `Show or hide the ${layer}`, run: () => toggleState(layer) };
    appendStateButton(getElement("layers"), label, layer, "on", command);
  }
  for (const [label, keys, title, run] of [
    ["−", ["-"], "Zoom out", () => zoomBy(1 / 1.5)],
    ["+", ["+", "="], "Zoom in", () => zoomBy(1.5)],
    ["Macula", ["9"], "Zoom to the grid", zoomToGrid],
    ["Fit", ["0"], "Fit the image", () => setCamera(1, viewer.centre)],
  ]) {
    appendCommandButton(getElement("zoom"), label, addCommand({ group, keys, title, run, isRepeatable: true }), { "aria-label": title });
  }
}

createDisplayControls();
new ResizeObserver(renderCamera).observe(getElement("frame"));
subscribe(["image", "compare"], showSelectedEntry);
subscribe(["outlines", "grid"], renderLayers);
subscribe(["rendering"], renderPicture);
