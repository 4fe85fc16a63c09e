"""The demonstration: drusen simulated on the one healthy fundus that scikit-image ships."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import skimage.data

from drusen.data import simulation
from drusen.data.sample import Sample, Source
from drusen.errors import require
from drusen.io.files import hash_file, hash_values, write_bytes
from drusen.io.images import encode_png
from drusen.preprocessing.resample import resize

_IMAGE_SIZE = 768
_IMAGE_COUNTS = {"train": 16, "val": 4, "test": 4}


@dataclass(frozen=True)
class SyntheticSource(Source):
    """Needs no download. It shows that the framework works, and nothing about real drusen."""

    demonstration: ClassVar[bool] = True

    def samples(self, scratch: Path) -> list[Sample]:
        require(
            self.root is None,
            "dataset=synthetic takes no dataset.root: for your own images, add dataset=folder",
        )
        # Keyed by the simulator's source code, so that a change to it regenerates the images.
        modules = sorted(Path(simulation.__file__).parent.glob("*.py"))
        directory = scratch / f"synthetic-{hash_values([hash_file(m) for m in modules])[:12]}"
        splits = [split for split, count in _IMAGE_COUNTS.items() for _ in range(count)]
        samples = []
        for index, split in enumerate(splits):
            name = f"simulated_{index:02}.png"
            image_path = directory / "images" / name
            mask_path = directory / "masks" / name
            if not (image_path.exists() and mask_path.exists()):
                _write_sample(image_path, mask_path, seed=index)
            samples.append(Sample(name, image_path, mask_path, split=split))
        return samples


def _write_sample(image_path: Path, mask_path: Path, seed: int) -> None:
    healthy = resize(skimage.data.retina(), (_IMAGE_SIZE, _IMAGE_SIZE))
    # So few images would hold too few packed drusen to learn them from.
    rgb, mask = simulation.simulate(healthy, np.random.default_rng(seed), degrees=40, packed=False)
    write_bytes(image_path, encode_png(rgb))
    write_bytes(mask_path, encode_png(mask * np.uint8(255)))
