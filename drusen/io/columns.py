"""The headers that people give to the columns that we read."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from drusen.errors import require

_ID = "(id|identifier|no|nr|num|number|code|key)"
_PERSON = "(patient|pat|subject|subj|participant|person|individual)"
_PATH = "(path|file|filename|filepath|name)"
_IMAGE = "(image|img|photo|photograph|picture|fundus)"
# For each column, patterns for `_normalize_header`'s output. An earlier pattern wins.
_ALIASES = {
    "image": (f"{_IMAGE}{_PATH}?", "path|filepath", "file|filename"),
    "mask": (f"(mask|drusenmask|segmentation){_PATH}?",),
    "patient": (
        f"({_PERSON}|pt){_ID}|id{_PERSON}|{_PERSON}",
        f".*{_PERSON}{_ID}(hash|anon|new)?",
        "patienten(id|nr|nummer)|(id)?(paciente|paziente)(id)?",
        f"mrn|pid|eid|usubjid|(case|record){_ID}",
        f"{_PERSON}name",
    ),
    "eye": ("(image|eye)?laterality|eyeside|odos", "side"),
    "visit": (f"visit({_ID}|name)?|timepoint", "visitdate"),
    "um_per_px": ("(scale)?(um|microns?|micromet(er|re)s?)(per)?(px|pix|pixel)", "pixelsizeum"),
    "drusen": ("(has|any)drusen|drusen(label|present|yn|01)",),
    "split": ("(data|dataset)split|subset|partition", "set"),
    "pigment": ("pigment(ary)?(abnormality|abnormalities|changes?)",),
    "late_amd": ("advancedamd",),
    **{
        f"{point}_{axis}_px": (f"({name}(center|centre)?{axis}|{axis}{name})(px|pixels?)?",)
        for point, name in {"fovea": "(fovea|macula)", "disc": "(optic)?dis[ck]"}.items()
        for axis in "xy"
    },
}


def resolve_headers(headers: Sequence[str], columns: Collection[str]) -> list[str]:
    """Replace each header that means one of `columns` with that column's name.

    A column's own name, in any case and with any separators, wins over its aliases, which then
    keep their headers. Two headers that mean a column equally raise a `DrusenError`.
    """
    normalized = [_normalize_header(header) for header in headers]
    resolved = list(headers)
    for column in columns:
        for pattern in _normalize_header(column), *_ALIASES.get(column, ()):
            indices = [i for i, header in enumerate(normalized) if re.fullmatch(pattern, header)]
            if indices:
                require(
                    len(indices) == 1,
                    f"the columns {' and '.join(repr(headers[i]) for i in indices)} both mean "
                    f"{column}: name the right one {column}",
                )
                resolved[indices[0]] = column
                break
    return resolved


def _normalize_header(header: str) -> str:
    """Lowercase letters and digits only, with µ as u and # as no."""
    text = unicodedata.normalize("NFKC", header).casefold().replace("μ", "u").replace("#", "no")
    return re.sub(r"[\W_]", "", text)
