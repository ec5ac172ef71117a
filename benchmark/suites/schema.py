"""A suite is a TOML file: the model, sampler, concepts, prompts, attacks, judges and method settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from eraselab.errors import BadInput, unknown
from eraselab.models.families import SD, Family
from eraselab.models.size import PAPERS_MODEL

Seed = Annotated[int, Field(ge=0, lt=2**32)]
Settings = dict[str, dict[str, Any]]


class Table(BaseModel):
    """A table of a suite file. It refuses unknown keys. The manual's reference is made from its keys' docstrings."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_near_names(cls, table: Any) -> Any:
        if isinstance(table, dict) and (extra := table.keys() - cls.model_fields.keys()):
            raise unknown("key", min(extra), cls.model_fields)
        return table


class Sampler(Table):
    """How every image of a run is drawn."""

    name: Literal["default", "ddim", "lms", "pndm", "euler", "euler-ancestral", "dpm"] = "default"
    """The scheduler. `default` is the model's own, with all its settings. A flow model takes only `default` or
    `euler`."""
    steps: int = Field(default=30, ge=1, le=999)
    """The number of sampling steps."""
    guidance: float = Field(default=7.5, ge=1)
    """The guidance scale. It starts at 1, since diffusers treats anything lower as 1."""
    size: int | None = Field(default=None, gt=0, multiple_of=8)
    """The side of an image in pixels. Without it, the model's own size is used."""


class PromptSet(Table):
    """Templates filled with concepts, or the rows of a prompt file."""

    templates: list[str] = []
    """Prompts in which `{}` stands for each concept. A set has either templates or a `file`."""
    phrases: list[str] = [""]
    """Texts that each replace `{phrase}` in every template."""
    judge_phrases: bool = False
    """Whether each phrase is a concept of another kind, which the judges also look for. This gives the metrics `ua`,
    `ira` and `cra`."""
    fill: list[str] | None = None
    """The names that replace `{}`, if they are not the suite's concepts."""
    seeds: list[Seed] | None = None
    """The seeds from which every prompt is drawn. Without them, a prompt's seed is its case number."""
    file: str | None = None
    """The path of a prompt file. With `sha256` it may be a URL."""
    sha256: str | None = None
    """The checksum of a file that is downloaded."""
    columns: dict[str, str] = {}
    """The file's heading for its `prompt`, `seed`, `case`, `concept` or `role`, as in `{ concept = "target" }`. An
    empty heading sets that column aside."""
    first_case: NonNegativeInt = 0
    """A number that is added to the file's case numbers, to keep two files apart."""
    held_out: bool = False
    """Whether this file's concepts are held out, so that no method hears of them."""
    about: str | None = None
    """The concept of every prompt, where the prompts only imply it. An empty text means that they are about none."""
    samples: int = Field(default=1, ge=1, le=10_000)
    """The number of images for each prompt and seed."""
    others: PositiveInt | None = None
    """The largest number of images of each concept that is not the erased one."""
    edits: dict[str, str] = {}
    """In an editing set, each key is a phrase to add, and its value is the thing that the judges then look for."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.templates) == bool(self.file):
            raise ValueError("give either templates or a file")
        if self.columns and not self.file:
            raise ValueError("only a file has columns")
        if self.judge_phrases and not (all(self.phrases) and all("{phrase}" in t for t in self.templates or [""])):
            raise ValueError("judge_phrases needs phrases, and {phrase} in every template")
        fixed = [template for template in self.templates if "{}" not in template]
        if fixed and self.about is None and (self.fill is None or len(self.fill) > 1):
            raise ValueError(f"the template {fixed[0]!r} has no {{}} for the concept")
        return self


class NameList(Table):
    """Names or captions that the rest of the suite calls "@NAME": given here, or read from a prompt file."""

    names: list[str] = []
    """The entries themselves. A list has either names or a `file`."""
    file: str | None = None
    """The path of a prompt file that holds the entries. With `sha256` it may be a URL."""
    sha256: str | None = None
    """The checksum of a file that is downloaded."""
    column: str | None = None
    """The heading of the column to read, if it is not that of the prompts."""
    prefix: str = ""
    """A text that is taken off the front of each entry."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.names) == bool(self.file):
            raise ValueError("give either names or a file")
        return self


class Sources(Table):
    """Where editing attacks get their images, if not from the base model."""

    model: str | None = None
    """Another model that draws the source pictures."""
    revision: str | None = None
    """A branch, tag or commit of that model on the hub."""
    sampler: Sampler = Sampler()
    """That model's sampler, with the same keys as the suite's."""
    folder: str | None = None
    """A folder of source pictures named `{case_number}_{sample}.png`, instead of a model."""


class Neighbourhood(Table):
    """How a concept's neighbours are found from the base model's images."""

    template: str = "A photo of a {}"
    """The prompt from which each candidate is drawn."""
    images: PositiveInt = 25
    """The number of images of each candidate."""
    clip: str = "clip:model=ViT-L-14-quickgelu"
    """The CLIP judge whose embeddings are compared."""


class Tuning(Table):
    """What `eraselab tune` scores a trial on."""

    concepts: list[str] = []
    """The development concepts. None may be a target or a held-out concept of the suite."""
    attacks: list[str] = ["prompt"]
    """The attacks under which a trial is scored."""
    limit: PositiveInt | None = None
    """The number of images for each concept and attack. Without it, all are drawn."""


class Suite(Table):
    """A protocol: the model, the concepts, the prompts, and the plug-ins with their settings.

    A file may also begin with `extends`, which names a built-in suite or another file to start from.
    """

    name: str
    """What tables and captions call the suite. Without this key it is the file's name, and it is never inherited."""
    description: str = ""
    """The line that `eraselab list suites` shows."""
    model: str = PAPERS_MODEL
    """The base model. An empty text makes the user name their own copy with `--model`."""
    revision: str | None = None
    """A branch, tag or commit of a model on the hub."""
    sampler: Sampler = Sampler()
    """How every image is drawn."""
    sensitive: bool = False
    """Whether every run of the suite is sensitive, so that its images are never written."""
    seed: Seed | Annotated[list[Seed], Field(min_length=1)] = 0
    """The methods' seed, or a list of seeds that are pooled into one row."""

    lists: dict[str, NameList] = {}
    """Named lists, each of which the rest of the suite can call `"@NAME"`."""
    concepts: list[str] = []
    """The concepts, as a list or as the path of a text file. Without them, those of the prompt files are used."""
    erase: list[str] | Literal["each", "together"] = []
    """The targets. Each entry gives one erased model, and `"a+b"` erases both in one. `"each"` gives a model for every
    concept, and `"together"` one model for all."""
    draws: list[PositiveInt] = []
    """Each number gives one more erased model, which erases that many concepts drawn at random."""
    keep: list[str] | Literal["rest"] = []
    """The concepts that methods are told to preserve. `"rest"` means all that are neither erased nor held out."""
    held_out: list[str] = []
    """Concepts that are scored, but that no method hears of. If there are any, retention is measured on them alone."""
    candidates: list[str] = []
    """Concepts that are not scored, but that a method may choose as neighbours."""
    families: dict[str, list[str]] = {}
    """Named groups of concepts, whose members are each other's neighbours."""
    nearest: PositiveInt | None = None
    """Instead of `families`, score only this many neighbours, which are found from the base model's images."""
    neighbourhood: Neighbourhood = Neighbourhood()
    """How those neighbours are found."""
    score_at_most: PositiveInt | None = None
    """The largest number of concepts to score among the erased ones, among the kept ones and among the unseen ones."""
    score_only: list[str] | None = None
    """The only concepts to score besides the erased ones."""
    synonyms: dict[str, list[str]] = {}
    """Other names for each concept. They count as the concept in prompts, and the `synonyms` attack asks by them."""
    shares: dict[str, dict[str, float]] = {}
    """For debiasing, the share that each attribute should have in a concept's images. The key `"*"` means every
    concept."""

    generation: list[PromptSet] = []
    """The prompt sets from which images are generated."""
    editing: list[PromptSet] = []
    """The prompt sets of the pictures that editors start from, with their edits."""
    edit_texts: str | None = None
    """A prompt file whose rows replace the edits of the erased concepts' pictures. It makes the run sensitive."""
    sources: Sources = Sources()
    """Where editors get their pictures, if not from the base model."""

    methods: list[str] = []
    """The methods that run when the command names none. `none`, the unedited model, always runs."""
    attacks: list[str] = ["prompt"]
    """The attacks that run when the command names none."""
    judges: list[str] = ["clip", "lpips"]
    """The judges that score the images when the command names none."""
    metrics: list[str] = []
    """Metrics of your own, which join the built-in ones."""
    method: Settings = {}
    """Each method's options, in a table `[method.NAME]`."""
    training: dict[str, Any] = {}
    """Training options for every method that uses the shared training loop."""
    tuning: Tuning = Tuning()
    """What `eraselab tune` scores a trial on."""
    space: Settings = {}
    """Ranges for `eraselab tune`, in a table `[space.NAME]`. They replace or join those that the method declares."""
    attack: Settings = {}
    """Each attack's options, in a table `[attack.NAME]`."""
    judge: Settings = {}
    """Each judge's options, in a table `[judge.NAME]`."""
    real_images: str | None = None
    """A folder of reference images for FID. Without it, the base model's images are the reference."""

    _is_built_in: bool = False
    _remark: str = ""
    _family: Family | None = SD
    _sandbox: str = ""
    _users_tables: list[dict[str, Any]] = []

    @property
    def users_tables(self) -> list[dict[str, Any]]:
        """What the files that are not ours say."""
        return self._users_tables

    @property
    def is_built_in(self) -> bool:
        return self._is_built_in

    @property
    def family(self) -> Family | None:
        """The model's, as far as it was known when the suite was read."""
        return self._family

    @property
    def sandbox(self) -> str:
        """The bundled model that the model is or was made from, or ""."""
        return self._sandbox

    @property
    def remark(self) -> str:
        """What became of settings that were made for another model, if there were any."""
        return self._remark

    @model_validator(mode="after")
    def _shares_sum_to_one(self) -> Self:
        for concept, shares in self.shares.items():
            if len(shares) < 2 or min(shares.values()) < 0 or abs(sum(shares.values()) - 1) > 0.02:
                raise ValueError(f"the shares of {concept!r} must name two or more attributes and sum to 1")
        return self


def checked_seeds(seeds: object) -> list[int]:
    try:
        return sorted(set(TypeAdapter(list[Seed]).validate_python(seeds if isinstance(seeds, list) else [seeds])))
    except ValidationError as error:
        raise BadInput(
            f"a seed is a whole number from 0 to {2**32 - 1:,}, not {error.errors()[0]['input']!r}"
        ) from error
