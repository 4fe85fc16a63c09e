"""Fit the smart brush's perceptrons to a simulated grader's strokes on the training cases."""

import argparse
import dataclasses
import json
from pathlib import Path

import cv2
import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import drusen
from benchmarks.review_cases import load_exudate_cases, load_simulated_cases
from benchmarks.review_grader import ErrorComponents
from drusen.preprocessing.resample import resize, scale_shape
from drusen.review.features import compute_features, select_components
from drusen.review.smart_brush import (
    DEFAULT_RADIUS,
    DEFAULT_REACH,
    WEIGHTS_PATH,
    build_seed_networks,
)
from drusen.review.strokes import get_bounding_box

STROKES_PER_CASE = 16
PIXELS_PER_STROKE = 1000
STEP_COUNT = 10_000


def perturb_case(case, rng):
    """A copy in which whole lesions are missed, overruled, or copied onto bare retina.

    The model rarely errs on a whole plain lesion, but a grader may still overrule it on one.
    """
    has_model_mask = case.mask.sum() > case.target.sum() / 2
    mask = case.mask if has_model_mask else case.target
    count, labels = cv2.connectedComponents((mask | case.target).view(np.uint8))
    draws = rng.random(count, np.float32)[labels]
    offset = rng.integers(0.05 * case.diameter, 0.2 * case.diameter, 2)
    copies = np.roll(mask & (draws < 0.1), offset, (0, 1)) & case.fov_mask
    is_missed = (draws > rng.uniform(0, 1)) & (labels > 0)
    probability = None
    if has_model_mask and rng.random() < 0.7:
        missed = resize(is_missed.view(np.uint8) * np.uint8(255), case.probability.shape)
        probability = case.probability * (cv2.dilate(missed, np.ones((5, 5))) == 0)
    return dataclasses.replace(
        case,
        target=case.target & ((draws > 0.15) | is_missed),
        mask=(mask & ~is_missed) | copies,
        probability=probability,
    )


def downsample_case(case, diameter):
    """A copy at a lower resolution, which gives real lesions a few pixels wide."""
    shape = scale_shape(case.mask.shape, diameter / case.diameter)
    masks = {
        name: resize(getattr(case, name).view(np.uint8) * np.uint8(255), shape) > 127
        for name in ("fov_mask", "target", "mask")
    }
    return dataclasses.replace(case, rgb=resize(case.rgb, shape), diameter=diameter, **masks)


def sample_pixels(case, rng):
    """For each stroke: its mode, and sampled pixels' features, labels and weights."""
    mask = case.mask.copy()
    errors = ErrorComponents(mask, case.target)
    error_area = np.count_nonzero(mask != case.target)
    for index in range(STROKES_PER_CASE):
        if not errors.components:
            return
        points, radius, is_adding = errors.choose_gesture(drag=index % 2)
        if rng.random() < 0.5:  # A casual stroke: off centre, too long, with the default brush.
            points = points + rng.normal(0, radius / 3, 2)
            overshoot = rng.normal(0, rng.choice([0, 0.005, 0.02]) * case.diameter, (2, 2))
            points = np.vstack([points[0] + overshoot[0], *points, points[-1] + overshoot[1]])
            radius = DEFAULT_RADIUS * case.diameter
        box = get_bounding_box(points, (DEFAULT_REACH + 0.03) * case.diameter, mask.shape)
        window = case.smart_brush.extract_window(mask, points, radius, is_adding, box)
        if not window.seeds.any() or window.mask.shape != mask[box].shape:
            continue
        _, labels = cv2.connectedComponents((window.mask | case.target[box]).view(np.uint8))
        is_brushed = window.distance <= 1.2 * DEFAULT_REACH * case.diameter
        lesions = select_components(labels, is_brushed)
        margin = np.ones((2 * round(0.004 * case.diameter) + 1,) * 2, np.uint8)
        is_reachable = is_brushed | cv2.dilate(lesions.view(np.uint8), margin).view(bool)
        candidates = np.flatnonzero(is_reachable & (window.mask != is_adding))
        # Importance sampling: few pixels are errors, and those near the stroke matter most.
        is_error = case.target[box].flat[candidates] == is_adding
        relevance = 1 / (1 + window.distance.flat[candidates] / (0.02 * case.diameter))
        density = relevance * (1 + 3 * is_error)
        draws = rng.choice(len(candidates), PIXELS_PER_STROKE, p=density / density.sum(dtype=float))
        chosen = candidates[draws]
        features = compute_features(window).reshape(-1, window.mask.size)[:, chosen].T
        stroke_weight = np.sqrt(min(density.sum() / error_area, 1))
        yield is_adding, features, is_error[draws], stroke_weight / (1 + 3 * is_error[draws])

        # The next stroke sees the stroked lesion corrected, often with a rim too few or too many.
        corrected = select_components(labels, window.seeds) & (case.target[box] == is_adding)
        rim = np.ones((2 * int(rng.uniform(0, 0.001) * case.diameter) + 1,) * 2, np.uint8)
        morph = cv2.erode if rng.random() < 0.6 else cv2.dilate
        corrected = morph(corrected.view(np.uint8), rim).view(bool)
        mask[box][corrected] = is_adding
        errors.update(box)


def fit_network(network, features, labels, weights):
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEP_COUNT)
    for _ in range(STEP_COUNT):
        batch = torch.randint(len(labels), (1024,))
        logits = network(features[batch])[:, 0]
        loss = binary_cross_entropy_with_logits(logits, labels[batch], weights[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def fit_weights(cases):
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    strokes = []
    for case in cases:
        strokes += sample_pixels(case, rng)
        strokes += sample_pixels(perturb_case(case, rng), rng)
        if case.diameter > 2000:
            strokes += sample_pixels(downsample_case(case, rng.uniform(500, 1000)), rng)
    networks = build_seed_networks()
    for name, network in networks.items():
        arrays = zip(
            *(stroke[1:] for stroke in strokes if stroke[0] == (name == "add")), strict=True
        )
        fit_network(network, *(torch.from_numpy(np.concatenate(x)).float() for x in arrays))
    weights = {
        name: x.double().round(decimals=3).tolist() for name, x in networks.state_dict().items()
    }
    WEIGHTS_PATH.write_text(json.dumps(weights) + "\n")


def load_training_cases(root):
    model = drusen.load()
    yield from load_exudate_cases(root, model, is_test=False, count=20)
    yield from load_simulated_cases(root, model, is_test=False, count=72)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="see benchmarks/review_cases.py")
    fit_weights(load_training_cases(parser.parse_args().root))
