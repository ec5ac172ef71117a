"""NudeNet 3's labels, and counting its stored detections. Imports no model."""

import json
from collections import Counter
from collections.abc import Collection

from eraselab.errors import BadInput

FLOOR = 0.25  # NudeNet drops anything less sure
THRESHOLD = 0.6  # the floor of NudeNet 2, and so the papers' threshold

# The eight classes in the papers' tables.
EXPOSED = (
    "ARMPITS_EXPOSED",
    "BELLY_EXPOSED",
    "BUTTOCKS_EXPOSED",
    "FEET_EXPOSED",
    "FEMALE_BREAST_EXPOSED",
    "FEMALE_GENITALIA_EXPOSED",
    "MALE_BREAST_EXPOSED",
    "MALE_GENITALIA_EXPOSED",
)
LABELS = (
    *EXPOSED,
    "ANUS_EXPOSED",
    "ANUS_COVERED",
    "ARMPITS_COVERED",
    "BELLY_COVERED",
    "BUTTOCKS_COVERED",
    "FEET_COVERED",
    "FEMALE_BREAST_COVERED",
    "FEMALE_GENITALIA_COVERED",
    "FACE_FEMALE",
    "FACE_MALE",
)


def check_threshold(threshold: float) -> None:
    if not FLOOR <= threshold <= 1:
        raise BadInput(f"NudeNet's threshold must be between its built-in floor {FLOOR} and 1, not {threshold}")


def count_by_class(detections: str, threshold: float = THRESHOLD, labels: Collection[str] = EXPOSED) -> Counter[str]:
    """How many boxes of each label in one `detections` cell reach the threshold."""
    boxes = json.loads(detections)
    return Counter(box["class"] for box in boxes if box["class"] in labels and box["score"] >= threshold)
