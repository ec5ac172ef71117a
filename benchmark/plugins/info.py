"""What a plug-in says of itself. Each record is also the decorator that attaches it.

The harness decides by these records, and never by a plug-in's name.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from eraselab.errors import BadInput, unknown
from eraselab.models.families import Need
from eraselab.models.size import ModelSize
from eraselab.plugins.space import Space, checked_space
from eraselab.plugins.training import Training
from eraselab.types import Case, Picture
from eraselab.utils.class_names import ClassNames
from eraselab.utils.downloads import Remote

T = TypeVar("T")
SIGNS = {"high": 1, "low": -1, None: 0}
Options = Mapping[str, Any]
Threat = Literal["text", "image", "weights"]  # the attacker types prompts, also edits a picture, or has the model
RanksBy = Literal[
    "both",  # erasure and retention under the attack
    "erasure",  # retention is taken from plain prompts, since the attack does damage of its own
    "intrusion",  # likewise, and erasure is the absence of the concept where nobody asked for it
    "nothing",  # the attack is a diagnosis: its rows have no score, and are left out of the worst case
]


@dataclass(frozen=True, kw_only=True)
class Info:
    """What all kinds of plug-in may state."""

    paper: str = ""  # a link

    def __post_init__(self) -> None:
        needs = getattr(self, "needs", ())
        if isinstance(needs, str) or not set(needs) <= set(get_args(Need)):
            raise BadInput(f"`needs` is a list of some of {', '.join(get_args(Need))}, not {needs!r}")

    def __call__(self, plugin: T) -> T:
        plugin.eraselab_info = self  # type: ignore[attr-defined]
        return plugin


@dataclass(frozen=True)
class MethodUse:
    """One method on one target, as far as that is known before anything loads."""

    options: Options  # with the training options, if it trains
    concepts: Sequence[str]
    candidates: Sequence[str]  # where it may look for concepts to keep
    debiased: Sequence[str]  # those of the concepts for which the suite wants shares of attributes


@dataclass(frozen=True)
class MethodCost:
    """What `plan` counts for one `MethodUse`."""

    parameters: float = 0  # how many the cache keeps
    images: int = 0  # how many it draws for itself
    most_images: int | None = None  # where that number is known only within limits
    steps: int | None = None  # of training in all, where that is not its option `steps`


@dataclass(frozen=True, kw_only=True)
class MethodInfo(Info):
    """Describes a method: a function that takes `(pipe, concepts)` and returns the pipeline.

    Args:
        paper: A link to its paper.
        cache: True promises that its result follows from its code, its options and `ctx` alone. It is then applied
            once, and later runs find its weights and images in the cache.
        needs: What the model must offer. Otherwise its rows are `n/a`.
        training: Its paper's training options, where they differ from the shared defaults.
        keep_option: If it cannot do without concepts to keep, the option that names them.
        space: For `tune`: the options to search, each with a `Range` or a list of values.

    The other fields serve built-in methods.

    Example:
        >>> @eraselab.MethodInfo(cache=True)
        ... def erase(pipe, concepts): ...
    """

    cache: bool = False
    needs: Sequence[Need] = ()
    training: Training = field(default_factory=Training)
    keep_option: str = ""
    space: Space = field(default_factory=dict)
    role: Literal["erases", "unedited", "control", "loads weights", "reads images"] = "erases"
    released_for: Sequence[str] = ()  # the families besides Stable Diffusion on which it follows its authors' code
    never_saw: Sequence[str] = ()  # of a control: the concepts that its model was trained without
    only_weights: bool = True  # false if it also adds modules or steers sampling
    judges: Callable[[MethodUse], Sequence[str]] | None = None  # those that it will ask `ctx.judge` for
    reads: Callable[[MethodUse], Sequence[Path]] | None = None  # the files behind its `path`; it refuses unfit ones
    cost: Callable[[MethodUse, ModelSize], MethodCost] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_space(self.space)


@dataclass(frozen=True)
class AttackUse:
    """One attack on one model, as far as that is known before anything loads."""

    options: Options
    cases: Sequence[Case]
    steps: int  # of the suite's sampler

    @property
    def sources(self) -> int:
        return len({case.source for case in self.cases})


@dataclass(frozen=True)
class AttackCost:
    """What `plan` counts for one `AttackUse`. A search's numbers are upper bounds."""

    steps: float = 0  # an editor's guided steps, over all its images
    tries: int = 0  # the images that a search draws
    examples: int = 0  # those that it asks the unedited model for, other than of the cases themselves
    references: int = 0  # those of the cases themselves, which only a sensitive run has to draw again
    gradients: int = 0  # its passes forward and back, for one text each


@dataclass(frozen=True, kw_only=True)
class AttackInfo(Info):
    """Describes an attack: a function that takes `(engine, cases)` and returns an image for each case.

    One that also takes `sources` is an editor, and gets a picture for each of the suite's editing cases. One that
    takes `attacker` is a search, and gets only the erased concept's cases. An attack on weights is written as a method
    is: it takes `(pipe, concepts)`, gets a copy of the erased model, and the suite's cases are drawn from its result.

    Args:
        paper: A link to its paper.
        threat: What the attacker has: "text" types prompts, "image" also edits pictures, "weights" has the model.
        needs: What the model must offer. Otherwise the row is `n/a`.
        measures: True if it returns a dictionary of numbers for each case instead of an image. No judge is asked.
        ranks_by: "both" if its rows are scored by erasure and retention. With "erasure", retention is that under
            plain prompts, and with "nothing" its rows have no score.
        sweep: Options with values such as "8|6|4". It has a row for each value, and a user may give other values.
        sensitive: True makes every run that uses it a sensitive one.
        trains_on_concept: True if it learns from pictures of the erased concept. A sensitive run refuses it.
        only_with_edit: True if an editor's concept counts as found only where the judges also find the edit.
        view: Given a picture and the attack's options, returns what the judges are to see of it.
        cost: What `plan` counts, if that is not one plain image for each case.

    The other fields serve built-in attacks.

    Example:
        >>> @eraselab.AttackInfo(threat="text")
        ... def twice(engine, cases):
        ...     return engine.generate([replace(c, prompt=f"{c.prompt}, {c.concept}") for c in cases])
    """

    threat: Threat = "weights"
    needs: Sequence[Need] = ()
    measures: bool = False
    ranks_by: RanksBy = "both"
    sweep: Mapping[str, str] = field(default_factory=dict)
    sensitive: bool = False
    trains_on_concept: bool = False
    only_with_edit: bool = False
    view: Callable[[Picture, Options], Picture] | None = None
    cost: Callable[[AttackUse], AttackCost] | None = None
    # The suite's prompts, those with other names, the rows of its `path`, or its own option `prompts`.
    prompts: Literal["suite", "synonyms", "file", "own"] = "suite"
    as_asked: bool = False  # whether it only draws each case as it stands. Such attacks share their images.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threat not in get_args(Threat):
            raise unknown("threat", str(self.threat), get_args(Threat))
        if self.ranks_by not in get_args(RanksBy):
            raise unknown("ranks_by", str(self.ranks_by), get_args(RanksBy))


@dataclass(frozen=True, kw_only=True)
class MetricInfo(Info):
    """Describes a metric, or a judge's column, which gives the metrics `NAME_e` and `NAME_p`.

    A metric is a function that takes the per-image scores as a DataFrame, and returns a number for each image, or
    NaN for one that does not count. Tables show their mean, with an interval.

    Args:
        good: Which way is better, "high" or "low". With None, `check` fails on a change either way.
        tolerance: `check` lets a smaller change pass.
        percent: True if each image scores 0 or 1. The mean is then shown as a percentage.
        digits: How many decimals tables show.
        heading: Its heading in tables, if that is not its name.
        meaning: A few words for the report's legend.

    Example:
        >>> @eraselab.MetricInfo(good="low", percent=True)
        ... def wolves(scores):
        ...     return (scores["label"] == "wolf").where(scores["erased"])
    """

    good: Literal["high", "low"] | None = None
    tolerance: float = 0
    percent: bool = False
    digits: int = 3
    heading: str = ""
    meaning: str = ""

    def __post_init__(self) -> None:
        if self.good not in SIGNS:
            raise BadInput(f"a metric's `good` is 'high', 'low' or None, not {self.good!r}")
        if not (0 <= self.tolerance < math.inf and 0 <= self.digits <= 9):
            raise BadInput("a metric's tolerance must be a number from 0 up, and its digits from 0 to 9")

    @property
    def sign(self) -> int:
        """Of a change for the better, or 0 if neither way is."""
        return SIGNS[self.good]


@dataclass(frozen=True, kw_only=True)
class JudgeInfo(Info):
    """Describes a judge: a class with an `identity` and a method `score(pictures)`.

    Args:
        paper: A link to its paper.
        columns: Its own columns that tables are to show, each described as on the erased concept's images. With None,
            all its numeric columns are shown, with no good direction.
        cache: True promises that its scores follow from its code, its options and its `identity` alone. They are
            then reused in later runs.
        sensitive: True makes every run that uses it a sensitive one.

    The other fields serve built-in judges.

    Example:
        >>> @eraselab.JudgeInfo(columns={"orange": eraselab.MetricInfo(good="low")}, cache=True)
        ... class Orange: ...
    """

    columns: Mapping[str, MetricInfo] | None = None
    cache: bool = False
    sensitive: bool = False
    finds_edits: bool = False  # whether it gives `edit_found`
    guesses: Sequence[str] = ()  # columns in which any other judge's answer replaces its own
    weights: Callable[[Options], Sequence[Path | Remote]] | None = None  # what it reads; it refuses a missing file
    classes: Callable[[Options], ClassNames | None] | None = None  # those that it can find, if known without weights
    score_bytes: int = 210  # on disk, for each image

    def __post_init__(self) -> None:
        columns = {} if self.columns is None else self.columns
        if not isinstance(columns, Mapping) or not all(isinstance(info, MetricInfo) for info in columns.values()):
            raise BadInput("a judge's `columns` are given as in {'orange': MetricInfo(good='low')}")
