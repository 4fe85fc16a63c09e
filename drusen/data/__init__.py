"""Training data: sources, splits, the cache, tiling, augmentation and the data modules."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drusen.data.datamodule import FundusDataModule, PatchDataModule
    from drusen.data.image_datamodule import ImageDataModule

__all__ = ["FundusDataModule", "ImageDataModule", "PatchDataModule"]

# Imported on first use, so that a source or the simulator can be imported without Lightning.
_MODULE_BY_NAME = {
    "FundusDataModule": "datamodule",
    "ImageDataModule": "image_datamodule",
    "PatchDataModule": "datamodule",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
