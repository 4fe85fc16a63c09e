import logging
from pathlib import Path

import pytest

from drusen.data import patients
from drusen.data.patients import infer_patients
from drusen.errors import DrusenError


def infer(names, pattern=None):
    paths = [Path("/data/patient7_study/images", f"{name}.jpg") for name in names]
    return infer_patients(paths, [""] * len(paths), pattern)


@pytest.mark.parametrize("patient_count", [2, 40])
@pytest.mark.parametrize(
    "templates",
    [
        "{n}_left {n}_right",
        "{n}_L {n}_R",
        "{n}_LE {n}_RE",
        "{n}OD {n}OS",
        "P{n}L P{n}R",
        "R{n}_L R{n}_R",
        "{n}-l1 {n}-l2 {n}-r1",
        "{n}_OD_0001 {n}_OS_0002",
        "{n}.LeftEye {n}.RightEye",
        "{n}_macula_OD {n}_disc_OS",
        "{n}_2020-03-01_OD {n}_20210301_OS {n}_2022-03",
        "20200301_{n}_OD 20210415_{n}_OS",
        "{n}_visit1_OD {n}_V2_OS {n}_baseline",
        "OD_{n} OS_{n}",
        "L{n} R{n}",
        "img_left_{n:04} img_right_{n:04}",
        "topcon_left_{n:04} topcon_right_{n:04}",
        "siteA_{n}_OD siteA_{n}_OS",
        "{name}_OD {name}_OS_2",
        "OD_{name} OS_{name}",
        "{n}/OD {n}/OS",
        "{name}/left {name}/right",
        "{n}/2020-03-01/OD {n}/visit2/OS",
        "{n}/OD/0001 {n}/OS/0002",
        "{n}_OD/0001 {n}_OS/0002",
        "{n}/img_left_0001 {n}/img_right_0002",
        "{n}/20200301_OD {n}/20210301_OS",
        "left/{n} right/{n}",
        "train/images/{n}/OD test/images/{n}/OS",
        "amd/{n}_OD normal/{n}_OS",
        "patient{n}/a Patient_{n}_b",
        "sub-{n}_ses-1_photo sub-{n}_ses-2_photo",
    ],
)
def test_each_patients_images_are_grouped(templates, patient_count):
    numbers = [n for n in range(1, patient_count + 1) for _ in templates.split()]
    names = [
        template.format(n=n, name=f"Doe{'x' * n}")
        for n, template in zip(numbers, templates.split() * patient_count, strict=True)
    ]
    found = [patient.casefold() for patient in infer(names)]
    assert all(found)
    assert len(set(found)) == len(set(zip(numbers, found, strict=True))) == patient_count


@pytest.mark.parametrize("image_count", [4, 40])
@pytest.mark.parametrize(
    "template",
    [
        "img_{eye}_{n:04}",
        "image_{eye}_{n}",
        "topcon_{eye}_{n:04}",
        "batch{parity}/img_{eye}_{n:04}",
        "{eye}/{n}",
        "{eye}_eyes/{n}",
        "IMG_20200301_{n:04}",
        "2020-03-01/IMG{n:04}",
        "IDRiD_{n:02}",
        "{n}_training",
        "drusen_eyes{parity}/{n}",
    ],
)
def test_unrelated_images_are_not_grouped(template, image_count):
    names = [
        template.format(n=n, eye=("left", "right")[n % 2], parity=n % 2) for n in range(image_count)
    ]
    found = list(filter(None, infer(names)))
    assert len(set(found)) == len(found)


def test_a_prefix_of_the_whole_collection_is_not_a_patient():
    assert len(set(infer([f"areds2_OD_{n}" for n in range(20)]))) == 20


def test_many_numbered_directories_are_patients_but_few_are_not():
    assert infer([f"P{n // 2}/{n}" for n in range(20)]) == [f"P{n // 2}" for n in range(20)]
    assert not any(infer([f"{n % 5}/{n}" for n in range(20)]))


def test_the_pattern_replaces_the_rules():
    names = ["P1/P1_2020_OD", "P2/P2_2020_OD"]
    assert infer(names, r"(P\d)_(\d+)") == infer(names, r"images/(P\d)/") == ["P1", "P2"]
    assert infer(names, r"\d{4}") == ["2020", "2020"]
    with pytest.raises(DrusenError, match="matches no name"):
        infer(names, "(Q.)")
    with pytest.raises(DrusenError, match="not valid"):
        infer(names, "(")


def test_given_patients_are_kept_and_the_log_says_how_each_was_found(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("drusen"), "propagate", True)
    paths = [Path("images", name) for name in ("17_L.jpg", "18_L.jpg", "a.jpg")]
    with caplog.at_level(logging.INFO, patients.__name__):
        assert infer_patients(paths, ["007", "", ""], None) == ["007", "18", ""]
    for text in (
        "Found 2 patients",
        "1 have one in the data set",
        "18_L.jpg is of 18",
        "1 have none",
    ):
        assert text in caplog.text
