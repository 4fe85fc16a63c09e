import cv2
import numpy as np

from drusen.io.images import read_image
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.perceptual_hash import compute_perceptual_hash, find_near_duplicates
from tests.preprocessing.layouts import compress_jpeg
from tests.support import make_fundus_image


def hash_image(rgb):
    return compute_perceptual_hash(rgb, find_fov(rgb))


def hash_degraded_copy(rgb):
    small = cv2.resize(rgb, None, fx=0.6, fy=0.6, interpolation=cv2.INTER_AREA)
    return hash_image(compress_jpeg(small, quality=70))


def test_only_copies_are_near_duplicates():
    images = [make_fundus_image(seed, (300, 340))[0] for seed in range(12)]
    references = [hash_image(rgb) for rgb in images[:6]]
    copies = [hash_degraded_copy(rgb) for rgb in images]
    assert find_near_duplicates(copies, references) == [True] * 6 + [False] * 6
    assert find_near_duplicates(references[:1], []) == [False]


def test_hashes_of_real_images(real_data):
    stare = {p.stem: hash_image(read_image(p)) for p in (real_data / "stare/images").iterdir()}
    for original in (real_data / "stare/originals").iterdir():
        assert all(find_near_duplicates([hash_image(read_image(original))], [stare[original.stem]]))
    odir = [read_image(path) for path in sorted((real_data / "odir/images").iterdir())[::5]]
    hashes = [hash_image(rgb) for rgb in odir]
    assert not any(find_near_duplicates(hashes, list(stare.values())))
    assert not any(find_near_duplicates(hashes[::2], hashes[1::2]))
    assert np.mean(find_near_duplicates([hash_degraded_copy(rgb) for rgb in odir], hashes)) > 0.97
