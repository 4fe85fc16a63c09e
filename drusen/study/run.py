"""A batch: register its files, merge what the user supplies, analyse what is missing, export."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from drusen.allocator import pause_garbage_collection
from drusen.errors import DrusenError, format_list, require
from drusen.io.files import hash_file, hash_values
from drusen.io.images import read_image_size, suppress_decoder_logs
from drusen.io.locking import lock_directory
from drusen.report.page import has_report
from drusen.study.editing import LandmarkError, set_values
from drusen.study.export import export_study, import_edited_table
from drusen.study.identity import (
    COMMAND_AUTHOR,
    get_fingerprint,
    register_files,
    remove_orphaned_errors,
    scan_files,
)
from drusen.study.inputs import UserMasks
from drusen.study.manifest import (
    Manifest,
    ManifestRow,
    locate_rows,
    parse_manifest,
    read_manifest_cells,
)
from drusen.study.merge import RowMatch, describe_stale_file, match_exported_rows, merge_rows
from drusen.study.metadata import validate_scale
from drusen.study.migration import identify_migrated_records, is_study, open_study
from drusen.study.outputs import (
    RESULTS,
    ExportWriter,
    lock_exports,
    refuse_foreign_files,
    remove_leftovers,
)
from drusen.study.parallel import print_notice, run_in_threads
from drusen.study.record import ImageRecord, is_replaced_label
from drusen.study.request import Request
from drusen.study.store import Study
from drusen.study.worker import Job, Method, Worker, load_method, needs_analysis, needs_model

# Exports during a batch take at most one part in this many of its time.
_PROGRESS_EXPORT_RATIO = 20
_ESTIMATED_EXPORT_S_PER_IMAGE = 2e-4


def run_batch(request: Request) -> Counter[str]:
    """Update the study in `request.out`; return how many of the batch's images have each status."""
    labels = request.find_images()
    manifest = None
    if request.manifest:
        manifest = parse_manifest(request.manifest, read_manifest_cells(request.manifest))
    if not is_study(request.out):
        refuse_foreign_files(request.out, request.list_subdirectories())
    method = load_method(request)
    with (
        lock_directory(request.out),
        suppress_decoder_logs(),
        open_study(request.out, create=True) as study,
    ):
        with lock_exports(request.out):
            remove_leftovers(request.out)
        batch = _Batch(request, study, method)
        batch.add_errors(import_edited_table(study))
        with pause_garbage_collection():
            batch.register_inputs(labels, manifest)
        try:
            batch.apply_supplied_values()
            batch.analyze_images()
            remove_orphaned_errors(study, set(batch.image_ids))
            export_study(study)
        except BaseException:
            with suppress(DrusenError):  # The first error is the one to report.
                export_study(study, is_final=False)
            raise
        return batch.count_statuses()


class _Batch:
    """The state of one command.

    Attributes:
        image_ids: The images that the command names.
        errors: By image id, what failed in this run, whether or not the row shows it.
    """

    def __init__(self, request: Request, study: Study, method: Method) -> None:
        self.request = request
        self.study = study
        self.method = method
        self.image_ids: list[int] = []
        self.errors: dict[int, str] = {}
        self._manifest: Manifest | None = None
        self._matches: list[RowMatch] = []
        self._unreadable: dict[int, str] = {}

    def register_inputs(self, labels: dict[str, str], manifest: Manifest | None) -> None:
        """Give each input file a record, and each of the manifest's rows its image."""
        located: list[tuple[ManifestRow, str, str]] = []
        if manifest:
            self._manifest = manifest
            self._matches, others = match_exported_rows(self.study, manifest)
            others = [row for row in others if not is_replaced_label(row.image)]
            located = locate_rows(manifest, others, labels or None)
            # After its images were renamed, a repeated manifest has nothing left to supply.
            is_repeated = labels and self.study.has_supplied_file(get_fingerprint(manifest.path))
            require(
                self._matches or located or is_repeated, f"{manifest.path} names none of the images"
            )
            if not labels:
                labels = self._list_manifest_images(manifest, located)
        files = scan_files(labels, self.study.list_records())
        identify_migrated_records(self.study, files)
        records = register_files(self.study, files)
        self.image_ids = [record.id for record in records]
        ids = dict(zip(labels, self.image_ids, strict=True))
        self._unreadable = {ids[file.location]: file.error for file in files if file.error}
        self._matches += [RowMatch(row, ids[location]) for row, location, _ in located]

    def apply_supplied_values(self) -> None:
        """Store the manifest's values and the flags, and remeasure where they change a result."""
        if manifest := self._manifest:
            is_imported = manifest.path.resolve() == (self.request.out / RESULTS).resolve()
            # The path of an unreadable file may be about to hold another image.
            measured = {record.id for record in self._list_records() if record.result}
            unverified = measured & self._unreadable.keys()
            matches = [
                match
                for match in self._matches
                if (match.base is None and match.image_id not in unverified)
                or (match.base is not None and not is_imported)
            ]
            (file_id,) = self.study.register_supplied_files([get_fingerprint(manifest.path)])
            self.add_errors(merge_rows(self.study, manifest, matches, file_id))
        if self.request.um_per_px is not None:
            self._apply_scale_flag(validate_scale(self.request.um_per_px, "--um-per-px"))
        with self.study.begin_transaction():
            for record in self._list_records():
                changed = record
                if self.request.probabilities and not record.exports_probability:
                    changed = replace(changed, exports_probability=True)
                if record.error and record.result and record.id not in self.errors:
                    changed = replace(changed, error="")  # Its landmarks are no longer supplied.
                if changed is not record:
                    self.study.save_record(changed)

    def analyze_images(self) -> None:
        """Run the model, or read the user's mask, for each image that needs it."""
        writer = ExportWriter(self.study)
        for name in self.request.list_subdirectories():
            writer.claim_subdirectory(name)
        worker = Worker(self.request, self.method, writer, has_report(self.request.out))
        jobs = self._plan_jobs(worker)
        row_count = sum(record.has_row for record in self.study.list_records())
        delay = _PROGRESS_EXPORT_RATIO * _ESTIMATED_EXPORT_S_PER_IMAGE * row_count
        next_export = time.monotonic() + delay

        def report_progress(job: Job, error: str) -> None:
            nonlocal next_export
            record = self.study.get_record(job.record.id)
            if error:
                self.add_errors({record.id: error})
            elif record.result.get("status") == "ungradable":
                print_notice(f"ungradable: {record.image}: {record.result['message']}")
            if job is not jobs[-1] and (start := time.monotonic()) >= next_export:
                with suppress(DrusenError):  # If it persists, the final export reports it.
                    export_study(self.study, is_final=False)
                next_export = start + _PROGRESS_EXPORT_RATIO * (time.monotonic() - start)

        # One more thread than torch's, so that decoding and measuring overlap the networks.
        thread_count = torch.get_num_threads() + 1
        run_in_threads(worker.run_job, jobs, "Measuring", report_progress, thread_count)

    def add_errors(self, errors: dict[int, str]) -> None:
        """Print each error, and count it in the exit status."""
        for image_id, message in errors.items():
            image = self.study.get_record(image_id).image
            print_notice(f"error: {image}: {message.removeprefix(f'{image}: ')}")
        self.errors |= errors

    def count_statuses(self) -> Counter[str]:
        """The status of each image of the batch, and of any other whose row was refused."""
        records = [record for record in self._list_records() if record.id not in self.errors]
        statuses = Counter(record.get_status() for record in records)
        return statuses + Counter(error=len(self.errors))

    def _list_records(self) -> list[ImageRecord]:
        records = {record.id: record for record in self.study.list_records()}
        return [records[image_id] for image_id in self.image_ids if image_id in records]

    def _list_manifest_images(
        self, manifest: Manifest, located: Sequence[tuple[ManifestRow, str, str]]
    ) -> dict[str, str]:
        """Without inputs, the rows name the images. An exported row needs no file."""
        records = {record.id: record for record in self.study.list_records()}
        exported = [records[match.image_id] for match in self._matches]
        labels = {
            record.location: record.label
            for record in exported
            if not record.is_replaced and record.path.is_file()
        }
        labels |= {location: label for _, location, label in located}
        if not (exported or any(Path(location).is_file() for location in labels)):
            raise DrusenError(
                f"none of the images in {manifest.path} is there, such as {located[0][2]}"
            )
        return labels

    def _apply_scale_flag(self, um_per_px: float) -> None:
        """The flag fills in where an image has no scale from a manifest."""
        records = [
            record
            for record in self._list_records()
            if not record.metadata.um_per_px or record.metadata.scale_source == "flag"
        ]
        changed = [record for record in records if record.metadata.um_per_px != um_per_px]
        unchanged = [record for record in records if record.metadata.um_per_px == um_per_px]
        _require_one_size([*unchanged[:1], *changed] if changed else [])
        values = {"um_per_px": um_per_px, "scale_source": "flag"}

        def set_scale(record: ImageRecord) -> None:
            with suppress(LandmarkError):  # Its row is already that error.
                self.study.update_record(
                    record.id,
                    lambda current: set_values(self.study, current, values),
                    COMMAND_AUTHOR,
                    "scale from --um-per-px",
                )

        with self.study.begin_transaction():
            for record in changed:
                if not record.result:
                    set_scale(record)
        run_in_threads(set_scale, [record for record in changed if record.result], "Remeasuring")

    def _plan_jobs(self, worker: Worker) -> list[Job]:
        records = self._list_records()
        origins = {match.image_id: match.row.origin for match in self._matches}
        failures = dict(self._unreadable)
        mask_jobs = self._plan_mask_jobs(records, failures) if self.request.masks else {}
        jobs = []
        for record in records:
            if record.id in failures:
                self.add_errors({record.id: worker.record_error(record, failures[record.id])})
                continue
            job = mask_jobs.get(record.id)
            is_model_due = not self.request.masks and needs_model(record, self.method)
            if job or is_model_due or needs_analysis(record):
                jobs.append(replace(job or Job(record), origin=origins.get(record.id, "")))
        return jobs

    def _plan_mask_jobs(
        self, records: list[ImageRecord], failures: dict[int, str]
    ) -> dict[int, Job]:
        """A job for each new or changed mask. An image with neither mask nor result fails."""
        directory = self.request.masks
        assert directory
        masks = UserMasks(directory, {record.location: record.name for record in records})
        if masks.unused_masks:
            print_notice(f"--masks: no image of this batch fits {format_list(masks.unused_masks)}")
        records_by_name = {record.name: record for record in self.study.list_records()}
        jobs = []
        for record in records:
            try:
                if not (path := masks.find_mask(record.location)):
                    require(record.result, f"there is no mask of its name in {directory}")
                    continue
                key = hash_values(hash_file(path), vars(self.request.mask_format))[:32]
                job = Job(record, path, key, get_fingerprint(path))
                named = records_by_name.get(masks.get_name(path), record)
                is_other = named.content_hash != record.content_hash
                jobs.append(replace(job, same_name_record=named) if is_other else job)
            except DrusenError as error:
                failures.setdefault(record.id, f"{record.label}: {error}")
        due = {}
        file_ids = self.study.register_supplied_files([job.mask_fingerprint for job in jobs])
        for job, file_id in zip(jobs, file_ids, strict=True):
            record = job.record
            assert job.mask_path
            if record.last_supplied.get("mask") == job.mask_key:
                continue
            if file_id > record.stale_file_id:
                due[record.id] = job
            else:
                failures.setdefault(record.id, describe_stale_file(job.mask_path, [record.image]))
        return due


def _require_one_size(records: Sequence[ImageRecord]) -> None:
    labels: dict[tuple[int, ...], str] = {}
    for record in records:
        with suppress(DrusenError):  # It gets an error row.
            size = tuple(sorted(read_image_size(record.path), reverse=True))
            labels.setdefault(size, record.label)
    sizes = format_list([f"{label} is {long}×{short}" for (long, short), label in labels.items()])
    require(
        len(labels) < 2,
        f"--um-per-px is one scale, but the images have several sizes: {sizes}. "
        "Give each its own um_per_px in a --manifest",
    )
