"""`drusen.measure` and its parts: `ImageAnalyzer`, `ImageAnalysis` and `measure`."""

import functools
import json
from dataclasses import replace

import cv2
import numpy as np
import pydicom
import pytest

import drusen
from drusen.errors import DrusenError
from drusen.study.analysis import ImageAnalysis
from drusen.study.measurement import MEASUREMENT_COLUMNS, measure
from drusen.study.metadata import ImageMetadata
from drusen.study.single import get_analyzer
from tests.preprocessing import layouts
from tests.preprocessing.layouts import SIZE, load_fundus
from tests.support import save_dicom

FUNDUS, MASK = load_fundus(has_drusen=True)
HEALTHY, EMPTY_MASK = load_fundus()


@functools.cache
def analyze_reference():
    return get_analyzer(None).analyze_mask(FUNDUS, MASK)[0]


@functools.cache
def measure_reference_with_model():
    return drusen.measure(FUNDUS).row


def measure_reference(**metadata):
    return measure(analyze_reference(), MASK, ImageMetadata(**metadata)).row


def cover_macula(rgb, colour):
    y, x = np.indices(rgb.shape[:2])
    fovea_x, fovea_y = analyze_reference().fovea
    opacity = np.clip(1.6 * np.exp(-((np.hypot(x - fovea_x, y - fovea_y) / 60) ** 4)), 0, 0.97)
    return (rgb + opacity[..., None] * (np.array(colour) - rgb)).astype(np.uint8)


def save_tagged_dicom(path, rgb, **tags):
    dataset = pydicom.dcmread(save_dicom(path, rgb))
    dataset.update(tags)
    dataset.save_as(path)
    return path


@pytest.mark.parametrize("place", [layouts.place_on_page, layouts.place_in_viewer])
def test_a_layout_gives_the_area_of_the_image_alone(place):
    rgb, is_text, _ = place(FUNDUS)
    result, expected = drusen.measure(rgb), measure_reference_with_model()
    assert result.row["status"] == expected["status"] == "ok"
    assert result.row["grid_area_mm2"] == pytest.approx(expected["grid_area_mm2"], rel=0.1)
    assert not (result.mask & is_text).any()


def test_a_stretched_field_gives_the_measures_of_the_round_one():
    rgb, mask = (cv2.resize(a, None, fx=1.4, fy=1) for a in (FUNDUS, MASK.astype(np.float32)))
    result, expected = drusen.measure(rgb, mask=mask), measure_reference()
    assert result.mask.shape == rgb.shape[:2]
    assert result.row["fovea_x_px"] == pytest.approx(1.4 * expected["fovea_x_px"], abs=3)
    for name in "grid_area_mm2", "inner_superior_area_mm2", "largest_um":
        assert result.row[name] == pytest.approx(expected[name], rel=0.06)
    expected_area = measure_reference_with_model()["grid_area_mm2"]
    assert drusen.measure(rgb).row["grid_area_mm2"] == pytest.approx(expected_area, rel=0.1)


@pytest.mark.parametrize(
    ("colour", "cause"),
    [((8, 4, 2), "shadow"), ((250, 245, 235), "glare"), ((150, 120, 90), "an opacity")],
)
def test_a_hidden_macula_is_not_called_healthy(colour, cause):
    analysis, _ = get_analyzer(None).analyze_mask(cover_macula(HEALTHY, colour), EMPTY_MASK)
    metadata = ImageMetadata(analyze_reference().fovea, analyze_reference().disc)
    row = measure(analysis, EMPTY_MASK, metadata).row
    assert (row["status"], row["drusen_stage_min"]) == ("partial", None)
    assert f"the macula is hidden by {cause}" in row["message"]
    assert (row["central_seen_fraction"], row["central_area_mm2"]) == (0, None)
    assert 0.55 < row["grid_seen_fraction"] < 0.85
    x, y = map(int, metadata.fovea)
    assert analysis.get_gradable_mask()[[y, y + 120], x].tolist() == [False, True]

    # Only a person's mask is trusted beside the occlusion.
    assert measure(analysis, MASK, metadata).row["drusen_stage_min"] == "intermediate"
    row = measure(replace(analysis, mask_source="model", drusen_score=0.1), MASK, metadata).row
    assert row["drusen_stage_min"] is row["grid_area_mm2"] is row["drusen_score"] is None


def test_a_visible_healthy_macula_is_staged_none():
    row = drusen.measure(HEALTHY, mask=EMPTY_MASK).row
    assert (row["status"], row["drusen_stage_min"], row["grid_seen_fraction"]) == ("ok", "none", 1)
    assert (tuple(row), row["mask_source"]) == (MEASUREMENT_COLUMNS, "user")


def test_stored_json_is_enough_to_measure_again():
    analysis, _ = get_analyzer(None).analyze_mask(cover_macula(FUNDUS, (8, 4, 2)), MASK)
    metadata = ImageMetadata(analyze_reference().fovea, um_per_px=25, extra_columns={"a": "1"})
    stored = json.dumps([analysis.to_dict(), metadata.to_dict()])
    analysis_values, metadata_values = json.loads(stored)
    restored = ImageAnalysis.from_dict(analysis_values), ImageMetadata.from_dict(metadata_values)
    assert analysis.occlusion and len(stored) < 6000 and restored == (analysis, metadata)
    assert measure(restored[0], MASK, restored[1]).row == measure(analysis, MASK, metadata).row


def test_entries_in_format_1_are_read():
    outline = [[0, 0], [99, 0], [99, 99], [0, 99]]
    finding = {"field": {"outline": outline, "diameter": 140.0, "shape": [100, 100]}}
    finding |= {"graded": True, "fovea": [50, 50], "disc": None, "drusen_score": 0.7}
    known = {"fovea": None, "disc": [90, 50], "eye": None, "um_per_px": None}
    known |= {"scale_source": "manifest", "copied": {"patient": "007"}}
    analysis = ImageAnalysis.from_dict(finding | {"detail_px": 1.0, "note": ""})
    metadata = ImageMetadata.from_dict(known)
    row = measure(analysis, np.zeros((100, 100), bool), metadata).row
    assert (row["um_per_px"], row["eye"], row["drusen_score"]) == (119, "OD", 0.7)
    assert metadata.get_identifier("patient") == "007"


def test_dicom_gives_the_scale_the_aspect_and_the_laterality(tmp_path):
    # The crop has neither an aperture nor a disc, so that only the header can give these.
    window = np.s_[120:400, 130:400]
    rgb, mask = (cv2.resize(a[window], None, fx=2, fy=1) for a in (FUNDUS, MASK.astype("f4")))
    path = save_tagged_dicom(
        tmp_path / "a.dcm", rgb, PixelSpacing=[0.025, 0.0125], ImageLaterality="L"
    )
    row = drusen.measure(path, mask=mask, fovea=(270.5, 140)).row
    expected = measure_reference(fovea=(265, 260), um_per_px=25)
    assert (row["scale_source"], row["pixel_aspect"], row["eye"]) == ("dicom", 2, "OS")
    for name in "grid_area_mm2", "outer_nasal_area_mm2", "largest_um":
        assert row[name] == pytest.approx(expected[name], rel=0.06)
    assert drusen.measure(path, mask=mask, um_per_px=9).row["um_per_px"] == 9


@pytest.mark.parametrize(
    ("tags", "cause"),
    [({"PixelSpacing": [0.01, 0.01]}, "PixelSpacing"), ({"ImageLaterality": "R"}, "mirrored")],
)
def test_a_header_that_conflicts_with_the_landmarks_is_reported(tmp_path, tags, cause):
    row = drusen.measure(save_tagged_dicom(tmp_path / "a.dcm", FUNDUS, **tags), mask=MASK).row
    assert row["status"] == "partial" and cause in row["message"]


@pytest.mark.parametrize("name", ["fovea", "disc"])
@pytest.mark.parametrize(
    ("point", "cause"),
    [
        ((0, 0), "placeholder"),
        ((-1, -1), "placeholder"),
        ((float("nan"), 200), "placeholder"),
        ((SIZE - 8, 8), "outside the retina"),
        ((100, 2 * SIZE), "outside the retina"),
    ],
)
def test_an_impossible_landmark_is_refused(name, point, cause):
    with pytest.raises(DrusenError, match=f"the {name} .* {cause}"):
        measure_reference(**{name: point})


@pytest.mark.parametrize("names", [("fovea",), ("fovea", "disc")])
@pytest.mark.parametrize("factor", [0.5, 0.75, 1.3, 4])
def test_landmarks_from_an_export_of_another_size_are_refused(factor, names):
    analysis = analyze_reference()
    points = {name: tuple(np.add(getattr(analysis, name), (2, -3)) * factor) for name in names}
    with pytest.raises(DrusenError, match="export of another size"):
        measure_reference(**points)


def test_a_corrected_landmark_is_used():
    x, y = analyze_reference().fovea
    assert measure_reference(fovea=(x + 40, y - 25))["fovea_x_px"] == x + 40
    row = measure_reference(fovea=(1.3 * x, 1.3 * y), landmarks_verified=True)
    assert row["fovea_x_px"] == 1.3 * x


def test_mask_options_select_the_lesions():
    classes = MASK.astype(np.uint8) * 2
    classes[440:460, 240:260] = 1
    for options in {"mask": classes, "mask_value": 2}, {"mask": ~MASK, "invert_masks": True}:
        np.testing.assert_array_equal(drusen.measure(FUNDUS, **options).mask, MASK)
    with pytest.raises(DrusenError, match="inverted"):
        drusen.measure(FUNDUS, mask=~MASK)


@pytest.mark.parametrize(
    "mask",
    [MASK.astype(int), 0.9 * MASK, MASK[..., None] * np.uint8([255, 0, 0])],
    ids=["integers", "probabilities", "colour"],
)
def test_a_mask_array_of_any_type_is_read(mask):
    np.testing.assert_array_equal(drusen.measure(FUNDUS, mask=mask).mask, MASK)
