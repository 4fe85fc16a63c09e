"""Detection of text that is burnt into the field of view, which may be a patient's name."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from drusen.preprocessing.field_of_view import FieldOfView, Rectangle

# Text is searched at no more than this resolution. Smaller text is illegible in the report too.
_TEXT_SEARCH_PX = 1024
# A stroke's contrast in one channel, in levels. The higher threshold separates text from lesions.
_STROKE_THRESHOLDS = 40, 80
# No row of lesions or vessels has this contrast.
_UNAMBIGUOUS_TEXT_CONTRAST = 115
_MAX_STROKE_PX = 11
_TEXT_HEIGHT_RANGE_PX = 5, 80


def find_text_boxes(rgb: np.ndarray, fov: FieldOfView) -> tuple[Rectangle, ...]:
    """Return a rectangle around each horizontal line of text that overlaps `fov`."""
    stride = math.ceil(fov.box_size.max() / _TEXT_SEARCH_PX)
    # With a margin, because a line that only ends inside the field is recognised by its start.
    rows, columns = fov.box
    margin = int(0.1 * fov.box_size[0])
    left, top = max(columns.start - margin, 0), rows.start
    crop = np.ascontiguousarray(
        rgb[top : rows.stop : stride, left : columns.stop + margin : stride]
    )
    outline = fov.outline.astype(np.float32)
    boxes: set[Rectangle] = set()
    for line in {line for channel in cv2.split(crop) for line in _find_text_lines(channel)}:
        # The padding covers ascenders, descenders and adjacent glyphs that were missed.
        paddings: dict[tuple[int, ...], np.ndarray] = {line: np.array([2, 0.6]) * line[3]}
        if label := _find_label(crop, line):
            paddings[label] = np.array([2, 2])
        for (x, y, width, height), padding in paddings.items():
            corners = np.array([(x, y), (x + width, y), (x + width, y + height), (x, y + height)])
            corners = corners * stride + (left, top)
            if cv2.intersectConvexConvex(outline, corners.astype(np.float32))[0] > 0:
                padded = np.r_[corners[0] - padding * stride, corners[2] + padding * stride]
                boxes.add(tuple(padded.astype(int).tolist()))
    # Each line is found in several channels; keep the boxes that no other one contains.
    return tuple(sorted(box for box in boxes if not any(_contains(b, box) for b in boxes - {box})))


def _find_label(rgb: np.ndarray, line: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return (x, y, width, height) of the plain rectangle that a `line` of text is on, if any."""
    x, y, width, height = line
    window = np.s_[max(y - height // 2, 0) : y + 3 * height // 2, x : x + width]
    colour = np.median(rgb[window], axis=(0, 1))
    _, labels, stats, _ = cv2.connectedComponentsWithStats(cv2.inRange(rgb, colour - 8, colour + 8))
    labels = np.asarray(labels, np.int32)  # No copy; the stubs allow any numeric dtype.
    counts = np.bincount(labels[window].ravel(), minlength=2)
    if counts[1:].max() < 0.25 * labels[window].size:
        return None
    *box, area = stats[1 + counts[1:].argmax()].tolist()
    return tuple(box) if 0.6 * box[2] * box[3] < area < 0.2 * labels.size else None


def _contains(outer: Rectangle, inner: Rectangle) -> bool:
    return bool((np.subtract(inner, outer) * (1, 1, -1, -1) >= 0).all())


def _find_text_lines(channel: np.ndarray) -> Iterator[tuple[int, ...]]:
    """Yield (x, y, width, height) for each line of light or dark text in one channel."""
    gradient = cv2.morphologyEx(channel, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_sharp = (gradient > _STROKE_THRESHOLDS[0]).view(np.uint8)
    near_sharp_edge = cv2.dilate(is_sharp, np.ones((7, 7), np.uint8))
    for operation in cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT:
        contrast = cv2.morphologyEx(channel, operation, np.ones((_MAX_STROKE_PX,) * 2, np.uint8))
        for threshold in _STROKE_THRESHOLDS:
            strokes = (contrast > threshold).view(np.uint8) & near_sharp_edge
            if cv2.countNonZero(strokes) < 40:
                break
            words = cv2.morphologyEx(strokes, cv2.MORPH_CLOSE, np.ones((1, 15), np.uint8))
            # This detaches the vessels that touch a word.
            words = cv2.morphologyEx(words, cv2.MORPH_OPEN, np.ones((3, 15), np.uint8))
            for contour in cv2.findContours(words, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
                box = tuple(cv2.boundingRect(contour))
                if _is_text_line(box, strokes.view(bool), words, gradient, contrast):
                    yield _extend_line(
                        box, (contrast > _STROKE_THRESHOLDS[0]) & (near_sharp_edge > 0)
                    )


def _extend_line(box: tuple[int, ...], strokes: np.ndarray) -> tuple[int, ...]:
    """Widen `box` over the other words of its line, across gaps of up to twice its height."""
    x, y, width, height = box
    is_glyph_column = strokes[y : y + height].mean(axis=0) > 0.2
    is_glyph_column[x : x + width] = True
    columns = np.flatnonzero(is_glyph_column)
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > 2 * height) + 1)
    run = next(run for run in runs if run[-1] >= x)
    return int(run[0]), y, int(run[-1] - run[0]) + 1, height


def _is_text_line(
    box: tuple[int, ...],
    strokes: np.ndarray,
    words: np.ndarray,
    gradient: np.ndarray,
    contrast: np.ndarray,
) -> bool:
    """Return whether `box` holds a row of sharp strokes with a common top and bottom.

    Args:
        box: x, y, width and height.
        strokes: The pixels of thin structures.
        words: `strokes` with the horizontal gaps closed.
        gradient: The range of each pixel's 3×3 neighbourhood.
        contrast: Each pixel's difference from its background.
    """
    x, y, width, height = box
    min_height, max_height = _TEXT_HEIGHT_RANGE_PX
    if not (min_height <= height <= max_height and width >= 2 * height):
        return False
    window = np.s_[y : y + height, x : x + width]
    line = strokes[window]
    is_full_row = words[window].mean(axis=1) > 0.7
    row_count = int(is_full_row.sum())
    if row_count < max(0.5 * height, min_height):
        return False
    stroke_count = np.count_nonzero(line[is_full_row, 1:] > line[is_full_row, :-1]) / row_count
    if stroke_count < 4:
        return False
    stroke_contrast = np.percentile(contrast[window][line], 75)
    if np.percentile(gradient[window][line], 75) < 0.8 * stroke_contrast:
        return False
    if stroke_contrast >= _UNAMBIGUOUS_TEXT_CONTRAST:
        return True
    # Lesions and noise can be as sharp as faint text, but are not confined to one line.
    margins = slice(max(y - height, 0), max(y - 2, 0)), slice(y + height + 2, y + 2 * height)
    margin_count = min(np.count_nonzero(strokes[rows, x : x + width]) for rows in margins)
    return bool(row_count >= 7 and stroke_count >= 6 and margin_count < 0.02 * line.sum())
