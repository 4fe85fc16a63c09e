"""Tells each open page what another tab, an export or `drusen-predict` has changed."""

import threading
from typing import Any

from drusen.report import page
from drusen.study.export import list_changes
from drusen.study.record import ImageRecord
from drusen.study.store import Study


class UpdateLog:
    """Numbers the changes that it observes, so that a page can ask for those after a number."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self._sequence = 0
        self._versions: dict[int, tuple[int, int]] = {}  # By image id: version and sequence.
        self._changes: list[dict[str, Any]] = []
        self._changes_sequence = 0
        self._lock = threading.Lock()

    def observe(self) -> tuple[int, list[ImageRecord]]:
        """Note what differs from the last call; return the sequence number and the records."""
        with self._lock:
            self._sequence += 1
            records = self.study.list_records()
            for record in records:
                if self._versions.get(record.id, (None,))[0] != record.version:
                    self._versions[record.id] = record.version, self._sequence
            if (changes := list_changes(self.study)) != self._changes:
                self._changes = changes
                self._changes_sequence = self._sequence
            return self._sequence, records

    def list_updates(self, since: int) -> dict[str, Any]:
        """The rows, and the table of visits' changes, that were modified after number `since`."""
        sequence, records = self.observe()
        images = [
            {
                "id": str(record.id),
                "version": record.version,
                "row": page.select_cells(record.to_row(), page.SUMMARY_COLUMNS),
            }
            for record in records
            if self._versions[record.id][1] > since and record.has_row
        ]
        changes = None
        if self._changes_sequence > since:
            changes = [page.select_cells(row, list(row)) for row in self._changes]
        return {"sequence": sequence, "images": images, "changes": changes}
