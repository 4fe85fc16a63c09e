"""Find and measure drusen in fundus photographs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from drusen.version import __version__

if TYPE_CHECKING:
    from drusen.inference.segmenter import Segmenter
    from drusen.io.images import ImageSource
    from drusen.study.measurement import Measurement
    from drusen.study.visits.api import Comparison

__all__ = ["__version__", "compare", "load", "measure"]


def load(checkpoint: str | Path | None = None, device: str = "cpu") -> "Segmenter":
    """Load a model, by default the bundled one. It predicts on a path, a PIL image or an array."""
    from drusen.inference.segmenter import Segmenter  # Deferred: `import drusen` loads no torch.

    return Segmenter.load(checkpoint, device)


def measure(photograph: "ImageSource", **options: Any) -> "Measurement":
    """Return an image's `row` of results.csv, its `lesions` and its `mask`.

    Args:
        photograph: A path, a PIL image or an RGB array.
        **options: `model` (from `load`), or your own `mask` (a path, a PIL image or an array) with
            `mask_value`, `invert_masks` and `mask_orientation`; and any of `um_per_px`, `fovea`
            and `disc` (x and y in pixels) and `eye` (`OD` or `OS`), which are otherwise detected.

    Raises:
        UngradableError: The image is blank, of too low a quality, or not of one posterior pole.
        DrusenError: A file or an option is invalid.
    """
    from drusen.study.single import measure_image

    return measure_image(photograph, **options)


def compare(baseline: "ImageSource", later: "ImageSource", **options: Any) -> "Comparison":
    """Register `later` to `baseline`; return the `row` of changes.csv and the changed masks.

    A pair that does not register has `row["status"] == "unregistered"`, and no `new_mask` or
    `regressed_mask`.

    Args:
        baseline: A path, a PIL image or an RGB array.
        later: The same eye at a later visit.
        **options: `model`, or your own `baseline_mask` and `later_mask`; and any of the
            baseline's `um_per_px`, `fovea`, `disc` and `eye`.
    """
    from drusen.study.visits.api import compare_images

    return compare_images(baseline, later, **options)
