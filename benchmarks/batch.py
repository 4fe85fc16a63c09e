"""`drusen-predict` as users run it, start-up included: batches, and adding to a large study."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import skimage.data

from benchmarks.timing import measure_peak_gigabytes, measure_seconds
from drusen.data.simulation import simulate
from drusen.io.tables import write_csv
from drusen.report.tables import format_markdown
from drusen.study.image_files import list_image_files
from drusen.study.migration import open_study
from drusen.study.outputs import ExportWriter
from drusen.study.record import COLUMN_PREFIX, update_metadata

SMALL = 700, 605
LARGE = 4288, 2848
HUGE = 12000, 8000
TEMPLATE_EYE_COUNT = 4


def write_image(path, size, seed=3, shift_px=0):
    """scikit-image's fundus with simulated drusen and sensor noise, as a camera's JPEG."""
    rng = np.random.default_rng(seed)
    width, height = size
    side = min(round(1.2 * height), width)
    eye = cv2.resize(simulate(skimage.data.retina(), rng, degrees=45)[0], (side, side))
    frame = np.zeros((height, width, 3), np.uint8)
    left = (width - side) // 2
    frame[:, left : left + side] = eye[(side - height) // 2 + shift_px :][:height]
    frame = cv2.add(frame, rng.integers(0, 4, frame.shape, np.uint8))
    path.parent.mkdir(exist_ok=True)
    cv2.imwrite(str(path), frame[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 92])
    return path


def time_command(*arguments):
    """The seconds and the peak gigabytes of one `drusen-predict`."""
    command = "-m", "drusen.predict", *arguments
    return measure_seconds(lambda: measure_peak_gigabytes(*command), 1, warm_up=False)


def time_batch(size, count, *options):
    """A first run on `count` copies of one image, and a second run, which has nothing to do."""
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "images")
        directory.mkdir()
        original = write_image(Path(scratch, "eye.jpg"), size)
        for index in range(count):
            os.link(original, directory / f"{index}.jpg")
        manifest = Path(scratch, "patients.csv")
        write_csv(manifest, ({"image": f"{n}.jpg", "patient": n // 3} for n in range(count)))
        arguments = directory, "--manifest", manifest, "--out", f"{scratch}/out", *options
        first_s, peak_gb = time_command(*arguments)
        second_s, _ = time_command(*arguments)
    return {
        "images": f"{count} of {size[0]}×{size[1]}",
        "options": " ".join(options),
        "seconds": first_s,
        "a second": count / first_s,
        "peak, GB": peak_gb,
        "run again, s": second_s,
    }


def build_large_study(root, count):
    """Measure a few eyes at two visits, and replicate their records and files as other patients.

    Returns the manifest's rows.
    """
    rows = []
    for index in range(2 * TEMPLATE_EYE_COUNT):
        eye, visit = divmod(index, 2)
        path = write_image(root / f"images/{index}.jpg", SMALL, seed=eye, shift_px=9 * visit)
        rows.append({"image": path, "patient": f"P{eye}", "visit": f"202{visit}-03-01"})
    write_csv(root / "visits.csv", rows)
    command = "-m", "drusen.predict", "--manifest", root / "visits.csv", "--out", root / "out"
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    with open_study(root / "out") as study, study.begin_transaction():
        templates = study.list_records()
        writer = ExportWriter(study)
        for index in range(len(templates), count):
            template = templates[index % len(templates)]
            path = root / f"images/{index}.jpg"
            os.link(template.path, path)
            rows.append(rows[index % len(templates)] | {"image": path, "patient": f"P{index // 2}"})
            patient = {COLUMN_PREFIX + "patient": rows[-1]["patient"]}
            copy = replace(
                template,
                location=str(path),
                label=str(path),
                name=str(index),
                metadata=update_metadata(template.metadata, patient),
                last_supplied=template.last_supplied | patient,
            )
            record = study.add_record(copy)
            for table, columns in ("lesions", "lines"), ("blobs", "digest, content"):
                statement = (
                    f"INSERT INTO {table} SELECT ?, {columns} FROM {table} WHERE image_id = ?"
                )
                study.database.execute(statement, record.id, template.id)
            files = list_image_files(record, has_report=True)
            for original, name in zip(list_image_files(template, True), files, strict=True):
                os.link(root / "out" / original, root / "out" / name)
                writer.record_file(name, files[name])
        writer.save_entries()
    return rows


def time_addition(count, repeats=3):
    """Add one image by repeating the study's whole command, with its directory and manifest."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        rows = build_large_study(root, count)
        arguments = root / "images", "--manifest", root / "visits.csv", "--out", root / "out"
        write_csv(root / "visits.csv", rows)
        time.sleep(2)  # The signature of a younger file is not trusted.
        time_command(*arguments)
        start_up_s = []
        addition_s = []
        for index in range(repeats):
            path = write_image(root / f"images/added{index}.jpg", SMALL, seed=100 + index)
            rows.append({"image": path, "patient": f"new{index}", "visit": "2020-03-01"})
            write_csv(root / "visits.csv", rows)
            start_up_s.append(time_command(path, "--out", root / f"alone{index}")[0])
            elapsed_s, peak_gb = time_command(*arguments)
            addition_s.append(elapsed_s)
        lesion_count = (root / "out/lesions.csv").read_bytes().count(b"\n") - 1
        store_gb = (root / "out/study.sqlite").stat().st_size / 1e9
    return {
        "images in the study": count,
        "lesions": lesion_count,
        "study.sqlite, GB": store_gb,
        "one image into a new study, s": float(np.median(start_up_s)),
        "one image into this study, s": float(np.median(addition_s)),
        "peak, GB": peak_gb,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("batches", "addition"), help="run one of the two tables")
    parser.add_argument("--most", type=int, default=1000, help="the largest batch")
    parser.add_argument("--study-size", type=int, default=10_000, help="images before the addition")
    options = parser.parse_args()
    if options.only != "addition":
        cases = [(SMALL, count) for count in (1, 100, 1000)]
        cases += [(LARGE, 40, "--no-report"), (LARGE, 40), (HUGE, 4)]
        print(format_markdown([time_batch(*case) for case in cases if case[1] <= options.most]))
    if options.only != "batches":
        print(format_markdown([time_addition(options.study_size)]))


if __name__ == "__main__":
    main()
