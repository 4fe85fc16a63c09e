"""A perceptual hash that identifies a fundus image after resizing or JPEG compression.

General-purpose hashes encode what all fundus images share: a bright disc on black. This one keeps
the middle frequencies inside the field of view, where each eye's vessels differ.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.resample import resize

_HASH_SIZE = 32
_BIT_COUNT = _HASH_SIZE**2
# Copies differ in a few percent of their bits, and different eyes in about half.
_MAX_HAMMING_DISTANCE = 0.22 * _BIT_COUNT


def compute_perceptual_hash(rgb: np.ndarray, fov: FieldOfView) -> str:
    """Return 1024 bits, in hexadecimal."""
    green = rgb[fov.box][..., 1]
    rows, columns = (slice(length // 6, length - length // 6) for length in green.shape)
    small = resize(green[rows, columns].astype(np.float32), (4 * _HASH_SIZE, 4 * _HASH_SIZE))
    band_pass = cv2.GaussianBlur(small, (0, 0), 2) - cv2.GaussianBlur(small, (0, 0), 4)
    cells = resize(band_pass, (_HASH_SIZE, _HASH_SIZE))
    return np.packbits(cells > np.median(cells)).tobytes().hex()


def find_near_duplicates(candidates: Sequence[str], references: Sequence[str]) -> list[bool]:
    """Return whether each hash in `candidates` is near any hash in `references`."""
    reference_words = _to_words(references)
    distances = (
        np.bitwise_count(reference_words ^ words).sum(axis=1) for words in _to_words(candidates)
    )
    return [bool((distance < _MAX_HAMMING_DISTANCE).any()) for distance in distances]


def _to_words(hashes: Sequence[str]) -> np.ndarray:
    """Return a row of 64-bit words for each hash."""
    return np.frombuffer(bytes.fromhex("".join(hashes)), np.uint64).reshape(-1, _BIT_COUNT // 64)
