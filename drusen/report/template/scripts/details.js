// The selected image's identity and measurements.

const MASK_SOURCES = { model: "the model's", user: "supplied", reviewer: "corrected in review" };
// Name, the diagram's inner and outer radius, and one subfield's area in mm².
const RINGS = [["inner", 24, 64, Math.PI / 2], ["outer", 64, 104, 1.6875 * Math.PI]];

function formatTime(timestamp) {
  const time = new Date(timestamp);
  return isNaN(time) ? timestamp : time.toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

function renderIdentity(entry) {
  const heading = getElement("name");
  heading.replaceChildren();
  appendTail(heading, getShortName(entry), { style: "display: block" }).title = entry.getText("image");
  const badges = getElement("badges");
  badges.replaceChildren();
  for (const column of ["patient", "eye", "visit", "status"]) {
    const text = entry.getText(column);
    if (text) appendElement(badges, "span", { class: `badge ${column === "status" ? text : column}`, title: column }, text);
  }
  getElement("message").textContent = entry.getText("message");
  getElement("message").className = entry.getText("status");
}

function renderHeadline(entry) {
  const stage = entry.getText("drusen_stage_min");
  getElement("headline").replaceChildren();
  for (const [label, value, attributes] of [
    ["Stage, at least", stage || "–", { id: "stage", class: `stage-${stage}` }],
    ["mm²", formatNumber(entry.getNumber("grid_area_mm2"), 3), { id: "area", title: "Area in the grid" }],
    ["Count", formatNumber(entry.getNumber("grid_count"), 0), { id: "count" }],
  ]) {
    const tile = appendElement(getElement("headline"), "div");
    appendElement(tile, "small", {}, label);
    appendElement(tile, "strong", attributes, value);
  }
}

function appendSubfield(entry, name, fullAreaMm2, tag, geometry, [x, y]) {
  const diagram = getElement("subfields");
  const area = entry.getNumber(`${name}_area_mm2`);
  const seenFraction = entry.getNumber(`${name}_seen_fraction`);
  const shape = appendElement(diagram, tag, { ...geometry, "fill-opacity": 0.6 * Math.sqrt((area ?? 0) / fullAreaMm2) });
  appendElement(shape, "title", {}, name.replace("_", " ") + (seenFraction === null ? "" : `, ${formatPercent(seenFraction)} seen`));
  appendElement(diagram, "text", { x, y: area === null ? y + 4 : y - 1, "data-subfield": name }, formatNumber(area, 3));
  if (area !== null) appendElement(diagram, "text", { x, y: y + 11, class: "secondary" }, formatNumber(entry.getNumber(`${name}_count`), 0));
}

function renderSubfields(entry) {
  getElement("subfields").replaceChildren();
  // Nasal is the side of the disc, also in a mirrored image.
  const laterality = entry.getText("landmarks_eye") || entry.getText("eye");
  const [right, left] = laterality === "OS" ? ["temporal", "nasal"] : ["nasal", "temporal"];
  const toPoint = (radius, quarterTurns) => [Math.cos, Math.sin].map((project) => radius * project((quarterTurns * Math.PI) / 2));
  appendSubfield(entry, "central", Math.PI / 4, "circle", { r: RINGS[0][1] }, [0, 0]);
  [right, "inferior", left, "superior"].forEach((quadrant, index) => {
    for (const [ring, inner, outer, fullAreaMm2] of RINGS) {
      const d = `M${toPoint(inner, index - 0.5)}L${toPoint(outer, index - 0.5)}A${outer} ${outer} 0 0 1 ${toPoint(outer, index + 0.5)}`
        + `L${toPoint(inner, index + 0.5)}A${inner} ${inner} 0 0 0 ${toPoint(inner, index - 0.5)}`;
      appendSubfield(entry, `${ring}_${quadrant}`, fullAreaMm2, "path", { d }, toPoint((inner + outer) / 2, index));
    }
    if (laterality && index % 2 === 0) {
      appendElement(getElement("subfields"), "text", { x: toPoint(113, index)[0], y: 4, class: "secondary" }, quadrant[0].toUpperCase());
    }
  });
}

function renderFacts(entry) {
  const getText = (column) => entry.getText(column);
  const getNumber = (column) => entry.getNumber(column);
  const sizeCounts = ["small", "medium", "large"].map((size) => `${formatNumber(getNumber(`${size}_count`), 0)}\u00a0${size}`);
  const reviewStatus = getText("review_status");
  const formatFinding = (column) => ({ 1: "present", true: "present", 0: "absent", false: "absent" })[getText(column)] ?? getText(column);
  renderDefinitions(getElement("facts"), [
    ["Sizes", getText("large_count") ? sizeCounts.join(", ") : "–"],
    ["Widest druse", formatQuantity(getNumber("largest_um"), 0, "µm")],
    ["Grid seen", getNumber("grid_seen_fraction") === null ? "–" : formatPercent(getNumber("grid_seen_fraction"))],
    ["Drusen score", formatNumber(getNumber("drusen_score"), 2)],
    getText("other_lesion_score") && ["Other lesion", formatNumber(getNumber("other_lesion_score"), 2)],
    ["Scale", formatQuantity(getNumber("um_per_px"), 2, `µm/px (${getText("scale_source")})`)],
    ["Whole mask", formatQuantity(getNumber("area_px"), 0, `px of ${getText("target").replace("_", " ") || "drusen"}`)],
    getText("mask_source") && ["Mask", MASK_SOURCES[getText("mask_source")]],
    getText("pigment") && ["Pigment", formatFinding("pigment")],
    getText("late_amd") && ["Late AMD", formatFinding("late_amd")],
    reviewStatus in REVIEW_SYMBOLS && ["Review", `${reviewStatus} by ${getText("reviewer")}, ${formatTime(getText("reviewed_at"))}`, reviewStatus],
    getText("review_note") && ["Note", getText("review_note")],
    getText("model_id") && ["Model", `${getText("model_id")}, version ${getText("version")}`],
  ]);
}

subscribe(["image", "row"], () => {
  const entry = getSelectedEntry() ?? new Row({});
  renderIdentity(entry);
  renderHeadline(entry);
  renderSubfields(entry);
  renderFacts(entry);
});
