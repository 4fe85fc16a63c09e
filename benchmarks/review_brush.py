"""The smart brush against other tools, in the hands of the simulated grader of `review_grader`.

Every tool is seeded with the plain brush's footprint, which the grader fits to the error. The other
tools' settings were chosen on the training cases.
"""

import argparse
import functools
from pathlib import Path

import cv2
import numpy as np
from skimage.segmentation import random_walker

import drusen
from benchmarks.review_cases import load_exudate_cases, load_simulated_cases
from benchmarks.review_grader import select_with_plain_brush, simulate_grader
from drusen.report.tables import format_markdown
from drusen.review.features import select_components
from drusen.review.smart_brush import DEFAULT_RADIUS, DEFAULT_REACH
from drusen.review.strokes import Region, compute_stroke_distance, get_bounding_box

ACTION_COUNTS = 1, 5, 10, 20
RANDOM_WALKER_PX = 48  # Its solver is too slow for more, over thousands of actions.


def read_green(case, box):
    green = case.rgb[box][..., 1].astype(np.float32)
    return cv2.GaussianBlur(green, (0, 0), max(case.diameter / 2800, 0.5))


def select_with_smart_brush(case, mask, gesture, is_fitted=True):
    radius = gesture.radius if is_fitted else DEFAULT_RADIUS * case.diameter
    reach = DEFAULT_REACH * case.diameter
    return case.smart_brush.select(mask, gesture.points, radius, reach, gesture.is_adding)


def select_with_flood_fill(case, mask, gesture, tolerance=0.4):
    """`tolerance` is a fraction of the footprint's contrast, so it suits every lesion."""
    box = get_bounding_box(gesture.points, 0.05 * case.diameter, mask.shape)
    green = read_green(case, box)
    distance = compute_stroke_distance(gesture.points, box)
    footprint = distance <= gesture.radius
    level = green[footprint].mean()
    if gesture.is_adding:
        is_similar = green >= level - tolerance * (level - np.median(green[::2, ::2]))
    else:
        is_similar = green <= level + (1 - tolerance) * (green[mask[box]].mean() - level)
    _, labels = cv2.connectedComponents(
        (is_similar & (mask[box] != gesture.is_adding) | footprint).view(np.uint8)
    )
    return Region(box, select_components(labels, footprint))


def select_with_random_walker(case, mask, gesture, beta=1000, extent=2.5):
    """The opposite seeds are the pixels farther from the stroke than `extent` brush radii."""
    outer_radius = extent * gesture.radius + 2
    box = get_bounding_box(gesture.points, outer_radius + 2, mask.shape)
    distance = compute_stroke_distance(gesture.points, box)
    seeds = np.zeros(distance.shape, np.uint8)
    seeds[distance > outer_radius] = 2
    seeds[(distance <= gesture.radius) | (mask[box] == gesture.is_adding)] = 1
    scale = min(RANDOM_WALKER_PX / np.sqrt(seeds.size), 1)
    small_seeds = cv2.resize(seeds, None, None, scale, scale, cv2.INTER_NEAREST_EXACT)
    green = cv2.resize(read_green(case, box), small_seeds.shape[::-1], None, 0, 0, cv2.INTER_AREA)
    if len(np.unique(small_seeds)) < 3 or not np.ptp(green):
        return select_with_plain_brush(case, mask, gesture)
    green = (green - green.min()) / np.ptp(green)
    probability = random_walker(green, small_seeds, beta, mode="bf", return_full_prob=True)[0]
    return Region(box, (cv2.resize(probability, seeds.shape[::-1]) > 0.5) | (seeds == 1))


TOOLS = {
    "plain brush": select_with_plain_brush,
    "flood fill": select_with_flood_fill,
    "scikit-image's `random_walker`": select_with_random_walker,
    "smart brush": select_with_smart_brush,
    "smart brush, never resized": functools.partial(select_with_smart_brush, is_fitted=False),
}


def summarize_gradings(gradings, max_actions):
    dice = np.mean([grading.dice[: ACTION_COUNTS[-1] + 1] for grading in gradings], axis=0)
    action_counts = np.array([grading.actions_to_halve for grading in gradings])
    return {f"Dice after {count}": f"{dice[count]:.3f}" for count in (0, *ACTION_COUNTS)} | {
        "actions to halve the error": f"{action_counts.mean():.1f}",
        "their geometric mean": f"{np.exp(np.log(action_counts).mean()):.1f}",
        "not halved": np.count_nonzero(action_counts == max_actions),
    }


def main(root, checkpoint, count, max_actions, data_set):
    model = drusen.load(checkpoint)
    load_cases = {"exudates": load_exudate_cases, "simulated": load_simulated_cases}[data_set]
    gradings = {(drag, name): [] for drag in (False, True) for name in TOOLS}
    for case in load_cases(root, model, is_test=True, count=count):
        for (drag, name), results in gradings.items():
            results.append(simulate_grader(case, TOOLS[name], drag, ACTION_COUNTS[-1], max_actions))
    rows = [
        {"gesture": "drag" if drag else "click", "tool": name, "images": len(results)}
        | summarize_gradings(results, max_actions)
        for (drag, name), results in gradings.items()
    ]
    print(format_markdown(rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the data directory: see review_cases.py")
    parser.add_argument("data_set", choices=["exudates", "simulated"])
    parser.add_argument("--checkpoint", help="the model whose masks are corrected")
    parser.add_argument("--count", type=int, default=27, help="the number of images")
    parser.add_argument("--max-actions", type=int, default=300)
    main(**vars(parser.parse_args()))
