"""Patients inferred from image paths, so that no patient is in two splits.

Where a name is ambiguous the rules merge rather than separate: two patients taken for one cost
a little balance between the splits, but one patient taken for two leaks into the test set.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from drusen.errors import DrusenError, format_list, require
from drusen.io.discovery import get_stem

log = logging.getLogger(__name__)

_SEPARATORS = "_-. ,()[]"
_LATERALITY = re.compile(r"(?i)(?<![a-z])((left|right)(?:[_ -]?eye)?|o[ds]|[lr]e?)(?![a-z])")
_DATE = r"(19|20)\d\d([01]\d[0-3]\d|[-_.][01]\d([-_.][0-3]\d)?)|[0-3]\d[-.][0-3]\d[-.](19|20)\d\d"
_VISIT = re.compile(
    rf"(?i)(?<!\d)({_DATE})(?!\d)|(?<![a-z])(baseline|follow[-_ ]?up\d*|"
    r"(visit|session|ses|month|week|year|day)[-_ ]?\d+|(?<=[-_ ])v\d\d?)(?![a-z\d])"
)
_EXPLICIT_PATIENT = re.compile(
    r"(?i)(?<![a-z])(patient|pat|pt|subject|subj|sub|participant)[-_ ]?(id)?[-_ ]?\d+"
)
# Names that many patients' files or directories share.
_GENERIC = re.compile(
    r"(?i)(images?|imgs?|im|photos?|pictures?|pic|scans?|fundus|retina|eyes?|cfp|colou?r|dsc|"
    r"export|data|raw|original|macula|disc|amd|drusen|normal|healthy|controls?|cases|"
    r"train(ing)?|val(id|idation)?|test(ing)?|(batch|site|set|part|fold|field)[-_ ]?\d+|[\W_])*"
)
_NUMBERED_DIRECTORY = re.compile(r"(?i)[a-z]{0,3}[-_ ]?\d+")
# Fewer numbered directories than this may be classes or grades.
_MIN_NUMBERED_DIRECTORIES = 6
# A name that over half of the images share, within these limits, is a collection's.
_MIN_SHARED_COUNT, _MAX_SHARED_COUNT = 12, 200


def infer_patients(paths: Sequence[Path], given: Sequence[str], pattern: str | None) -> list[str]:
    """Each image's patient, or "" where none is found. Logs how they were found.

    Args:
        paths: The images.
        given: The patients that the data set names, which are kept; "" for the others.
        pattern: Replaces the built-in rules. Its first group is the patient. It is searched for
            in the name without its extension or, if it holds a `/`, in the whole path.
    """
    if pattern:
        inferred = _match_pattern(paths, pattern)
        require(
            any(inferred) or any(given),
            f"dataset.patient_pattern matches no name, such as {get_stem(paths[0])}",
        )
    else:
        inferred = _apply_naming_rules(paths)
    patients = [known or found for known, found in zip(given, inferred, strict=True)]
    _log_patients(paths, given, patients, "dataset.patient_pattern" if pattern else "their paths")
    return patients


def _match_pattern(paths: Sequence[Path], pattern: str) -> list[str]:
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise DrusenError(f"dataset.patient_pattern is not valid: {error}") from None
    matches = [regex.search(p.as_posix() if "/" in pattern else get_stem(p)) for p in paths]
    return [(match and match[min(regex.groups, 1)]) or "" for match in matches]


def _apply_naming_rules(paths: Sequence[Path]) -> list[str]:
    parts = _split_relative_paths(paths)
    # How many images each directory name, and each text before a laterality, stands for.
    counts = Counter(
        name.casefold()
        for *directories, stem in parts
        for name in {*directories, _split_at_laterality(_VISIT.sub("", stem))[0]}
    )
    limit = min(max(_MIN_SHARED_COUNT, len(paths) // 2), _MAX_SHARED_COUNT)
    shared_names = {name for name, count in counts.items() if count > limit}
    patients = [_infer_patient(directories, stem, shared_names) for *directories, stem in parts]
    # `17/a.jpg` marks nothing, but many small numbered directories are patients.
    parents = [path.parent.name for path in paths]
    numbered = {
        name
        for name in set(parents)
        if _NUMBERED_DIRECTORY.fullmatch(name) and name.casefold() not in shared_names
    }
    if len(numbered) < _MIN_NUMBERED_DIRECTORIES:
        return patients
    return [
        patient or (parent if parent in numbered else "")
        for patient, parent in zip(patients, parents, strict=True)
    ]


def _split_relative_paths(paths: Sequence[Path]) -> list[list[str]]:
    """Each path's directories below those that all paths share, and then its stem."""
    directories = [path.absolute().parent.parts for path in paths]
    shared_count = len(os.path.commonprefix(directories))  # noqa: RUF071 - compares whole parts
    return [[*d[shared_count:], get_stem(p)] for d, p in zip(directories, paths, strict=True)]


def _infer_patient(directories: list[str], stem: str, shared_names: set[str]) -> str:
    """The patient in a path that marks a patient, a laterality or a visit; else ""."""

    def is_identifier(name: str) -> bool:
        return not _GENERIC.fullmatch(name) and name.casefold() not in shared_names

    if explicit := _EXPLICIT_PATIENT.search("/".join([*directories, stem])):
        return re.sub(r"[-_ ]", "", explicit[0])
    is_stem_marked = _has_marker(stem)
    if not is_stem_marked and not any(map(_has_marker, directories)):
        return ""
    prefix, suffix = _split_at_laterality(_VISIT.sub("", stem))
    number = re.search(r"\d+", suffix)
    # In `topcon_left_0001` the prefix is not a person, whereas in `smith_left_1` it is.
    has_counter = bool(number and re.fullmatch(r"(?!(19|20)\d\d$)\d{3,}", number[0]))
    if is_stem_marked and is_identifier(prefix) and (_has_digit(prefix) or not has_counter):
        return prefix

    candidates = [_split_at_laterality(_VISIT.sub("", name))[0] for name in reversed(directories)]
    directory = next(filter(is_identifier, candidates), "")
    # `amd_eyes/left/17.jpg` and `amd_eyes/img_left_17.jpg` name their patient in the file.
    if directory and (_has_digit(directory) or not _has_digit(prefix + suffix)):
        return directory
    if not is_stem_marked:
        return stem
    if number:
        return f"{prefix}_{number[0]}".lstrip("_")
    if suffix and is_identifier(suffix):
        return suffix
    # A patient's number may look like a date.
    return _split_at_laterality(stem)[0]


def _split_at_laterality(stem: str) -> tuple[str, str]:
    """The text before and after the laterality. `17_macula_OD_2` gives `17` and `2`."""
    matches = list(_LATERALITY.finditer(stem))
    # In `R001_L`, the first letter is part of the identifier.
    match = next((m for m in matches if m.start()), matches[0] if matches else None)
    prefix, suffix = (stem[: match.start()], stem[match.end() :]) if match else (stem, "")
    prefix = re.sub(r"(?<=\d)[-_ .]\D*$", "", prefix)
    return prefix.strip(_SEPARATORS), suffix.strip(_SEPARATORS)


def _has_marker(name: str) -> bool:
    return bool(_LATERALITY.search(name) or _VISIT.search(name))


def _has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)


def _log_patients(
    paths: Sequence[Path], given: Sequence[str], patients: Sequence[str], method: str
) -> None:
    examples = [
        f"{path.parent.name}/{path.name} is of {patient}"
        for path, known, patient in zip(paths, given, patients, strict=True)
        if patient and not known
    ]
    given_count = sum(map(bool, given))
    unknown_count = sum(not patient for patient in patients)
    clauses = {
        f"{given_count} have one in the data set": given_count,
        f"{len(examples)} got one from {method} ({format_list(examples, 2)})": len(examples),
        f"{unknown_count} have none, so each counts as its own patient: if several are of one "
        "patient, add a patient column or set dataset.patient_pattern": unknown_count,
    }
    log.info(
        "Found %d patients. Of %d images, %s",
        len({patient.casefold() for patient in patients if patient}),
        len(paths),
        "; ".join(clause for clause, count in clauses.items() if count),
    )
