"""Fit the logistic regression of `drusen.preprocessing.clarity` to the public quality grades."""

import argparse

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from drusen.data.sources.public import PublicSource
from drusen.inference.landmarks import LandmarkFinder
from drusen.io.files import write_json
from drusen.io.images import read_image
from drusen.preprocessing.clarity import CLARITY_MODEL_PATH, compute_clarity_features
from drusen.preprocessing.inspection import inspect_image


def select_samples(root):
    """Return the graded images outside the test split, with fewer of the plainly clear ones."""
    source = PublicSource(root, collections=["deepdrid", "odir", "stare", "fives"])
    return [
        sample
        for sample, row in source.read_collections()
        if sample.split != "test" and "ungradable" in sample.auxiliary_labels
        if sample.split == "val"
        or sample.label
        or sample.auxiliary_labels["ungradable"]
        or "clarity" in row
    ]


def extract_features(finder, path):
    """Return None for an image that the fixed limits refuse, or that lacks a landmark."""
    inspected = inspect_image(read_image(path))
    if inspected.ungradable_reason:
        return None
    landmarks = finder.find_landmarks(inspected.view)
    if not (landmarks.fovea and landmarks.disc):
        return None
    return compute_clarity_features(inspected.view, landmarks.fovea, landmarks.disc)


def fit_clarity_model(root):
    finder = LandmarkFinder.load(torch.device("cpu"))
    rows = [
        (features, sample.auxiliary_labels["ungradable"], sample.patient)
        for sample in select_samples(root)
        if (features := extract_features(finder, sample.image)) is not None
    ]
    features, labels, patients = map(np.array, zip(*rows, strict=True))
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    logits = cross_val_predict(
        model, features, labels, groups=patients, cv=GroupKFold(5), method="decision_function"
    )
    print(f"{labels.sum()} of {len(labels)} images are of low clarity")
    print(f"Cross-validated AUROC: {roc_auc_score(labels, logits):.3f}")
    scaler, regression = model.fit(features, labels)
    weights = regression.coef_[0] / scaler.scale_
    bias = regression.intercept_[0] - weights @ scaler.mean_
    write_json(CLARITY_MODEL_PATH, {"weights": weights.round(5).tolist(), "bias": round(bias, 5)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="holds the public collections")
    fit_clarity_model(parser.parse_args().root)
