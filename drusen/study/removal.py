"""`--remove` and `--discard`: the only ways in which a study loses what it holds."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from drusen.errors import format_list, require
from drusen.io.locking import lock_directory
from drusen.study.editing import clear_undo_history, remeasure_record, reopen_review, set_values
from drusen.study.export import export_study, import_edited_table
from drusen.study.identity import COMMAND_AUTHOR
from drusen.study.inputs import PathResolver
from drusen.study.merge import forget_fields
from drusen.study.migration import open_study
from drusen.study.parallel import run_in_threads
from drusen.study.record import (
    COLUMN_PREFIX,
    LANDMARK_FIELDS,
    ImageRecord,
    Review,
    get_supplied_values,
)
from drusen.study.store import Study

_FIELDS = {
    "landmarks": LANDMARK_FIELDS,
    "scale": ("um_per_px",),
    **{name: (name,) for name in (*LANDMARK_FIELDS, "eye", "um_per_px", "mask", "review")},
}


def remove_images(directory: Path, inputs: Sequence[str]) -> int:
    """Delete the images' rows, masks, history and exported files; return how many there were."""
    with open_study(directory) as study, lock_directory(directory):
        import_edited_table(study)
        records = _select_records(study, inputs)
        study.remove_records(records)
        export_study(study)
    return len(records)


def discard_values(directory: Path, inputs: Sequence[str], names: Sequence[str]) -> int:
    """Clear what the user supplied under `names`; return how many images were named.

    An image whose only mask was the user's is left with an error row, until the model has run.
    """
    with open_study(directory) as study, lock_directory(directory):
        import_edited_table(study)
        columns = _list_user_columns(study)
        known = {column: (COLUMN_PREFIX + column,) for column in columns} | _FIELDS
        known["all"] = tuple(field for fields in known.values() for field in fields)
        for name in names:
            require(name in known, f"--discard {name}: expected one of {', '.join(known)}")
        fields = {field for name in names for field in known[name]}

        def discard_fields(record: ImageRecord) -> ImageRecord:
            return study.update_record(
                record.id,
                lambda current: _clear_fields(study, current, fields),
                COMMAND_AUTHOR,
                f"discarded {', '.join(names)}",
            )

        records = run_in_threads(discard_fields, _select_records(study, inputs), "Discarding")
        filled = {name for one in study.list_records() for name in one.metadata.extra_columns}
        kept = [name for name in columns if name in filled or COLUMN_PREFIX + name not in fields]
        study.set_setting("user_columns", kept)
        export_study(study)
    return len(records)


def _list_user_columns(study: Study) -> list[str]:
    names = (name for record in study.list_records() for name in record.metadata.extra_columns)
    return list(dict.fromkeys([*(study.get_setting("user_columns") or []), *names]))


def _select_records(study: Study, inputs: Sequence[str]) -> list[ImageRecord]:
    """Each input is an `image` cell, a file, a directory or a pattern. The files may have gone."""
    require(
        inputs and all(inputs), "name the images, as paths or as their `image` cells in results.csv"
    )
    records = study.list_records()
    by_image = {record.image: record for record in records}
    current = {record.location: record for record in records if not record.is_replaced}
    resolver = PathResolver()
    selected: dict[int, ImageRecord] = {}
    unmatched = []
    for text in inputs:
        location = resolver.get_location(text)
        if record := current.get(location) or by_image.get(text):
            found = [record]
        else:
            prefix = os.path.join(os.path.realpath(text), "")  # noqa: PTH118 - keeps the separator
            found = [
                record
                for record in current.values()
                if record.location.startswith(prefix) or Path(record.label).full_match(text)
            ]
        selected |= {record.id: record for record in found}
        if not found:
            unmatched.append(text)
    require(not unmatched, f"not in the study, so nothing was changed: {format_list(unmatched)}")
    return list(selected.values())


def _clear_fields(study: Study, record: ImageRecord, fields: set[str]) -> ImageRecord:
    forgotten = fields | {"mask_file", "mask_pixels"} if "mask" in fields else fields
    changed = replace(record, last_supplied=forget_fields(record.last_supplied, forgotten))
    values = dict.fromkeys(fields & get_supplied_values(record.metadata).keys())
    if "review" in fields:
        changed = replace(changed, review=Review())
    changed = set_values(study, changed, values)
    if "mask" in fields and record.correction:
        error = "" if record.model else "its mask was discarded: measure the image again"
        changed = replace(reopen_review(clear_undo_history(changed)), correction=None, error=error)
        changed = remeasure_record(study, changed)
    columns = changed.metadata.extra_columns
    columns = {name: text for name, text in columns.items() if COLUMN_PREFIX + name not in fields}
    changed = replace(changed, metadata=replace(changed.metadata, extra_columns=columns))
    return record if changed == record else changed
