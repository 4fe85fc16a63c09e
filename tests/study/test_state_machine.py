"""Random sequences of what a study team does, against a model of what the study must then hold.

Each image has a number, which its model mask's area gives away, and every supplied value names the
image that it was given for.
"""

import contextlib
import itertools
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from drusen.io.files import hash_file
from drusen.study.database import Database
from drusen.study.editing import save_edit, save_review
from drusen.study.migration import open_study
from tests.study.helpers import (
    make_mask,
    read_csv,
    read_mask_area,
    run_predict,
    use_stand_in,
    write_csv,
    write_image,
    write_mask,
)
from tests.support import run_command

PATHS = st.sampled_from([f"{directory}/{name}.png" for directory in "ab" for name in ("OD", "OS")])
INDICES = st.integers(0, 7)


@dataclass
class ExpectedImage:
    number: int
    content_id: str
    is_measured: bool = False
    model_id: str | None = None
    corrected_width: int | None = None
    cells: dict[str, str] = field(default_factory=dict)

    def get_area(self):
        if self.corrected_width:
            return 4 * self.corrected_width
        return 4 * self.number if self.model_id == "default" else 6 * (self.number + 2)


class StudyMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        directory = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.stack.enter_context(contextlib.chdir(directory))
        self.images = []
        self.files = {}  # The image that each path below photos/ holds.
        self.counter = itertools.count(1)
        self.model_id = "default"

    def teardown(self):
        with self.stack:
            if self.files:
                self.run_batch()

    @initialize()
    def start_study(self):
        self.add_or_replace("a/OD.png")
        self.add_or_replace("b/OD.png")
        self.supply_manifest(0)
        self.review_image(1, is_edit=False)

    @rule(path=PATHS)
    def add_or_replace(self, path):
        number = len(self.images) + 1
        content_hash = hash_file(write_image(Path("photos", path), number))
        self.images.append(ExpectedImage(number, "r" + content_hash[:12]))
        self.files[path] = self.images[-1]

    @rule(index=INDICES, target_path=PATHS, is_swap=st.booleans())
    def rename_file(self, index, target_path, is_swap):
        source_path = self.choose_path(index)
        source = Path("photos", source_path)
        target = Path("photos", target_path)
        image = self.files.pop(source_path)
        source.rename("moving")
        if is_swap and target.exists():
            target.rename(source)
            self.files[source_path] = self.files[target_path]
        Path("moving").replace(target)
        self.files[target_path] = image

    @rule(index=INDICES)
    def supply_manifest(self, index):
        path = self.choose_path(index)
        cells = {"patient": self.make_text(self.files[path]), "um_per_px": self.make_scale()}
        write_csv("m.csv", [{"image": f"photos/{path}", **cells}])
        self.files[path].cells |= cells
        self.run_batch()

    @rule(index=INDICES)
    def supply_mask(self, index):
        self.run_batch()
        path = self.choose_path(index)
        shutil.rmtree("fixed", ignore_errors=True)
        self.set_correction(self.files[path])
        write_mask(Path("fixed", path), self.files[path].corrected_width)
        self.check_rows(run_predict("photos", "--masks", "fixed"))

    @rule(index=INDICES, is_in_place=st.booleans())
    def correct_table(self, index, is_in_place):
        rows = read_csv()
        row = rows[index % len(rows)]
        image = self.find_image(row)
        cells = {"remark": self.make_text(image), "um_per_px": self.make_scale()}
        row |= cells
        image.cells |= cells
        if is_in_place:
            write_csv("out/results.csv", rows)
            self.run_batch()
        else:
            self.run_batch("--manifest", write_csv("corrected.csv", rows))

    @rule(index=INDICES, is_edit=st.booleans())
    def review_image(self, index, is_edit):
        with open_study(Path("out")) as study:
            records = [one for one in study.list_records() if one.result]
            record = records[index % len(records)]
            image = self.find_image(record.to_row())
            if is_edit:
                self.set_correction(image)
                mask = make_mask(image.corrected_width)
                save_edit(study, record.id, record.revision, "AB", "brush", mask=mask)
            else:
                save_review(study, record.id, record.revision, "AB", status="accepted")
                image.model_id = record.model.provenance["model_id"]
                image.cells["review_status"] = "accepted"

    @rule(is_other_model=st.booleans())
    def rerun_batch(self, is_other_model):
        if is_other_model:
            self.model_id = "better" if self.model_id == "default" else "default"
        self.run_batch()

    @rule(statement_count=st.integers(0, 150), is_kill=st.booleans())
    def interrupt_batch(self, statement_count, is_kill):
        """Ctrl-C at any SQL statement; or a kill, after which no statement or write succeeds."""
        counter = itertools.count()
        execute = Database.execute

        def execute_until_interrupt(database, statement, *parameters):
            index = next(counter)
            is_stopped = index >= statement_count if is_kill else index == statement_count
            if is_stopped and statement != "ROLLBACK":
                raise KeyboardInterrupt
            return execute(database, statement, *parameters)

        with (
            use_stand_in(),
            mock.patch.object(Database, "execute", execute_until_interrupt),
            contextlib.suppress(SystemExit),
        ):
            run_command("predict", *self.get_arguments(), "--out", "out")
        with open_study(Path("out")) as study:
            for record in filter(lambda one: one.result, study.list_records()):
                image = self.find_image(record.to_row())
                image.is_measured = True
                if not self.is_pinned(image):
                    image.model_id = record.model.provenance["model_id"]

    def choose_path(self, index):
        return sorted(self.files)[index % len(self.files)]

    def make_text(self, image):
        return f"value {next(self.counter)} of image {image.number}"

    def make_scale(self):
        return str(45 + next(self.counter) / 4).removesuffix(".0")

    def set_correction(self, image):
        image.corrected_width = 40 + next(self.counter)
        image.cells["review_status"] = "unreviewed"

    def is_pinned(self, image):
        return image.corrected_width or image.cells.get("review_status") == "accepted"

    def find_image(self, row):
        (image,) = (one for one in self.images if row["row_id"].startswith(one.content_id))
        return image

    def get_arguments(self):
        """Every run repeats the last manifest, whatever has happened to its path since."""
        checkpoint = ["--checkpoint", "better"] if self.model_id == "better" else []
        return "photos", "--manifest", "m.csv", *checkpoint

    def run_batch(self, *arguments):
        for image in self.files.values():
            image.is_measured = True
            if not self.is_pinned(image):
                image.model_id = self.model_id
        self.check_rows(run_predict(*self.get_arguments(), *arguments))

    def check_rows(self, rows):
        numbers = sorted(self.find_image(row).number for row in rows.values())
        assert numbers == [image.number for image in self.images if image.is_measured]
        for path, image in self.files.items():
            assert self.find_image(rows[f"photos/{path}"]) is image
        lesions = {lesion["image"]: lesion for lesion in read_csv("out/lesions.csv")}
        assert lesions.keys() == rows.keys()
        defaults = {"patient": "", "remark": "", "um_per_px": "59.5", "review_status": "unreviewed"}
        for name, row in rows.items():
            image = self.find_image(row)
            assert {column: row.get(column, "") for column in defaults} == defaults | image.cells
            assert (
                int(row["area_px"]) == read_mask_area(Path("out", row["mask"])) == image.get_area()
            )
            area_um2 = image.get_area() * float(row["um_per_px"]) ** 2
            assert abs(float(lesions[name]["area_um2"]) / area_um2 - 1) < 1e-5
            assert lesions[name]["patient"] == row.get("patient", "")


TestStudy = StudyMachine.TestCase
TestStudy.settings = settings(max_examples=15, stateful_step_count=20)
