// An eye's visits: the timeline, and the comparison of a later visit with the baseline.

const FLICKER_INTERVAL_MS = 500;
const TIMELINE = { left: 36, right: 258, top: 16, bottom: 96 };

let changeRows = [];
let flickerTimer = null;

/** Give each entry with visits its `series` {baseline, pairs}, and each later one its `pair`. */
function setChanges(rows) {
  const entriesByImage = new Map(entries.map((entry) => [entry.getText("image"), entry]));
  for (const entry of entries) entry.series = entry.pair = null;
  changeRows = rows.map((values) => new Row(values));
  for (const pair of changeRows) {
    pair.later = entriesByImage.get(pair.getText("image"));
    pair.baseline = entriesByImage.get(pair.getText("baseline_image"));
    if (!pair.later) continue;
    pair.later.pair = pair;
    if (!pair.baseline) continue;
    pair.later.series = pair.baseline.series ??= { baseline: pair.baseline, pairs: [] };
    pair.baseline.series.pairs.push(pair);
  }
  publish("changes");
}

const isComparable = (pair) => Boolean(pair?.getText("view") && pair.baseline?.viewPath);

/** A later visit's own pair; for a baseline, its last registered pair. */
function getSelectedPair() {
  const entry = getSelectedEntry();
  return entry?.pair ?? entry?.series?.pairs.findLast(isComparable) ?? null;
}

function getComparedPair() {
  return state.compare !== "off" && isComparable(getSelectedPair()) ? getSelectedPair() : null;
}

async function loadComparison(pair) {
  const [baselineView, changeView] = await Promise.all([pair.baseline.viewPath, pair.getText("view")].map(loadViewScript));
  const pictures = await Promise.all([baselineView.picture, changeView.picture].map(loadPicture));
  return { view: { ...changeView, pair, pictures }, picture: pictures[1], row: pair.baseline };
}

function renderLegend() {
  const legend = getElement("legend");
  legend.replaceChildren();
  const pair = viewer.view?.pair;
  if (!pair) return;
  const isBaseline = viewer.picture === viewer.view.pictures[0];
  const entry = isBaseline ? pair.baseline : pair.later;
  appendElement(legend, "strong", { id: "displayed-visit" }, `${entry.getText("visit")}, ${isBaseline ? "baseline" : "aligned"}`);
  appendElement(legend, "span", { class: "new" }, "■ new");
  appendElement(legend, "span", { class: "regressed" }, "■ regressed");
}

function updateFlicker() {
  clearInterval(flickerTimer);
  renderLegend();
  getElement("change").classList.toggle("is-flickering", state.compare === "flicker");
  if (state.compare !== "flicker" || !viewer.view?.pair) return;
  flickerTimer = setInterval(() => {
    viewer.picture = viewer.view.pictures.find((picture) => picture !== viewer.picture);
    renderPicture();
    renderLegend();
  }, FLICKER_INTERVAL_MS);
}

/** Each visit's position from 0 to 1: by time if every visit has one, otherwise evenly spaced. */
function computeVisitPositions(pairs) {
  const days = [0, ...pairs.map((pair) => pair.getNumber("days_from_baseline"))];
  const offsets = days.includes(null) || !Math.max(...days) ? [...days.keys()] : days;
  return offsets.map((offset) => offset / Math.max(...offsets));
}

function renderTimeline(series) {
  const timeline = getElement("timeline");
  const { left, right, top, bottom } = TIMELINE;
  const positions = computeVisitPositions(series.pairs);
  const visits = [series.baseline, ...series.pairs.map((pair) => pair.later)].map((entry, index) => ({
    entry,
    x: left + 24 + positions[index] * (right - left - 52),
    area: entry.getNumber("grid_area_mm2"),
    isComparable: entry.pair?.getText("status") !== "unregistered" && entry.getNumber("grid_seen_fraction") >= MIN_SEEN_FRACTION,
  }));
  const ticks = computeTicks(Math.max(...visits.map(({ area }) => area ?? 0), 0.01), 3);
  const toY = (area) => bottom - (area / ticks.at(-1)) * (bottom - top);
  appendElement(timeline, "text", { x: left - 4, y: 8, class: "secondary axis-label" }, "mm²");
  for (const tick of ticks) {
    appendElement(timeline, "path", { d: `M${left} ${toY(tick)}H${right}` });
    appendElement(timeline, "text", { x: left - 4, y: toY(tick) + 4, class: "secondary axis-label" }, tick);
  }
  const trend = visits.filter((visit) => visit.isComparable && visit.area !== null).map(({ x, area }) => `${x} ${toY(area)}`);
  if (trend.length) appendElement(timeline, "path", { class: "trend", d: `M${trend.join("L")}` });

  // Labels that would overlap are omitted; the selected visit's has precedence.
  const labelPositions = visits.filter(({ entry }) => entry.id === state.image).map(({ x }) => x);
  for (const { entry, x, area, isComparable } of visits) {
    const isSelected = entry.id === state.image;
    const marker = appendElement(timeline, "g", { role: "button", "aria-current": isSelected, class: isComparable ? "" : "is-incomparable" });
    marker.onclick = () => selectEntry(entry);
    const caveat = isComparable ? "" : " (unregistered, or the grid is only partly seen)";
    appendElement(marker, "title", {}, `${entry.getText("visit")}: ${formatQuantity(area, 3, "mm²")}${caveat}`);
    appendElement(marker, "rect", { x: x - 9, y: top - 8, width: 18, height: bottom - top + 14, rx: 4 });
    if (area !== null) appendElement(marker, "circle", { cx: x, cy: toY(area), r: 3.5 });
    if (isSelected || labelPositions.every((other) => Math.abs(other - x) > 68)) {
      labelPositions.push(x);
      appendElement(marker, "text", { x, y: bottom + 18, class: isSelected ? "" : "secondary" }, entry.getText("visit").slice(0, 10));
    }
  }
}

function getChangeFacts(pair) {
  if (!pair) return [];
  if (pair.getText("status") !== "ok") return [["Unregistered", pair.getText("message"), "error"]];
  const formatArea = (column) => formatQuantity(pair.getNumber(column), 3, "mm²");
  const exceedsLimit = pair.getNumber("exceeds_repeatability");
  return [
    pair.later !== getSelectedEntry() && ["Compared with", pair.later.getText("visit")],
    ["Change", `${pair.getNumber("area_change_mm2") > 0 ? "+" : ""}${formatArea("area_change_mm2")}`],
    exceedsLimit !== null && ["Repeatability", exceedsLimit ? "exceeded" : "not exceeded", exceedsLimit ? "partial" : ""],
    ["New", formatArea("new_area_mm2"), "new"],
    ["Regressed", formatArea("regressed_area_mm2"), "regressed"],
    ["Alignment", `${formatQuantity(pair.getNumber("registration_error_um"), 0, "µm")}, ${formatPercent(pair.getNumber("common_grid_fraction"))} of the grid`],
    pair.getText("message") && ["Message", pair.getText("message")],
  ];
}

function renderVisits() {
  const entry = getSelectedEntry();
  getElement("visits").hidden = !entry?.series && !entry?.pair;
  getElement("timeline").replaceChildren();
  getElement("timeline").toggleAttribute("hidden", !entry?.series);
  if (entry?.series) renderTimeline(entry.series);
  renderDefinitions(getElement("change-facts"), getChangeFacts(getSelectedPair()));
  for (const button of getElement("visit-controls").children) button.disabled = !isComparable(getSelectedPair());
}

function moveVisit(offset) {
  const entry = getSelectedEntry();
  if (!entry?.series) return;
  const visits = [entry.series.baseline, ...entry.series.pairs.map((pair) => pair.later)];
  selectEntry(visits[clamp(visits.indexOf(entry) + offset, 0, visits.length - 1)]);
}

for (const [mode, label, title] of [["change", "Change", "New and regressed drusen"], ["flicker", "Flicker", "Flicker between aligned visits"]]) {
  const run = () => isComparable(getSelectedPair()) && setState({ compare: state.compare === mode ? "off" : mode });
  appendStateButton(getElement("visit-controls"), label, "compare", mode, { group: "Display", keys: [mode[0]], title, run });
}
addCommand({ group: "Navigate", keys: ["ArrowLeft"], title: "Earlier visit", run: () => moveVisit(-1) });
addCommand({ group: "Navigate", keys: ["ArrowRight"], title: "Later visit", run: () => moveVisit(1) });
subscribe(["image", "row", "changes"], renderVisits);
subscribe(["view"], updateFlicker);
