"""Open or create a study, and migrate a results directory of format 1.

Format 1 kept a JSON file for each image in `.records/`, and the user's own columns only in
results.csv. It stored no content hash, only a digest that mixes the hash with the model's identity.
"""

import hashlib
import json
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np

from drusen.errors import DrusenError, WriteError, require
from drusen.grading.grade import LESION_COLUMNS
from drusen.io.discovery import OUTPUT_MARKER, get_stem
from drusen.io.files import hash_file, read_json
from drusen.io.images import decode_file, load_image
from drusen.io.tables import encode_rows, format_cell, read_table
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.resample import resize
from drusen.report.page import INDEX
from drusen.study.analysis import ImageAnalysis
from drusen.study.columns import PROVENANCE_COLUMNS, RESULT_COLUMNS
from drusen.study.editing import MEASURED_FIELDS
from drusen.study.identity import COMMAND_AUTHOR, SourceFile, follow_relocation, scan_file
from drusen.study.image_files import list_image_files
from drusen.study.inputs import PathResolver, choose_output_names
from drusen.study.manifest import get_user_column_name, parse_manifest, read_manifest_cells
from drusen.study.measurement import MEASUREMENT_COLUMNS
from drusen.study.metadata import ImageMetadata
from drusen.study.outputs import BACKUP_DIRECTORY, LESIONS, RESULTS, ExportWriter, lock_exports
from drusen.study.parallel import print_notice, run_in_threads
from drusen.study.record import COLUMN_PREFIX, ImageRecord, Segmentation, get_supplied_values
from drusen.study.serialization import attach_blobs, encode_json, encode_mask, encode_probability
from drusen.study.store import STUDY_FILE, Study

_RECORDS = ".records"
_VIEW_FILE = re.compile(r"[0-9a-f]{24}\.(jpg|js)")
_STATUSES = ("ok", "partial", "ungradable", "error")
# The SHA-256 of the locator that 0.1.0 bundled, which is part of each record's `source`.
_FORMAT_1_LOCATOR = "9449e64728a4a79a4a474e61f54e45f680ac3106d33bbd82bad0be98b35b1db3"
_MIN_PICTURE_CORRELATION = 0.8
# Outside the retina, a picture with no level above this shows nothing legible.
_MAX_BACKGROUND_LEVEL = 60


def is_study(directory: Path) -> bool:
    """Whether `directory` holds results of either format."""
    has_table = (directory / RESULTS).exists() and (directory / "masks" / OUTPUT_MARKER).exists()
    return (directory / STUDY_FILE).exists() or (directory / _RECORDS).is_dir() or has_table


def open_study(directory: Path, create: bool = False) -> Study:
    """Open the study in `directory`, which is migrated first if it has format 1."""
    path = directory / STUDY_FILE
    require(
        create or is_study(directory),
        f"{directory} is not a results directory: it has no {STUDY_FILE}",
    )
    if not path.exists():
        with lock_exports(directory):
            if not path.exists():
                _create_study(directory)
    study = Study(path)
    try:
        follow_relocation(study)
    except BaseException:
        study.close()
        raise
    return study


def identify_migrated_records(study: Study, files: Sequence[SourceFile]) -> None:
    """Give a content hash to each migrated record whose image was missing, and is in `files`."""
    pending = [record for record in study.list_records() if record.format_1_source]
    if not pending:
        return
    files_by_source = {
        _hash_json(method, file.content_hash, None): file
        for method in {(record.format_1_source or {})["method"] for record in pending}
        for file in files
    }
    files_by_name = defaultdict(list)
    for file in files:
        files_by_name[Path(file.location).name].append(file)
    for record in pending:
        assert record.format_1_source
        if source := record.format_1_source["source"]:
            candidates = [files_by_source[source]] if source in files_by_source else []
        else:
            named = files_by_name[record.path.name]
            candidates = [file for file in named if _is_source_file(study, record, file)]
        if len({file.content_hash for file in candidates}) == 1:
            content_hash = candidates[0].content_hash
            study.save_record(
                replace(
                    study.get_record(record.id), content_hash=content_hash, format_1_source=None
                )
            )


def _create_study(directory: Path) -> None:
    is_format_1 = is_study(directory)
    with _create_atomically(directory) as study:
        if is_format_1:
            _Migration(study).import_directory()
    if is_format_1:
        shutil.rmtree(directory / _RECORDS, ignore_errors=True)
        print_notice(
            f"Migrated {directory}. The earlier files are in {directory / BACKUP_DIRECTORY}"
        )


@contextmanager
def _create_atomically(directory: Path) -> Iterator[Study]:
    """A new study, which takes its name only when it is complete."""
    temporary = directory / f".{uuid.uuid4().hex}.partial"
    try:
        with Study(temporary, create=True) as study:
            yield study
        temporary.replace(directory / STUDY_FILE)
    except OSError as error:
        raise WriteError(f"cannot write to {directory}: {error.strerror or error}") from None
    finally:
        temporary.unlink(missing_ok=True)


class _Migration:
    """Reads a directory of format 1 into an empty study. It changes none of the old files."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.directory = study.directory
        self.writer = ExportWriter(study)
        self.resolver = PathResolver()
        self._outdated_rows: dict[str, dict[str, str]] = {}
        self._added_columns: list[str] = []

    def import_directory(self) -> None:
        """Back up, then add each record in the order of results.csv."""
        table = self.directory / RESULTS
        rows = list(read_manifest_cells(table).values()) if table.exists() else []
        require(
            not (rows and "row_id" in rows[0] and "mask_source" in rows[0]),
            f"{self.directory / STUDY_FILE} is missing. Restore it, or measure into a new --out "
            f"with --manifest {table}",
        )
        self._back_up_directory()
        saved_records = self._read_saved_records(rows)
        self._find_outdated_rows(rows, saved_records)
        names = [_get_mask_name(saved) for saved in saved_records]
        unnamed = [
            saved["path"] for saved, name in zip(saved_records, names, strict=True) if not name
        ]
        paths = [
            Path(self.resolver.get_location(get_stem(Path(path)) + ".png")) for path in unnamed
        ]
        new_names = iter(choose_output_names(paths, list(map(str, paths)), filter(None, names)))
        named = [
            (saved, name or next(new_names))
            for saved, name in zip(saved_records, names, strict=True)
        ]

        # In batches, so that the blobs of a large study do not all stay in memory.
        for start in range(0, len(named), 200):
            batch = named[start : start + 200]
            records = run_in_threads(lambda item: self._convert_record(*item), batch, "Migrating")
            with self.study.begin_transaction():
                for (saved, _), record in zip(batch, records, strict=True):
                    self._add_record(record, saved)
        self._back_up_unused_views()
        # Without a checksum, results.csv counts as edited: its user columns are imported next.
        self.writer.record_file(RESULTS, "", "")
        self.writer.record_file(LESIONS, "")  # An edited one is in the backup.
        if any(
            (self.directory / mark).exists()
            for mark in (f"report/{OUTPUT_MARKER}", f"{_RECORDS}/report.claimed")
        ):
            self.writer.record_file(INDEX, "", "")
        self.writer.save_entries()

    def _back_up_directory(self) -> None:
        backup = self.directory / BACKUP_DIRECTORY
        backup.mkdir(exist_ok=True)
        (backup / OUTPUT_MARKER).touch()
        for name in _RECORDS, "masks", "probabilities":
            if (self.directory / name).is_dir():
                shutil.copytree(self.directory / name, backup / name, dirs_exist_ok=True)
        for name in RESULTS, LESIONS:
            if (self.directory / name).exists():
                shutil.copyfile(self.directory / name, backup / name)

    def _read_saved_records(self, rows: Sequence[dict[str, str]]) -> list[dict[str, Any]]:
        """The JSON records. One that is missing or corrupt is rebuilt from the tables."""
        saved_by_image = {}
        for path in sorted((self.directory / _RECORDS).glob("*.json")):
            try:
                saved = json.loads(path.read_bytes())
                saved_by_image[saved["row"]["image"]] = saved
            except ValueError, KeyError, TypeError:
                print_notice(f"{path} is corrupt: its row is taken from {RESULTS}")
        listed = {row["image"]: row for row in rows if row["image"]}
        lost = [row for row in listed.values() if row["image"] not in saved_by_image]
        lost = [row for row in lost if row.get("status") in _STATUSES]
        lesions = defaultdict(list)
        if lost and (self.directory / LESIONS).exists():
            for lesion in read_table(self.directory / LESIONS, LESION_COLUMNS).values():
                cells = [_parse_cell(lesion.get(column, "")) for column in LESION_COLUMNS]
                lesions[lesion["image"]].append(cells)
        for row in lost:
            saved_by_image[row["image"]] = _rebuild_record(row, lesions[row["image"]])
        order = dict.fromkeys([*listed, *sorted(saved_by_image)])
        return [saved_by_image[image] for image in order if image in saved_by_image]

    def _find_outdated_rows(
        self, rows: Sequence[dict[str, str]], saved_records: Sequence[dict[str, Any]]
    ) -> None:
        """After a killed run, results.csv lags behind the records: a difference is not an edit."""
        if not rows or (self.directory / LESIONS).exists():  # Each run deleted it until its end.
            return
        checksums = self.directory / _RECORDS / f"{RESULTS}.sha256"
        checksum = hash_file(self.directory / RESULTS).encode()
        is_unedited = checksums.exists() and checksum in checksums.read_bytes()
        saved_rows = {saved["row"]["image"]: saved["row"] for saved in saved_records}
        for row in rows:
            saved_row = saved_rows.get(row["image"], {})
            if is_unedited or any(
                row.get(name) != format_cell(saved_row.get(name))
                for name in ("status", "model_id", "area_px", "grid_count", "scale_source")
                if name in row
            ):
                self._outdated_rows[row["image"]] = row
        with suppress(DrusenError):
            self._added_columns = read_json(self.directory / _RECORDS / "remarks").get(
                "columns", []
            )

    def _get_table_values(self, record: ImageRecord) -> dict[str, Any]:
        """What 0.1.0 wrote in the editable cells of the row, without the user's added columns."""
        values = record.get_exported_values()
        if cells := self._outdated_rows.get(record.label):
            added = {COLUMN_PREFIX + get_user_column_name(name) for name in self._added_columns}
            with suppress(DrusenError):  # The import of the table reports an invalid cell.
                (row,) = parse_manifest(self.directory / RESULTS, {0: cells}).rows
                return {
                    name: value
                    for name, value in row.values.items()
                    if name in MEASURED_FIELDS or (name in values and name not in added)
                }
        return values

    def _back_up_unused_views(self) -> None:
        """Back up the files in `report/` that no record has kept. The next export deletes them."""
        kept = set(self.writer.list_names())
        for path in (self.directory / "report").glob("*.j*"):
            if _VIEW_FILE.fullmatch(path.name) and (name := f"report/{path.name}") not in kept:
                backup = self.directory / BACKUP_DIRECTORY / name
                backup.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, backup)
                self.writer.record_file(name, "", "")

    def _convert_record(self, saved: dict[str, Any], name: str) -> ImageRecord:
        row = saved["row"]
        provenance = {column: row.get(column) or "" for column in PROVENANCE_COLUMNS}
        is_user_mask = provenance["model_id"] == "user-masks"
        record = ImageRecord(
            self.resolver.get_location(saved["path"]),
            row["image"],
            name,
            metadata=_convert_metadata(saved),
            # The digest of a user's mask is mixed into `source` too, and was not kept.
            format_1_source={
                "method": _hash_json(provenance, _FORMAT_1_LOCATOR),
                "source": "" if is_user_mask else saved["source"],
                "picture": saved["files"].get("picture", ""),
            },
        )
        if row["status"] == "error":
            error = row.get("message") or "error"
            record = replace(record, error=error, error_provenance=provenance)
            if not (is_user_mask and saved["finding"]):
                file = next(
                    (one for one in self._scan_candidates(record) if one.content_hash), None
                )
                return _assign_file(record, file) if file else replace(record, format_1_source=None)
        segmentation = Segmentation("user" if is_user_mask else "model", provenance)
        record, segmentation = self._attach_files(record, segmentation, saved)
        result = {column: row.get(column) for column in MEASUREMENT_COLUMNS}
        if row["status"] == "ungradable":
            segmentation = replace(segmentation, ungradable_reason=row.get("message") or "unknown")
            result = {"status": "ungradable", "message": row.get("message")}
        else:
            result["mask_source"] = segmentation.source
        record = replace(
            record,
            model=None if is_user_mask else segmentation,
            correction=segmentation if is_user_mask else None,
            result=result,
            unsaved_lesions=encode_rows(saved["lesions"]),
        )
        locations = []
        for file in self._scan_candidates(record):
            if _is_source_file(self.study, record, file):
                return _assign_file(record, file)
            if file.content_hash:
                locations.append(file.location)
        # If its path holds another image, the next batch marks this record as replaced.
        return replace(record, location=locations[0]) if locations else record

    def _attach_files(
        self, record: ImageRecord, segmentation: Segmentation, saved: dict[str, Any]
    ) -> tuple[ImageRecord, Segmentation]:
        files = saved["files"]
        contents = {}
        mask_path = self._find_file(files.get("mask"))
        # An edited mask is not the one that the row measured. The backup has it.
        if mask_path and saved["mask_digest"] in ("", hash_file(mask_path)):
            with suppress(DrusenError):
                contents["mask"] = encode_mask(_read_grey_levels(mask_path) > 0)
        box = slice(None), slice(None)
        has_view = False
        if saved["finding"]:
            analysis = ImageAnalysis.from_dict(saved["finding"])
            if picture := self._find_file(files.get("picture")):
                has_view = _shows_only_retina(picture)
                analysis = replace(analysis, fov=replace(analysis.fov, is_isolated=has_view))
            contents["analysis"] = encode_json(analysis.to_dict())
            contents["fov"] = encode_json(analysis.fov.to_dict())
            box = analysis.fov.box
        if probability_path := self._find_file(files.get("probability")):
            with suppress(DrusenError):
                levels = _read_grey_levels(probability_path)
                contents["probability"] = encode_probability(levels[box])
        record, digests = attach_blobs(record, **contents)
        record = replace(
            record,
            exports_probability="probability" in files,
            view_key=PurePosixPath(files["picture"]).stem if has_view else "",
        )
        return record, replace(segmentation, is_isolated=has_view, **digests)

    def _add_record(self, record: ImageRecord, saved: dict[str, Any]) -> None:
        # So that the command that made the directory, repeated, does not undo a later correction.
        values = get_supplied_values(record.metadata)
        if record.metadata.scale_source == "flag":
            values.pop("um_per_px", None)
        if record.correction:
            values["mask_pixels"] = record.mask_hash
        last_supplied = {name: str(value) for name, value in values.items()}
        record = self.study.add_record(replace(record, last_supplied=last_supplied))
        record = self.study.save_record(record, COMMAND_AUTHOR, "migrated from format 1")
        # The base for the old table, which has no row_id.
        self.study.add_row_version(record, "", self._get_table_values(record))
        sources = list_image_files(record, has_report=True)
        for name, source in sources.items():
            self.writer.record_file(name, source)
        if (name := f"masks/{record.name}.png") not in sources and self._find_file(name):
            self.writer.record_file(name, "", saved["mask_digest"])

    def _scan_candidates(self, record: ImageRecord) -> Iterator[SourceFile]:
        """The image's old path and, since the study may have moved, its relative path from here."""
        label = Path(record.label)
        directory = self.directory.resolve()
        paths = [base / label for base in (Path.cwd(), directory.parent)]
        old_working_directory = Path(*record.path.parts[: -len(label.parts)])
        paths.insert(0 if directory.is_relative_to(old_working_directory) else 2, record.path)
        for location in dict.fromkeys(map(self.resolver.get_location, paths)):
            yield scan_file(location, record.label)

    def _find_file(self, name: str | None) -> Path | None:
        is_inside = name and not (Path(name).is_absolute() or ".." in Path(name).parts)
        return (
            self.directory / name
            if name and is_inside and (self.directory / name).is_file()
            else None
        )


def _assign_file(record: ImageRecord, file: SourceFile) -> ImageRecord:
    return replace(
        record,
        location=file.location,
        content_hash=file.content_hash,
        signature=file.signature,
        format_1_source=None,
    )


def _is_source_file(study: Study, record: ImageRecord, file: SourceFile) -> bool:
    """By the record's digest if it has one; else by the mask's size and the report's picture."""
    assert record.format_1_source
    if file.content_hash is None:
        return False
    if source := record.format_1_source["source"]:
        return source == _hash_json(record.format_1_source["method"], file.content_hash, None)
    try:
        rgb = load_image(Path(file.location)).rgb
    except DrusenError:
        return False
    mask = study.read_mask(record)
    if mask is not None and mask.shape != rgb.shape[:2]:
        return False
    if fov := study.read_fov(record):
        for directory in study.directory / BACKUP_DIRECTORY, study.directory:
            with suppress(DrusenError):
                picture = load_image(directory / record.format_1_source["picture"]).rgb
                details = [_extract_details(one) for one in (rgb[fov.box], picture)]
                return bool(np.corrcoef(details)[0, 1] > _MIN_PICTURE_CORRELATION)
    return True


def _shows_only_retina(picture: Path) -> bool:
    """The field of view of 0.1.0 could include a page, a band or a burnt-in name."""
    try:
        rgb = load_image(picture).rgb
        fov = find_fov(rgb)
    except DrusenError:
        return False
    margin = np.ones((2 * max(rgb.shape) // 100 + 1,) * 2, np.uint8)
    is_background = cv2.dilate(fov.get_full_mask().view(np.uint8), margin) == 0
    is_blank = rgb[is_background].max(initial=0) <= _MAX_BACKGROUND_LEVEL
    return bool(fov.is_isolated and not fov.text_boxes and is_blank)


def _extract_details(rgb: np.ndarray) -> np.ndarray:
    """The vessels and lesions in the middle of the field: the high frequencies of green."""
    green = resize(np.ascontiguousarray(rgb[..., 1]), (96, 96)).astype(np.float32)
    return np.asarray((green - cv2.GaussianBlur(green, (0, 0), 3))[24:72, 24:72].ravel())


def _convert_metadata(saved: dict[str, Any]) -> ImageMetadata:
    row = saved["row"]
    if saved["known"]:
        metadata = ImageMetadata.from_dict(saved["known"])
    else:  # An error, or a rebuilt record: what the user supplied is only in the row.
        is_error = row["status"] == "error"
        points = {
            name: (row.get(f"{name}_x_px"), row.get(f"{name}_y_px")) for name in ("fovea", "disc")
        }
        is_scale_supplied = row.get("scale_source") in ("manifest", "flag")
        metadata = ImageMetadata.from_dict(
            {
                **{name: point for name, point in points.items() if None not in point},
                "eye": row.get("eye")
                if is_error or row.get("eye") != row.get("landmarks_eye")
                else None,
                "um_per_px": row.get("um_per_px") if is_scale_supplied else None,
                "scale_source": row["scale_source"] if is_scale_supplied else "manifest",
                "extra_columns": {
                    name: row[name] or "" for name in row if name not in RESULT_COLUMNS
                },
            }
        )
    columns = {get_user_column_name(name): text for name, text in metadata.extra_columns.items()}
    return replace(metadata, extra_columns=columns)


def _rebuild_record(row: dict[str, str], lesions: list[list[Any]]) -> dict[str, Any]:
    text_columns = {"image", "message", "mask", "probability", *PROVENANCE_COLUMNS}
    is_text = {name: name in text_columns or name not in RESULT_COLUMNS for name in row}
    return {
        "path": row["image"],
        "row": {name: cell if is_text[name] else _parse_cell(cell) for name, cell in row.items()},
        "files": {kind: row[kind] for kind in ("mask", "probability") if row.get(kind)},
        "lesions": lesions,
        **dict.fromkeys(("source", "mask_digest"), ""),
        **dict.fromkeys(("finding", "known")),
    }


def _get_mask_name(saved: dict[str, Any]) -> str:
    file = saved["files"].get("mask", "")
    is_valid = file.startswith("masks/") and ".." not in PurePosixPath(file).parts
    return str(file.removeprefix("masks/").removesuffix(".png")) if is_valid else ""


def _parse_cell(cell: str) -> Any:
    for convert in int, float:
        with suppress(ValueError):
            return convert(cell.replace(",", "."))
    return cell or None


def _read_grey_levels(path: Path) -> np.ndarray:
    return np.asarray(np.atleast_3d(decode_file(path).pixels)[..., 0], np.uint8)


def _hash_json(*values: Any) -> str:
    """The digest of format 1, which must not follow a change to `hash_values`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
