"""The sources list files without decoding them, so most of these tests use empty files."""

import logging
from dataclasses import dataclass
from pathlib import Path

import openpyxl
import pytest
from hydra import compose, initialize_config_dir
from numpy.testing import assert_array_equal
from omegaconf import OmegaConf

from drusen.data.index import DatasetIndex
from drusen.data.sample import Sample, Source, check_labels
from drusen.data.sources import (
    DirectorySource,
    DriveSource,
    ManifestSource,
    StareSource,
)
from drusen.errors import DrusenError
from drusen.io.images import load_image
from drusen.io.masks import load_mask
from drusen.preprocessing.pipeline import Preprocessing
from tests.io.encoders import write_file
from tests.support import ROOT, make_fundus_image, save_image, write_dataset

PREPROCESSING = Preprocessing(100)


def build_index(dataset, **options):
    """The index of `conf/dataset/{dataset}.yaml`."""
    with initialize_config_dir(str(ROOT / "conf")):
        config = OmegaConf.to_container(compose(f"dataset/{dataset}").dataset, resolve=True)
    return DatasetIndex.from_config(config | options)


def create_files(directory, *names):
    for name in names:
        write_file(directory / name, b"")
    return str(directory)


def load(source):
    return {sample.name: sample for sample in source.load_samples(Path())}


def load_manifest(path, content, **options):
    write_file(path, content.encode() if isinstance(content, str) else content)
    return load(ManifestSource(manifest=str(path), **options))


@pytest.fixture
def captured_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("drusen"), "propagate", True)
    caplog.set_level(logging.INFO, "drusen")
    return caplog


def test_directory_pairs_by_name_and_infers_patients(tmp_path, captured_log):
    for name in "17_L", "17_RE", "5/OD", "5/OS", "odd":
        create_files(tmp_path, f"images/{name}.jpg", f"masks/{name}.png")
    samples = load(DirectorySource(create_files(tmp_path, "images/notes.txt")))
    assert [sample.patient for sample in samples.values()] == ["17", "17", "5", "5", ""]
    assert samples["images/5/OD.jpg"].mask == tmp_path / "masks/5/OD.png"
    assert "Skipped 1 file" in captured_log.text


def test_directory_with_named_splits(tmp_path):
    for split in "Training", "validation", "test":
        root = create_files(tmp_path, f"{split}/images/a.png", f"{split}/masks/a.png")
    assert [s.split for s in load(DirectorySource(root)).values()] == ["train", "test", "val"]
    with pytest.raises(DrusenError, match="holdout is not named train, val or test"):
        load(DirectorySource(create_files(tmp_path, "holdout/images/a.png")))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["images/a.png", "masks/a_mask.png"], r"no image has the name of the mask .*a_mask\.png"),
        (["images/a.png", "images/a.jpg", "masks/a.png"], "stand for the same image"),
        (["a.png"], "expects images/ and masks/"),
        (["images/a.txt", "masks/a.txt"], "holds no images"),
    ],
)
def test_directory_errors(tmp_path, names, message):
    with pytest.raises(DrusenError, match=message):
        load(DirectorySource(create_files(tmp_path, *names)))


@pytest.mark.parametrize(
    "content",
    [
        "image,mask,drusen,patient,split\nimages/é.png,masks/a.png,1,007,val\n",
        "\ufeffImage;Mask;DRUSEN;Patient;Split\r\nimages\\é.png;masks\\a.png;1,0;007;Validation\r\n",
        "Our study,,\n\nimage, mask, drusen, subject, split\n,,,,\n"
        "images/é.png, masks/a.png, TRUE, 007, val,\n",
        "image,mask,drusen,patient_id,split\nimages/é.png,masks/a.png,Y,007,val".encode("cp1252"),
        "File\tMask path\tDrusen\tPatient ID\tSplit\nimages/é.png\tmasks/a.png\ty\t007\tval".encode(
            "utf-16"
        ),
    ],
)
def test_manifests_as_spreadsheets_save_them(tmp_path, content):
    # macOS stores the accent as a separate code point.
    create_files(tmp_path, "images/e\u0301.png", "masks/a.png")
    assert list(load_manifest(tmp_path / "m.csv", content).values()) == [
        Sample(
            "images/é.png",
            tmp_path / "images/e\u0301.png",
            tmp_path / "masks/a.png",
            True,
            "007",
            "val",
        )
    ]


def test_a_workbook_with_missing_values_and_auxiliary_labels(tmp_path, captured_log):
    workbook = openpyxl.Workbook()
    workbook.active.append(["image", "mask", "drusen", "Subject ID", "split", "Other lesion"])
    workbook.active.append(["a.png", "NA", "NA", "NA", "NA", "Y"])
    workbook.active.append(["b.png", None, 0, 7])
    workbook.save(tmp_path / "m.xlsx")
    root = create_files(tmp_path / "images", "a.png", "b.png")
    first, second = load(ManifestSource(root, manifest=str(tmp_path / "m.xlsx"))).values()
    assert first == Sample("a.png", Path(root, "a.png"), auxiliary_labels={"other_lesion": True})
    assert second == Sample("b.png", Path(root, "b.png"), label=False, patient="7")
    assert "Patients are in the column 'Subject ID'" in captured_log.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("scan\na.png", "no column named image"),
        ("image,drusen\na.png,2", "line 2: drusen must be"),
        ("image,drusen\nb.png,1", "line 2: there is no file"),
        ("image,drusen\n,1", "line 2: the image is empty"),
        ("image,drusen,split\na.png,1,dev", "line 2: split must be"),
        ("image,drusen,patient\na.png,1,1.23457E+11", "line 2: .* scientific notation"),
        ("image,drusen\na.png,1\n./a.png,0", r"drusen=1 for .*line 2\) and drusen=0 for .*line 3"),
    ],
)
def test_manifest_errors(tmp_path, content, message):
    create_files(tmp_path, "a.png")
    with pytest.raises(DrusenError, match=message):
        load_manifest(tmp_path / "m.csv", content)


@pytest.mark.parametrize(
    ("ids", "expected"), [("1123", "1123"), ("1234", "7788"), ("1111", "7788")]
)
def test_a_column_named_id_holds_patients_only_if_its_values_repeat(tmp_path, ids, expected):
    names = "7_L.png", "7_R.png", "8_L.png", "8_R.png"
    create_files(tmp_path, *names)
    content = "image,ID\n" + "\n".join(map(",".join, zip(names, ids, strict=True)))
    samples = load_manifest(tmp_path / "m.csv", content).values()
    assert [sample.patient for sample in samples] == list(expected)


def test_labels_that_contradict_a_copy_or_a_mask_are_refused(tmp_path):
    create_files(tmp_path, "a.png", "b.png")
    samples = list(load_manifest(tmp_path / "m.csv", "image,drusen\na.png,1\nb.png,0").values())
    check_labels(samples, ["x", "y"], [9, 0])
    with pytest.raises(DrusenError, match=r"conflicting labels: .*line 2.*line 3"):
        check_labels(samples, ["x", "x"], [9, 0])
    with pytest.raises(DrusenError, match=r"drusen=0, but the mask has lesions: b\.png .*line 3"):
        check_labels(samples, ["x", "y"], [9, 9])


def test_results_csv_is_a_manifest(tmp_path, captured_log):
    create_files(tmp_path, "photos/a.png", "photos/b.png", "out/masks/a.png", "out/masks/b.png")
    content = """image,status,mask,drusen_score,model_id,mask_source,review_status,patient
photos/a.png,ok,masks/a.png,0.9,drw-1,reviewer,accepted,007
photos/b.png,partial,masks/b.png,0.1,drw-1,model,unreviewed,008
photos/b.png (replaced 0a1b2c),ok,masks/b-old.png,0.1,drw-1,model,unreviewed,009
photos/c.png,error,,,drw-1,,,
photos/d.png,ungradable,,,drw-1,,,
photos/e.png,ok,masks/e.png,0.5,drw-1,model,rejected,"""
    samples = load_manifest(tmp_path / "out/results.csv", content).values()
    assert [(s.image, s.mask, s.label, s.patient) for s in samples] == [
        (tmp_path / "photos/a.png", tmp_path / "out/masks/a.png", None, "007"),
        (tmp_path / "photos/b.png", tmp_path / "out/masks/b.png", None, "008"),
    ]
    assert "Left out 4 rows" in captured_log.text and "1 of the 2 masks" in captured_log.text


def test_a_users_source_may_name_splits_loosely():
    @dataclass(frozen=True)
    class ClinicSource(Source):
        split: str = "Validation"

        def samples(self, scratch):
            return [Sample("a", "17_OD.png", label=1, split=self.split)]

    assert load(ClinicSource())["a"] == Sample("a", Path("17_OD.png"), None, True, "17", "val")
    with pytest.raises(DrusenError, match="a: split must be train, val or test, got 'holdout'"):
        load(ClinicSource(split="holdout"))


def test_stare_uses_only_the_masked_images(tmp_path, captured_log):
    root = create_files(tmp_path, "im0001.jpg", *(f"im{n:04}.ppm" for n in (1, 2, 13, 14, 30)))
    masks = create_files(tmp_path / "drusen", *(f"im{n:04}.png" for n in (1, 13, 14, 30)))
    assert {name: s.patient for name, s in load(StareSource(root, masks=masks)).items()} == {
        "im0001.ppm": "block 0",
        "im0013.ppm": "block 1",
        "im0014.ppm": "block 1",
        "im0030.ppm": "block 2",
    }
    assert "1 of 5" in captured_log.text


def test_drive_never_takes_its_vessel_masks_for_drusen(tmp_path):
    root = create_files(tmp_path, "training/images/21_training.tif", "test/images/01_test.tif")
    vessels = create_files(tmp_path / "training/1st_manual", "21_manual1.gif")
    masks = create_files(tmp_path / "drusen", "01_test.png")
    assert list(load(DriveSource(root, masks=masks))) == ["01_test.tif"]
    with pytest.raises(DrusenError, match="vessels"):
        load(DriveSource(root, masks=vessels))
    with pytest.raises(DrusenError, match=r"dataset\.masks"):
        load(DriveSource(root))


def test_adam_is_black_on_white_and_a_missing_mask_is_empty(tmp_path):
    rgb, mask = make_fundus_image(0)
    save_image(tmp_path / "Training400/AMD/A0001.jpg", rgb)
    save_image(tmp_path / "Training400/Non-AMD/N0001.jpg", rgb)
    save_image(tmp_path / "Training400-Lesion/Lesion_Masks/drusen/A0001.bmp", ~mask)
    positive, negative = build_index("adam", root=str(tmp_path)).prepare_test_samples(PREPROCESSING)
    assert_array_equal(positive.entry.load_mask(), mask)
    assert negative.has_mask and not negative.entry.load_mask().any()


def test_faults_of_the_files_are_reported_together_before_training(tmp_path):
    root = str(write_dataset(tmp_path, range(6), lesions=0))
    with pytest.raises(DrusenError, match="every training mask is empty"):
        build_index("folder", root=root).prepare_splits(PREPROCESSING)
    (tmp_path / "images/eye0.png").write_text("text")
    save_image(tmp_path / "masks/eye2.png", ~make_fundus_image(0)[1])
    with pytest.raises(DrusenError, match=r"(?s)eye0\.png: not an image.*eye2\.png.*invert"):
        build_index("folder", root=root).prepare_splits(PREPROCESSING)
    (tmp_path / "masks/eye1.png").unlink()
    with pytest.raises(DrusenError, match=r"no mask for .*eye1\.png"):
        build_index("folder", root=root).prepare_splits(PREPROCESSING)


def test_idrid(real_data):
    index = build_index("idrid", root=str(real_data / "idrid"))
    assert index.target == "hard_exudates"
    samples = index.samples
    assert [sample.split for sample in samples] == ["train"] * 54 + ["test"] * 27
    palette_sample, rgba_sample = samples[0], samples[-1]
    for sample in palette_sample, rgba_sample:
        assert 0.001 < load_mask(sample.mask, load_image(sample.image)).mean() < 0.1
