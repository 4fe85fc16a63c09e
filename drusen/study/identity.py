"""Which record an image file is: the same image, a moved one, or a new one."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from drusen.errors import DrusenError, require
from drusen.io.files import hash_file, hash_values
from drusen.io.images import DecodedImage, load_image
from drusen.study.inputs import choose_output_names
from drusen.study.parallel import print_notice, run_in_threads
from drusen.study.record import ImageRecord, get_supplied_values
from drusen.study.store import Study

COMMAND_AUTHOR = "drusen-predict"
# FAT's timestamps have this resolution: a younger file could change again and keep its signature.
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9


@dataclass(frozen=True)
class SourceFile:
    """An input file. `content_hash` is None if it cannot be read, and `error` then says why."""

    location: str
    label: str
    content_hash: str | None = None
    signature: str | None = None
    error: str = ""


def get_signature(location: str) -> str | None:
    """The file status that any change of content alters; None if there is no such guarantee."""
    try:
        status = os.stat(location)  # noqa: PTH116 - a Path for each of 10,000 files is slow
    except OSError, ValueError:
        return None
    now = time.time_ns()
    if min(abs(now - status.st_ctime_ns), abs(now - status.st_mtime_ns)) < _TIMESTAMP_RESOLUTION_NS:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def get_fingerprint(path: Path) -> str:
    """Identifies one save of a manifest or a mask."""
    return hash_values(hash_file(path), path.stat().st_mtime_ns)[:32]


def scan_file(location: str, label: str) -> SourceFile:
    """Hash one file."""
    signature = get_signature(location)
    try:
        return SourceFile(location, label, hash_file(Path(location)), signature)
    except DrusenError as error:
        return SourceFile(location, label, error=str(error).replace(location, label, 1))


def scan_files(labels: Mapping[str, str], records: Iterable[ImageRecord]) -> list[SourceFile]:
    """Hash the files that `labels` has by location, except those whose signature is unchanged."""
    files = {
        record.location: SourceFile(
            record.location, labels[record.location], record.content_hash, record.signature
        )
        for record in records
        if record.location in labels and _has_same_signature(record)
    }
    changed = [location for location in labels if location not in files]
    for file in run_in_threads(lambda key: scan_file(key, labels[key]), changed, "Hashing"):
        files[file.location] = file
    return [files[location] for location in labels]


def is_source_intact(record: ImageRecord) -> bool:
    """Whether the record's path still holds its content."""
    if _has_same_signature(record):
        return True
    content_hash = scan_file(record.location, record.label).content_hash
    return content_hash is not None and content_hash == record.content_hash


def read_source_image(record: ImageRecord) -> DecodedImage:
    """Decode the record's file, and verify that it is the content that was registered."""
    require(
        record.path.exists(),
        f"{record.location} has been moved or deleted: run drusen-predict on its new path",
    )
    try:
        image = load_image(record.path)
    except DrusenError as error:
        raise DrusenError(str(error).replace(record.location, record.label, 1)) from None
    require(is_source_intact(record), f"{record.location} now holds another image")
    return image


def register_files(study: Study, files: Sequence[SourceFile]) -> list[ImageRecord]:
    """The record of each file, which is added or moved as needed, in one transaction."""
    records = study.list_records()
    occupants = {record.location: record for record in records if not record.is_replaced}
    matches = {
        file.location: occupant
        for file in files
        if (occupant := occupants.get(file.location))
        and file.content_hash in (None, occupant.content_hash)
    }
    unmatched = [file for file in files if file.content_hash and file.location not in matches]
    moves = _match_moved_records(unmatched, records)
    moved_ids = {record.id for record in moves.values()}
    # A missing file does not keep the record that has moved away from its path.
    matches = {key: record for key, record in matches.items() if record.id not in moved_ids} | moves
    superseded = []
    for file in unmatched:
        occupant = occupants.get(file.location)
        if occupant is None or occupant.id in moved_ids:
            continue
        if not (occupant.content_hash or occupant.result or file.location in matches):
            matches[file.location] = occupant  # The file was missing, and has appeared.
        else:
            superseded.append(occupant)

    retired_ids = {record.id for record in (*matches.values(), *superseded)}
    labels = _choose_labels(files, [record for record in records if record.id not in retired_ids])
    new_files = [file for file in files if file.location not in matches]
    names = choose_output_names(
        [Path(file.location) for file in new_files],
        [file.location for file in files],
        [record.name for record in records],
    )
    new_names = {file.location: name for file, name in zip(new_files, names, strict=True)}
    reused_locations = _find_reused_locations(unmatched, records)
    last_file_id = study.get_last_supplied_file_id()

    def assign_file(record: ImageRecord, file: SourceFile) -> ImageRecord:
        if file.location in reused_locations:
            record = replace(record, stale_file_id=last_file_id)
        if record.location != file.location:
            record = replace(record, former_locations=(*record.former_locations, record.location))
        return replace(
            record,
            location=file.location,
            label=labels[file.location],
            content_hash=file.content_hash or record.content_hash,
            signature=file.signature,
            is_replaced=False,
        )

    registered = []
    with study.begin_transaction():
        for record in superseded:
            study.update_record(
                record.id,
                lambda old: replace(old, is_replaced=True, signature=None),
                COMMAND_AUTHOR,
                "the path holds another image",
            )
        for file in files:
            if file.location in new_names:
                record = ImageRecord(file.location, file.label, new_names[file.location])
                record = study.add_record(assign_file(record, file))
            else:
                record = matches[file.location]
                state = labels[file.location], file.content_hash, file.signature
                is_moved = file.location in moves
                if is_moved or state != (record.label, record.content_hash, record.signature):
                    record = assign_file(study.get_record(record.id), file)
                    record = study.save_record(record, COMMAND_AUTHOR, "moved" if is_moved else "")
            registered.append(record)
    for record in superseded:
        if record.result:
            kept = replace(record, is_replaced=True).image
            print_notice(f"{record.label} is a new image. The earlier one's row is now {kept}")
    return registered


def remove_orphaned_errors(study: Study, batch_ids: set[int]) -> None:
    """Drop records without a result whose file has gone, unless they alone hold supplied values."""
    records = study.list_records()
    occupants = {record.location: record for record in records if not record.is_replaced}

    def is_orphaned(record: ImageRecord) -> bool:
        if record.result or record.correction or record.id in batch_ids:
            return False
        if not record.is_replaced and os.path.exists(record.location):  # noqa: PTH110
            return False
        successor = occupants.get(record.location) if record.is_replaced else None
        kept_values = get_supplied_values(successor.metadata) if successor else {}
        is_redundant = get_supplied_values(record.metadata).items() <= kept_values.items()
        return is_redundant or not (record.content_hash or record.format_1_source)

    study.remove_records(filter(is_orphaned, records))


def follow_relocation(study: Study) -> None:
    """If the study's directory was moved or copied with its images, follow them."""
    directory = str(study.directory.resolve())
    previous = study.get_setting("directory")
    if previous == directory:
        return
    records = study.list_records() if previous else []
    taken = {record.location for record in records if not record.is_replaced}
    locations = {}
    for record in records:
        # On Windows, there is no relative path between two drives.
        with suppress(ValueError):
            relative = os.path.relpath(record.location, previous)
            location = os.path.normpath(Path(directory, relative))
            if location not in taken and Path(location).is_file():
                is_gone = record.is_replaced or not record.path.exists()
                if is_gone or is_source_intact(replace(record, location=location)):
                    locations[record.id] = location
    with study.begin_transaction():
        for image_id, location in locations.items():
            record = study.get_record(image_id)
            label = location if record.label == record.location else record.label
            study.save_record(replace(record, location=location, label=label))
        study.set_setting("directory", directory)


def _has_same_signature(record: ImageRecord) -> bool:
    return record.signature is not None and record.signature == get_signature(record.location)


def _match_moved_records(
    files: Sequence[SourceFile], records: Iterable[ImageRecord]
) -> dict[str, ImageRecord]:
    """By a file's location, the record with its content whose own path no longer holds it.

    Among identical copies, the paths with the longest common suffix are paired first.
    """
    pending = {file.location: file for file in files}
    hashes = {file.content_hash for file in files}
    spellings = {file.location.casefold(): file.location for file in files}

    def has_left_path(record: ImageRecord) -> bool:
        if record.is_replaced or not is_source_intact(record):
            return True
        # On Windows and macOS, the old path still opens a file whose name changed only in case.
        spelling = spellings.get(record.location.casefold())
        return spelling is not None and record.path.samefile(spelling)

    candidates = {
        record.id: record
        for record in records
        if record.content_hash in hashes and has_left_path(record)
    }
    matches = {}
    longest = max((len(record.path.parts) for record in candidates.values()), default=-1)
    for length in range(longest, -1, -1):
        index = defaultdict(list)
        # `pop` takes the last: the oldest of those that were not replaced.
        for record in sorted(candidates.values(), key=lambda one: (not one.is_replaced, -one.id)):
            index[record.content_hash, record.path.parts[::-1][:length]].append(record)
        for file in list(pending.values()):
            if found := index.get((file.content_hash, Path(file.location).parts[::-1][:length])):
                matches[file.location] = candidates.pop(found.pop().id)
                del pending[file.location]
    return matches


def _choose_labels(files: Sequence[SourceFile], others: Iterable[ImageRecord]) -> dict[str, str]:
    """The path as given, or the absolute one if a run from another directory took that label."""
    taken = {record.image for record in others}
    labels = {}
    for file in files:
        labels[file.location] = file.location if file.label in taken else file.label
        taken.add(labels[file.location])
    return labels


def _find_reused_locations(files: Sequence[SourceFile], records: Iterable[ImageRecord]) -> set[str]:
    """The locations of `files` that held another decodable image before."""
    hashes = {file.location: file.content_hash for file in files}
    return {
        location
        for record in records
        if record.result or (record.content_hash and not record.error)
        for location in (record.location, *record.former_locations)
        if location in hashes and hashes[location] != record.content_hash
    }
