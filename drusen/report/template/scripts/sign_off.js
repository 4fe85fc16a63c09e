// The threshold, the grades, the note, the decision and the history of the selected eye.

const THRESHOLD_STEP = 0.05;
const GRADES = [["", "not graded", null], ["1", "present", true], ["0", "absent", false]];
const HISTORY_FIELDS = { area_px: "pixels", fovea: "fovea", disc: "disc", pigment: "pigment", late_amd: "late AMD", review_note: "note", review_status: "review" };

const signOff = appendElement(getElement("details-pane"), "div", { id: "sign-off" });

/** The selected entry once the reviewer can have seen it, or else null. */
function getReviewedEntry() {
  const entry = getSelectedEntry();
  return entry?.description && getElement("frame").getAttribute("aria-busy") === "false" ? entry : null;
}

function saveReview(values) {
  const entry = getReviewedEntry();
  return entry && saveEdit(entry, { kind: "review", ...values });
}

/** Update a control, except while an edit that it started is pending. */
function bindControl(control, render) {
  subscribe(["row", "view"], () => {
    control.disabled = !getReviewedEntry();
    if (!client.pendingCount || control.disabled) render(getSelectedEntry() ?? new Row({}));
  });
}

function createThresholdControl() {
  const label = appendElement(signOff, "label", { class: "wide", title: "The model's threshold for this eye (, and .). Your own edits stay." }, "Threshold");
  const slider = appendElement(label, "input", { id: "threshold", type: "range", min: 0.01, max: 0.99, step: 0.01 });
  const output = appendElement(label, "output");
  slider.oninput = () => (output.value = slider.valueAsNumber.toFixed(2));
  slider.onchange = () => saveEdit(viewer.row, { kind: "threshold", threshold: slider.valueAsNumber });
  bindControl(slider, (entry) => {
    const threshold = entry.description?.threshold ?? null;
    slider.value = threshold;
    output.value = formatNumber(threshold, 2);
  });
  subscribe(["row", "view"], () => (slider.disabled = !isEditable() || viewer.row.description.threshold === null));
  for (const [key, title, sign] of [[",", "Lower the threshold", -1], [".", "Raise the threshold", 1]]) {
    const run = () => {
      if (slider.disabled) return;
      slider.valueAsNumber += sign * THRESHOLD_STEP;
      slider.oninput();
      slider.onchange();
    };
    addCommand({ group: "Edit", keys: [key], title, run });
  }
}

function createGradeControl(column, title, key) {
  const label = appendElement(signOff, "label", { title: `${title} (${getKeyLabel(key)})` }, title);
  const select = appendElement(label, "select", { id: column });
  for (const [value, text] of GRADES) appendElement(select, "option", { value }, text);
  select.onchange = () => saveReview({ [column]: GRADES[select.selectedIndex][2] });
  bindControl(select, (entry) => (select.value = entry.getText(column)));
  const run = () => {
    if (select.disabled) return;
    select.selectedIndex = (select.selectedIndex + 1) % GRADES.length;
    select.onchange();
  };
  addCommand({ group: "Sign off", keys: [key], title: `${title}: present, absent, not graded`, run });
}

function createNoteControl() {
  const note = appendElement(signOff, "textarea", { id: "note", class: "wide", rows: 1, maxlength: 2000, placeholder: "Note (T)", "aria-label": "Note" });
  let editedEntry = null;
  const saveNote = () => {
    if (editedEntry) saveEdit(editedEntry, { kind: "review", note: note.value.trim() });
    editedEntry = null;
  };
  note.oninput = () => (editedEntry = getSelectedEntry());
  note.onblur = saveNote;
  note.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    note.blur();
  };
  // Back can change the image while the note has the focus.
  subscribe(["view"], saveNote);
  bindControl(note, (entry) => editedEntry || (note.value = entry.getText("review_note")));
  addEventListener("beforeunload", (event) => editedEntry && event.preventDefault());
  addCommand({ group: "Sign off", keys: ["t"], title: "Type a note", run: () => note.focus() });
}

async function decide(status) {
  const entry = getReviewedEntry();
  const isSaved = await saveReview({ status });
  if (!isSaved || status === "unreviewed" || entry !== getSelectedEntry()) return;
  const index = matchingEntries.indexOf(entry);
  const following = [...matchingEntries.slice(index + 1), ...matchingEntries.slice(0, index)];
  const next = following.find((other) => other.getText("review_status") === "unreviewed" && other.getText("status") !== "error");
  if (next) selectEntry(next);
}

function createDecisionControls() {
  const decision = appendElement(signOff, "div", { id: "decision", class: "wide" });
  for (const [id, status, key, label, title] of [
    ["accept", "accepted", "a", "Accept", "Accept, and open the next"],
    ["reject", "rejected", "r", "Reject", "Reject, and open the next"],
    ["reopen", "unreviewed", "w", "Reopen", "Withdraw the decision"],
  ]) {
    const command = addCommand({ group: "Sign off", keys: [key], title, run: () => button.hidden || decide(status) });
    const button = appendCommandButton(decision, `${label} `, command, { id });
    appendElement(button, "kbd", {}, getKeyLabel(key));
    bindControl(button, (entry) => (button.hidden = id === "reopen" && !(entry.getText("review_status") in REVIEW_SYMBOLS)));
  }
}

function createHistory() {
  const details = getElement("details");
  const missing = appendElement(details, "p", { id: "missing-source" });
  details.prepend(missing);
  const heading = appendElement(details, "h3", {}, "History");
  const list = appendElement(details, "ol", { id: "history" });
  getElement("facts").after(heading, list);
  subscribe(["row", "image"], () => {
    const description = getSelectedEntry()?.description;
    const path = description?.missing_path;
    missing.textContent = path ? `The original has been moved or replaced: ${path}. The smart brush needs it; run drusen-predict on its new path.` : "";
    list.replaceChildren();
    heading.hidden = !description?.history.length;
    for (const { time, author, action, changes } of description?.history.toReversed() ?? []) {
      const item = appendElement(list, "li", {}, action);
      const differences = Object.entries(changes)
        .filter(([field, [before]]) => field in HISTORY_FIELDS && (before !== null || author !== "drusen-predict"))
        .map(([field, [before, after]]) => `${HISTORY_FIELDS[field]} ${before ?? "–"} → ${after ?? "–"}`);
      appendElement(item, "small", {}, [`${author}, ${formatTime(time)}`, ...differences].join("; "));
    }
  });
}

function createProgressBar() {
  const progress = appendElement(getElement("list-pane"), "div", { id: "progress", role: "progressbar", "aria-label": "Signed off" });
  getElement("list").before(progress);
  const bar = appendElement(progress, "div");
  subscribe(["row", "matches"], () => {
    const count = entries.filter((entry) => entry.values.review_status in REVIEW_SYMBOLS).length;
    bar.style.width = `${(100 * count) / entries.length}%`;
    setAttributes(progress, { "aria-valuenow": count, "aria-valuemax": entries.length, title: `${count} of ${entries.length} signed off` });
  });
}

createThresholdControl();
createGradeControl("pigment", "Pigment changes", "p");
createGradeControl("late_amd", "Late AMD", "k");
createNoteControl();
createDecisionControls();
createHistory();
createProgressBar();
