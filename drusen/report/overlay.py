"""An image with the contours of its target and predicted masks."""

import cv2
import numpy as np

from drusen.preprocessing.pipeline import PreprocessedImage

_GREEN, _BLUE = (0, 255, 0), (0, 90, 255)
_SUBPIXEL_BITS = 4


def render_overlay(
    preprocessed: PreprocessedImage, target: np.ndarray, predicted: np.ndarray
) -> bytes:
    """Encode a JPEG of the field of view at the working scale, with both masks' contours."""
    canvas = preprocessed.image * preprocessed.fov_mask[..., None]
    scale = np.array(canvas.shape[1::-1]) / preprocessed.fov.box_size
    layers = ("target", target, _GREEN), ("model", predicted, _BLUE)
    for row, (name, mask, colour) in enumerate(layers):
        cropped = np.ascontiguousarray(mask[preprocessed.fov.box]).view(np.uint8)
        contours, _ = cv2.findContours(cropped, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        points = [
            (2**_SUBPIXEL_BITS * ((contour + 0.5) * scale - 0.5)).astype(np.int32)
            for contour in contours
        ]
        cv2.polylines(canvas, points, True, colour, 1, cv2.LINE_AA, shift=_SUBPIXEL_BITS)
        cv2.putText(canvas, name, (8, 24 + 24 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.7, colour, 2)
    return cv2.imencode(".jpg", cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR))[1].tobytes()
