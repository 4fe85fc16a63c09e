"""Registration of two images of one eye on the vessels, with a quadratic transform.

SIFT matches, or else a global correlation, propose a similarity transform. Vessel patches are then
matched by normalised cross-correlation over the whole overlap, and a 12-parameter quadratic is
fitted to them: the usual model of a curved retina under two weak-perspective cameras.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, Self

import cv2
import numpy as np

from drusen.errors import DrusenError
from drusen.preprocessing.field_of_view import FieldOfView

type Shape = tuple[int, int]  # Height and width.
type Box = tuple[float, float, float, float]  # Left, top, width and height.

# Every length below is in working pixels, of which the field of view's diameter has this many.
_FIELD_PX = 512
_KEYPOINT_SCALE = 0.625
_PATCH_RADIUS = 14
_INITIAL_SEARCH_RADIUS = 12
_SEARCH_RADIUS = 8
_MAX_ITERATIONS = 6
_MIN_CORRELATION = 0.5
# Chance matches would pass for error, and held-out points cannot be filtered by their residual.
_MIN_HOLDOUT_CORRELATION = 0.6
_INLIER_PX = 1.5
_HOLDOUT_INTERVAL = 4
_MAX_HYPOTHESES = 3
_MAX_SCALE_RATIO = 3.5
_MIN_INLIER_COUNT = 20
_MIN_INLIER_FRACTION = 0.15
_MIN_HOLDOUT_COUNT = 5
_MAX_ERROR_PX = 2.0
_WARP_STEP_PX = 8


class RegistrationError(DrusenError):
    """Two images could not be registered. The message gives the reason."""


@dataclass(frozen=True)
class VesselFeatures:
    """The inputs of registration for one image. Arrays cover `box` at the working scale.

    Attributes:
        shape: The image's height and width.
        box: The bounding box of the field of view, in the image's pixels.
        log_green: The logarithm of the green channel.
        fov_mask: The eroded field of view, as uint8.
        vessel_map: `log_green` after band-pass filtering and contrast normalisation.
        corners: `(N, 2)` integer centres of the patches for correlation.
        keypoints: `(M, 2)` SIFT positions.
        descriptors: `(M, 128)` RootSIFT descriptors.
    """

    shape: Shape
    box: Box
    log_green: np.ndarray
    fov_mask: np.ndarray
    vessel_map: np.ndarray
    corners: np.ndarray
    keypoints: np.ndarray
    descriptors: np.ndarray


@dataclass(frozen=True)
class Registration:
    """A quadratic transform from the fixed image's pixels to the moving image's.

    Attributes:
        coefficients: `(6, 2)` weights of 1, x, y, x², xy and y².
        error_px: The median residual of held-out vessel points, in the fixed image's pixels.
        inlier_count: The number of vessel points that agree with the transform.
    """

    coefficients: np.ndarray
    fixed_shape: Shape
    fixed_box: Box
    moving_shape: Shape
    moving_box: Box
    error_px: float
    inlier_count: int

    def map_to_moving(self, points: np.ndarray) -> np.ndarray:
        """Map `(..., 2)` points (x, y) of the fixed image to the moving image."""
        return _apply_transform(self.coefficients, points)

    def map_to_fixed(self, points: np.ndarray) -> np.ndarray:
        """Map `(..., 2)` points of the moving image to the fixed image; NaN without an inverse."""
        target = np.asarray(points, float)
        left, top, width, height = self.fixed_box
        estimate = np.broadcast_to((left + width / 2, top + height / 2), target.shape)
        for _ in range(6):  # Newton's method.
            residual = target - self.map_to_moving(estimate)
            step = np.linalg.solve(self.compute_jacobian(estimate), residual[..., None])
            estimate = estimate + step[..., 0]
        distance = np.linalg.norm(target - self.map_to_moving(estimate), axis=-1, keepdims=True)
        return np.where(distance < 0.01, estimate, np.nan)

    def compute_jacobian(self, points: np.ndarray) -> np.ndarray:
        """Return the `(..., 2, 2)` derivative of `map_to_moving` at points of the fixed image."""
        return _compute_jacobian(self.coefficients, points)

    def warp_to_fixed(
        self, array: np.ndarray, shape: tuple[int, ...] | None = None, is_cropped: bool = False
    ) -> np.ndarray:
        """Resample an array of the moving image onto the fixed image, with 0 outside its extent.

        Args:
            array: Covers the moving image at any resolution. The result has its dtype.
            shape: The result's height and width. Defaults to the fixed image's resolution.
            is_cropped: `array` and the result cover the bounding boxes of the fields of view.
        """
        source_box, target_box = self._get_boxes(is_cropped)[::-1]
        return warp_array(array, source_box, target_box, shape, self.map_to_moving)

    def warp_to_moving(
        self, array: np.ndarray, shape: tuple[int, ...] | None = None, is_cropped: bool = False
    ) -> np.ndarray:
        """Resample an array of the fixed image onto the moving image; see `warp_to_fixed`."""
        source_box, target_box = self._get_boxes(is_cropped)
        return warp_array(array, source_box, target_box, shape, self.map_to_fixed)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-serialisable values."""
        return vars(self) | {"coefficients": self.coefficients.tolist()}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Invert `to_dict`."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
        }
        fields["coefficients"] = np.array(values["coefficients"])
        return cls(**fields)

    def _get_boxes(self, is_cropped: bool) -> tuple[Box, Box]:
        if is_cropped:
            return self.fixed_box, self.moving_box
        return _get_full_box(self.fixed_shape), _get_full_box(self.moving_shape)


def get_fov_box(fov: FieldOfView) -> Box:
    """Return `fov.box` as left, top, width and height."""
    rows, columns = fov.box
    return columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start


def extract_features(rgb: np.ndarray, fov: FieldOfView, is_cropped: bool = False) -> VesselFeatures:
    """Compute an image's features, once for any number of pairs.

    Args:
        rgb: The 8-bit image.
        fov: Its field of view.
        is_cropped: `rgb` covers only `fov.box`, at any resolution.
    """
    scaled_size = fov.box_size * fov.pixel_size * _FIELD_PX / fov.diameter
    size = np.maximum(np.round(scaled_size), 2).astype(int).tolist()
    green = (rgb if is_cropped else rgb[fov.box])[..., 1]
    green = np.ascontiguousarray(green)
    interpolation = cv2.INTER_AREA if green.shape[1] > size[0] else cv2.INTER_CUBIC
    green = cv2.resize(green.astype(np.float32), size, interpolation=interpolation)
    log_green = np.log(np.maximum(green, 0) + 8)
    fov_mask = _erode_mask(fov.get_box_mask(green.shape).view(np.uint8), 4)
    vessel_map = _enhance_vessels(log_green, fov_mask)
    return VesselFeatures(
        fov.shape,
        get_fov_box(fov),
        log_green,
        fov_mask,
        vessel_map,
        _detect_corners(vessel_map, fov_mask),
        *_describe_keypoints(vessel_map, fov_mask),
    )


def register_images(fixed: VesselFeatures, moving: VesselFeatures) -> Registration:
    """Register `moving` to `fixed`.

    Raises:
        RegistrationError: The vessels do not match, as in images of different eyes.
    """
    failures = []
    proposals = chain(_propose_by_keypoints(fixed, moving), _propose_by_correlation(fixed, moving))
    for initial_transform in proposals:
        try:
            return _refine_transform(initial_transform, fixed, moving)
        except RegistrationError as error:
            failures.append(error)
    raise RegistrationError(
        f"{failures[0]}: the images show different eyes, overlap too little or are too blurred"
    )


def warp_array(
    array: np.ndarray,
    source_box: Box,
    target_box: Box,
    shape: tuple[int, ...] | None,
    map_to_source: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Resample `array`, which covers `source_box`, to `shape` pixels that cover `target_box`.

    `map_to_source` must be smooth: it is evaluated on a coarse grid and interpolated.
    """
    height, width = map(round, (shape or target_box[:1:-1])[:2])
    step = _WARP_STEP_PX
    x, y = (np.arange(-step, size + 2 * step, step) + (step - 1) / 2 for size in (width, height))
    nodes = _convert_to_image(np.dstack(np.meshgrid(x, y)), target_box, (height, width))
    coarse_map = _convert_to_array(map_to_source(nodes), source_box, array.shape)
    row_steps = np.linalg.norm(np.diff(coarse_map, axis=1), axis=2)
    reduction = int(np.median(np.nan_to_num(row_steps)) / step + 0.5)
    coarse_map = np.nan_to_num(coarse_map, nan=-1e6)

    # Only the part of `array` that is sampled is converted, which matters for a 12 MP mask.
    size = np.array(array.shape[1::-1])
    start = np.clip(coarse_map.min(axis=(0, 1)) - 1, 0, size - 1).astype(int)
    stop = np.clip(coarse_map.max(axis=(0, 1)) + 2, start + 1, size).astype(int)
    pixels = array[start[1] : stop[1], start[0] : stop[0]]
    if array.dtype == bool:
        pixels = pixels.view(np.uint8) * np.uint8(255)
    if reduction > 1:  # Bilinear sampling aliases where the source is finer than the target.
        pixels = cv2.GaussianBlur(pixels, (0, 0), 0.4 * reduction)

    dense_map = cv2.resize((coarse_map - start).astype(np.float32), None, fx=step, fy=step)
    dense_map = dense_map[step : step + height, step : step + width]
    warped = cv2.remap(pixels, dense_map, None, cv2.INTER_LINEAR)
    return np.asarray(warped > 127 if array.dtype == bool else warped)


def _get_full_box(shape: tuple[int, ...]) -> Box:
    return 0, 0, shape[1], shape[0]


def _convert_to_image(points: np.ndarray, box: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Convert coordinates in an array of `shape` that covers `box` to the image's pixels."""
    scale = np.divide(box[2:], shape[1::-1])
    converted = (points + 0.5) * scale - 0.5 + box[:2]
    return np.asarray(converted)


def _convert_to_array(points: np.ndarray, box: Box, shape: tuple[int, ...]) -> np.ndarray:
    scale = np.divide(shape[1::-1], box[2:])
    converted = (points - box[:2] + 0.5) * scale - 0.5
    return np.asarray(converted)


def _erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.erode(mask, np.ones((2 * radius + 1,) * 2, np.uint8), borderValue=(0,))


def _compute_local_mean(values: np.ndarray, weights: np.ndarray, width: float) -> np.ndarray:
    """Return the weighted mean under a triangular kernel of half-width `width`."""
    size = (2 * round(width / 2) + 1,) * 2
    total, weight = (cv2.blur(cv2.blur(a, size), size) for a in (values * weights, weights))
    divisor = np.maximum(weight, 1e-3)
    mean = total / divisor
    return np.asarray(mean)


def _enhance_vessels(log_green: np.ndarray, fov_mask: np.ndarray, scale: float = 1) -> np.ndarray:
    """Return a map that is positive on vessels. `scale` multiplies the filters' widths."""
    weights = fov_mask.astype(np.float32)
    detail = (_compute_local_mean(log_green, weights, 11 * scale) - log_green) * weights
    detail = cv2.GaussianBlur(detail, (0, 0), 1.1 * scale)
    contrast = _compute_local_mean(np.abs(detail), weights, 41 * scale)
    floor = 0.5 * float(cv2.mean(contrast, fov_mask)[0]) + 1e-4
    # Bright detail is clipped harder than dark: drusen and reflections differ between images.
    return np.asarray(np.clip(detail / (contrast + floor), -1, 3) * weights)


def _detect_corners(vessel_map: np.ndarray, fov_mask: np.ndarray) -> np.ndarray:
    mask = _erode_mask(fov_mask, _PATCH_RADIUS - 4)
    mask[:_PATCH_RADIUS] = mask[-_PATCH_RADIUS:] = 0
    mask[:, :_PATCH_RADIUS] = mask[:, -_PATCH_RADIUS:] = 0
    corners = cv2.goodFeaturesToTrack(vessel_map, 320, 0.02, 14, mask=mask, blockSize=13)
    return np.empty((0, 2), int) if corners is None else corners.reshape(-1, 2).astype(int)


def _describe_keypoints(
    vessel_map: np.ndarray, fov_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    size = [max(round(length * _KEYPOINT_SCALE), 1) for length in vessel_map.shape[::-1]]
    reduced = cv2.resize(vessel_map, size, interpolation=cv2.INTER_AREA)
    mask = cv2.resize(_erode_mask(fov_mask, 4), size, interpolation=cv2.INTER_NEAREST)
    sift = cv2.SIFT.create(nfeatures=1500, contrastThreshold=0.03, edgeThreshold=15, sigma=1.6)
    keypoints, descriptors = sift.detectAndCompute(cv2.convertScaleAbs(reduced, None, 63, 63), mask)
    if not keypoints:
        return np.empty((0, 2)), np.empty((0, 128), np.float32)
    positions = np.array([keypoint.pt for keypoint in keypoints])
    positions = _convert_to_image(positions, _get_full_box(vessel_map.shape), reduced.shape)
    return positions, np.sqrt(descriptors / (descriptors.sum(axis=1, keepdims=True) + 1e-6))


def _propose_by_keypoints(fixed: VesselFeatures, moving: VesselFeatures) -> Iterator[np.ndarray]:
    """Yield similarity transforms between the working arrays, by decreasing support.

    The first can be wrong: dust on the lens matches itself under the identity.
    """
    if min(len(fixed.keypoints), len(moving.keypoints)) < 3:
        return
    similarity = fixed.descriptors @ moving.descriptors.T
    nearest = similarity.argmax(axis=1)
    best = similarity.max(axis=1)
    is_mutual = best >= similarity.max(axis=0)[nearest]
    similarity[np.arange(len(nearest)), nearest] = -1
    ratio = (1 - best) / np.maximum(1 - similarity.max(axis=1), 1e-6)
    order = np.argsort(np.where(is_mutual, ratio, np.inf))[: min(is_mutual.sum(), 150)]
    # SIFT repeats a position for each of its orientations.
    matches = np.unique(np.c_[fixed.keypoints[order], moving.keypoints[nearest[order]]], axis=0)
    for _ in range(_MAX_HYPOTHESES):
        if len(matches) < 4:
            return
        matrix, is_inlier = cv2.estimateAffinePartial2D(
            matches[:, :2].astype(np.float32),
            matches[:, 2:].astype(np.float32),
            ransacReprojThreshold=6,
            maxIters=4000,
            confidence=0.999,
        )
        if matrix is None or is_inlier.sum() < 4:
            return
        if 1 / _MAX_SCALE_RATIO < np.hypot(*matrix[0, :2]) < _MAX_SCALE_RATIO:
            yield np.r_[matrix.T[[2, 0, 1]], np.zeros((3, 2))]
        matches = matches[is_inlier.ravel() == 0]


def _propose_by_correlation(fixed: VesselFeatures, moving: VesselFeatures) -> Iterator[np.ndarray]:
    """Yield the similarity transform under which the reduced vessel maps correlate best.

    This needs only the major vessels, where disease has changed the texture that SIFT describes.
    """
    reduction, size = 5, 180
    fixed_map, moving_map = (
        cv2.GaussianBlur(np.maximum(features.vessel_map, 0) ** 2, (0, 0), 3)
        for features in (fixed, moving)
    )
    fixed_map, moving_map = (
        ((array - cv2.blur(array, (51, 51))) * features.fov_mask)[::reduction, ::reduction].copy()
        for array, features in ((fixed_map, fixed), (moving_map, moving))
    )
    fixed_centre, moving_centre = (np.array(a.shape[::-1]) / 2 for a in (fixed_map, moving_map))

    def compute_spectrum(array: np.ndarray, linear: np.ndarray, offset: np.ndarray) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.dft(cv2.warpAffine(array, np.c_[linear, offset], (size, size), flags=flags))

    fixed_spectrum = compute_spectrum(fixed_map, np.eye(2), fixed_centre - size / 2)
    candidates = []
    for scale, angle in product(1.07 ** np.arange(-11, 12), np.radians([-10, -5, 0, 5, 10])):
        cosine, sine = scale * np.cos(angle), scale * np.sin(angle)
        linear = np.array([[cosine, -sine], [sine, cosine]])
        spectrum = compute_spectrum(moving_map, linear, moving_centre - linear.sum(1) * size / 2)
        scores = cv2.idft(cv2.mulSpectrums(spectrum, fixed_spectrum, 0, conjB=True))
        _, peak, _, location = cv2.minMaxLoc(scores)
        shift = (np.array(location) + size / 2) % size - size / 2
        offset = (moving_centre + linear @ (shift - fixed_centre)) * reduction
        transform = np.vstack([offset, linear.T, np.zeros((3, 2))])
        candidates.append((peak / (cv2.norm(scores) + 1e-9), transform))
    yield max(candidates, key=lambda candidate: candidate[0])[1]


def _refine_transform(
    transform: np.ndarray, fixed: VesselFeatures, moving: VesselFeatures
) -> Registration:
    """Fit the quadratic to vessel patches, and validate it on held-out ones."""
    scale = float(np.hypot(*transform[1]))
    moving_map = moving.vessel_map
    if not 0.85 < scale < 1.18:
        moving_map = _enhance_vessels(moving.log_green, moving.fov_mask, scale)
    is_held_out = np.arange(len(fixed.corners)) % _HOLDOUT_INTERVAL == _HOLDOUT_INTERVAL - 1

    inlier_count = 0
    for iteration in range(_MAX_ITERATIONS):
        search_radius = _SEARCH_RADIUS if iteration else _INITIAL_SEARCH_RADIUS
        corners, matches, correlations = _match_patches(
            fixed.corners[~is_held_out],
            fixed,
            moving_map,
            moving.fov_mask,
            transform,
            search_radius,
        )
        overlap_count, previous_count = len(corners), inlier_count
        source, target = (points[correlations >= _MIN_CORRELATION] for points in (corners, matches))
        if len(source) >= 8:
            transform = _fit_transform(source, target, transform, scale)
        inlier_count = int(np.sum(_compute_residuals(transform, source, target) < _INLIER_PX))
        if inlier_count < 8 or inlier_count < 1.1 * previous_count:
            break
    if inlier_count < max(_MIN_INLIER_COUNT, _MIN_INLIER_FRACTION * overlap_count):
        raise RegistrationError(
            f"only {inlier_count} of {overlap_count} vessel points in the overlap match"
        )

    corners, matches, correlations = _match_patches(
        fixed.corners[is_held_out], fixed, moving_map, moving.fov_mask, transform, _SEARCH_RADIUS
    )
    is_matched = correlations >= _MIN_HOLDOUT_CORRELATION
    source, target = corners[is_matched], matches[is_matched]
    if len(source) < _MIN_HOLDOUT_COUNT:
        raise RegistrationError(f"only {len(source)} held-out vessel points match")
    error = float(np.median(_compute_residuals(transform, source, target)))
    if error > _MAX_ERROR_PX:
        raise RegistrationError(
            f"the median error of held-out vessel points is {error / _FIELD_PX:.1%} of the field"
        )

    # A quadratic composed with the two affine changes of coordinates is again a quadratic.
    nodes = np.indices((3, 3)).reshape(2, -1).T * _FIELD_PX / 2
    source = _convert_to_image(nodes, fixed.box, fixed.fov_mask.shape)
    target = _convert_to_image(_apply_transform(transform, nodes), moving.box, moving_map.shape)
    coefficients = np.linalg.lstsq(_expand_monomials(source), target)[0]
    error_px = error * float(np.sqrt(np.prod(fixed.box[2:]) / fixed.fov_mask.size))
    return Registration(
        coefficients, fixed.shape, fixed.box, moving.shape, moving.box, error_px, inlier_count
    )


def _match_patches(
    corners: np.ndarray,
    fixed: VesselFeatures,
    moving_map: np.ndarray,
    moving_mask: np.ndarray,
    transform: np.ndarray,
    search_radius: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the corners in the overlap, their matches in `moving_map`, and the correlations."""
    height, width = fixed.vessel_map.shape
    moving_box = _get_full_box(moving_map.shape)
    target_box = (-search_radius,) * 2 + (width + 2 * search_radius, height + 2 * search_radius)
    warped = warp_array(
        moving_map, moving_box, target_box, None, lambda points: _apply_transform(transform, points)
    )
    interior = np.pad(_erode_mask(moving_mask, 6), 1)
    expected = np.round(_apply_transform(transform, corners)) + 1
    columns, rows = expected.clip(0, np.array(interior.shape[::-1]) - 1).astype(int).T
    corners = corners[interior[rows, columns] > 0]

    patch_size, last = 2 * _PATCH_RADIUS + 1, 2 * search_radius
    matches, correlations = corners.astype(float), np.zeros(len(corners))
    for index, (x, y) in enumerate(corners.tolist()):
        top, left = y - _PATCH_RADIUS, x - _PATCH_RADIUS
        patch = fixed.vessel_map[top : top + patch_size, left : left + patch_size]
        window = warped[top : top + patch_size + last, left : left + patch_size + last]
        scores = cv2.matchTemplate(window, patch, cv2.TM_CCOEFF_NORMED)
        _, peak, _, (column, row) = cv2.minMaxLoc(scores)
        if 0 < column < last and 0 < row < last:
            dx = column - search_radius + _interpolate_peak(scores[row, column - 1 : column + 2])
            dy = row - search_radius + _interpolate_peak(scores[row - 1 : row + 2, column])
            matches[index] = x + dx, y + dy
            correlations[index] = peak
    return corners, _apply_transform(transform, matches), correlations


def _interpolate_peak(scores: np.ndarray) -> float:
    """Return the sub-pixel offset of a parabola's vertex through three scores."""
    before, peak, after = scores.tolist()
    return float((after - before) / max(4 * peak - 2 * (before + after), 1e-6))


def _fit_transform(
    source: np.ndarray, target: np.ndarray, initial_transform: np.ndarray, scale: float
) -> np.ndarray:
    """Fit a quadratic by iteratively reweighted least squares, with a Geman-McClure loss."""
    design = _expand_monomials(source)
    # The ridge penalty keeps the curvature small where the points cover little of the field.
    ridge = np.diag([1e-9] * 3 + [0.002 * (_FIELD_PX / 2) ** 4] * 3)
    transform = initial_transform
    for tolerance in 8, 6, 4, 3, 2, 2, 1.5, 1.5:
        residuals = np.linalg.norm(design @ transform - target, axis=1) / scale
        weighted = design.T / (1 + (residuals / tolerance) ** 2) ** 2
        transform = np.linalg.lstsq(weighted @ design + ridge, weighted @ target, rcond=1e-15)[0]
    return transform


def _compute_residuals(transform: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the distances from the mapped `source` to `target`, in the source's pixels."""
    area_ratio = np.linalg.det(_compute_jacobian(transform, source))
    distances = np.linalg.norm(_apply_transform(transform, source) - target, axis=1)
    length_ratio = np.sqrt(np.maximum(area_ratio, 1e-9))
    return np.asarray(distances / length_ratio)


def _expand_monomials(points: np.ndarray) -> np.ndarray:
    x, y = np.moveaxis(np.asarray(points, float), -1, 0)
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)


def _apply_transform(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.asarray(_expand_monomials(points) @ transform)


def _compute_jacobian(transform: np.ndarray, points: np.ndarray) -> np.ndarray:
    x, y = np.moveaxis(np.asarray(points, float), -1, 0)[..., None]
    by_x = transform[1] + 2 * x * transform[3] + y * transform[4]
    by_y = transform[2] + x * transform[4] + 2 * y * transform[5]
    return np.stack([by_x, by_y], axis=-1)
