"""DeepDRiD's pairs: two fields of one eye, photographed at one sitting."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from drusen.io.tables import read_table


class RepeatPair(NamedTuple):
    patient: int
    eye: str
    paths: tuple[Path, Path]
    min_clarity: int

    @property
    def is_for_tuning(self):
        """Whether the patient is among those that chose the settings of registration and change."""
        return self.patient % 3 == 0

    @property
    def is_sampled(self):
        """Whether the patient is in the fixed 45% sample that the change benchmark uses."""
        digest = hashlib.sha256(f"deepdrid-{self.patient}".encode()).hexdigest()
        return int(digest[:8], 16) / 16**8 < 0.45


def list_repeat_pairs(data_directory):
    directory = Path(data_directory) / "deepdrid"
    eyes = {}
    for row in read_table(directory / "labels.csv").values():
        eyes.setdefault((int(row["patient"]), Path(row["image"]).stem[:-1]), []).append(row)
    return [
        RepeatPair(
            patient,
            rows[0]["eye"],
            tuple(sorted(directory / row["image"] for row in rows)),
            min(int(row["clarity"]) for row in rows),
        )
        for (patient, _), rows in sorted(eyes.items())
        if len(rows) == 2
    ]


def format_rate(outcomes):
    """Return text such as `91.1% (41 of 45)`."""
    outcomes = list(map(bool, outcomes))
    return f"{sum(outcomes) / max(len(outcomes), 1):.1%} ({sum(outcomes)} of {len(outcomes)})"
