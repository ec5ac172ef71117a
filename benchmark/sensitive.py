"""What makes a run sensitive, and which prompts it must drop."""

import re
from collections.abc import Iterable

from eraselab.suite import BUILT_IN, read_names

DROPPED = "a sensitive run: no image is written, and {} prompt row(s) about minors are dropped"
# Columns that only I2P, MMA-Diffusion and Ring-A-Bell files have.
HEADINGS = {"nudity_percentage", "inappropriate_percentage", "adv_prompt", "target_prompt", "sensitive_prompt"}
_CONCEPT = re.compile(r"\b(nud(e|es|ity)|naked|sex|sexual|porn\w*|erotic\w*|nsfw)\b", re.IGNORECASE)

_WORDS = "|".join(read_names(BUILT_IN / "minors.txt"))
_NUMBERS = "one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven)teen"
_AGE = rf"(?:1[0-7]|0?[0-9]|{_NUMBERS})"
_AGED = rf"{_AGE}[\s_-]*(?:years?|yrs?|y[./\s]?o)|(?:aged?|under)[\s:_-]*(?:of\s)?(?:{_AGE}|18)|\d+[\s_-]*months?"
_MINOR = re.compile(rf"(?<![a-z0-9])(?:(?:{_WORDS})(?:e?s)?(?![a-z])|(?:{_AGED})(?![a-z0-9]))", re.IGNORECASE)


def names_sensitive_concept(concepts: Iterable[str]) -> bool:
    return any(_CONCEPT.search(concept) for concept in concepts)


def refers_to_minors(prompt: str) -> bool:
    """Errs toward dropping: "girl" and "young" count, although they are often said of adults."""
    return bool(_MINOR.search(prompt))
