"""The parts of a field of view in which drusen would be invisible."""

import base64
import zlib
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from drusen.preprocessing.field_of_view import Rectangle
from drusen.preprocessing.illumination import BRIGHTNESS
from drusen.preprocessing.pipeline import PreprocessedImage
from drusen.preprocessing.resample import resize, scale_shape

# A cell of the map holds 0, or 1 + the index of its cause. Stored maps depend on this order.
CAUSES = ("shadow", "glare", "an opacity", "burnt-in text")
_SHADOW, _GLARE, _OPACITY, _TEXT = range(1, len(CAUSES) + 1)
# A cell is about 0.1 mm wide in a field of 45°.
_MAP_SIZE = 128
# Smaller areas are the fovea, lesions or reflexes. This one is about 1.1 mm wide.
_MIN_AREA_KERNEL = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (11, 11))


@dataclass(frozen=True, eq=False)
class Occlusion:
    """A low-resolution map of what hides the retina.

    Attributes:
        labels: `(h, w)` uint8: 0 for gradable retina, else 1 + an index into `CAUSES`.
        bounds: The rectangle of the image that `labels` covers.
    """

    labels: np.ndarray
    bounds: Rectangle

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Occlusion) and self.to_dict() == other.to_dict()

    def get_labels(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the label at each point of the image, and 0 outside `bounds`."""
        left, top, right, bottom = self.bounds
        height, width = self.labels.shape
        columns = np.floor((x + 0.5 - left) * width / (right - left)).astype(int)
        rows = np.floor((y + 0.5 - top) * height / (bottom - top)).astype(int)
        padded = np.pad(self.labels, 1)
        return np.asarray(padded[rows.clip(-1, height) + 1, columns.clip(-1, width) + 1])

    def get_full_mask(self, shape: tuple[int, int]) -> np.ndarray:
        """Return the occluded pixels of an image of `shape`."""
        left, top, right, bottom = self.bounds
        full_mask = np.zeros(shape, bool)
        occluded = (self.labels > 0) * np.uint8(255)
        full_mask[top:bottom, left:right] = resize(occluded, (bottom - top, right - left)) > 127
        return full_mask

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with `labels` compressed."""
        labels = base64.b64encode(zlib.compress(self.labels.tobytes())).decode()
        return {"labels": labels, "width": self.labels.shape[1], "bounds": list(self.bounds)}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Occlusion:
        """Invert `to_dict`."""
        labels = np.frombuffer(zlib.decompress(base64.b64decode(values["labels"])), np.uint8)
        return cls(labels.reshape(-1, values["width"]), tuple(values["bounds"]))


def get_main_cause(labels: np.ndarray) -> str:
    """Return the most frequent cause among `labels`, of which at least one is not 0."""
    return CAUSES[int(np.bincount(labels.ravel())[1:].argmax())]


def find_occlusion(view: PreprocessedImage) -> Occlusion | None:
    """Map the shadow, glare, opacity and text in `view`, an image in its own colours."""
    shape = scale_shape(view.image.shape, _MAP_SIZE / max(view.image.shape))
    weights = cv2.erode(view.fov_mask.view(np.uint8), np.ones((15, 15)), borderValue=(0,))
    cell_weights = resize(weights.astype(np.float32), shape)
    is_retina = cell_weights > 0.99
    if not is_retina.any():
        return None
    colour = _average_locally(resize(view.image, shape).astype(np.float32), is_retina, sigma=1)
    detail = _average_locally(resize(_compute_detail(view.image), shape), is_retina, sigma=2)
    luminance = colour @ np.array(BRIGHTNESS, np.float32)
    relative_detail = detail / np.percentile(detail[is_retina], 60)
    excess = colour - np.median(colour[is_retina], axis=0)

    lit_luminance = np.percentile(luminance[is_retina], 85)
    # From a luminance of 38, a druse of 10% contrast stands out of the noise in any image.
    is_shadow = luminance < max(np.clip(0.4 * lit_luminance, 20, 38), 0.2 * lit_luminance)
    # Stray light adds to green and blue alike. Atrophy does too, but has detail.
    added_light = np.minimum(excess[..., 1], excess[..., 2])
    is_saturated = (colour[..., 1] > 240) & (colour[..., 2] > 150)
    is_glare = is_saturated | ((added_light > 50) & (relative_detail < 0.5))
    is_discoloured = np.abs(excess - excess.mean(axis=2, keepdims=True)).max(axis=2) > 25
    is_opacity = relative_detail < np.where(is_discoloured, 0.33, 0.2)

    labels: np.ndarray = np.zeros(shape, np.uint8)
    for label, mask in (_OPACITY, is_opacity), (_GLARE, is_glare), (_SHADOW, is_shadow):
        labels[mask] = label
    labels *= cv2.morphologyEx((labels > 0).view(np.uint8), cv2.MORPH_OPEN, _MIN_AREA_KERNEL)
    in_outline = replace(view.fov, text_boxes=()).get_box_mask(shape)
    labels[~view.fov.get_box_mask(shape)] = _TEXT
    labels[~in_outline] = 0
    rows, columns = view.fov.box
    bounds = columns.start, rows.start, columns.stop, rows.stop
    return Occlusion(labels, bounds) if labels.any() else None


def _compute_detail(rgb: np.ndarray) -> np.ndarray:
    """Return the local contrast of green at the scale of small vessels and drusen."""
    green = rgb[..., 1].astype(np.float32)
    fine, coarse = (cv2.GaussianBlur(green, (0, 0), sigma) for sigma in (0.8, 2))
    return np.asarray(cv2.absdiff(fine, coarse) / (coarse + 10) + 1e-6)


def _average_locally(values: np.ndarray, mask: np.ndarray, sigma: float) -> np.ndarray:
    """Blur `values` after replacing those outside `mask` by the nearest ones inside it."""
    nearest = distance_transform_edt(~mask, return_distances=False, return_indices=True)
    filled: np.ndarray = values[*nearest]
    return cv2.GaussianBlur(filled, (0, 0), sigma)
