"""Label the public training images with a model, for `dataset.pseudo_labels`.

An image with drusen gets a mask, averaged over several views. An image that was not graded for
drusen also gets a label, where the model is confident. DeepDRiD's two fields of one eye are judged
together: a lesion shows in both, while dust and reflections move with the camera.
"""

import argparse
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import interpolate

import drusen
from drusen.data.sources.public import PSEUDO_LABELS_TABLE, PublicSource
from drusen.inference.device import use_inference_mode
from drusen.inference.segmenter import make_model_inputs
from drusen.io.files import write_bytes
from drusen.io.images import encode_png, read_image
from drusen.io.tables import write_csv
from drusen.preprocessing.registration import RegistrationError, extract_features, register_images

VIEWS = (1, ()), (1, (-1, -2)), (0.8, (-1,)), (1.25, (-2,))  # Zoom, and mirrored axes.
MASK_THRESHOLD = 0.44
MAX_NEGATIVE_SCORE = 0.25
MIN_POSITIVE_SCORE = 0.8


def predict_score(segmenter, preprocessed):
    image_logit = segmenter.run_model(preprocessed).image_logit
    return segmenter.metadata.compute_drusen_score(float(image_logit))


def predict_mean_probability(segmenter, preprocessed):
    image, fov_mask = make_model_inputs(preprocessed, segmenter.device)
    probabilities = []
    for zoom, axes in VIEWS:
        view = interpolate(image.flip(axes), scale_factor=zoom, mode="bicubic")
        view_mask = interpolate(fov_mask.flip(axes)[None, None].float(), view.shape[2:])[0, 0] > 0
        with use_inference_mode(segmenter.device):
            probability = segmenter.model.predict(view, view_mask).probability[None, None]
        probabilities.append(interpolate(probability, fov_mask.shape, mode="bilinear").flip(axes))
    return torch.cat(probabilities).mean(0)[0].cpu().numpy()


def average_fields(samples, images, probabilities):
    """Average two fields' probability maps where they overlap, if they register."""
    features = [
        extract_features(read_image(sample.image), image.fov)
        for sample, image in zip(samples, images, strict=True)
    ]
    try:
        registration = register_images(*features)
    except RegistrationError:
        return probabilities
    averages = []
    for index, warp in enumerate([registration.warp_to_fixed, registration.warp_to_moving]):
        own = probabilities[index]
        other = warp(probabilities[1 - index], own.shape, is_cropped=True)
        overlap = warp(images[1 - index].eroded_fov_mask, own.shape, is_cropped=True)
        averages.append(np.where(overlap, (own + other) / 2, own))
    return averages


def label_eye(segmenter, samples, output_directory, adds_positives):
    """Write the masks of one eye's images, and return their rows."""
    label = samples[0].label
    images = [segmenter.preprocess(sample.image) for sample in samples]
    if label is None:
        scores = [predict_score(segmenter, image) for image in images]
        # A model that is trusted to add positives is also trusted where one field is poor.
        is_disputed = adds_positives and max(scores) >= MIN_POSITIVE_SCORE
        if min(scores) < MAX_NEGATIVE_SCORE and not is_disputed:
            return [{"image": sample.name, "drusen": 0} for sample in samples]
        if min(scores) < MIN_POSITIVE_SCORE or not adds_positives:
            return []
    probabilities = [predict_mean_probability(segmenter, image) for image in images]
    if len(samples) == 2:
        probabilities = average_fields(samples, images, probabilities)
    rows = []
    for sample, image, probability in zip(samples, images, probabilities, strict=True):
        mask = image.upsample_probability(probability) >= MASK_THRESHOLD
        mask_name = f"masks/{sample.name}.png"
        write_bytes(output_directory / mask_name, encode_png(mask * np.uint8(255), 1))
        rows.append({"image": sample.name, "drusen": 1, "mask": mask_name})
    return rows


def write_pseudo_labels(source, segmenter, output_directory, adds_positives):
    """`adds_positives` lets the model label ungraded images as having drusen, not only as free."""
    if gate := segmenter.model.gate:  # The eye is known to have drusen, so open a 0.1.0 gate.
        gate.set_image_threshold(-100)
    eyes = defaultdict(list)
    for sample, row in source.read_collections():
        if sample.split == "train" and sample.label is not False:
            eyes[(sample.patient, row["eye"]) if "eye" in row else sample.name].append(sample)
    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        results = pool.map(
            lambda samples: label_eye(segmenter, samples, output_directory, adds_positives),
            eyes.values(),
        )
        rows = [row for eye_rows in results for row in eye_rows]
    write_csv(output_directory / PSEUDO_LABELS_TABLE, rows, ["image", "drusen", "mask"])
    counts = Counter((row["image"].partition("/")[0], row["drusen"]) for row in rows)
    for (collection, label), count in sorted(counts.items()):
        print(f"{collection}: {count} images with drusen={label}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="holds the public collections")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--checkpoint", help="the labelling model (default: the bundled one)")
    parser.add_argument("--add-positives", action="store_true", help="among ungraded images")
    arguments = parser.parse_args()
    write_pseudo_labels(
        PublicSource(arguments.root),
        drusen.load(arguments.checkpoint, "auto"),
        arguments.output_directory,
        arguments.add_positives,
    )
