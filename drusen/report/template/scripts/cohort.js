// The cohort figure, of the rows that match the filters. It is styled by attributes alone, so that
// the saved SVG is self-contained. One unit is a quarter of a millimetre.

const FIGURE_WIDTH = 720;
const UNITS_PER_MM = 4;
const PNG_DPI = 600;
const PANEL = { width: 360, height: 215, left: 54, right: 346, top: 34, bottom: 168 };
const AREA_EDGES_MM2 = [0.03, 0.1, 0.3, 1, 3];
// Okabe and Ito's colour-blind-safe palette.
const COLOURS = { grey: "#a6a6a6", sky: "#56b4e9", blue: "#0072b2", orange: "#e69f00", red: "#d55e00", green: "#009e73" };

const countEntries = (column, value) => matchingEntries.filter((entry) => entry.getText(column) === value).length;

/** Append a panel's title and axes; returns its group and the function from a value to y. */
function appendPanel(index, title, xLabel, yLabel, ticks) {
  const { width, height, left, right, top, bottom } = PANEL;
  const transform = `translate(${(index % 2) * width} ${Math.floor(index / 2) * height})`;
  const panel = appendElement(getElement("cohort"), "g", { transform, "data-panel": index });
  const toY = (value) => bottom - ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (bottom - top);
  appendElement(panel, "text", { x: 12, y: 18, "text-anchor": "start", "font-weight": "bold", "font-size": 12 }, `${"ABCD"[index]}\u2003${title}`);
  appendElement(panel, "text", { x: (left + right) / 2, y: bottom + 34 }, xLabel);
  appendElement(panel, "text", { transform: `translate(18 ${(top + bottom) / 2}) rotate(-90)` }, yLabel);
  appendElement(panel, "path", { d: `M${left} ${top}V${bottom}H${right}`, fill: "none", stroke: "#222", "stroke-width": 0.8 });
  for (const tick of ticks) {
    appendElement(panel, "path", { d: `M${left} ${toY(tick)}h-3`, stroke: "#222", "stroke-width": 0.8 });
    appendElement(panel, "text", { x: left - 6, y: toY(tick) + 3.5, "text-anchor": "end" }, tick);
  }
  return { panel, toY };
}

/** `bars` are [label, count, colour]. */
function appendBarPanel(index, title, xLabel, bars) {
  const total = bars.reduce((sum, [, count]) => sum + count, 0);
  const ticks = computeTicks(1.08 * Math.max(...bars.map(([, count]) => count)), 4, 1);
  const { panel, toY } = appendPanel(index, `${title} (n = ${total})`, xLabel, "Images", ticks);
  const step = (PANEL.right - PANEL.left) / bars.length;
  bars.forEach(([label, count, colour], barIndex) => {
    const x = PANEL.left + (barIndex + 0.5) * step;
    const bar = appendElement(panel, "g", { "data-bar": label });
    appendElement(bar, "rect", { x: x - 0.38 * step, y: toY(count), width: 0.76 * step, height: PANEL.bottom - toY(count), fill: colour });
    const percentage = total && bars.length < 6 ? ` (${Math.round((100 * count) / total)}%)` : "";
    appendElement(bar, "text", { x, y: toY(count) - 4, "font-size": 9 }, count + percentage);
    appendElement(panel, "text", { x, y: PANEL.bottom + 14, "font-size": 9 }, label);
  });
}

function getAreaBars() {
  const counts = Array(AREA_EDGES_MM2.length + 2).fill(0);
  for (const entry of matchingEntries) {
    const area = entry.getNumber("grid_area_mm2");
    if (area === null || entry.getNumber("grid_seen_fraction") < MIN_SEEN_FRACTION) continue;
    counts[area === 0 ? 0 : 1 + AREA_EDGES_MM2.filter((edge) => area >= edge).length] += 1;
  }
  const labels = ["0", ...AREA_EDGES_MM2.map((edge, index) => `${AREA_EDGES_MM2[index - 1] ?? "> 0"}–${edge}`), `≥ ${AREA_EDGES_MM2.at(-1)}`];
  return labels.map((label, index) => [label, counts[index], index ? COLOURS.blue : COLOURS.sky]);
}

function appendChangePanel(index, pairs) {
  const { left, right, top, bottom } = PANEL;
  const getMaximum = (column) => pairs.reduce((maximum, pair) => Math.max(maximum, Math.abs(pair.getNumber(column))), 0.01);
  const positiveTicks = computeTicks(getMaximum("area_change_mm2"), 2);
  const yTicks = [...positiveTicks.slice(1).map((tick) => -tick).reverse(), ...positiveTicks];
  const xTicks = computeTicks(getMaximum("baseline_area_mm2"));
  const toX = (area) => left + 8 + (area / xTicks.at(-1)) * (right - left - 16);
  const { panel, toY } = appendPanel(index, `Change from baseline (n = ${pairs.length})`, "Area at baseline (mm²)", "Change in area (mm²)", yTicks);
  appendElement(panel, "path", { d: `M${left} ${toY(0)}H${right}`, stroke: COLOURS.grey, "stroke-dasharray": "3 3" });
  for (const tick of xTicks) appendElement(panel, "text", { x: toX(tick), y: bottom + 14 }, tick);
  for (const pair of pairs) {
    const fill = pair.getNumber("exceeds_repeatability") ? COLOURS.red : COLOURS.blue;
    appendElement(panel, "circle", { cx: toX(pair.getNumber("baseline_area_mm2")), cy: toY(pair.getNumber("area_change_mm2")), r: 2.5, fill, "fill-opacity": 0.7 });
  }
  appendElement(panel, "text", { x: right, y: top - 3, "text-anchor": "end", fill: COLOURS.red, "font-size": 9 }, "● exceeds repeatability");
}

function renderCohort() {
  if (state.tab !== "cohort") return;
  const figure = getElement("cohort");
  const height = 2 * PANEL.height;
  figure.replaceChildren();
  setAttributes(figure, { viewBox: `0 0 ${FIGURE_WIDTH} ${height}`, "font-family": "Arial, Helvetica, sans-serif", "font-size": 10, "text-anchor": "middle", fill: "#222" });
  appendElement(figure, "rect", { width: FIGURE_WIDTH, height, fill: "#fff" });

  const getBars = (column, values, colours) => values.map((value, index) => [value, countEntries(column, value), colours[index]]);
  const { grey, sky, blue, orange, red, green } = COLOURS;
  const stageBars = [...getBars("drusen_stage_min", STAGES, [sky, blue, orange, red]), ["not staged", countEntries("drusen_stage_min", ""), grey]];
  appendBarPanel(0, "Stage", "Beckman stage from drusen alone (a lower bound)", stageBars);
  appendBarPanel(1, "Drusen area", "Area in the ETDRS grid (mm²), where 90% of it is seen", getAreaBars());
  appendBarPanel(2, "Review", "Review status", getBars("review_status", REVIEW_STATUSES, [grey, green, red]));
  const matches = new Set(matchingEntries);
  const pairs = changeRows.filter((pair) => matches.has(pair.later) && pair.getNumber("area_change_mm2") !== null);
  if (pairs.length) appendChangePanel(3, pairs);
  else appendBarPanel(3, "Measurement", "Status", getBars("status", STATUSES, [green, orange, red, grey]));

  const patientCount = new Set(matchingEntries.map((entry) => entry.getText("patient")).filter(Boolean)).size;
  const patients = patientCount ? ` (${patientCount} patients)` : "";
  getElement("totals").textContent = `${matchingEntries.length} of ${entries.length} images match the filters${patients}.`;
}

function downloadBlob(blob, fileName) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function serializeFigure() {
  const figure = getElement("cohort").cloneNode(true);
  const { width, height } = getElement("cohort").viewBox.baseVal;
  setAttributes(figure, { width: `${width / UNITS_PER_MM}mm`, height: `${height / UNITS_PER_MM}mm` });
  return new XMLSerializer().serializeToString(figure);
}

getElement("save-svg").onclick = () => downloadBlob(new Blob([serializeFigure()], { type: "image/svg+xml" }), "cohort.svg");
getElement("save-png").onclick = async () => {
  const picture = new Image();
  picture.src = `data:image/svg+xml,${encodeURIComponent(serializeFigure())}`;
  await picture.decode();
  const { width, height } = getElement("cohort").viewBox.baseVal;
  const toPixels = (units) => Math.round((units / UNITS_PER_MM / 25.4) * PNG_DPI);
  const canvas = new OffscreenCanvas(toPixels(width), toPixels(height));
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  downloadBlob(await canvas.convertToBlob(), "cohort.png");
};
subscribe(["tab", "matches", "row", "changes"], renderCohort);
