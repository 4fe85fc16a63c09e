"""A generated fundus image in the layouts that clinics export, each with a burnt-in name."""

import functools
from typing import NamedTuple

import cv2
import numpy as np

from tests.support import load_retina

WHITE, BLACK, YELLOW, GREEN = (255, 255, 255), (0, 0, 0), (255, 255, 0), (0, 255, 0)
BLUE, ORANGE, GREY = (20, 70, 140), (215, 105, 70), (45, 45, 48)
SIZE = 512


class Layout(NamedTuple):
    rgb: np.ndarray
    is_text: np.ndarray
    origin: tuple[int, int]  # Of the fundus image, as x and y.


@functools.cache
def load_fundus(has_drusen=False):
    """Return a left eye of `SIZE` pixels on black, and its drusen mask."""
    return load_retina(drusen=has_drusen, side=SIZE)


def compose_layout(rgb, canvas, origin, labels):
    """Paste `rgb` on `canvas`, and write a name at each (x, y, colour) in `labels`."""
    left, top = origin
    canvas[top : top + rgb.shape[0], left : left + rgb.shape[1]] = rgb
    is_text = np.zeros(canvas.shape[:2], np.uint8)
    for x, y, colour in labels:
        for target, value in (canvas, colour), (is_text, (255,)):
            cv2.putText(target, "DOE, J 0071", (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.6, value, 2)
    return Layout(canvas, is_text > 127, origin)


def make_canvas(height, width, colour):
    return np.full((height, width, 3), colour, np.uint8)


def place_on_page(rgb):
    labels = [(84, 120, YELLOW), (250, 97, BLACK)]
    return compose_layout(rgb, make_canvas(900, 700, WHITE), (80, 100), labels)


def place_on_scanned_page(rgb):
    noise = np.random.default_rng(0).integers(246, 252, (2400, 1700, 1), np.uint8)
    labels = [(500, 395, BLACK), *((200, y, BLACK) for y in range(1200, 1500, 30))]
    return compose_layout(rgb, noise.repeat(3, axis=2), (300, 400), labels)


def place_under_band(rgb, colour=BLUE):
    canvas = make_canvas(len(rgb) + 50, rgb.shape[1], colour)
    return compose_layout(rgb, canvas, (0, 50), [(200, 46, YELLOW)])


def place_under_retina_coloured_band(rgb):
    return place_under_band(rgb, ORANGE)


def place_beside_band(rgb):
    canvas = make_canvas(len(rgb), rgb.shape[1] + 160, GREY)
    return compose_layout(rgb, canvas, (160, 0), [(45, 260, GREEN)])


def place_in_viewer(rgb):
    canvas = make_canvas(720, 1280, (240, 240, 240))
    canvas[:70] = np.linspace(BLUE, WHITE, 1280)
    canvas[70:, :220] = ORANGE
    canvas[-30:] = GREY
    for top in 90, 280:
        canvas[top : top + 150, 30:180] = cv2.resize(rgb, (150, 150))
    labels = [(550, 66, BLACK), (30, 262, WHITE), (865, 330, (200, 0, 0))]
    return compose_layout(rgb, canvas, (350, 70), labels)


LAYOUTS = (
    place_on_page,
    place_on_scanned_page,
    place_under_band,
    place_under_retina_coloured_band,
    place_beside_band,
    place_in_viewer,
)


def compress_jpeg(rgb, quality=90):
    return cv2.imdecode(cv2.imencode(".jpg", rgb, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 1)
