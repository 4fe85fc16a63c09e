"""The review page's response times in Chromium, on 12-megapixel images in a study of 10,000.

Each time runs from the input event to the frame that shows the result, so it includes the server,
the commit to disk and the page's drawing.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from drusen import predict
from drusen.data.simulation import simulate
from drusen.io.images import read_image
from drusen.report.tables import format_markdown
from drusen.study.export import export_study
from drusen.study.migration import open_study
from tests.report.browser import open_page, to_screen, wait_for_view
from tests.review.server import set_reviewer, start_server

TOOL_KEYS = {"smart add": "s", "smart erase": "x", "brush": "b", "delete a lesion": "d"}
PAUSE_MS = 1000  # A reviewer looks before acting.
# Resolves `window.elapsed` at the first frame after `eventName` in which the page is idle again.
START_TIMER = """(eventName) => {
    const isIdle = () => document.getElementById("save-state").textContent === "Saved"
        && document.getElementById("frame").ariaBusy === "false";
    window.elapsed = new Promise((resolve) => addEventListener(eventName, (event) => {
        const poll = () => isIdle()
            ? setTimeout(() => resolve(performance.now() - event.timeStamp))
            : requestAnimationFrame(poll);
        requestAnimationFrame(poll);
    }, { once: true }));
}"""


def build_study(directory, idrid_directory, image_count, row_count):
    """Measure simulated drusen on IDRiD's images, and repeat a row without its mask and picture."""
    (directory / "images").mkdir()
    for index, path in enumerate(sorted(idrid_directory.rglob("IDRiD_*.jpg"))[:image_count]):
        rgb, _ = simulate(read_image(path), np.random.default_rng(index), 50)
        Image.fromarray(rgb).save(directory / "images" / path.name, quality=95)
    predict.main([str(directory / "images"), "--out", str(directory / "results")])
    with open_study(directory / "results") as study:
        records = study.list_records()
        with study.begin_transaction():
            for index in range(row_count - len(records)):
                name = f"copy{index}"
                names = {"location": str(directory / name), "label": name, "name": name}
                study.add_record(dataclasses.replace(records[0], model=None, version=0, **names))
        export_study(study)
        return [(record.id, study.read_lesions(record)) for record in records]


def time_action(page, event_name, act):
    page.wait_for_timeout(PAUSE_MS)
    page.evaluate(START_TIMER, event_name)
    act()
    return page.evaluate("window.elapsed")


def time_tools(page, lesions, times):
    """One stroke of each tool at one of the largest lesions; additions start just beside it."""
    largest = sorted(lesions, key=lambda lesion: -(lesion["area_um2"] or 0))
    for (name, key), lesion in zip(TOOL_KEYS.items(), largest, strict=False):
        x, y = to_screen(page, lesion["x_px"], lesion["y_px"])
        page.keyboard.press(key)
        page.mouse.move(x, y)
        page.mouse.down()
        page.mouse.move(x + 20, y + 8, steps=4)
        elapsed = time_action(page, "pointerup", page.mouse.up)
        if page.inner_text("#toast"):  # It changed nothing, and so saved nothing.
            continue
        times.setdefault(name, []).append(elapsed)
    elapsed = time_action(page, "keydown", lambda: page.keyboard.press(","))
    times.setdefault("threshold", []).append(elapsed)


def main(idrid_directory, image_count, row_count):
    times = {}
    with tempfile.TemporaryDirectory() as directory, open_page() as page:
        images = build_study(Path(directory), idrid_directory, image_count, row_count)
        set_reviewer(page, "benchmark")
        start = time.perf_counter()
        with start_server(Path(directory, "results")) as (_, url):
            printed = time.perf_counter()
            page.goto(f"{url}#image={images[0][0]}")
            wait_for_view(page)
            times["from the command to its URL"] = [1000 * (printed - start)]
            times["from the URL to the first eye"] = [1000 * (time.perf_counter() - printed)]
            page.select_option("#sort", "")
            page.wait_for_timeout(10_000)  # The server loads torch, and checks the exports.
            for index, (_, lesions) in enumerate(images):
                if index:
                    elapsed = time_action(page, "keydown", lambda: page.keyboard.press("ArrowDown"))
                    times.setdefault("next eye", []).append(elapsed)
                time_tools(page, lesions, times)
    rows = [
        {"action": name, "count": len(values)}
        | {"median, ms": round(statistics.median(values)), "maximum, ms": round(max(values))}
        for name, values in times.items()
    ]
    print(format_markdown(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("idrid_directory", type=Path, help="IDRiD's part A")
    parser.add_argument("--image-count", type=int, default=6)
    parser.add_argument("--row-count", type=int, default=10_000)
    main(**vars(parser.parse_args()))
