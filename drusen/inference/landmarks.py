"""Detection of the fovea and the optic disc's centre."""

import math

import numpy as np
import torch

from drusen.errors import UngradableError
from drusen.inference.device import use_inference_mode
from drusen.models.base import to_model_input
from drusen.models.checkpoint import BUNDLED_DIRECTORY
from drusen.models.components.fusion import fuse_batch_norms
from drusen.models.locator import INPUT_SIZE, Locator, find_consensus
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.inspection import InspectedImage
from drusen.preprocessing.landmarks import Landmarks
from drusen.preprocessing.modality import WIDEFIELD_REASON
from drusen.preprocessing.pipeline import PreprocessedImage
from drusen.preprocessing.quality import preprocess_for_quality_check
from drusen.preprocessing.resample import resize, scale_shape

LOCATOR_PATH = BUNDLED_DIRECTORY / "locator.pt"
# A landmark is found when `_MIN_SUPPORT` of the votes lie within `_VOTE_RADIUS` of one point.
_VOTE_RADIUS = INPUT_SIZE / 20
_MIN_SUPPORT = 0.35
_CLEAR_SUPPORT = 0.8
# The disc-to-fovea distance as a fraction of the diameter, for fields of 80° and of 20°.
_DISTANCE_RANGE = 0.2, 0.8
_MAX_TILT = math.radians(40)


class LandmarkFinder:
    """Applies the locator network to whole images. Threads may share one."""

    def __init__(self, locator: Locator, device: torch.device) -> None:
        self.locator = locator
        self.device = device

    @classmethod
    def load(cls, device: torch.device) -> LandmarkFinder:
        """Load the bundled locator."""
        locator = Locator()
        locator.load_state_dict(torch.load(LOCATOR_PATH, map_location="cpu", weights_only=True))
        fused = fuse_batch_norms(locator.eval()).to(device)
        return cls(fused.to(memory_format=torch.channels_last), device)

    def find_landmarks(self, view: PreprocessedImage) -> Landmarks:
        """Return the landmarks that have enough support, or none if the pair is implausible."""
        return _select_landmarks(*self.compute_votes(view), view.fov)

    def find_landmarks_checked(self, inspected: InspectedImage) -> Landmarks:
        """Return `find_landmarks`, unless the field is too wide for the locator.

        In an ultra-widefield image the locator can mistake other structures for the landmarks,
        while it finds both clearly in the central third, where no ordinary field has both.

        Raises:
            UngradableError: The image is ultra-widefield.
        """
        fov = inspected.fov
        points, supports = self.compute_votes(inspected.view)
        landmarks = _select_landmarks(points, supports, fov)
        if landmarks.fovea and supports.min() >= _CLEAR_SUPPORT and fov.is_round:
            return landmarks
        centre_fov = _get_central_field(fov)
        points, supports = self.compute_votes(
            preprocess_for_quality_check(inspected.rgb, centre_fov)
        )
        distance = math.dist(*points * fov.pixel_size) / centre_fov.diameter
        if supports.min() >= _CLEAR_SUPPORT and _DISTANCE_RANGE[0] < distance < 0.42:
            raise UngradableError(f"either the macula is hidden, or {WIDEFIELD_REASON}")
        return landmarks

    def compute_votes(self, view: PreprocessedImage) -> tuple[np.ndarray, np.ndarray]:
        """Return the likeliest fovea and disc `(2, 2)`, and the fraction of the votes for each."""
        # The locator takes a square with the image centred, and the field of view as channel 4.
        height, width = scale_shape(view.image.shape, INPUT_SIZE / max(view.image.shape))
        top, left = (INPUT_SIZE - height) // 2, (INPUT_SIZE - width) // 2
        channels = resize(view.image, (height, width)), view.fov.get_box_mask((height, width))
        square = np.zeros((INPUT_SIZE, INPUT_SIZE, 4), np.uint8)
        square[top : top + height, left : left + width] = np.dstack(channels)
        # Test-time augmentation by a horizontal flip makes the result equivariant to mirroring.
        batch = torch.from_numpy(np.stack([square, square[:, ::-1]])).to(self.device)
        with use_inference_mode(self.device):
            fov_masks = batch[:, None, ..., 3].float()
            logits, votes = self.locator(to_model_input(batch[..., :3]), fov_masks)
            votes[1, ..., 0] = INPUT_SIZE - 1 - votes[1, ..., 0]
            probabilities = torch.cat([*logits.softmax(-1)[..., :-1]], dim=1) / 2
            all_votes = torch.cat([*votes], dim=1)
            points, supports = find_consensus(probabilities, all_votes, _VOTE_RADIUS)
        rows, columns = view.fov.box
        scale = view.fov.box_size / (width, height)
        box_points = (points.cpu().numpy() - (left, top) + 0.5) * scale - 0.5
        return box_points + np.array([columns.start, rows.start]), supports.cpu().numpy()


def _select_landmarks(points: np.ndarray, supports: np.ndarray, fov: FieldOfView) -> Landmarks:
    fovea, disc = (
        (round(x, 1), round(y, 1)) if support >= _MIN_SUPPORT else None
        for (x, y), support in zip(points.tolist(), supports, strict=True)
    )
    if fovea and disc:
        dx, dy = np.abs(np.subtract(disc, fovea)) * fov.pixel_size / fov.diameter
        low, high = _DISTANCE_RANGE
        if not low < math.hypot(dx, dy) < high or math.atan2(dy, dx) > _MAX_TILT:
            return Landmarks()  # Either point may be the wrong one.
    return Landmarks(fovea, disc)


def _get_central_field(fov: FieldOfView) -> FieldOfView:
    """Return the circle about the centre of `fov` with a third of its width."""
    centre = (fov.outline.min(axis=0) + fov.outline.max(axis=0)) / 2
    radius = float((fov.box_size * fov.pixel_size).max()) / 6
    angles = np.linspace(0, 2 * math.pi, 64, endpoint=False)
    outline = centre + radius * np.c_[np.cos(angles), np.sin(angles)] / fov.pixel_size
    return FieldOfView(outline, 2 * radius, fov.shape, fov.pixel_aspect)
