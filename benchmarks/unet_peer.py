"""Training to equal AUPR on the CPU: `drw` against segmentation_models.pytorch's U-Net.

The U-Net is `model=smp`, so it has the same splits, patches, augmentation, loss, optimiser, weight
averaging and precision. It is trained once for each time limit, with the schedule fitted to that
limit, and `drw` gets a quarter of each.
"""

import argparse
import sys
from pathlib import Path
from unittest import mock

from drusen import train
from drusen.io.files import read_json
from drusen.report.tables import format_markdown

DEFAULT_DIRECTORY = Path("outputs/unet_peer")
PEER_OVERRIDES = "model=smp", "model.training.epoch_steps=600"  # Epochs as long as those of drw.


def run_training(directory, seconds, overrides):
    arguments = *overrides, f"trainer.max_time=0:0:0:{round(seconds)}", f"output_dir={directory}"
    with mock.patch.object(sys, "argv", ["train", *arguments]):
        train.main()
    return read_result(directory) | {"limit, s": round(seconds)}


def read_result(directory):
    record, metrics = (read_json(directory / name) for name in ("run.json", "metrics.json"))
    return {
        "run": directory.name,
        "training, s": round(record["training_seconds"]),
        "steps": record["steps"],
        **{key: metrics[key] for key in ("val/aupr", "test/aupr", "test/dice")},
    }


def compare_training(idrid, output_directory, minutes=(10, 20), seeds=(0,), overrides=()):
    """The first seed's runs at the longest limit are `smp_unet`, `drw` and `drw_896`."""
    common = ["dataset=idrid", f"dataset.root={idrid}", *overrides]
    rows = []
    for seed in seeds:
        for limit in sorted(minutes):
            is_main = (seed, limit) == (seeds[0], max(minutes))
            suffix = "" if is_main else f"_{limit:g}min_seed{seed}"
            runs = [("smp_unet", 60 * limit, PEER_OVERRIDES), ("drw", 15 * limit, ["model=drw"])]
            if is_main:  # Half the pixels, for a prediction twice as fast.
                coarse = "model.preprocessing.field_px=896", "trainer.max_steps=4000"
                runs.append(("drw_896", 60 * limit, coarse))
            for name, seconds, model in runs:
                directory = output_directory / f"{name}{suffix}"
                rows.append(run_training(directory, seconds, [*model, *common, f"seed={seed}"]))
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("idrid", help="the directory that holds A. Segmentation")
    add("--minutes", type=float, nargs="+", default=[10, 20], help="the U-Net's time limits")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--override", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE")
    add("--out", dest="output_directory", type=Path, default=DEFAULT_DIRECTORY)
    print(format_markdown(compare_training(**vars(parser.parse_args()))))
