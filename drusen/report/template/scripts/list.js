// Sorting and filtering, and the two displays of the matching rows: the list and the table.

const COLUMNS = [
  { name: "image", title: "Image", width: "minmax(190px, 3fr)" },
  { name: "patient", title: "Patient", width: "minmax(110px, 2fr)" },
  { name: "visit", title: "Visit", width: "96px" },
  { name: "eye", title: "Eye", width: "56px" },
  { name: "status", title: "Status", width: "88px", order: STATUSES },
  { name: "drusen_stage_min", title: "Stage ≥", width: "100px", order: STAGES },
  { name: "grid_area_mm2", title: "Area, mm²", width: "96px", digits: 3 },
  { name: "grid_count", title: "Count", width: "70px", digits: 0 },
  { name: "drusen_score", title: "Score", width: "70px", digits: 2 },
  { name: "review_priority", title: "Priority", width: "78px", digits: 2 },
  { name: "review_status", title: "Review", width: "92px", order: REVIEW_STATUSES },
].filter(({ name }) => data.columns.includes(name));
const FILTERS = [
  { key: "status", column: "status", title: "Any status", values: STATUSES },
  { key: "stage", column: "drusen_stage_min", title: "Any stage", values: STAGES },
  { key: "eye", column: "eye", title: "Both eyes", values: ["OD", "OS"] },
  { key: "review", column: "review_status", title: "Any review", values: REVIEW_STATUSES },
];
const SEARCHED_COLUMNS = ["image", "patient", "visit", "message", "reviewer"];
const REVIEW_SYMBOLS = { accepted: "✓", rejected: "✕" };
const collator = new Intl.Collator(undefined, { numeric: true });

// An edit does not sort or filter again, so the list does not move under the reviewer.
let matchingEntries = [];

const getSortColumn = () => COLUMNS.find(({ name }) => name === state.sort.replace(/^-/, ""));
const isDescending = () => state.sort.startsWith("-");

function getSortValue(entry, column) {
  if (column.name === "review_priority" && entry.getText("review_status") !== "unreviewed") return null;
  if ("digits" in column) return entry.getNumber(column.name);
  const text = entry.getText(column.name);
  return text ? (column.order?.indexOf(text) ?? text) : null;
}

/** Missing values come last in both directions. */
function sortEntries(unsorted) {
  const column = getSortColumn();
  if (!column) return isDescending() ? unsorted.toReversed() : unsorted;
  const sign = isDescending() ? -1 : 1;
  const compare = column.order || "digits" in column ? (a, b) => a - b : collator.compare;
  return unsorted
    .map((entry) => [getSortValue(entry, column), entry])
    .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b)))
    .map(([, entry]) => entry);
}

function isMatch(entry, words) {
  if (FILTERS.some(({ key, column }) => state[key] && entry.getText(column) !== state[key])) return false;
  if (!words.length) return true;
  const text = SEARCHED_COLUMNS.map((column) => entry.getText(column)).join(" ").toLowerCase();
  return words.every((word) => text.includes(word));
}

function updateMatches() {
  const words = state.search.toLowerCase().split(/\s+/).filter(Boolean);
  matchingEntries = sortEntries(entries.filter((entry) => isMatch(entry, words)));
  getElement("match-count").textContent = `${matchingEntries.length} of ${entries.length}`;
  for (const list of lists) list.setItems(matchingEntries);
  publish("matches");
}

function selectEntry(entry) {
  setState({ image: entry.id }, "pushState");
}

function moveSelection(offset) {
  const index = matchingEntries.indexOf(getSelectedEntry());
  const entry = matchingEntries[clamp(index + offset, 0, matchingEntries.length - 1)];
  if (entry) selectEntry(entry);
}

/** Apply a filter. The selection stays if it still matches. */
function setFilter(changes) {
  setState(changes);
  if (!matchingEntries.includes(getSelectedEntry())) setState({ image: matchingEntries[0]?.id ?? "" });
}

function setSort(sort) {
  setState({ sort });
  setState({ image: matchingEntries[0]?.id ?? "" });
}

function appendStageBadge(parent, entry) {
  const stage = entry.getText("drusen_stage_min");
  const status = entry.getText("status");
  if (stage) appendElement(parent, "span", { class: `badge stage-${stage}`, title: "Stage, at least" }, stage);
  else if (entry.getText("review_status") === "rejected") appendElement(parent, "span", { class: "badge rejected" }, "rejected");
  else appendElement(parent, "span", { class: `badge ${status}` }, status);
}

function renderListRow(row, entry) {
  setAttributes(row, { role: "option", "aria-selected": entry.id === state.image });
  row.classList.add("list-row");
  row.onclick = () => selectEntry(entry);
  const heading = appendElement(row, "div");
  const reviewStatus = entry.getText("review_status");
  if (reviewStatus in REVIEW_SYMBOLS) appendElement(heading, "span", { class: reviewStatus, title: reviewStatus }, REVIEW_SYMBOLS[reviewStatus]);
  appendTail(heading, getShortName(entry), { class: "name" });
  appendElement(heading, "small", {}, entry.getText("eye"));
  appendStageBadge(heading, entry);

  const summary = appendElement(row, "div", { class: "summary" });
  if (entry.getText("patient")) appendTail(summary, entry.getText("patient"), { class: "patient" });
  appendElement(summary, "span", { class: "visit" }, entry.getText("visit"));
  const column = getSortColumn();
  const isOtherNumber = column && "digits" in column && column.name !== "grid_area_mm2";
  const value = isOtherNumber
    ? `${column.title.toLowerCase()} ${formatNumber(entry.getNumber(column.name), column.digits)}`
    : formatQuantity(entry.getNumber("grid_area_mm2"), 2, "mm²");
  if (entry.getText("status") === "partial" && entry.getText("drusen_stage_min")) {
    appendElement(summary, "span", { class: "partial", title: `partial: ${entry.getText("message")}` }, "◐");
  }
  appendElement(summary, "span", {}, value);
}

function renderTableRow(row, entry) {
  setAttributes(row, { role: "row", "aria-selected": entry.id === state.image });
  row.classList.add("table-row");
  row.onclick = () => setState({ image: entry.id, tab: "eyes" }, "pushState");
  for (const { name, digits, order } of COLUMNS) {
    const text = name === "image" ? getShortName(entry) : entry.getText(name);
    if (digits !== undefined) appendElement(row, "span", { role: "gridcell", class: "number" }, formatNumber(entry.getNumber(name), digits));
    else appendTail(row, text || "–", { role: "gridcell", class: order ? text : "" });
  }
}

const lists = [new VirtualList(getElement("list"), 46, renderListRow), new VirtualList(getElement("table"), 28, renderTableRow)];

function createSortControls() {
  const select = getElement("sort");
  const getInitialSort = (column) => (column && "digits" in column ? "-" : "") + (column?.name ?? "");
  const reverseSort = () => setSort(isDescending() ? state.sort.slice(1) : `-${state.sort}`);
  appendElement(select, "option", { value: "" }, "Order added");
  select.onchange = () => setSort(getInitialSort(COLUMNS.find(({ name }) => name === select.value)));
  getElement("reverse").onclick = reverseSort;
  getElement("table").style.setProperty("--columns", COLUMNS.map(({ width }) => width).join(" "));
  for (const column of COLUMNS) {
    appendElement(select, "option", { value: column.name }, column.title);
    const attributes = { role: "columnheader", class: "digits" in column ? "number" : "" };
    const header = appendElement(getElement("table-header"), "button", attributes, column.title);
    header.onclick = () => (getSortColumn() === column ? reverseSort() : setSort(getInitialSort(column)));
    subscribe(["sort"], () => {
      if (getSortColumn() === column) header.setAttribute("aria-sort", isDescending() ? "descending" : "ascending");
      else header.removeAttribute("aria-sort");
    });
  }
  subscribe(["sort"], () => {
    select.value = getSortColumn()?.name ?? "";
    getElement("reverse").textContent = isDescending() ? "▾" : "▴";
    const label = `${isDescending() ? "Descending" : "Ascending"}: reverse the order`;
    setAttributes(getElement("reverse"), { title: label, "aria-label": label });
  });
}

function createFilterControls() {
  const search = getElement("search");
  search.oninput = () => setFilter({ search: search.value });
  subscribe(["search"], () => (search.value = state.search));
  for (const { key, title, values } of FILTERS) {
    const select = appendElement(getElement("filters"), "select", { id: `filter-${key}`, "aria-label": `Filter by ${key}` });
    appendElement(select, "option", { value: "" }, title);
    for (const value of values) appendElement(select, "option", { value }, value);
    select.onchange = () => setFilter({ [key]: select.value });
    subscribe([key], () => {
      select.value = state[key];
      select.classList.toggle("is-active", state[key] !== "");
    });
  }
}

createSortControls();
createFilterControls();
subscribe(["sort", "search", ...FILTERS.map(({ key }) => key)], updateMatches);
subscribe(["row"], () => lists.forEach((list) => list.render()));
for (const [key, title, offset] of [
  ["ArrowDown", "Next image", 1],
  ["ArrowUp", "Previous image", -1],
  ["PageDown", "Ten images down", 10],
  ["PageUp", "Ten images up", -10],
  ["Home", "First image", -Infinity],
  ["End", "Last image", Infinity],
]) {
  addCommand({ group: "Navigate", keys: [key], title, run: () => moveSelection(offset), isGlobal: true, isRepeatable: true });
}
addCommand({ group: "Navigate", keys: ["/"], title: "Search", run: () => getElement("search").select(), isGlobal: true });
