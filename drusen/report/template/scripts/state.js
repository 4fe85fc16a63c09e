// The page's state, which lives in the URL's fragment, and the keyboard commands that change it.

const DEFAULT_STATE = {
  tab: "eyes",
  image: "",
  sort: data.editor ? "-review_priority" : "",
  search: "",
  status: "",
  stage: "",
  eye: "",
  review: "",
  outlines: "on",
  grid: "on",
  rendering: "colour",
  compare: "off",
};
const state = { ...DEFAULT_STATE };
const subscriptions = [];

/** Call `listener` after any of `topics` changes: the keys of `state`, or another published name. */
function subscribe(topics, listener) {
  subscriptions.push({ topics, listener });
}

function publish(...changedTopics) {
  for (const { topics, listener } of subscriptions) {
    if (topics.some((topic) => changedTopics.includes(topic))) listener();
  }
}

function readUrl() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(Object.entries(DEFAULT_STATE).map(([key, value]) => [key, parameters.get(key) ?? value]));
}

function writeUrl(method = "replaceState") {
  const changed = Object.entries(state).filter(([key, value]) => value !== DEFAULT_STATE[key]);
  const hash = `#${new URLSearchParams(changed)}`;
  if (hash !== location.hash) history[method](null, "", hash);
}

// Browsers limit the rate of history updates, so a held key writes the URL on release.
let isKeyRepeating = false;

function setState(changes, method = "replaceState") {
  const changedKeys = Object.keys(changes).filter((key) => changes[key] !== state[key]);
  Object.assign(state, changes);
  if (!isKeyRepeating) writeUrl(method);
  publish(...changedKeys);
}

const toggleState = (key) => setState({ [key]: state[key] === "on" ? "off" : "on" });
const getSelectedEntry = () => entriesById.get(state.image) ?? null;
addEventListener("popstate", () => setState(readUrl()));

const commands = [];
const KEY_LABELS = { ArrowDown: "↓", ArrowUp: "↑", ArrowLeft: "←", ArrowRight: "→" };
const getKeyLabel = (key) => KEY_LABELS[key] ?? key.replace(/\b[a-z]\b/, (letter) => letter.toUpperCase());

/** Register {group, keys, title, run}. Unless `isGlobal`, the keys work in the Eyes tab only. */
function addCommand(command) {
  commands.push(command);
  return command;
}

function appendCommandButton(parent, label, command, attributes = {}) {
  const title = `${command.title} (${getKeyLabel(command.keys[0])})`;
  const button = appendElement(parent, "button", { type: "button", title, ...attributes }, label);
  button.onclick = () => command.run();
  return button;
}

/** A button that is pressed while `state[key]` equals `value`. */
function appendStateButton(parent, label, key, value, command) {
  const button = appendCommandButton(parent, label, addCommand(command));
  subscribe([key], () => button.setAttribute("aria-pressed", state[key] === value));
  return button;
}

const isTextField = (element) => element.matches("textarea, input:not([type=range], [type=checkbox])");

addEventListener("keydown", (event) => {
  // Many keyboard layouts type brackets with AltGr or Option.
  const isBracket = /^[[\]{}]$/.test(event.key) && event.altKey;
  if ((event.altKey && !isBracket) || document.querySelector("dialog[open]")) return;
  if (isTextField(event.target)) {
    const isListKey = event.target.id === "search" && ["ArrowDown", "ArrowUp", "Enter"].includes(event.key);
    if (!isListKey && event.key !== "Escape") return;
    event.target.blur();
  }
  const name = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const key = (event.ctrlKey || event.metaKey) && !isBracket ? `Ctrl+${event.shiftKey ? "Shift+" : ""}${name}` : name;
  const command = commands.find(({ keys, isGlobal }) => keys.includes(key) && (isGlobal || state.tab === "eyes"));
  if (!command) return;
  event.preventDefault();
  if (event.repeat && !command.isRepeatable) return;
  isKeyRepeating = event.repeat;
  command.run();
  isKeyRepeating = false;
});
addEventListener("keyup", () => writeUrl());
