// Tabs, help and start-up.

const TABS = { eyes: "Eyes", table: "Table", cohort: "Cohort" };

for (const [tab, label] of Object.entries(TABS)) {
  const button = appendElement(getElement("tabs"), "button", {}, label);
  button.onclick = () => setState({ tab }, "pushState");
  subscribe(["tab"], () => {
    const isCurrent = tab === (state.tab in TABS ? state.tab : "eyes");
    button.setAttribute("aria-pressed", isCurrent);
    getElement(`tab-${tab}`).hidden = !isCurrent;
  });
}

// After the tabs' listeners: a hidden list cannot scroll.
subscribe(["image", "matches", "tab"], () => {
  const index = matchingEntries.indexOf(getSelectedEntry());
  for (const list of lists) {
    if (index < 0) list.render();
    else list.scrollToIndex(index);
  }
});

function showHelp() {
  const dialog = getElement("help");
  dialog.replaceChildren();
  for (const [group, members] of Map.groupBy(commands, (command) => command.group)) {
    const section = appendElement(dialog, "section");
    appendElement(section, "h3", {}, group);
    renderDefinitions(appendElement(section, "dl"), members.map(({ keys, title }) => [getKeyLabel(keys[0]), title]));
  }
  dialog.showModal();
}

addCommand({ group: "Navigate", keys: ["?"], title: "These keys", run: showHelp, isGlobal: true });
getElement("show-help").onclick = showHelp;

Object.assign(state, readUrl());
setChanges(data.changes);
updateMatches();
if (!getSelectedEntry()) state.image = matchingEntries[0]?.id ?? "";
writeUrl();
publish(...Object.keys(state));
