// The connection to the review server: loading, saving, and changes that were made elsewhere.

const POLL_INTERVAL_MS = 2000;
const TOAST_DURATION_MS = 5000;
const UNREACHABLE = "The server does not answer. Every saved edit is in the study: run drusen-review again, and open the URL that it prints.";

const token = new URLSearchParams(location.search).get("token");
const client = {
  queue: Promise.resolve(), // Edits are sent one at a time, in order.
  pendingCount: 0,
  sequence: data.editor.sequence,
  addedIds: new Set(),
  reviewer: localStorage.getItem("reviewer") ?? "",
  toastTimer: null,
};

const banner = appendElement(document.body, "p", { id: "banner", role: "alert" });
document.querySelector("header").after(banner);
const missingButton = appendElement(getElement("session"), "button", { id: "missing", class: "partial", hidden: "" });
const saveState = appendElement(getElement("session"), "span", { id: "save-state", role: "status" });
const reviewerButton = appendElement(getElement("session"), "button", { id: "reviewer", title: "Change the reviewer's name" });

function showToast(message) {
  getElement("toast").textContent = message;
  clearTimeout(client.toastTimer);
  client.toastTimer = setTimeout(() => (getElement("toast").textContent = ""), TOAST_DURATION_MS);
}

/** GET `path`, or POST `body` to it. A failure throws an Error with the HTTP `status`. */
async function requestJson(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(source.getUrl(path), options).catch(() => Promise.reject(new Error(UNREACHABLE)));
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response.json();
}

/** Take the server's description of `entry`, unless a later one has overtaken it. */
function applyDescription(entry, description) {
  if (description.version < entry.description?.version) return;
  entry.values = description.row;
  entry.description = description;
  if (entry === viewer.row && viewer.view && !viewer.view.pair && description.view) {
    viewer.view = description.view;
    renderOverlays();
  }
  publish("row");
}

async function refreshEntry(entry) {
  applyDescription(entry, await requestJson(`api/images/${entry.id}`));
}

const getReportUrl = source.getUrl;
source.getUrl = (path) => `${getReportUrl(path)}?token=${encodeURIComponent(token)}`;
source.loadView = async (entry) => {
  await refreshEntry(entry);
  if (!entry.description.view) throw new Error("There is no picture: the retina could not be isolated in this image.");
  return entry.description.view;
};

/** Ask for the reviewer's name; resolves when the dialog has closed. */
function askReviewerName() {
  const dialog = appendElement(document.body, "dialog", { id: "reviewer-dialog" });
  const form = appendElement(dialog, "form");
  appendElement(form, "label", { for: "reviewer-name" }, "Your name, for the history and the sign-off");
  const input = appendElement(form, "input", { id: "reviewer-name", required: "", maxlength: 100, pattern: ".*\\S.*", value: client.reviewer });
  appendElement(form, "button", {}, "Continue");
  form.onsubmit = (event) => {
    event.preventDefault();
    client.reviewer = input.value.trim();
    localStorage.setItem("reviewer", client.reviewer);
    renderSession();
    dialog.close();
  };
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.remove())));
}

async function postEdit(entry, edit) {
  if (!client.reviewer) await askReviewerName();
  if (!client.reviewer) throw new Error("an edit needs the reviewer's name");
  const { revision } = entry.description;
  const description = await requestJson(`api/images/${entry.id}/edits`, { revision, reviewer: client.reviewer, edit });
  applyDescription(entry, description);
  if (description.revision === revision) showToast("That changed nothing.");
}

/** Queue an edit of `entry`; resolves to whether it was saved. */
function saveEdit(entry, edit) {
  const conflictCount = entry.conflictCount;
  client.pendingCount += 1;
  getElement("toast").textContent = "";
  renderSession();
  client.queue = client.queue.then(async () => {
    try {
      // An edit that was queued behind a refused one was made on the same outdated view.
      if (entry.conflictCount !== conflictCount) return false;
      await postEdit(entry, edit);
      return true;
    } catch (error) {
      const isConflict = error.status === 409;
      showToast(`Not saved: ${error.message}${isConflict ? ". This is its current state; repeat the edit if it is still needed." : ""}`);
      if (isConflict) await refreshEntry(entry).catch(() => {});
      if (isConflict) entry.conflictCount = (conflictCount ?? 0) + 1;
      return false;
    } finally {
      client.pendingCount -= 1;
      renderSession();
      publish("row");
    }
  });
  return client.queue;
}

function renderSession() {
  reviewerButton.textContent = client.reviewer || "Your name…";
  saveState.textContent = client.pendingCount ? "Saving…" : banner.textContent === UNREACHABLE ? "Offline" : "Saved";
}

async function applyUpdates(updates) {
  client.sequence = updates.sequence;
  for (const { id, version, row } of updates.images) {
    const entry = entriesById.get(id);
    if (!entry) client.addedIds.add(id);
    else if (!(entry.description?.version >= version)) {
      Object.assign(entry.values, row);
      // While an edit is pending, the revision must stay the one that the reviewer saw.
      if (entry === getSelectedEntry() && !client.pendingCount) await refreshEntry(entry);
    }
  }
  if (updates.images.length) publish("row");
  if (updates.changes) setChanges(updates.changes);
  if (updates.changes && state.compare !== "off") publish("compare");
}

async function pollUpdates() {
  try {
    if (!document.hidden && !client.pendingCount && !gestures.drag) {
      const updates = await requestJson(`api/updates/${client.sequence}`);
      await applyUpdates(updates);
      const additions = client.addedIds.size ? `Reload to list the images that were added to the study (${client.addedIds.size}).` : "";
      banner.textContent = updates.export_error ? `Your edits are saved, but the tables are not up to date: ${updates.export_error}` : additions;
    }
  } catch (error) {
    banner.textContent = error.message;
  }
  renderSession();
  setTimeout(pollUpdates, POLL_INTERVAL_MS);
}

async function listMissingSources() {
  const paths = Object.values(await requestJson("api/missing"));
  missingButton.hidden = !paths.length;
  missingButton.textContent = `${paths.length} moved`;
  missingButton.onclick = () => {
    const dialog = appendElement(document.body, "dialog", { closedby: "any" });
    appendElement(dialog, "p", {}, "These original images have been moved or deleted. Run drusen-predict on their new paths.");
    const list = appendElement(dialog, "ul", { id: "missing-list" });
    for (const path of paths) appendElement(list, "li", {}, path);
    dialog.onclose = () => dialog.remove();
    dialog.showModal();
  };
}

/** Replace the picture with one at full resolution once the zoom shows its pixels. */
async function loadDetailedPicture() {
  const { view, picture } = viewer;
  if (!view?.detail || !picture || picture.isDetailRequested) return;
  if (getScale() * devicePixelRatio * view.box[2] <= picture.width) return;
  picture.isDetailRequested = true;
  // Without the original image, the report's picture stays.
  const detailed = await loadPicture(view.detail).catch(() => null);
  if (!detailed || viewer.picture !== picture) return;
  viewer.picture = Object.assign(detailed, { isDetailRequested: true });
  renderPicture();
}

document.title = "Drusen review";
reviewerButton.onclick = askReviewerName;
addEventListener("beforeunload", (event) => client.pendingCount && event.preventDefault());
subscribe(["camera"], loadDetailedPicture);
renderSession();
setTimeout(pollUpdates, POLL_INTERVAL_MS);
// After the first image has been requested.
setTimeout(() => listMissingSources().catch(() => {}), 500);
