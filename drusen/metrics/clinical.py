"""Clinical metrics: lesion-level sensitivity by size class, and the agreement of areas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drusen.grading.lesions import SIZE_CLASSES, get_size_class, separate_lesions
from drusen.grading.scale import DISC_TO_FOVEA_UM, UM_PER_DEGREE, get_disc_fovea_distance
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.preprocessing.landmarks import Landmarks

# A lesion is detected if the predicted mask covers this fraction of it.
_MIN_OVERLAP = 0.25
_DEFAULT_FOV_UM = 45 * UM_PER_DEGREE


@dataclass(frozen=True)
class MaskComparison:
    """One image's target and predicted masks, compared.

    Attributes:
        target_mm2: The target mask's area.
        predicted_mm2: The predicted mask's area.
        is_scale_assumed: Whether the scale is that of a 45° field, for lack of landmarks.
        lesion_counts: The target's lesions, by size class.
        detected_counts: Those that the predicted mask detects, by size class.
    """

    target_mm2: float
    predicted_mm2: float
    is_scale_assumed: bool
    lesion_counts: Counter[str]
    detected_counts: Counter[str]


def compare_masks(
    target: np.ndarray, predicted: np.ndarray, fov: FieldOfView, landmarks: Landmarks
) -> MaskComparison:
    """Measure both boolean masks at one scale, and match the target's lesions."""
    target = target & fov.get_full_mask()
    distance = get_disc_fovea_distance(landmarks, fov.pixel_aspect)
    um_per_px = DISC_TO_FOVEA_UM / distance if distance else _DEFAULT_FOV_UM / fov.diameter
    lesion_counts, detected_counts = Counter[str](), Counter[str]()
    for lesion in separate_lesions(target, fov.pixel_aspect):
        size_class = get_size_class(lesion.width_px * um_per_px)
        lesion_counts[size_class] += 1
        detected_counts[size_class] += int(predicted[lesion.y, lesion.x].mean() >= _MIN_OVERLAP)
    pixel_mm2 = (um_per_px / 1000) ** 2
    return MaskComparison(
        target_mm2=np.count_nonzero(target) * pixel_mm2,
        predicted_mm2=np.count_nonzero(predicted) * pixel_mm2,
        is_scale_assumed=not distance,
        lesion_counts=lesion_counts,
        detected_counts=detected_counts,
    )


def compute_clinical_metrics(comparisons: Sequence[MaskComparison]) -> dict[str, float]:
    """Pool the comparisons. A metric that cannot be measured is NaN or absent."""
    metrics: dict[str, float] = {"scales_assumed": sum(c.is_scale_assumed for c in comparisons)}
    for size_class in SIZE_CLASSES:
        lesion_count = sum(c.lesion_counts[size_class] for c in comparisons)
        detected_count = sum(c.detected_counts[size_class] for c in comparisons)
        metrics[f"sensitivity_{size_class}"] = detected_count / (lesion_count or np.nan)
        metrics[f"lesions_{size_class}"] = lesion_count
    if len(comparisons) > 1:
        areas = np.array([(c.target_mm2, c.predicted_mm2) for c in comparisons])
        bias, low, high = compute_limits_of_agreement(areas)
        metrics |= {"area_icc": compute_icc(areas), "area_bias_mm2": bias}
        metrics |= {"area_limit_low_mm2": low, "area_limit_high_mm2": high}
    return metrics


def compute_icc(ratings: np.ndarray) -> float:
    """Compute ICC(2,1) of `(subjects, raters)`: absolute agreement, which a bias lowers."""
    n, k = ratings.shape
    # The mean squares of a two-way analysis of variance.
    subjects = k * ratings.mean(1).var(ddof=1)
    raters = n * ratings.mean(0).var(ddof=1)
    error = (n * k * ratings.var() - (n - 1) * subjects - (k - 1) * raters) / ((n - 1) * (k - 1))
    denominator = subjects + (k - 1) * error + k * (raters - error) / n
    return float((subjects - error) / (denominator or np.nan))


def compute_limits_of_agreement(pairs: np.ndarray) -> tuple[float, float, float]:
    """Compute the Bland-Altman bias of `(n, 2)`, as column 1 minus column 0, and its 95% limits."""
    differences = pairs[:, 1] - pairs[:, 0]
    bias = float(differences.mean())
    half_width = 1.96 * float(differences.std(ddof=1))
    return bias, bias - half_width, bias + half_width
