"""Files as cameras, annotation tools and Excel save them, through the commands and the API."""

import gzip

import cv2
import numpy as np
import openpyxl
import pytest
from PIL import Image
from pydicom import uid

import drusen
from drusen.errors import DrusenError
from drusen.io.tables import read_table
from tests.io.encoders import (
    PROPHOTO,
    build_icc_profile,
    convert_from_srgb,
    encode_dicom,
    encode_image,
    encode_tiff,
    make_exif,
    write_file,
)
from tests.support import (
    FAST_OVERRIDES,
    SMALL,
    load_retina,
    make_fundus_image,
    read_metrics,
    run_command,
    run_expecting_error,
    save_image,
    snapshot_directory,
    write_dataset,
)

RETINA, DRUSEN_MASK = load_retina(drusen=True)


def read_results(directory):
    """The rows of results.csv, by file name."""
    rows = read_table(directory / "results.csv").values()
    return {row["image"].rpartition("/")[2]: row for row in rows}


def save_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


def get_manifest_overrides(manifest):
    model = ["model=halt", SMALL, *FAST_OVERRIDES["halt"]]
    return ["dataset=manifest", f"dataset.manifest={manifest}", *model]


def test_every_encoding_of_an_image_gives_its_result_or_one_error(trained, tmp_path, capfd):
    rgb = make_fundus_image(20)[0]
    jpeg = encode_image(rgb, "JPEG", quality=100, subsampling=0)
    prophoto = np.round(65535 * convert_from_srgb(rgb, PROPHOTO, 1)).astype(np.uint16)
    readable = {
        "a.ppm.gz": gzip.compress(encode_image(rgb, "PPM")),
        "b.webp": encode_image(rgb, "WEBP", lossless=True),
        "c.png": encode_image(np.rot90(rgb), "PNG", exif=make_exif(6)),
        "d.tif": encode_tiff(
            prophoto[::8, ::8], prophoto, iccprofile=build_icc_profile(PROPHOTO, 1)
        ),
        "IM0001": encode_dicom(rgb * np.uint16(4), bits=10)[132:],
        "e.ima": encode_dicom(
            rgb,
            frame=jpeg.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
            syntax=uid.JPEGBaseline8Bit,
            PlanarConfiguration=1,
        ),
    }
    others = {
        "truncated.jpg": jpeg[: len(jpeg) // 2] + b"\xff\xd9",
        "report.dcm": encode_dicom(rgb, SOPClassUID=uid.EncapsulatedPDFStorage),
        "notes.txt": b"notes",
        "._a.jpg": b"",
    }
    images = tmp_path / "ö [2024_01], a=b"
    for name, content in (readable | others).items():
        write_file(images / name, content)
    checkpoint = trained("halt") / "checkpoints/best.ckpt"
    with pytest.raises(SystemExit):
        run_command("predict", images, "--checkpoint", checkpoint, "--out", tmp_path / "out")

    assert "Skipped 2 files" in "".join(capfd.readouterr())
    rows = read_results(tmp_path / "out")
    assert rows.keys() == {*readable, "truncated.jpg"}
    assert rows["truncated.jpg"]["status"] == "error"
    model = drusen.load(checkpoint)
    expected_area = model.predict(rgb).mask.sum()
    assert expected_area > 200
    for name in readable:
        assert int(rows[name]["area_px"]) == pytest.approx(expected_area, rel=0.03)
        assert int(rows[name]["area_px"]) == model.predict(images / name).mask.sum()
    with pytest.raises(DrusenError, match=r"truncated\.jpg: the file is truncated"):
        model.predict(images / "truncated.jpg")


def test_exported_masks_and_dicom_headers_are_measured(tmp_path):
    expected = drusen.measure(RETINA, mask=DRUSEN_MASK).row
    spacing = round(expected["um_per_px"] / 1000, 5)
    labels = cv2.connectedComponents(DRUSEN_MASK.view(np.uint8))[1].astype(np.uint16)
    red_on_white = np.where(DRUSEN_MASK[..., None], (200, 0, 0), 255).astype(np.uint8)
    stretched_size = {"dsize": (840, 700), "interpolation": cv2.INTER_NEAREST_EXACT}
    header = {"PixelSpacing": [spacing, spacing], "ImageLaterality": "L"}
    files = {
        "instances.dcm": (encode_dicom(RETINA, **header), labels),
        "wrong_eye.dcm": (encode_dicom(RETINA, ImageLaterality="R"), red_on_white),
        "stretched.dcm": (
            encode_dicom(
                cv2.resize(RETINA, (840, 700)), PixelSpacing=[spacing, round(spacing / 1.2, 6)]
            ),
            cv2.resize(labels, **stretched_size),
        ),
        "upside_down.png": (encode_image(RETINA[::-1, ::-1], "PNG", exif=make_exif(3)), labels),
    }
    for name, (content, mask) in files.items():
        write_file(tmp_path / "images" / name, content)
        save_image(tmp_path / "masks" / f"{name[:-4]}.png", mask)
    arguments = [tmp_path / "images", "--masks", tmp_path / "masks", "--out", tmp_path / "out"]
    with pytest.raises(SystemExit):
        run_command("predict", *arguments)
    assert "--mask-orientation" in read_results(tmp_path / "out")["upside_down.png"]["message"]
    run_command("predict", *arguments, "--mask-orientation", "upright")

    rows = read_results(tmp_path / "out")
    for name in "instances.dcm", "stretched.dcm", "upside_down.png":
        assert rows[name]["status"] == "ok"
        area = float(rows[name]["grid_area_mm2"])
        assert area == pytest.approx(expected["grid_area_mm2"], rel=0.03)
    assert rows["instances.dcm"]["scale_source"] == "dicom"
    assert float(rows["instances.dcm"]["um_per_px"]) == pytest.approx(1000 * spacing)
    assert int(rows["wrong_eye.dcm"]["area_px"]) == expected["area_px"]
    assert rows["wrong_eye.dcm"]["status"] == "partial" and "OD" in rows["wrong_eye.dcm"]["message"]
    assert not any(
        b"Secret" in content for content in snapshot_directory(tmp_path / "out").values()
    )
    row = drusen.measure(
        tmp_path / "images/stretched.dcm", mask=tmp_path / "masks/stretched.png"
    ).row
    assert row["grid_area_mm2"] == pytest.approx(
        float(rows["stretched.dcm"]["grid_area_mm2"]), 1e-4
    )


def test_an_excel_manifest_with_aliases_is_used(tmp_path):
    save_image(tmp_path / "images/a.png", RETINA)
    save_image(tmp_path / "masks/a.png", DRUSEN_MASK)
    header = ["File", "Patient ID", "Laterality", "µm_per_px", "fovea_x", "fovea_y"]
    manifest = save_workbook(
        tmp_path / "m.xlsx", [header, ["images/a.png", "Müller", "L", 19.5, 352, 360]]
    )
    arguments = ["--manifest", manifest, "--masks", tmp_path / "masks", "--no-report"]
    run_command("predict", *arguments, "--out", tmp_path / "out")
    row = read_results(tmp_path / "out")["a.png"]
    columns = "patient", "eye", "um_per_px", "scale_source", "fovea_x_px"
    assert [row[column] for column in columns] == ["Müller", "OS", "19.5", "manifest", "352"]
    assert (tmp_path / "out/results.csv").read_text("utf-8").startswith("\ufeff")


def test_an_image_smaller_than_a_tile_gets_a_mask_but_no_stage(tmp_path):
    image = save_image(tmp_path / "a.png", load_retina(side=60)[0])
    run_command("predict", image, "--out", tmp_path / "out")
    row = read_results(tmp_path / "out")["a.png"]
    assert Image.open(tmp_path / "out" / row["mask"]).size == (60, 60)
    assert (row["status"], row["drusen_score"], row["drusen_stage_min"]) == ("partial", "", "")


def test_a_results_table_trains_with_each_patient_in_one_split(tmp_path):
    root = write_dataset(tmp_path / "data", range(10))
    rows = [[f"images/eye{index}.png", f"P{index // 2}"] for index in range(10)]
    manifest = save_workbook(root / "m.xlsx", [["image", "Subject"], *rows])
    arguments = ["--manifest", manifest, "--masks", root / "masks", "--no-report"]
    run_command("predict", *arguments, "--out", tmp_path / "study")
    overrides = get_manifest_overrides(tmp_path / "study/results.csv")
    run_command("train", *overrides, f"output_dir={tmp_path / 'run'}")
    splits = read_table(tmp_path / "run/splits.csv").values()
    assert len(splits) == 10
    assert len({(row["patient"], row["split"]) for row in splits}) == 5
    assert read_metrics(tmp_path / "run")["test/aupr"] > 0.6


def test_training_refuses_a_negative_label_beside_lesions(tmp_path):
    root = write_dataset(tmp_path / "data", range(4))
    rows = [[f"images/eye{i}.png", f"masks/eye{i}.png", "YYNY"[i]] for i in range(4)]
    manifest = save_workbook(root / "m.xlsx", [["image", "mask", "drusen"], *rows])
    overrides = [*get_manifest_overrides(manifest), f"output_dir={tmp_path / 'run'}"]
    message = run_expecting_error("train", *overrides)
    assert "drusen=0" in message and "line 4" in message
