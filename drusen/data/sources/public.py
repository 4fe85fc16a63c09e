"""The public collections from which the bundled model learns, with their graders' labels."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from drusen.data.sample import Sample, Source, resolve_directory
from drusen.data.sources.published import get_stare_block
from drusen.data.splits import SplitConfig, draw_splits
from drusen.errors import require
from drusen.io.tables import read_table

PSEUDO_LABELS_TABLE = "pseudo_labels.csv"
_FIVES_BLOCK_SIZE = 10  # FIVES names no patients, and repeats an eye under near numbers.

type Row = Mapping[str, str]


class _Labels(NamedTuple):
    """What a row of `labels.csv` says for certain; None is unknown."""

    patient: str
    drusen: bool | None = None
    other_lesion: bool | None = None
    ungradable: bool | None = None


def _decide_label(is_positive: object, is_negative: object) -> bool | None:
    return True if is_positive else False if is_negative else None


def _parse_odir_row(row: Row) -> _Labels:
    keywords = row["keywords"]
    group = row.get("group", "other")
    return _Labels(
        f"odir-{row['patient']}",
        drusen=group in ("drusen", "dry_amd"),
        other_lesion=_decide_label(
            re.search("wet age|pathological myopia|myopic maculopathy", keywords),
            not re.search("atroph|maculopathy|severe|proliferative d|laser|occlu|myopi", keywords),
        ),
        ungradable=_decide_label(False, group != "other"),
    )


def _parse_stare_row(row: Row) -> _Labels:
    diagnosis = row["diagnosis"]
    return _Labels(
        f"stare-{get_stare_block(Path(row['image']))}",
        drusen=_decide_label(row["drusen"] == "1", row["drusen"] == "0"),
        other_lesion=_decide_label(
            re.search("Choroidal Neovascularization|Geographic Atrophy", diagnosis),
            all(re.match("Normal|Drusen", part) for part in diagnosis.split(" AND ")),
        ),
        ungradable=_decide_label(False, row["drusen"] == "1" or diagnosis == "Normal"),
    )


def _parse_deepdrid_row(row: Row) -> _Labels:
    clarity = int(row["clarity"])
    return _Labels(
        f"deepdrid-{row['patient']}",
        other_lesion=_decide_label(False, int(row["retinopathy_grade"]) <= 2),
        ungradable=_decide_label(clarity <= 4, clarity >= 8),
    )


def _parse_fives_row(row: Row) -> _Labels:
    diagnosis = row["diagnosis"]
    number = int(Path(row["image"]).stem.partition("_")[0])
    return _Labels(
        f"fives-{number // _FIVES_BLOCK_SIZE}",
        drusen=_decide_label(False, diagnosis == "normal"),
        other_lesion=_decide_label(diagnosis == "amd", diagnosis in ("normal", "glaucoma")),
        ungradable=_decide_label(
            row["contrast_ok"] == "0", row["sharpness_ok"] == row["illumination_ok"] == "1"
        ),
    )


def _parse_idrid_row(row: Row) -> _Labels:
    is_mild = int(row["retinopathy_grade"]) <= 1
    return _Labels(Path(row["image"]).stem, other_lesion=_decide_label(False, is_mild))


# Each collection's row parser and test fraction.
_COLLECTIONS: dict[str, tuple[Callable[[Row], _Labels], float]] = {
    "odir": (_parse_odir_row, 0.2),
    "odir-look-alikes": (_parse_odir_row, 0.2),
    "stare": (_parse_stare_row, 0.2),
    "deepdrid": (_parse_deepdrid_row, 0.3),
    "fives": (_parse_fives_row, 0.3),
    "idrid-landmarks": (_parse_idrid_row, 0.2),
}


@dataclass(frozen=True)
class PublicSource(Source):
    """A directory for each collection, with its `labels.csv`. docs/model-card.md has the columns.

    Each collection is split by itself, so omitting one does not move the others' patients.

    Attributes:
        collections: The directories to use.
        pseudo_labels: The output of `recipes.pseudo_labels`: model-labelled masks, and drusen
            labels for images that have none. Only training images take them.
    """

    collections: Sequence[str] = tuple(_COLLECTIONS)
    pseudo_labels: str | None = None

    def samples(self, scratch: Path) -> list[Sample]:
        samples = [sample for sample, _ in self.read_collections()]
        if self.pseudo_labels:
            directory = resolve_directory(self.pseudo_labels, "dataset.pseudo_labels")
            table = read_table(directory / PSEUDO_LABELS_TABLE, ["drusen", "mask"])
            rows = {row["image"]: row for row in table.values()}
            samples = [_add_pseudo_label(s, rows.get(s.name), directory) for s in samples]
        return [s for s in samples if s.label is not None or s.auxiliary_labels]

    def read_collections(self) -> list[tuple[Sample, Row]]:
        """Return every image with its split and its graders' labels, and its `labels.csv` row."""
        return [pair for name in self.collections for pair in self._read_collection(name)]

    def _read_collection(self, name: str) -> list[tuple[Sample, Row]]:
        require(
            name in _COLLECTIONS,
            f"dataset.collections must be among {', '.join(_COLLECTIONS)}, got {name}",
        )
        parse_row, test_fraction = _COLLECTIONS[name]
        directory = self.folder() / name
        rows = list(read_table(directory / "labels.csv").values())
        if name == "stare":
            rows = [row for row in rows if row["drusen"]]
        samples = [_make_sample(directory, row, parse_row(row)) for row in rows]
        strata = [
            bool(sample.label) or row.get("diagnosis") == "amd"
            for sample, row in zip(samples, rows, strict=True)
        ]
        config = SplitConfig(test_fraction=test_fraction, val_fraction=0.2)
        samples = draw_splits(samples, [sample.name for sample in samples], strata, config)
        return list(zip(samples, rows, strict=True))


def _make_sample(directory: Path, row: Row, labels: _Labels) -> Sample:
    image = directory / row["image"]
    auxiliary = {"other_lesion": labels.other_lesion, "ungradable": labels.ungradable}
    return Sample(
        f"{directory.name}/{image.name}",
        image,
        label=labels.drusen,
        patient=labels.patient,
        auxiliary_labels={name: value for name, value in auxiliary.items() if value is not None},
    )


def _add_pseudo_label(sample: Sample, row: Row | None, directory: Path) -> Sample:
    if row is None or sample.split != "train":
        return sample
    label = row["drusen"] == "1" if sample.label is None else sample.label
    mask = directory / row["mask"] if label and row["mask"] else None
    return replace(sample, label=label, mask=mask)
