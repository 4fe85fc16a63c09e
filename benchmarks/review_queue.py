"""How many wrongly staged eyes the start of the review queue holds.

A stage contradicts the label if it is `early` or `intermediate` in an eye without drusen, or `none`
in an eye with them. `ageing` contradicts neither: small drusen are labelled either way.
Use patients that the model has not seen, in a study that has not been reviewed.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

from drusen.metrics.bootstrap import bootstrap_statistic
from drusen.report.priority import AMD_STAGES
from drusen.report.tables import format_interval, format_markdown
from drusen.study.export import list_entries
from drusen.study.migration import open_study

QUEUE_FRACTIONS = 0.1, 0.2, 0.3, 0.5


def read_labels(path):
    """By image file, whether it has drusen: from a `drusen` column, or else from ODIR's `group`."""
    with path.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    labels = {}
    for row in rows:
        label = row["drusen"] if "drusen" in row else int(row["group"] in ("drusen", "dry_amd"))
        if label != "":
            image = (path.parent / row["image"]).resolve()
            labels[image] = bool(int(label)), f"{path}:{row.get('patient') or image}"
    return labels


def is_contradicted(stage, has_drusen):
    return stage == "none" if has_drusen else stage in AMD_STAGES


def compute_recall(priorities, contradictions, fraction):
    """The fraction of contradictions in the queue's start. Ties share the last positions."""
    length = round(fraction * len(priorities))
    cut = np.sort(priorities)[::-1][max(length - 1, 0)]
    is_above = priorities > cut
    tied = contradictions[priorities == cut].mean() * (length - is_above.sum())
    return (contradictions[is_above].sum() + tied) / max(contradictions.sum(), 1)


def main(directory, tables):
    labels = {image: label for table in tables for image, label in read_labels(table).items()}
    with open_study(directory) as study:
        paths = {record.id: record.path.resolve() for record in study.list_records()}
        entries = [(row, paths[image_id]) for row, _, image_id in list_entries(study)]
    labelled = [(row, *labels[path]) for row, path in entries if path in labels]
    if not labelled:
        raise SystemExit(f"no image of {directory} is in the tables")
    priorities = np.array([row["review_priority"] for row, _, _ in labelled])
    contradictions = np.array(
        [is_contradicted(row.get("drusen_stage_min"), label) for row, label, _ in labelled]
    )
    patients = np.array([patient for _, _, patient in labelled])
    print(f"{contradictions.sum()} of {len(labelled)} labelled eyes contradict their label")
    rows = []
    for fraction in QUEUE_FRACTIONS:

        def compute_sample_recall(indices, fraction=fraction):
            return compute_recall(priorities[indices], contradictions[indices], fraction)

        interval = bootstrap_statistic(compute_sample_recall, patients)
        recall = format_interval(compute_sample_recall(slice(None)), *interval)
        rows.append({"start of the queue": f"{fraction:.0%}", "contradictions in it": recall})
    print(format_markdown(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a results directory")
    parser.add_argument("tables", type=Path, nargs="+", help="CSV: image, and drusen or group")
    main(**vars(parser.parse_args()))
