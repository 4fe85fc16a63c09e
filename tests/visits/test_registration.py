import functools
import json

import cv2
import numpy as np
import pytest

from drusen.io.images import read_image
from drusen.preprocessing import registration as registration_module
from drusen.preprocessing.field_of_view import make_full_frame_fov
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.registration import (
    Registration,
    RegistrationError,
    extract_features,
    register_images,
)
from tests.visits.helpers import BASELINE_CAMERA, LATER_CAMERA, NARROW_CAMERA, Camera


def compute_features(rgb):
    return extract_features(rgb, find_fov(rgb))


@functools.cache
def get_camera_features(camera):
    return compute_features(camera.capture_image()[0])


@functools.cache
def register_cameras(fixed_camera, moving_camera):
    return register_images(get_camera_features(fixed_camera), get_camera_features(moving_camera))


def measure_true_errors_um(registration, fixed_camera, moving_camera):
    """Return the errors against the cameras' own mappings, within the grid."""
    points = np.random.default_rng(0).uniform(0, fixed_camera.size, (4000, 2))
    points = points[np.linalg.norm(fixed_camera.map_to_scene(points) - 700, axis=1) < 300]
    mapped = moving_camera.map_to_scene(registration.map_to_moving(points))
    return 10 * np.linalg.norm(mapped - fixed_camera.map_to_scene(points), axis=1)


@pytest.mark.parametrize(
    ("fixed_camera", "moving_camera"),
    [
        (BASELINE_CAMERA, LATER_CAMERA),
        (BASELINE_CAMERA, NARROW_CAMERA),
        (NARROW_CAMERA, BASELINE_CAMERA),
        (BASELINE_CAMERA, Camera(300, 1000, (600, 700), degrees=90)),
    ],
)
def test_recovers_a_known_warp(fixed_camera, moving_camera):
    registration = register_cameras(fixed_camera, moving_camera)
    errors = measure_true_errors_um(registration, fixed_camera, moving_camera)
    assert np.median(errors) < 12
    assert errors.max() < 30
    assert 0 < registration.error_px * 10 * fixed_camera.field / 0.94 / fixed_camera.size < 20


def test_correlation_registers_a_pair_without_keypoint_matches(monkeypatch):
    monkeypatch.setattr(registration_module, "_propose_by_keypoints", lambda *_: iter(()))
    registration = register_images(*map(get_camera_features, (BASELINE_CAMERA, LATER_CAMERA)))
    assert np.median(measure_true_errors_um(registration, BASELINE_CAMERA, LATER_CAMERA)) < 12


def test_reported_error_shows_a_distortion_that_the_transform_cannot_fit():
    rgb = BASELINE_CAMERA.capture_image()[0]
    y, x = np.indices(rgb.shape[:2], np.float32)
    rippled = cv2.remap(rgb, x + 2 * np.sin(y / 25), y, cv2.INTER_LINEAR)
    registration = register_images(get_camera_features(BASELINE_CAMERA), compute_features(rippled))
    assert registration.error_px == pytest.approx(2 * np.sin(np.pi / 4), rel=0.35)


def test_refuses_another_eye_behind_the_same_lens_dust():
    rgb = BASELINE_CAMERA.capture_image()[0]
    images = rgb, rgb[::-1].copy()
    for x, y in np.random.default_rng(0).integers(150, 490, (12, 2)).tolist():
        for image in images:
            cv2.circle(image, (x, y), 4, (90, 40, 20), -1)
    with pytest.raises(RegistrationError, match=r"vessel points .* different eyes"):
        register_images(*map(compute_features, images))


@pytest.mark.parametrize("shape", [(300, 300, 3), (4, 300, 3), (1, 1, 3)])
def test_refuses_an_image_without_vessels(shape):
    blank = extract_features(np.full(shape, 120, np.uint8), make_full_frame_fov(shape))
    retina = get_camera_features(BASELINE_CAMERA)
    for pair in (blank, retina), (retina, blank):
        with pytest.raises(RegistrationError):
            register_images(*pair)


def test_point_mappings_are_inverse_after_serialisation():
    registration = register_cameras(BASELINE_CAMERA, LATER_CAMERA)
    restored = Registration.from_dict(json.loads(json.dumps(registration.to_dict())))
    points = np.random.default_rng(0).uniform(0, 640, (50, 2))
    assert restored.map_to_fixed(registration.map_to_moving(points)) == pytest.approx(
        points, abs=0.01
    )


@pytest.mark.parametrize("is_cropped", [False, True])
@pytest.mark.parametrize("is_forward", [False, True])
def test_warps_masks_in_both_directions(is_forward, is_cropped):
    registration = register_cameras(BASELINE_CAMERA, LATER_CAMERA)
    masks = []
    for camera in BASELINE_CAMERA, LATER_CAMERA:
        rgb, mask = camera.capture_image([(900, -600, 400), (-1500, 800, 300)])
        masks.append(mask[find_fov(rgb).box] if is_cropped else mask)
    expected, source = masks if is_forward else masks[::-1]
    warp_mask = registration.warp_to_fixed if is_forward else registration.warp_to_moving
    enlarged = source.repeat(3, axis=0).repeat(3, axis=1)
    for array in source, enlarged:
        warped = warp_mask(array, is_cropped=is_cropped)
        assert warped.dtype == bool
        assert (warped & expected).sum() / (warped | expected).sum() > 0.93


def test_registers_stare_images_whose_disease_has_changed(real_data):
    before, after, other = (
        compute_features(read_image(real_data / "stare" / "images" / f"im{number:04}.jpg"))
        for number in (227, 228, 1)
    )
    assert register_images(before, after).error_px < 2.5
    with pytest.raises(RegistrationError):
        register_images(before, other)
