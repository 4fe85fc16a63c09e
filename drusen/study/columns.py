"""The columns of the exported tables. docs/measuring.md explains them."""

from drusen.grading.grade import LESION_COLUMNS
from drusen.study.measurement import MEASUREMENT_COLUMNS

_LEADING_COLUMNS = ("image", "status", "message", "mask", "probability")
PROVENANCE_COLUMNS = ("target", "model_id", "version")
REVIEW_COLUMNS = ("review_priority", "review_status", "reviewer", "reviewed_at", "review_note")
RESULT_COLUMNS = (
    *_LEADING_COLUMNS,
    *(column for column in MEASUREMENT_COLUMNS if column not in _LEADING_COLUMNS),
    "flag_um_per_px",
    *PROVENANCE_COLUMNS,
    *REVIEW_COLUMNS,
    "row_id",
)
LESION_KEY_COLUMNS = ("image", "patient", "eye", "visit")
LESION_TABLE_COLUMNS = (*LESION_KEY_COLUMNS, *LESION_COLUMNS)
TRAINING_COLUMNS = ("image", "mask", "drusen", "patient", "eye", "visit", "mask_source")
# User columns that the program reads. A manifest may name them by an alias.
RECOGNISED_COLUMNS = ("patient", "visit", "pigment", "late_amd")
