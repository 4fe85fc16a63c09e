"""The original images of the eyes that were opened last, decoded ahead of the first stroke."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from drusen.errors import require
from drusen.preprocessing.field_of_view import FieldOfView
from drusen.study.identity import read_source_image
from drusen.study.record import ImageRecord
from drusen.study.store import Study

if TYPE_CHECKING:
    from drusen.review.smart_brush import SmartBrush

_CACHE_SIZE = 3


@dataclass
class Source:
    """`crop` is the RGB image over `fov.box`."""

    fov: FieldOfView
    crop: np.ndarray
    smart_brush: SmartBrush | None = None


class SourceCache:
    """Threads may share one."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self._sources: OrderedDict[tuple[object, ...], Source] = OrderedDict()
        self._lock = threading.Lock()

    def load_source(self, record: ImageRecord) -> Source:
        """The record's image. Raises a `DrusenError` if its file has moved or changed."""
        fov = read_isolated_fov(self.study, record)
        assert record.segmentation
        key = record.id, record.segmentation.fov, record.model and record.model.probability
        with self._lock:
            if key not in self._sources:
                self._sources[key] = Source(fov, read_source_image(record).rgb[fov.box])
                if len(self._sources) > _CACHE_SIZE:
                    self._sources.popitem(last=False)
            self._sources.move_to_end(key)
            return self._sources[key]

    def load_smart_brush(self, record: ImageRecord) -> SmartBrush:
        """The smart brush of the record's image, in the coordinates of its field of view's box."""
        # Imported here, so that the page is served before torch has loaded.
        from drusen.review.smart_brush import SmartBrush

        source = self.load_source(record)
        if source.smart_brush is None:
            fov = source.fov
            fov_mask = fov.get_box_mask()
            # The model's mask, so that a stroke's result does not depend on when the eye opened.
            mask = self.study.read_model_mask(record) if has_probability(record) else None
            mask = self.study.read_mask(record) if mask is None else mask
            source.smart_brush = SmartBrush(
                source.crop,
                fov_mask,
                fov.diameter,
                np.zeros_like(fov_mask) if mask is None else mask[fov.box],
                self.study.read_probability(record) if has_probability(record) else None,
            )
        return source.smart_brush


def read_isolated_fov(study: Study, record: ImageRecord) -> FieldOfView:
    """The record's field of view, if a picture of it may be shown."""
    fov = study.read_fov(record)
    require(fov and fov.is_isolated, f"the retina of {record.image} could not be isolated")
    assert fov
    return fov


def has_probability(record: ImageRecord) -> bool:
    """Whether the study has the model's probability over the measured field of view."""
    model = record.model
    if not (model and model.probability and model.fov and model.threshold is not None):
        return False
    return record.segmentation is not None and record.segmentation.fov == model.fov
