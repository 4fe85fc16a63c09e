"""A simulated grader, who always acts on the largest connected error of a mask.

An action is one gesture: a click at the error's deepest pixel or, with `drag`, the longest straight
drag through that pixel that stays in the error's core. The grader sets the brush to the
error's width for free. An action that does not reduce the error still counts, is undone, and is
followed by a click of the plain brush.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from drusen.review.strokes import get_bounding_box, get_origin, rasterize_stroke


class Gesture(NamedTuple):
    points: np.ndarray  # (N, 2) as x, y.
    radius: float  # Of the widest brush that fits the error along the points.
    is_adding: bool


class ErrorComponents:
    """The connected components of missed and of false pixels, relabelled only near an edit."""

    def __init__(self, mask, target):
        self.mask = mask
        self.target = target
        self.labels = np.zeros(mask.shape, np.int32)
        self.components = {}
        self.last_label = 0
        self.update(tuple(slice(0, size) for size in mask.shape))

    def update(self, edited_box):
        corners = np.array([[side.start, side.stop] for side in edited_box[::-1]]).T
        edited_box = get_bounding_box(corners, 1, self.mask.shape)
        edited_labels = self.labels[edited_box]
        stale = np.unique(edited_labels[edited_labels > 0]).tolist()
        corners = np.vstack([corners, *(self.components.pop(label)[2] for label in stale)])
        box = get_bounding_box(corners, 1, self.mask.shape)
        labels = self.labels[box]
        labels[np.isin(labels, stale)] = 0
        errors = (self.mask[box] != self.target[box]) & (labels == 0)
        for is_missed in True, False:
            pixels = errors & (self.target[box] == is_missed)
            count, local, stats, _ = cv2.connectedComponentsWithStats(pixels.view(np.uint8))
            labels[pixels] = local[pixels] + self.last_label
            for label, (x, y, width, height, area) in enumerate(stats[1:].tolist(), 1):
                extent = np.array([[x, y], [x + width, y + height]]) + get_origin(box)
                self.components[self.last_label + label] = area, is_missed, extent
            self.last_label += count

    def choose_gesture(self, drag):
        label = max(self.components, key=lambda label: self.components[label][0])
        _, is_missed, extent = self.components[label]
        box = get_bounding_box(extent, 0, self.mask.shape)
        pixels = np.pad(self.labels[box] == label, 1).view(np.uint8)
        depth = cv2.distanceTransform(pixels, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        centre = np.array(np.unravel_index(depth.argmax(), depth.shape)[::-1])
        points, radius = find_longest_drag(depth, centre) if drag else (centre[None], depth.max())
        return Gesture(points - 1.0 + get_origin(box), float(radius) - 0.01, is_missed)


def find_longest_drag(depth, centre):
    """The longest segment through `centre` at half its depth or more, and its mean depth."""
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    steps = np.arange(sum(depth.shape))[:, None, None] * np.c_[np.cos(angles), np.sin(angles)]
    rays = np.clip((centre + steps).round().astype(int), 0, np.array(depth.shape[::-1]) - 1)
    depths = depth[rays[..., 1], rays[..., 0]]
    lengths = (depths >= depth.max() / 2).argmin(0)
    forward = (lengths[:16] + lengths[16:]).argmax()
    ends = [forward, forward + 16]
    mean_depth = np.concatenate([depths[: lengths[end], end] for end in ends]).mean()
    return rays[lengths[ends] - 1, ends], mean_depth


def select_with_plain_brush(case, mask, gesture):
    return rasterize_stroke(gesture.points, gesture.radius, mask.shape)


@dataclass
class Grading:
    dice: list[float]  # Before any action, then after each.
    actions_to_halve: int  # `max_actions` if the error was never halved.
    undone_count: int


def simulate_grader(case, select, drag, min_actions=20, max_actions=300):
    """Correct `case.mask` with the tool `select(case, mask, gesture) -> Region`."""
    mask = case.mask.copy()
    errors = ErrorComponents(mask, case.target)
    target_area = np.count_nonzero(case.target)
    mask_area = np.count_nonzero(mask)
    error_area = initial_error_area = np.count_nonzero(mask != case.target)
    result = Grading([1 - error_area / (mask_area + target_area)], max_actions, 0)
    was_undone = False
    for action_count in range(1, max_actions + 1):
        if error_area:
            gesture = errors.choose_gesture(drag and not was_undone)
            box, pixels = (select_with_plain_brush if was_undone else select)(case, mask, gesture)
            changed = pixels & (mask[box] != gesture.is_adding)
            changed_area = np.count_nonzero(changed)
            gain = (
                2 * np.count_nonzero(case.target[box][changed] == gesture.is_adding) - changed_area
            )
            was_undone = gain <= 0
            result.undone_count += was_undone
            if not was_undone:
                mask[box][changed] = gesture.is_adding
                mask_area += changed_area if gesture.is_adding else -changed_area
                error_area -= gain
                errors.update(box)
        result.dice.append(1 - error_area / (mask_area + target_area))
        if error_area <= initial_error_area / 2:
            result.actions_to_halve = min(result.actions_to_halve, action_count)
            if action_count >= min_actions:
                break
    return result
