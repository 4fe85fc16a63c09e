"""How often two images of one eye register, how accurately, and whether different eyes ever do.

python -m benchmarks.registration DATA_DIRECTORY
"""

import argparse
import functools
from itertools import combinations, pairwise
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.repeat_pairs import format_rate, list_repeat_pairs
from drusen.grading.scale import DISC_TO_FOVEA_UM, UM_PER_DEGREE, get_disc_fovea_distance
from drusen.inference.landmarks import LandmarkFinder
from drusen.io.images import read_image
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.quality import preprocess_for_quality_check
from drusen.preprocessing.registration import RegistrationError, extract_features, register_images
from drusen.study.visits.thumbnail import decode_thumbnail, encode_thumbnail

NARROW_DEGREES = 25
NARROW_PX = 700


def compute_features(rgb, fov):
    return extract_features(decode_thumbnail(encode_thumbnail(rgb, fov)), fov, is_cropped=True)


def try_registration(fixed, moving):
    try:
        return register_images(fixed, moving)
    except RegistrationError:
        return None


@functools.cache
def load_locator():
    return LandmarkFinder.load(torch.device("cpu"))


class Image:
    def __init__(self, path):
        self.path = path
        rgb = read_image(path)
        self.fov = find_fov(rgb)
        self.features = compute_features(rgb, self.fov)

    @functools.cached_property
    def landmarks(self):
        view = preprocess_for_quality_check(read_image(self.path), self.fov)
        return load_locator().find_landmarks(view)

    @property
    def um_per_px(self):
        """The landmarks' scale, or that of a 50° field where one is missing."""
        distance = get_disc_fovea_distance(self.landmarks, self.fov.pixel_aspect)
        return DISC_TO_FOVEA_UM / distance if distance else 50 * UM_PER_DEGREE / self.fov.diameter


def simulate_narrow_field(image, rng):
    """Return the features of a rotated, relit and noisy field of `NARROW_DEGREES` on the fovea."""
    zoom = NARROW_PX / (NARROW_DEGREES * UM_PER_DEGREE / image.um_per_px)
    matrix = cv2.getRotationMatrix2D(image.landmarks.fovea, rng.uniform(-8, 8), 0.96 * zoom)
    matrix[:, 2] += NARROW_PX / 2 - np.array(image.landmarks.fovea)
    rgb = cv2.warpAffine(read_image(image.path), matrix, (NARROW_PX,) * 2) / 255
    rgb = 255 * rgb ** rng.uniform(0.75, 1.3) + rng.normal(0, 2, rgb.shape)
    is_inside = np.hypot(*(np.indices(rgb.shape[:2]) - NARROW_PX / 2)) < 0.48 * NARROW_PX
    rgb = (rgb * is_inside[..., None]).clip(0, 255).astype(np.uint8)
    return compute_features(rgb, find_fov(rgb))


def print_outcomes(name, registrations, images):
    errors = [
        registration.error_px * image.um_per_px
        for registration, image in zip(registrations, images, strict=True)
        if registration
    ]
    median, high = np.percentile(errors or [np.nan], [50, 95])
    print(f"| {name} | {format_rate(registrations)} | {median:.0f} | {high:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--limit", type=int, default=500, help="the most pairs in each row")
    arguments = parser.parse_args()
    rng, limit = np.random.default_rng(0), arguments.limit
    pairs = list_repeat_pairs(arguments.data_directory)
    pairs = [pair for pair in pairs if pair.min_clarity >= 8 and not pair.is_for_tuning][:limit]
    eyes = [tuple(map(Image, pair.paths)) for pair in pairs]

    print("| pairs | registered | median error (µm) | 95th percentile (µm) |")
    print("| --- | --- | --- | --- |")
    registrations = [try_registration(first.features, second.features) for first, second in eyes]
    print_outcomes("DeepDRiD, clarity 8 or more", registrations, [first for first, _ in eyes])

    def get_fovea_offset(image):
        fovea = image.landmarks.fovea or (np.inf, np.inf)
        return np.linalg.norm(fovea - image.fov.outline.mean(axis=0))

    centred = [sorted(eye, key=get_fovea_offset) for eye in eyes[::3]]
    centred = [eye for eye in centred if eye[0].landmarks.fovea]
    registrations = [
        try_registration(other.features, simulate_narrow_field(macular, rng))
        for macular, other in centred
    ]
    name = f"the same, one image cropped to {NARROW_DEGREES}°"
    print_outcomes(name, registrations, [other for _, other in centred])

    # Neighbours in the list include fellow eyes; pairs of one side have the most similar arcades.
    same_side = [
        (i, j) for i, j in combinations(range(len(pairs)), 2) if pairs[i].eye == pairs[j].eye
    ]
    indices = list(
        dict.fromkeys([*pairwise(range(len(pairs))), *map(tuple, rng.permutation(same_side))])
    )
    different = [(eyes[i][0], eyes[j][rng.integers(2)]) for i, j in indices[:limit]]
    registrations = [try_registration(a.features, b.features) for a, b in different]
    print_outcomes("different eyes", registrations, [first for first, _ in different])

    # STARE does not say which images repeat an eye, but those that do have adjacent numbers.
    paths = sorted((arguments.data_directory / "stare" / "images").glob("*.jpg"))
    adjacent = [(a, b) for a, b in pairwise(paths) if int(b.stem[2:]) - int(a.stem[2:]) == 1]
    stare = [(Image(first), Image(second)) for first, second in adjacent[:limit]]
    registrations = [try_registration(a.features, b.features) for a, b in stare]
    print_outcomes(
        "STARE, adjacent numbers (most are different eyes)", registrations, [a for a, _ in stare]
    )


if __name__ == "__main__":
    main()
