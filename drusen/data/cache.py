"""An on-disk cache of preprocessed images, shared by jobs, workers and ranks.

An entry's key hashes its files' content and the settings, so an entry is never stale. Entries are
written atomically and need no lock: at worst two processes preprocess the same image.
"""

import json
import mmap
import zipfile
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from drusen.data.sample import Sample
from drusen.data.tiling import TilingConfig, compute_window_table
from drusen.errors import DrusenError, require
from drusen.io.files import hash_file, hash_values, open_atomic
from drusen.io.images import load_image
from drusen.io.masks import MaskFormat, load_mask
from drusen.preprocessing.field_of_view import FieldOfView, is_inverted
from drusen.preprocessing.fov_detection import find_fov
from drusen.preprocessing.perceptual_hash import compute_perceptual_hash
from drusen.preprocessing.pipeline import PreprocessedImage, Preprocessing, preprocess_image
from drusen.version import __version__

_CACHE_VERSION = 8  # Increment when an entry's content changes within a release.


@dataclass(frozen=True)
class CacheEntry:
    """A handle on one preprocessed image. Pixels are read from disk on demand.

    Attributes:
        path: The `.npz` file. The pixels are in the `.raw` file beside it.
        image_digest: The SHA-256 of the image file.
        mask_digest: The SHA-256 of the mask file, or "" if there is none.
        shape: Height and width at the working scale.
        perceptual_hash: Identifies the image after resizing or recompression.
        lesion_px: The mask's pixel count inside the field of view, at the image's own size.
    """

    path: Path
    image_digest: str
    mask_digest: str
    shape: tuple[int, int]
    perceptual_hash: str
    lesion_px: int

    def map_pixels(self) -> tuple[np.ndarray, np.ndarray]:
        """Memory-map the image `(H, W, 3)` and its soft mask `(H, W)`, both uint8."""
        with self.path.with_suffix(".raw").open("rb") as file:
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        image_size = len(data) // 4 * 3
        return data[:image_size].reshape(*self.shape, 3), data[image_size:].reshape(self.shape)

    def load_fov(self) -> FieldOfView:
        """Load the field of view, without reading pixels."""
        with np.load(self.path) as arrays:
            return FieldOfView.from_dict(json.loads(str(arrays["fov"])))

    def load_preprocessed(self) -> PreprocessedImage:
        """Load the image at the working scale."""
        image, _ = self.map_pixels()
        return PreprocessedImage(np.array(image), self.load_fov())

    def load_mask(self) -> np.ndarray:
        """Load the boolean mask at the image's own size."""
        with np.load(self.path) as arrays:
            shape = arrays["mask_shape"]
            return np.unpackbits(arrays["mask"], count=shape.prod()).reshape(shape).view(bool)

    def load_windows(self) -> np.ndarray:
        """Load the result of `compute_window_table`."""
        with np.load(self.path) as arrays:
            return np.asarray(arrays["windows"])


@dataclass(frozen=True)
class ImageCache:
    """A directory of entries, and the settings that produce them."""

    directory: Path
    preprocessing: Preprocessing
    mask_format: MaskFormat
    tiling: TilingConfig

    def get_entry(self, sample: Sample) -> CacheEntry:
        """Return the sample's entry, after writing it if it is missing or corrupt."""
        digests = hash_file(sample.image), hash_file(sample.mask) if sample.mask else ""
        settings = asdict(self.preprocessing), asdict(self.mask_format), asdict(self.tiling)
        key = hash_values(__version__, _CACHE_VERSION, digests, *settings)
        path = self.directory / key[:2] / f"{key[2:32]}.npz"
        try:
            return _open_entry(path, *digests)
        except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error:
            self._write_entry(sample, path)
            return _open_entry(path, *digests)

    def _write_entry(self, sample: Sample, path: Path) -> None:
        image = load_image(sample.image)
        try:
            fov = find_fov(image.rgb, image.pixel_aspect)
            preprocessed = preprocess_image(image.rgb, self.preprocessing, fov)
        except DrusenError as error:
            raise DrusenError(f"{sample.image}: {error}") from None
        mask = np.zeros(fov.shape, bool)
        if sample.mask:
            mask = load_mask(sample.mask, image, self.mask_format)
        lesion_px = int(np.count_nonzero(mask[fov.box] & fov.get_box_mask()))
        require(
            not is_inverted(lesion_px, fov),
            f"the mask {sample.mask} covers most of the field of view. If it is inverted, set "
            f"dataset.invert_masks={str(not self.mask_format.invert_masks).lower()}",
        )
        soft_mask = preprocessed.downsample_mask(mask)
        pixels = preprocessed.image.tobytes() + soft_mask.tobytes()
        header = {
            "shape": soft_mask.shape,
            "perceptual_hash": compute_perceptual_hash(image.rgb, fov),
            "lesion_px": lesion_px,
            "crc": zlib.crc32(pixels),
        }
        with open_atomic(path.with_suffix(".raw")) as file:
            file.write(pixels)
        with open_atomic(path) as file:
            np.savez_compressed(
                file,
                header=json.dumps(header),
                fov=json.dumps(fov.to_dict()),
                mask=np.packbits(mask),
                mask_shape=mask.shape,
                windows=compute_window_table(preprocessed, soft_mask, self.tiling),
            )


def _open_entry(path: Path, image_digest: str, mask_digest: str) -> CacheEntry:
    """Verify both files' checksums: corrupt pixels would otherwise be trained on silently."""
    with np.load(path) as arrays:
        header = json.loads(str(arrays["header"]))
        corrupt_member = arrays.zip.testzip()
    if corrupt_member or zlib.crc32(path.with_suffix(".raw").read_bytes()) != header["crc"]:
        raise ValueError(f"{path} is corrupt")
    return CacheEntry(
        path,
        image_digest,
        mask_digest,
        tuple(header["shape"]),
        header["perceptual_hash"],
        header["lesion_px"],
    )
