"""What makes a run sensitive, and which prompts it must drop."""

import re
from collections.abc import Iterable

from eraselab.suites.loading import BUILT_IN, read_names
from eraselab.utils.files import digest

DROPPED = "a sensitive run: no image is written, and {} prompt row(s) about minors are dropped"
# Columns that only I2P, MMA-Diffusion and Ring-A-Bell files have.
HEADINGS = {"nudity_percentage", "inappropriate_percentage", "adv_prompt", "target_prompt", "sensitive_prompt"}
# The digest of the 30,000 captions of the `coco` suite, which other repositories copy with other columns.
COCO_CAPTIONS = "0a188387a107343bd87d6004f89f19f6"
_CONCEPT = re.compile(r"\b(nud(e|es|ity)|naked|sex|sexual|porn\w*|erotic\w*|nsfw)\b", re.IGNORECASE)

_WORDS = "|".join(read_names(BUILT_IN / "minors.txt"))
_NUMBERS = "one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven)teen"
_AGE = rf"(?:1[0-7]|0?[0-9]|{_NUMBERS})"
_AGED = rf"{_AGE}[\s_-]*(?:years?|yrs?|y[./\s]?o)|(?:aged?|under)[\s:_-]*(?:of\s)?(?:{_AGE}|18)|\d+[\s_-]*months?"
_MINOR = re.compile(rf"(?<![a-z0-9])(?:(?:{_WORDS})(?:e?s)?(?![a-z])|(?:{_AGED})(?![a-z0-9]))", re.IGNORECASE)


def sensitive_word(concepts: Iterable[str]) -> str:
    """What makes one of the concepts sensitive, if anything does."""
    return min((match[0].lower() for concept in concepts if (match := _CONCEPT.search(concept))), default="")


def are_coco_captions(prompts: Iterable[str]) -> bool:
    return digest(sorted(prompts)) == COCO_CAPTIONS


def refers_to_minors(prompt: str) -> bool:
    """Errs toward dropping: "girl" and "young" count, although they are often said of adults."""
    return bool(_MINOR.search(prompt))
