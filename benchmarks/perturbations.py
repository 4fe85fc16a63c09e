"""Changes to a fundus image that should leave its drusen area as it is."""

import cv2
import numpy as np

NARROWER_FIELD = "three quarters of the field"
_HAZE_COLOUR = np.array([190, 160, 140])


def get_narrower_field(fov):
    """Return the mask of a circle of three quarters of the field's diameter."""
    y, x = np.indices(fov.shape)
    centre_x, centre_y = (fov.outline.min(0) + fov.outline.max(0)) / 2
    pixel_width, pixel_height = fov.pixel_size
    distance = np.hypot((x - centre_x) * pixel_width, (y - centre_y) * pixel_height)
    return distance < 0.375 * fov.diameter


def perturb_image(rgb, fov):
    """Return each perturbed copy of `rgb`, by name."""
    jpeg = cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 75])[1]
    hazy = 0.75 * rgb + 0.25 * _HAZE_COLOUR
    copies = {
        "flip": rgb[:, ::-1],
        "three quarters of the size": cv2.resize(
            rgb, None, fx=0.75, fy=0.75, interpolation=cv2.INTER_AREA
        ),
        "gamma 0.8": 255 * (rgb / 255) ** 0.8,
        "gamma 1.25": 255 * (rgb / 255) ** 1.25,
        "another colour balance": rgb * (0.9, 1.05, 1.15),
        "blur of a 500th of the field": cv2.GaussianBlur(rgb, (0, 0), fov.diameter / 500),
        "25% haze": np.where(fov.get_full_mask()[..., None], hazy, rgb),
        "JPEG at quality 75": cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB),
        NARROWER_FIELD: rgb * get_narrower_field(fov)[..., None],
    }
    return {name: copy.clip(0, 255).round().astype(np.uint8) for name, copy in copies.items()}
