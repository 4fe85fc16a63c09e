"""Detection of images that show a retina, but are not one colour photograph of a posterior pole."""

from dataclasses import replace

import cv2
import numpy as np

from drusen.preprocessing.pipeline import PreprocessedImage
from drusen.preprocessing.quality import measure_quality, resembles_fundus
from drusen.preprocessing.resample import resize, scale_shape

WIDEFIELD_REASON = "the image is ultra-widefield; only fields of about 20° to 60° can be measured"
_TWO_FIELDS_REASON = "the image holds two eyes or a stereo pair; save each as a file of its own"
_SWAPPED_REASON = "the red and blue channels are swapped (BGR in place of RGB)"
# The two halves of a single field correlate by less than 0.3.
_MIN_STEREO_CORRELATION = 0.4
_STEREO_WIDTH_PX = 160


def get_unsupported_reason(view: PreprocessedImage) -> str | None:
    """Return why a result of `preprocess_for_quality_check` must not be staged, if it must not."""
    fov_mask = view.fov_mask[::4, ::4]
    samples = view.image[::4, ::4][fov_mask].astype(int)
    # A scan fills its frame; a camera's aperture, even cropped flat, covers less of its box.
    if fov_mask.mean() > 0.9 and _is_two_laser_scan(samples):
        return WIDEFIELD_REASON
    if _has_swapped_channels(view, samples):
        return _SWAPPED_REASON
    has_two_fields = view.fov.has_second_field or _is_stereo_pair(view.image)
    if has_two_fields and resembles_fundus(measure_quality(view), view.fov):
        return _TWO_FIELDS_REASON
    return None


def _is_two_laser_scan(samples: np.ndarray) -> bool:
    """Detect the pseudocolour of ultra-widefield scanners: no blue, and red and green areas."""
    red, green, blue = samples[samples.max(axis=1) > 20].T
    return bool(
        len(red)
        and np.percentile(blue, 75) < 0.15 * np.percentile(green, 75)
        and np.mean(green > red + 5) > 0.025
        and np.mean(red > green + 5) > 0.1
    )


def _has_swapped_channels(view: PreprocessedImage, samples: np.ndarray) -> bool:
    red, green, blue = np.median(samples, axis=0)
    if blue < 1.1 * red + 3 or blue < 0.95 * green:
        return False
    restored = replace(view, image=np.ascontiguousarray(view.image[..., ::-1]))
    return resembles_fundus(measure_quality(restored), view.fov)


def _is_stereo_pair(rgb: np.ndarray) -> bool:
    """Return whether the vessels in the middle of the left half recur in the right half."""
    shape = scale_shape(rgb.shape, _STEREO_WIDTH_PX / rgb.shape[1])
    height, width = shape
    if not 32 <= height <= 2 * width:
        return False
    green = resize(rgb[..., 1], shape).astype(np.float32)
    band_pass = cv2.GaussianBlur(green, (0, 0), 0.8) - cv2.GaussianBlur(green, (0, 0), 2)
    # Compressed, so that the disc and the border do not outweigh the vessels.
    band_pass = np.tanh(band_pass / (2 * np.median(np.abs(band_pass)) + 1e-3))
    template = band_pass[height // 4 : -height // 4, int(0.15 * width) : int(0.4 * width)]
    if template.std() < 0.2:
        return False
    right_half = band_pass[height // 6 : -height // 6, width // 2 :]
    correlation = cv2.matchTemplate(right_half, template, cv2.TM_CCOEFF_NORMED)
    return bool(correlation.max() > _MIN_STEREO_CORRELATION)
