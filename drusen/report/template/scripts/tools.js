// The editing tools. The page only collects gestures; the server changes the mask.

const HIT_RADIUS_PX = 10; // On the screen.
const MAX_POINT_COUNT = 10_000;
// Fractions of the field of view's diameter. The smart brush's defaults are smart_brush.py's.
const RADIUS_LIMITS = [0.0005, 0.08];
const radii = { brush: 0.005, "smart brush": 0.002, reach: 0.04 };

const ICONS = {
  pan: "M12 3v18M3 12h18M9 6l3-3 3 3M9 18l3 3 3-3M6 9l-3 3 3 3M18 9l3 3-3 3",
  smartAdd: "M10 4a7 7 0 1 0 7 8M10 8v6M7 11h6M18 2l1 3 3 1-3 1-1 3-1-3-3-1 3-1z",
  smartErase: "M10 4a7 7 0 1 0 7 8M7 11h6M18 2l1 3 3 1-3 1-1 3-1-3-3-1 3-1z",
  brush: "M20 4l-9 9M11 13c-4-1-4 3-7 6 5 1 9-1 7-6",
  eraser: "M9 19l-5-5L14 4l6 6-9 9H9M8 10l6 6M13 19h7",
  delete: "M5 7h14M10 7V4h4v3M7 7l1 13h8l1-13M12 11v6",
  lasso: "M8 15C1 12 4 4 13 4s10 11-2 11H8c-3 0-3 4 0 3s0 3-2 3",
  fovea: "M12 3v6M12 15v6M3 12h6M15 12h6M12 12h.01",
  disc: "M12 4a8 8 0 1 0 .01 0M12 9v6M9 12h6",
  undo: "M8 5L4 9l4 4M4 9h10a5 5 0 0 1 0 10h-4",
  redo: "M16 5l4 4-4 4M20 9H10a5 5 0 0 0 0 10h4",
  reset: "M5 4v5h5M5 9a8 8 0 1 1-1 5M12 8v5l3 2",
};
const TOOLS = [
  { key: "v", icon: "pan", title: "Pan, or drag a landmark", start: startLandmarkDrag },
  { key: "s", icon: "smartAdd", title: "Smart add", hint: "Click a missed druse. Similar ones in the circle follow.", kind: "smart brush", isAdding: true, start: startStroke },
  { key: "x", icon: "smartErase", title: "Smart erase", hint: "Click a false mark. Similar ones in the circle follow.", kind: "smart brush", isAdding: false, start: startStroke },
  { key: "b", icon: "brush", title: "Brush", kind: "brush", isAdding: true, start: startStroke },
  { key: "e", icon: "eraser", title: "Eraser", kind: "brush", isAdding: false, start: startStroke },
  { key: "d", icon: "delete", title: "Delete a lesion", hint: "Click it.", start: startDeletion },
  { key: "l", icon: "lasso", title: "Delete a region", hint: "Draw around it.", kind: "lasso", start: startStroke },
  { key: "m", icon: "fovea", title: "Place the fovea", landmark: "fovea", start: startLandmarkDrag },
  { key: "n", icon: "disc", title: "Place the disc", landmark: "disc", start: startLandmarkDrag },
];

let tool = TOOLS[0];
let isSpaceHeld = false;
const brushCursor = appendElement(overlay, "circle", { class: "cursor" });
const reachCursor = appendElement(overlay, "circle", { class: "cursor is-reach" });

const isEditable = () => Boolean(viewer.view && !viewer.view.pair);
const isSmart = () => tool.kind === "smart brush";
const getRadius = (name = tool.kind) => Math.max(radii[name] * viewer.view.diameter, 0.5);
const toPair = ({ x, y }) => [x, y].map((value) => Math.round(10 * value) / 10);

function startStroke(event) {
  const entry = viewer.row;
  const { kind, isAdding } = tool;
  const edit = kind === "lasso" ? { kind, points: [] } : { kind, points: [], radius: getRadius(), is_adding: isAdding };
  if (isSmart()) edit.reach = getRadius("reach");
  const classes = ["stroke", !isAdding && "is-erasing", kind === "lasso" ? "is-lasso" : "is-wide"];
  const preview = appendElement(getElement("strokes"), "path", { class: classes.filter(Boolean).join(" ") });
  if (kind !== "lasso") preview.style.strokeWidth = 2 * edit.radius;
  const move = (moveEvent) => {
    const [x, y] = toPair(toImagePoint(moveEvent));
    const last = edit.points.at(-1);
    const isNear = last && Math.hypot(x - last[0], y - last[1]) * getScale() < 2;
    if (isNear || edit.points.length === MAX_POINT_COUNT) return;
    edit.points.push([x, y]);
    preview.setAttribute("d", `M${edit.points.join("L")}${kind === "lasso" ? "Z" : "h0"}`);
  };
  move(event);
  return { move, cancel: () => preview.remove(), finish: () => saveEdit(entry, edit).then(() => preview.remove()) };
}

function startDeletion(event) {
  const edit = { kind: "delete", point: toPair(toImagePoint(event)), radius: HIT_RADIUS_PX / getScale() };
  return { move() {}, finish: () => saveEdit(viewer.row, edit) };
}

function findLandmark(event) {
  const { x, y } = toImagePoint(event);
  const isHit = (point) => point && Math.hypot(point.x - x, point.y - y) * getScale() <= HIT_RADIUS_PX;
  return state.grid === "on" ? ["fovea", "disc"].find((name) => isHit(viewer.row.getPoint(name))) : undefined;
}

function startLandmarkDrag(event) {
  const landmark = tool.landmark ?? findLandmark(event);
  if (!landmark) return null;
  const entry = viewer.row;
  let point = null;
  const move = (moveEvent) => {
    point = toPair(toImagePoint(moveEvent));
    renderLandmarks(new Row({ ...entry.values, [`${landmark}_x_px`]: point[0], [`${landmark}_y_px`]: point[1] }));
  };
  if (tool.landmark) move(event);
  const cancel = () => renderLandmarks();
  return { move, cancel, finish: () => point && saveEdit(entry, { kind: landmark, point }).then(cancel) };
}

gestures.startToolDrag = (event) => {
  document.activeElement.blur();
  if (!isEditable() || event.button !== 0 || isSpaceHeld) return null;
  // An edit is never made on a hidden layer.
  if (tool !== TOOLS[0]) setState({ [tool.landmark ? "grid" : "outlines"]: "on" });
  return tool.start(event);
};

function renderCursor() {
  const isActive = isEditable() && !isSpaceHeld;
  const event = isActive && gestures.hoverEvent;
  overlay.classList.toggle("has-tool", isActive && tool !== TOOLS[0]);
  overlay.style.cursor = event && tool === TOOLS[0] && findLandmark(event) ? "move" : "";
  const { x, y } = event ? toImagePoint(event) : { x: 0, y: 0 };
  setAttributes(brushCursor, { cx: x, cy: y, r: event && tool.kind in radii ? getRadius() : 0 });
  setAttributes(reachCursor, { cx: x, cy: y, r: event && isSmart() ? getRadius("reach") : 0 });
}

/** A slider and two keys for the radius `radii[getName()]`, if the current tool has it. */
function createRadiusControl(title, keys, getName) {
  const label = appendElement(getElement("tool-options"), "label", { title: `${title} (${keys.join(" and ")})` });
  const text = appendElement(label, "span");
  const [min, max] = RADIUS_LIMITS.map(Math.log);
  const slider = appendElement(label, "input", { type: "range", min, max, step: "any" });
  const setRadius = (radius) => {
    if (getName() in radii) radii[getName()] = clamp(radius, ...RADIUS_LIMITS);
    publish("tool");
  };
  slider.oninput = () => setRadius(Math.exp(slider.valueAsNumber));
  for (const [key, adjective, factor] of [[keys[0], "smaller", 1 / 1.25], [keys[1], "larger", 1.25]]) {
    addCommand({ group: "Edit", keys: [key], title: `${title}: ${adjective}`, run: () => setRadius(radii[getName()] * factor), isRepeatable: true });
  }
  subscribe(["tool", "view"], () => {
    label.hidden = !isEditable() || !(getName() in radii);
    if (label.hidden) return;
    const scale = viewer.row.getNumber("um_per_px");
    slider.value = Math.log(radii[getName()]);
    text.textContent = `${title} ${formatQuantity(2 * getRadius(getName()) * (scale ?? 1), 0, scale ? "µm" : "px")}`;
  });
}

function createToolOptions() {
  const title = appendElement(getElement("tool-options"), "strong");
  subscribe(["tool", "view"], () => {
    getElement("tool-options").hidden = !isEditable() || tool === TOOLS[0];
    title.textContent = tool.title;
  });
  createRadiusControl("Brush", ["[", "]"], () => tool.kind);
  createRadiusControl("Reach", ["{", "}"], () => isSmart() && "reach");
}

function appendToolButton(icon, command, hint = "") {
  const button = appendCommandButton(getElement("tools"), "", addCommand({ group: "Edit", ...command }), { "aria-label": command.title });
  button.title += hint && `\n${hint}`;
  appendElement(appendElement(button, "svg", { viewBox: "0 0 24 24" }), "path", { d: ICONS[icon] });
  appendElement(button, "kbd", {}, getKeyLabel(command.keys[0]));
  return button;
}

function createToolbar() {
  getElement("tools").hidden = false;
  for (const choice of TOOLS) {
    const run = () => {
      cancelDrag();
      tool = choice;
      setState({ compare: "off" });
      publish("tool");
    };
    const button = appendToolButton(choice.icon, { keys: [choice.key], title: choice.title, run }, choice.hint);
    subscribe(["tool", "view"], () => button.setAttribute("aria-pressed", tool === choice));
  }
  appendElement(getElement("tools"), "hr");
  for (const [kind, keys, title] of [
    ["undo", ["z", "Ctrl+z"], "Undo"],
    ["redo", ["y", "Ctrl+y", "Ctrl+Shift+z"], "Redo"],
    ["reset", ["u"], "Use the model's mask"],
  ]) {
    // A pending edit may make it possible.
    const isPossible = () => isEditable() && (viewer.row.description[`can_${kind}`] || client.pendingCount > 0);
    const button = appendToolButton(kind, { keys, title, run: () => isPossible() && saveEdit(viewer.row, { kind }) });
    subscribe(["row", "view"], () => (button.disabled = !isPossible()));
  }
  addCommand({ group: "Edit", keys: ["Escape"], title: "Cancel the stroke", run: cancelDrag });
}

function setSpaceHeld(event) {
  if (event.key !== " " || isTextField(event.target) || !(gestures.hoverEvent || isSpaceHeld)) return;
  event.preventDefault();
  isSpaceHeld = event.type === "keydown";
  renderCursor();
}

createToolbar();
createToolOptions();
for (const type of ["keydown", "keyup"]) addEventListener(type, setSpaceHeld);
addEventListener("blur", () => (isSpaceHeld = false));
subscribe(["tool", "pointer", "camera", "view"], renderCursor);
subscribe(["view"], () => getElement("strokes").replaceChildren());
