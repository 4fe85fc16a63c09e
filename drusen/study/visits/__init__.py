"""Change between an eye's visits, and the tables that summarise a cohort.

labels, order                    the order of a patient's visits
thumbnail, change, comparison    one pair of images: alignment, joint segmentation and areas
repeatability                    the limit above which a change exceeds measurement noise
pairs, update                    every pair of a study, cached by content
patients, datapackage, methods   the derived files, which `tables` writes
api                              `drusen.compare`
"""

from drusen.study.visits.pairs import VisitImage, VisitStore
from drusen.study.visits.tables import STUDY_FILES, write_study_tables
from drusen.study.visits.thumbnail import encode_thumbnail, get_thumbnail_key
from drusen.study.visits.update import VisitResults, update_visits

__all__ = [
    "STUDY_FILES",
    "VisitImage",
    "VisitResults",
    "VisitStore",
    "encode_thumbnail",
    "get_thumbnail_key",
    "update_visits",
    "write_study_tables",
]
