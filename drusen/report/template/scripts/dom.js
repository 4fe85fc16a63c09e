// DOM and formatting helpers. drusen/report/page.py concatenates the scripts into one module.

const getElement = (id) => document.getElementById(id);
const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);
const formatNumber = (value, digits) => (value === null ? "–" : value.toFixed(digits));
const formatPercent = (fraction) => `${Math.floor(100 * fraction + 1e-6)}%`;
const formatQuantity = (value, digits, unit) => (value === null ? "–" : `${value.toFixed(digits)} ${unit}`);

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

/** Append an HTML or SVG element. `text` is never parsed as markup. */
function appendElement(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI, tag);
  setAttributes(element, attributes);
  element.textContent = text;
  return parent.appendChild(element);
}

/** Append `text` in a span that is truncated at its start. */
function appendTail(parent, text, attributes = {}) {
  const span = appendElement(parent, "span", { ...attributes, class: `tail ${attributes.class ?? ""}`, title: text });
  appendElement(span, "bdi", { dir: "ltr" }, text);
  return span;
}

/** Fill a <dl> from [term, description, optional class] triples; a falsy item is skipped. */
function renderDefinitions(list, definitions) {
  list.replaceChildren();
  for (const [term, description, className = ""] of definitions.filter(Boolean)) {
    appendElement(list, "dt", {}, term);
    appendElement(list, "dd", { class: className }, description);
  }
}

/** Ticks at round numbers from 0 to at least `maximum`. */
function computeTicks(maximum, intervalCount = 4, minimumStep = 0) {
  const roughStep = Math.max(maximum / intervalCount, minimumStep) || 1;
  const magnitude = 10 ** Math.floor(Math.log10(roughStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= roughStep);
  const length = Math.max(Math.ceil(maximum / step - 1e-9), 1) + 1;
  return Array.from({ length }, (_, index) => Number((index * step).toPrecision(6)));
}

/** A scrolling list in which only the visible rows exist. */
class VirtualList {
  items = [];
  rows = new Map();

  constructor(scroller, rowHeight, renderRow) {
    Object.assign(this, { scroller, rowHeight, renderRow, body: scroller.lastElementChild });
    scroller.addEventListener("scroll", () => this.updateRange());
    new ResizeObserver(() => this.updateRange()).observe(scroller);
  }

  setItems(items) {
    this.items = items;
    this.body.style.height = `${items.length * this.rowHeight}px`;
  }

  scrollToIndex(index) {
    const { scroller, rowHeight } = this;
    const headerHeight = scroller.firstElementChild === this.body ? 0 : scroller.firstElementChild.offsetHeight;
    const minimum = (index + 2) * rowHeight + headerHeight - scroller.clientHeight;
    scroller.scrollTop = clamp(scroller.scrollTop, minimum, Math.max(index - 1, 0) * rowHeight);
    this.render();
  }

  /** Rebuild the visible rows. */
  render() {
    this.body.replaceChildren();
    this.rows.clear();
    this.updateRange();
  }

  /** Add and remove rows after a scroll or resize. Rows that stay in range keep their elements. */
  updateRange() {
    const { scroller, rowHeight, rows } = this;
    const start = Math.max(Math.floor(scroller.scrollTop / rowHeight) - 5, 0);
    const count = scroller.clientHeight && Math.ceil(scroller.clientHeight / rowHeight) + 10;
    const stop = Math.min(start + count, this.items.length);
    for (const [index, row] of rows) {
      if (index >= start && index < stop) continue;
      row.remove();
      rows.delete(index);
    }
    for (let index = stop - 1; index >= start; index--) {
      if (rows.has(index)) continue;
      const style = `top: ${index * rowHeight}px; height: ${rowHeight}px`;
      const row = appendElement(this.body, "div", { class: "virtual-row", style });
      rows.get(index + 1)?.before(row);
      rows.set(index, row);
      this.renderRow(row, this.items[index]);
    }
  }
}
