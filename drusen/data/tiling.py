"""The sliding windows that tile an image, from which training patches are drawn."""

from dataclasses import dataclass

import cv2
import numpy as np

from drusen.errors import require
from drusen.preprocessing.pipeline import PreprocessedImage


@dataclass(frozen=True)
class TilingConfig:
    """Square windows at the working scale.

    Attributes:
        window: Their size in pixels.
        stride: The distance between their origins.
    """

    window: int
    stride: int

    def __post_init__(self) -> None:
        require(self.window >= 8, f"dataset.window must be at least 8, got {self.window}")
        require(
            1 <= self.stride <= self.window,
            f"dataset.stride must be in [1, dataset.window={self.window}], got {self.stride}",
        )


def compute_window_table(
    preprocessed: PreprocessedImage, soft_mask: np.ndarray, tiling: TilingConfig
) -> np.ndarray:
    """Return one row for each window that overlaps the field of view.

    The columns are the centre's x and y, the lesion pixel count, and the highest local contrast.
    """
    window = tiling.window
    fov_mask = preprocessed.fov_mask.view(np.uint8)
    green = cv2.GaussianBlur(preprocessed.image[..., 1], (0, 0), 1.5)
    contrast = cv2.subtract(green, cv2.blur(green, (window, window))) * fov_mask
    # With anchor (0, 0), a filter's output at a pixel describes the window that starts there.
    kernel = np.ones((window, window), np.uint8)
    origins = np.s_[:: tiling.stride, :: tiling.stride]
    overlaps_fov = cv2.dilate(fov_mask, kernel, anchor=(0, 0))[origins]
    peak_contrast = cv2.dilate(contrast, kernel, anchor=(0, 0))[origins]
    mask_sum = cv2.boxFilter(
        soft_mask,
        cv2.CV_32S,
        kernel.shape,
        anchor=(0, 0),
        normalize=False,
        borderType=cv2.BORDER_CONSTANT,
    )[origins]
    y, x = overlaps_fov.nonzero()
    centres = np.c_[x, y] * tiling.stride + window // 2
    lesion_px = (mask_sum[y, x] + 191) // 255  # Rounds up from a quarter of a pixel.
    return np.column_stack([centres, lesion_px, peak_contrast[y, x]]).astype(np.int32)
