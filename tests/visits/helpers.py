"""A real retina under known warps, with drawn drusen, and an in-memory store."""

import functools
from collections import Counter
from dataclasses import dataclass

import cv2
import numpy as np
import skimage.data

from drusen.errors import DrusenError
from drusen.io.files import hash_bytes
from drusen.preprocessing.fov_detection import find_fov
from drusen.study.analysis import ImageAnalysis
from drusen.study.metadata import ImageMetadata
from drusen.study.visits import VisitImage
from drusen.study.visits.comparison import ComparisonInput

# Scene coordinates are the pixels of scikit-image's retina, a left eye.
SCENE_UM_PER_PX = 10.0
SCENE_FOVEA = np.array([700.0, 700.0])
SCENE_DISC = np.array([225.0, 645.0])


@dataclass(frozen=True)
class Camera:
    """Maps an image's pixels to the scene by a similarity and a radial distortion.

    The distortion is cubic, so it is not of the form that the registration fits.
    """

    size: int = 640
    field: float = 1340
    centre: tuple = (705, 705)
    degrees: float = 0
    distortion: float = 0
    gamma: float = 1
    blur_px: float = 0

    def map_to_scene(self, points):
        offset = (
            (points[..., 0] + 1j * points[..., 1]) - (self.size - 1) / 2 * (1 + 1j)
        ) / self.size
        offset = offset * (1 + self.distortion * abs(offset) ** 2)
        scene = offset * self.field / 0.94 * np.exp(1j * np.radians(self.degrees))
        return np.stack([scene.real, scene.imag], axis=-1) + self.centre

    def map_from_scene(self, point):
        """Invert `map_to_scene` by a search on a grid of quarter pixels."""
        estimate = np.full(2, self.size / 2)
        for step in self.size / 40, 2, 0.25:
            candidates = estimate + step * (np.indices((61, 61)).reshape(2, -1).T - 30)
            distances = np.linalg.norm(self.map_to_scene(candidates) - point, axis=1)
            estimate = candidates[distances.argmin()]
        return tuple(estimate.tolist())

    def capture_image(self, discs=(), contrast=0.3):
        """Return the RGB image with `discs` painted on, and their mask.

        A disc is its x and y from the fovea and its radius, in µm.
        """
        rgb, scene, fov_mask = _capture_retina(self)
        offsets = (scene - SCENE_FOVEA) * SCENE_UM_PER_PX
        depth = np.full(fov_mask.shape, -np.inf)
        for x, y, radius in discs:
            depth = np.maximum(depth, radius - np.hypot(offsets[..., 0] - x, offsets[..., 1] - y))
        light = 1 + contrast * (1 + np.tanh(depth / 20))[..., None] / 2 * np.array([0.4, 1, 0.3])
        rgb = 255 * (rgb * light / 255).clip(0, 1) ** self.gamma
        if self.blur_px:
            rgb = cv2.GaussianBlur(rgb, (0, 0), self.blur_px)
        return (rgb * fov_mask[..., None]).round().astype(np.uint8), (depth > 0) & fov_mask


BASELINE_CAMERA = Camera()
LATER_CAMERA = Camera(560, 1150, (740, 680), degrees=6, distortion=0.04, gamma=0.85)
NARROW_CAMERA = Camera(600, 640, (700, 700), degrees=-4, gamma=1.2, blur_px=1.5)


@functools.cache
def _load_scene():
    return cv2.GaussianBlur(skimage.data.retina(), (0, 0), 0.8)


@functools.cache
def _capture_retina(camera):
    pixels = np.indices((camera.size,) * 2)[::-1].transpose(1, 2, 0)
    scene = camera.map_to_scene(pixels).astype(np.float32)
    fov_mask = np.linalg.norm(pixels - (camera.size - 1) / 2, axis=2) < 0.47 * camera.size
    return cv2.remap(_load_scene(), scene, None, cv2.INTER_LINEAR), scene, fov_mask


def compute_disc_area(discs):
    return sum(np.pi * (radius / 1000) ** 2 for _, _, radius in discs)


def make_input(camera, discs=(), mask_discs=None, mask_source="user", contrast=0.3, **fields):
    """Return an image that shows `discs`, with a mask of `mask_discs` and the true landmarks."""
    rgb, mask = camera.capture_image(discs, contrast)
    if mask_discs is not None:
        mask = camera.capture_image(mask_discs)[1]
    fov = _find_camera_fov(camera)
    landmarks = {"fovea": SCENE_FOVEA, "disc": SCENE_DISC}
    fields = {name: camera.map_from_scene(point) for name, point in landmarks.items()} | fields
    analysis = ImageAnalysis(fov, True, mask_source=mask_source, **fields)
    return ComparisonInput(analysis, ImageMetadata(), rgb[fov.box], mask)


@functools.cache
def _find_camera_fov(camera):
    return find_fov(camera.capture_image()[0])


class MemoryStore:
    """A `VisitStore` that counts its reads."""

    def __init__(self):
        self.images, self.pixels, self.masks, self.cache = [], {}, {}, {}
        self.read_counts = Counter()

    def add_image(self, name, visit, source, patient="p1", metadata=None, **cells):
        """Add a `ComparisonInput`, or an ungradable image for `source=None`."""
        image_id = len(self.images)
        row = {"image": name, "patient": patient, "visit": visit, "status": "ok"} | cells
        metadata = metadata or ImageMetadata()
        if source is None:
            row |= {"status": "ungradable", "message": "too dark"}
            self.images.append(VisitImage(image_id, name, row, None, metadata, None))
            return
        rgb = np.zeros((*source.mask.shape, 3), np.uint8)
        rgb[source.analysis.fov.box] = source.thumbnail
        self.pixels[image_id], self.masks[image_id] = rgb, (source.mask, source.model_mask)
        content_hash, mask_hash = hash_bytes(rgb.tobytes()), hash_bytes(source.mask.tobytes())
        self.images.append(
            VisitImage(image_id, content_hash, row, source.analysis, metadata, mask_hash)
        )

    def read_pixels(self, image_id):
        self.read_counts["pixels"] += 1
        if image_id not in self.pixels:
            raise DrusenError(f"image {image_id}: no such file")
        return self.pixels[image_id]

    def read_masks(self, image_id):
        self.read_counts["masks"] += 1
        return self.masks[image_id]

    def has_cached(self, key):
        return key in self.cache

    def get_cached(self, key):
        return self.cache.get(key)

    def put_cached(self, key, value):
        self.cache[key] = value
