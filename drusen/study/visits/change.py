"""Joint segmentation of two aligned images into stable, new and regressed drusen.

A model's masks of an unchanged eye differ wherever a druse is near its threshold. So the masks
only propose a change, and it counts as far as the images confirm it: both are thresholded at half
of each druse's own peak contrast, which depends little on exposure, haze or focus.
"""

from typing import NamedTuple

import cv2
import numpy as np

UM_PER_PX = 12.5
_SLIVER_UM = 60
# The images are compared at a coarser scale than the masks.
_EVIDENCE_UM_PER_PX = 2 * UM_PER_PX
_BACKGROUND_UM = 500
_PEAK_SEARCH_UM = 300
# A druse whose peak is under this fraction of its peak in the other image has faded.
_MIN_PEAK_RATIO = 0.7
# A peak counts in full from this multiple of the local RMS difference between the images, which
# is high in shadow, glare and the sheen of the inner limiting membrane.
_MIN_PEAK_TO_NOISE = 10
# A model's contour lies somewhat outside the contour at half contrast.
_MAX_MASK_TO_EVIDENCE_RATIO = 1.25
_POOLING_UM = 100


class AlignedImage(NamedTuple):
    """One visit in the grid frame, at `UM_PER_PX`.

    Attributes:
        green: The green channel.
        coverage: The fraction of each pixel that the mask covers.
        manual_mask: The pixels on which a person decided. A difference there needs no confirmation.
    """

    green: np.ndarray
    coverage: np.ndarray
    manual_mask: np.ndarray


class Change(NamedTuple):
    """The fraction of each pixel that is drusen at both visits, only later, or only at baseline.

    `unconfirmed` is the fraction in which the masks differ although the images do not.
    """

    stable: np.ndarray
    new: np.ndarray
    regressed: np.ndarray
    unconfirmed: np.ndarray


def segment_change(
    baseline: AlignedImage, later: AlignedImage, common_mask: np.ndarray, region_mask: np.ndarray
) -> Change:
    """Compare two visits within `region_mask`. `common_mask` is the retina that both show.

    An unconfirmed difference counts as half a druse at both visits, which keeps the mean area.
    """
    union = np.maximum(baseline.coverage, later.coverage)
    difference = _cancel_slivers((later.coverage - baseline.coverage) * region_mask, union > 0)
    is_manual = baseline.manual_mask | later.manual_mask
    proposed = confirmed = difference * ~is_manual
    if proposed.any():
        evidence = _compute_evidence(baseline.green, later.green, union, common_mask)
        confirmed = _confirm_difference(proposed, evidence)
    difference = difference * is_manual + confirmed
    mean = (baseline.coverage + later.coverage) / 2 * region_mask
    stable = mean - np.abs(difference) / 2
    return Change(stable, difference.clip(0), (-difference).clip(0), np.abs(proposed - confirmed))


def _cancel_slivers(difference: np.ndarray, lesion_mask: np.ndarray) -> np.ndarray:
    """Cancel each lesion's thin gains against its thin losses, which keeps its net change.

    Resampling and registration error add a sliver on one side of a lesion and remove one from the
    other, whereas growth adds on every side.
    """
    lesion_count, labels = cv2.connectedComponents(lesion_mask.view(np.uint8))
    thin_gain, thin_loss = (
        cv2.morphologyEx(part.clip(0), cv2.MORPH_TOPHAT, _make_disc(_SLIVER_UM / UM_PER_PX))
        for part in (difference, -difference)
    )
    gains, losses = (
        np.bincount(labels[lesion_mask], thin[lesion_mask], lesion_count) + 1e-9
        for thin in (thin_gain, thin_loss)
    )
    cancelled = np.minimum(gains, losses)
    correction = thin_loss * (cancelled / losses)[labels] - thin_gain * (cancelled / gains)[labels]
    return np.asarray(difference + correction, np.float32)


def _confirm_difference(difference: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Scale `difference` down wherever it exceeds the nearby `evidence` of the same sign."""
    allowance = _MAX_MASK_TO_EVIDENCE_RATIO * _smooth_array(evidence, _POOLING_UM)
    confirmed = np.zeros_like(difference)
    for sign in 1, -1:
        part = (sign * difference).clip(0)
        fraction = sign * allowance / (_smooth_array(_reduce_array(part), _POOLING_UM) + 1e-6)
        confirmed += sign * part * cv2.resize(fraction.clip(0, 1), part.shape[::-1])
    return confirmed


def _compute_evidence(
    baseline_green: np.ndarray, later_green: np.ndarray, union: np.ndarray, common_mask: np.ndarray
) -> np.ndarray:
    """Return the change in coverage that the images show within `union`, from -1 to 1."""
    common = (_reduce_array(common_mask) == 1).astype(np.float32)
    union = _reduce_array(union)
    lesion_mask = (union > 0.3) * common
    background = common * (cv2.dilate(union, _make_disc(5)) == 0)
    if not background.any():
        background = common
    baseline, later = (
        _compute_contrast(_reduce_array(green) + 1, background) * common
        for green in (baseline_green, later_green)
    )

    # Haze and a camera's tone curve scale the contrast of the vessels as they do that of drusen.
    baseline_norm, later_norm = (
        cv2.norm((_smooth_array(contrast, 20) - _smooth_array(contrast, 100)) * background) + 1e-6
        for contrast in (baseline, later)
    )
    gain = min(max(baseline_norm / later_norm, 0.5), 2) ** 0.5
    contrasts = _smooth_array(baseline / gain, 20), _smooth_array(later * gain, 20)
    noise = np.sqrt(_compute_local_mean((contrasts[1] - contrasts[0]) ** 2, background).clip(0))

    search_kernel = _make_disc(_PEAK_SEARCH_UM / _EVIDENCE_UM_PER_PX)
    peaks = [cv2.dilate(_smooth_array(one, 25) * lesion_mask, search_kernel) for one in contrasts]
    min_peak = np.maximum(_MIN_PEAK_RATIO * np.maximum(*peaks), _MIN_PEAK_TO_NOISE * noise + 1e-3)
    # A linear ramp from 30% to 70% of the peak resolves growth of less than a pixel.
    baseline_coverage, later_coverage = (
        ((contrast / np.maximum(peak, min_peak) - 0.3) / 0.4).clip(0, 1)
        for contrast, peak in zip(contrasts, peaks, strict=True)
    )
    return np.asarray((later_coverage - baseline_coverage) * lesion_mask)


def _compute_contrast(green: np.ndarray, background: np.ndarray) -> np.ndarray:
    return np.asarray(green / np.maximum(_compute_local_mean(green, background), 1) - 1)


def _compute_local_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean nearby, or over a wider window where `weights` are all 0."""
    mean = np.float32((values * weights).sum() / (weights.sum() + 1e-6))
    for width_um, prior_weight in (4 * _BACKGROUND_UM, 1e-3), (_BACKGROUND_UM, 0.02):
        size = (2 * round(width_um / _EVIDENCE_UM_PER_PX / 2) + 1,) * 2
        total, weight = (cv2.blur(cv2.blur(a, size), size) for a in (values * weights, weights))
        mean = (total + prior_weight * mean) / (weight + prior_weight)
    return np.asarray(mean)


def _reduce_array(array: np.ndarray) -> np.ndarray:
    factor = UM_PER_PX / _EVIDENCE_UM_PER_PX
    pixels = array.astype(np.float32)
    return cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def _smooth_array(array: np.ndarray, sigma_um: float) -> np.ndarray:
    return cv2.GaussianBlur(array, (0, 0), sigma_um / _EVIDENCE_UM_PER_PX)


def _make_disc(diameter_px: float) -> np.ndarray:
    size = 2 * round((diameter_px - 1) / 2) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size, size))
