"""The built-in data set layouts, which `conf/dataset/` names by `_target_`."""

from drusen.data.sources.directory import DirectorySource
from drusen.data.sources.manifest import ManifestSource
from drusen.data.sources.published import AdamSource, DriveSource, IdridSource, StareSource
from drusen.data.sources.synthetic import SyntheticSource

__all__ = [
    "AdamSource",
    "DirectorySource",
    "DriveSource",
    "IdridSource",
    "ManifestSource",
    "StareSource",
    "SyntheticSource",
]
