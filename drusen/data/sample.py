"""The interface of a data set: a `Source` lists a `Sample` for each image."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from drusen.data.patients import infer_patients
from drusen.errors import format_list, require

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {split: split for split in SPLITS} | {
    "training": "train",
    "validation": "val",
    "validate": "val",
    "valid": "val",
    "testing": "test",
}
AUXILIARY_LABELS = ("other_lesion", "ungradable")


@dataclass(frozen=True)
class Sample:
    """One image of a data set, with its annotations.

    Attributes:
        name: How results refer to it.
        image: The image's path.
        mask: The path of its lesion mask, if it has one.
        label: Whether the image shows the lesion, if that is known apart from a mask.
        patient: Images of one patient stay in one split. If empty, it is inferred from `image`.
        split: One of `SPLITS`, or empty to have it drawn.
        auxiliary_labels: The known ones among `AUXILIARY_LABELS`.
        location: The table and line that list it, for messages.
    """

    name: str
    image: Path
    mask: Path | None = None
    label: bool | None = None
    patient: str = ""
    split: str = ""
    auxiliary_labels: Mapping[str, bool] = field(default_factory=dict, hash=False)
    location: str = field(default="", compare=False)

    @property
    def patient_or_name(self) -> str:
        """An image of no known patient counts as a patient of its own."""
        return self.patient or self.name

    def describe(self) -> str:
        """Its name and, if a table lists it, the line."""
        return f"{self.name} ({self.location})" if self.location else self.name


@dataclass(frozen=True)
class Source:
    """A data set's layout. A subclass's fields are the keys that its YAML file adds.

    Attributes:
        root: The data set's directory.
        patient_pattern: A regular expression whose first group is the patient; see
            `infer_patients`.
    """

    root: str | None = None
    patient_pattern: str | None = None

    demonstration: ClassVar[bool] = False

    def samples(self, scratch: Path) -> list[Sample]:
        """Subclasses list their images here, and keep any that they generate under `scratch`."""
        raise NotImplementedError

    def folder(self) -> Path:
        """`root` as a path, checked to exist."""
        return resolve_directory(self.root, "dataset.root")

    def load_samples(self, scratch: Path) -> list[Sample]:
        """`samples`, checked, with canonical split names and with patients inferred."""
        samples = [_normalize_sample(sample) for sample in self.samples(scratch)]
        require(samples, "the data set holds no images")
        _check_label_agreement(samples, [sample.image for sample in samples])
        patients = infer_patients(
            [sample.image for sample in samples],
            [sample.patient for sample in samples],
            self.patient_pattern,
        )
        return [replace(s, patient=patient) for s, patient in zip(samples, patients, strict=True)]


def resolve_directory(path: str | None, key: str) -> Path:
    """The existing directory that the config key `key` names."""
    require(path, f"this data set needs {key}=DIR")
    directory = Path(str(path)).expanduser()
    require(directory.is_dir(), f"{key}: there is no directory {directory}")
    return directory


def normalize_split(split: str | None, location: str) -> str:
    """One of `SPLITS`, or "" for none. The error for an unknown name starts with `location`."""
    name = str(split or "").strip().lower()
    require(
        not name or name in SPLIT_ALIASES,
        f"{location}: split must be train, val or test, got {split!r}",
    )
    return SPLIT_ALIASES.get(name, "")


def check_labels(
    samples: Sequence[Sample], image_digests: Sequence[str], lesion_pixel_counts: Sequence[int]
) -> None:
    """Raise if copies of an image differ in a label, or `drusen=0` has lesions in its mask."""
    _check_label_agreement(samples, image_digests)
    conflicts = [
        sample.describe()
        for sample, pixel_count in zip(samples, lesion_pixel_counts, strict=True)
        if sample.label is not None and not sample.label and pixel_count
    ]
    require(not conflicts, f"drusen=0, but the mask has lesions: {format_list(conflicts, 10)}")


def _normalize_sample(sample: Sample) -> Sample:
    """A user's source may give strings for paths, and NumPy's numbers for patients and labels."""
    return replace(
        sample,
        image=Path(sample.image),
        mask=Path(sample.mask) if sample.mask else None,
        label=None if sample.label is None else bool(sample.label),
        patient="" if sample.patient is None else str(sample.patient),
        split=normalize_split(sample.split, sample.describe()),
    )


def _check_label_agreement(samples: Sequence[Sample], image_keys: Sequence[Hashable]) -> None:
    groups: dict[tuple[Hashable, str], list[tuple[Sample, bool]]] = defaultdict(list)
    for sample, key in zip(samples, image_keys, strict=True):
        for column, label in {"drusen": sample.label, **sample.auxiliary_labels}.items():
            if label is not None:
                groups[key, column].append((sample, label))
    conflicts = [
        " and ".join(f"{column}={int(label)} for {sample.describe()}" for sample, label in group)
        for (_, column), group in groups.items()
        if len({label for _, label in group}) > 1
    ]
    require(not conflicts, f"one image has conflicting labels: {format_list(conflicts)}")
