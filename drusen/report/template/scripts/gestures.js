// Pointer input on the viewer: pan, pinch, wheel and the coordinate readout.

const WHEEL_PIXELS_PER_MODE = [1, 16, 400]; // By WheelEvent.deltaMode: pixel, line, page.
const WHEEL_ZOOM_RATE = 0.002;
const PINCH_ZOOM_RATE = 0.01; // A trackpad's pinch arrives as a wheel event with ctrlKey.

const gestures = {
  pointers: new Map(),
  drag: null,
  hoverEvent: null,
  /** Returns the drag {move, finish, cancel} that `event` starts, or null to pan. */
  startToolDrag: () => null,
};

function getPinch() {
  const [first, second] = gestures.pointers.values();
  return {
    clientX: (first.clientX + second.clientX) / 2,
    clientY: (first.clientY + second.clientY) / 2,
    distance: Math.max(Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY), 1),
  };
}

/** Pan so that the image point `anchor` is under the screen position of `event`. */
function panTo(anchor, event) {
  const { x, y } = toImagePoint(event);
  setCamera(viewer.zoom, { x: viewer.centre.x + anchor.x - x, y: viewer.centre.y + anchor.y - y });
}

function startPan(event) {
  const anchor = toImagePoint(event);
  return { move: (moveEvent) => panTo(anchor, moveEvent) };
}

function startPinch() {
  const start = getPinch();
  const anchor = toImagePoint(start);
  const startZoom = viewer.zoom;
  return {
    move() {
      const pinch = getPinch();
      viewer.zoom = clamp((startZoom * pinch.distance) / start.distance, 1, MAX_ZOOM);
      panTo(anchor, pinch);
    },
  };
}

function cancelDrag() {
  gestures.drag?.cancel?.();
  gestures.drag = null;
}

function renderCoordinates() {
  getElement("coordinates").textContent = "";
  if (!viewer.view || !gestures.hoverEvent) return;
  const { x, y } = toImagePoint(gestures.hoverEvent);
  const [left, top, width, height] = viewer.view.box;
  if (x < left || y < top || x >= left + width || y >= top + height) return;
  const fovea = viewer.row.getPoint("fovea");
  const pixelSize = viewer.row.getPixelSize();
  const distanceUm = fovea && pixelSize && Math.hypot((x - fovea.x) * pixelSize.x, (y - fovea.y) * pixelSize.y);
  const suffix = distanceUm === null ? "" : ` · ${(distanceUm / 1000).toFixed(2)} mm from the fovea`;
  getElement("coordinates").textContent = `x ${Math.round(x)}, y ${Math.round(y)}${suffix}`;
}

overlay.onpointerdown = (event) => {
  if (!viewer.view) return;
  overlay.setPointerCapture(event.pointerId);
  gestures.pointers.set(event.pointerId, event);
  gestures.hoverEvent = event;
  cancelDrag();
  gestures.drag = gestures.pointers.size > 1 ? startPinch() : (gestures.startToolDrag(event) ?? startPan(event));
  renderCoordinates();
};

overlay.onpointermove = (event) => {
  gestures.hoverEvent = event;
  if (gestures.pointers.has(event.pointerId)) {
    gestures.pointers.set(event.pointerId, event);
    gestures.drag?.move(event);
  }
  publish("pointer");
};

overlay.onpointerup = overlay.onpointercancel = (event) => {
  gestures.pointers.delete(event.pointerId);
  if (event.type === "pointercancel") gestures.drag?.cancel?.();
  else gestures.drag?.finish?.(event);
  gestures.drag = null;
};

overlay.onpointerleave = (event) => {
  // A tap's coordinates stay until the next gesture: a finger cannot hover.
  if (event.pointerType !== "touch") gestures.hoverEvent = null;
  publish("pointer");
};

overlay.oncontextmenu = (event) => event.preventDefault();

overlay.addEventListener("wheel", (event) => {
  const isPageScrollable = document.documentElement.scrollHeight > innerHeight + 1;
  if (!viewer.view || (isPageScrollable && !event.ctrlKey)) return;
  event.preventDefault();
  const unit = WHEEL_PIXELS_PER_MODE[event.deltaMode];
  if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    setCamera(viewer.zoom, { x: viewer.centre.x + (unit * event.deltaX) / getScale(), y: viewer.centre.y });
  } else {
    const exponent = -unit * event.deltaY * (event.ctrlKey ? PINCH_ZOOM_RATE : WHEEL_ZOOM_RATE);
    zoomBy(Math.exp(exponent), toImagePoint(event));
  }
}, { passive: false });

subscribe(["view"], () => {
  cancelDrag();
  gestures.hoverEvent = null;
});
subscribe(["view", "camera", "pointer"], renderCoordinates);
