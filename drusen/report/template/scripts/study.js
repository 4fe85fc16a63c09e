// The study's rows, and the loading of each image's view.

const STAGES = ["none", "ageing", "early", "intermediate"];
const STATUSES = ["ok", "partial", "ungradable", "error"];
const REVIEW_STATUSES = ["unreviewed", "accepted", "rejected"];
const MIN_SEEN_FRACTION = 0.9;

const data = JSON.parse(getElement("data").textContent);

/** A row of results.csv or changes.csv. */
class Row {
  constructor(values) {
    this.values = values;
  }

  getText(column) {
    return String(this.values[column] ?? "");
  }

  getNumber(column) {
    const value = this.values[column] ?? "";
    return value === "" ? null : Number(value);
  }

  getPoint(landmark) {
    const x = this.getNumber(`${landmark}_x_px`);
    return x === null ? null : { x, y: this.getNumber(`${landmark}_y_px`) };
  }

  /** Micrometres per pixel along x and y, or null without a scale. */
  getPixelSize() {
    const scale = this.getNumber("um_per_px");
    const stretch = Math.sqrt(this.getNumber("pixel_aspect") ?? 1);
    return scale ? { x: scale / stretch, y: scale * stretch } : null;
  }
}

const entries = data.rows.map(([id, viewPath, ...cells]) => {
  const values = { review_status: "unreviewed" };
  data.columns.forEach((column, index) => (values[column] = cells[index] ?? values[column]));
  return Object.assign(new Row(values), { id, viewPath });
});
const entriesById = new Map(entries.map((entry) => [entry.id, entry]));

const getDirectory = (path) => path.replace(/[^/\\]*$/, "");
const commonDirectory = entries.reduce((directory, entry) => {
  while (!entry.getText("image").startsWith(directory)) directory = getDirectory(directory.slice(0, -1));
  return directory;
}, getDirectory(entries[0]?.getText("image") ?? ""));
const getShortName = (entry) => entry.getText("image").slice(commonDirectory.length);

// A page on disk cannot fetch a file, so each view is a script that calls showView.
const loadedViews = new Map();
window.showView = (path, view) => loadedViews.set(path, view);

function loadViewScript(path) {
  return new Promise((resolve, reject) => {
    const script = appendElement(document.head, "script", { src: source.getUrl(path) });
    script.onload = script.onerror = () => {
      const view = loadedViews.get(path);
      loadedViews.delete(path);
      script.remove();
      if (view) resolve(view);
      else reject(new Error(`Cannot load ${path}: the report directory must be beside this page.`));
    };
  });
}

/** Where views come from. The review server's scripts replace both functions. */
const source = {
  getUrl: (path) => path.split("/").map(encodeURIComponent).join("/"),
  async loadView(entry) {
    if (!entry.viewPath) throw new Error("The report has no picture of this image.");
    return loadViewScript(entry.viewPath);
  },
};

async function loadPicture(path) {
  const picture = new Image();
  picture.src = source.getUrl(path);
  await picture.decode().catch(() => Promise.reject(new Error(`Cannot load ${path}.`)));
  return picture;
}
