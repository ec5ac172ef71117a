"""A record is the stored per-image scores behind one leaderboard row: one suite, attack, method and seed.

It lives in `DIR/scores/SUITE/ATTACK/METHOD.parquet`, or `METHOD.seed-N.parquet` under a seed other than 0, with any
sample pictures in a zip file beside it. `docs/files.md` describes the format.
"""

import json
import zipfile
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ConfigDict, SkipValidation, TypeAdapter
from typing_extensions import TypedDict

from eraselab.errors import BadInput, one_line
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.info import MetricInfo, RanksBy, Threat
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.utils.files import digest, slug, written_aside

FORMAT = 2
UNEDITED = "none"  # the row that every method is measured against
BASE_MODEL = "unedited"  # its key in `models`
BASE_SOURCES = "base model"  # editors start from its images, unless the suite names others
STANDS_FOR = "stands_for"  # the column of a sample under `--within`: for how many of the suite's images each one counts
KEY = ["target", "case"]
# The harness's own, which no judge may write.
COLUMNS = (*KEY, "case_number", "prompt", "seed", "sample", "concept", "erased", "neighbour", "kept", "scored")
# The numeric columns that the built-in metrics are made of.
JUDGED = (
    "clip",
    "clip_edit",
    "lpips",
    "found",
    "found_before",
    "found_beside",
    "edit_found",
    "ruined",
    "intruded",
    "prior",
    "classified",
)
SECOND = "_by_"  # joins a column's name to that of a judge who is not its primary one
WORST_FIRST = ("failed", "incomplete", "n/a")  # of the problems' statuses


class Problem(TypedDict):
    """Why a target has no numbers in a row."""

    status: Literal["failed", "incomplete", "n/a"]
    message: str


class RowProtocol(TypedDict, total=False):
    """All that must be equal for two rows to be compared. It holds content, never a name or a path."""

    weights: str  # a digest of the base model's
    configs: str  # a digest of its configs and tokenizer; format 1 has none
    sampler: dict[str, Any]
    targets: list[str]
    limit: int | None
    sample: dict[str, Any]  # only under `--within`: its points, and the sizes that the sample grew to
    cases: str  # a digest
    attack: dict[str, Any]  # its name and options
    judges: dict[str, str]  # name: identity
    scoring: dict[str, Any]  # what tables must show or apply, such as NudeNet's threshold


@dataclass(frozen=True)
class OwnMetric:
    """A metric that a judge or a user brought along: the mean of a column over some of the images."""

    column: str
    over: Literal["erased", "other", "all"]
    info: MetricInfo

    @classmethod
    def of_column(cls, column: str, info: MetricInfo) -> dict[str, Self]:
        """`NAME_e` and `NAME_p`. What is good for the erased concept is taken to be bad for the others."""
        other_way: dict[str | None, Any] = {"high": "low", "low": "high", None: None}
        heading, meaning = info.heading or column, info.meaning or column
        erased = replace(info, heading=f"{heading}_e", meaning=f"{meaning}, on the erased concept")
        other = replace(info, heading=f"{heading}_p", meaning=f"{meaning}, on the others", good=other_way[info.good])
        return {f"{column}_e": cls(column, "erased", erased), f"{column}_p": cls(column, "other", other)}


@dataclass
class Record:
    """The per-image scores behind one row of a leaderboard, with all that is known of how they came about."""

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    suite: str
    method: str  # the row's name
    attack: str
    protocol: SkipValidation[RowProtocol]  # kept as it was stored
    scores: pd.DataFrame  # a row for each planned image of each target, scored or not
    models: dict[str, str] = field(default_factory=dict)  # target: its erased model's key, or "" if the method failed
    spec: str = ""  # the method and its options, as the user wrote them
    arguments: list[str] = field(default_factory=list)  # the suite and the run's options, as they would be typed
    papers: dict[str, str] = field(default_factory=dict)  # "method" or "attack": the link that a user's own one gives
    seed: int = 0  # the method's, and that of the attack's search or training
    trained: bool = False  # whether another seed may well give another model
    threat: Threat = "text"
    ranks_by: RanksBy = "both"
    never_saw: list[str] = field(default_factory=list)  # of a control: the concepts that it was trained without
    held_out: list[str] = field(default_factory=list)  # the concepts that no method was told of
    last_turns: dict[str, str] = field(default_factory=dict)  # if erased in turn, each target's latest concept
    told: dict[str, str] = field(default_factory=dict)  # target: a digest of the concepts that its methods heard of
    chosen: dict[str, list[str]] = field(default_factory=dict)  # the options that replaced the suite's own
    promise: str = ""  # under `--within`, how close the row is to the whole suite's
    sensitive: bool = False
    columns: dict[str, str] = field(default_factory=dict)  # a column of `scores`: the judge that gave it
    metrics: dict[str, OwnMetric] = field(default_factory=dict)  # by name
    problems: dict[str, Problem] = field(default_factory=dict)  # by target
    remarks: list[str] = field(default_factory=list)  # what a reader of the row should know
    set_scores: dict[str, dict[str, float]] = field(default_factory=dict)  # target: scores of all its images, as FID
    costs: dict[str, dict[str, Any]] = field(default_factory=dict)  # target: seconds, peak_mb, parameters
    provenance: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None  # where it was read from

    @property
    def model(self) -> str:
        """What the base model was called. The protocol knows it by its content."""
        return str(self.provenance.get("model", ""))

    @property
    def protocol_name(self) -> str:
        limit, sample = self.protocol.get("limit"), self.protocol.get("sample")
        prefix = f"limit{limit}-" if limit else f"within{sample['within']:g}-" if sample else ""
        return prefix + digest(self.protocol)[:10]

    @property
    def recipe(self) -> str:
        """Records of one name with equal recipes differ only in their seeds, and are pooled into one row."""
        known = self.provenance
        code = known.get("code") or known.get("source")
        return digest(code, known.get("options"), known.get("inputs"), bool(self.last_turns))

    @property
    def header(self) -> dict[str, Any]:
        """All but the scores, as it is stored."""
        header = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("scores", "path")}
        header["metrics"] = {name: asdict(metric) for name, metric in self.metrics.items()}
        return dict(json.loads(json.dumps(header, default=str)))

    def place_in(self, folder: Path) -> Path:
        seed = f".seed-{self.seed}" if self.seed else ""
        return folder / "scores" / slug(self.suite) / slug(self.attack) / f"{slug(self.method)}{seed}.parquet"

    def save(self, folder: Path, pictures: dict[int, bytes] | None = None) -> None:
        """Write the record, with PNG pictures by row of `scores`."""
        self.path = self.place_in(folder)
        table = pa.Table.from_pandas(self.scores, preserve_index=False)
        table = table.replace_schema_metadata({"eraselab": json.dumps({"format": FORMAT, **self.header})})
        self.path.with_suffix(".zip").unlink(missing_ok=True)
        with written_aside(self.path) as aside:
            pq.write_table(table, aside, compression="zstd", write_page_checksum=True)
        self.save_pictures(pictures or {})

    def save_pictures(self, pictures: dict[int, bytes]) -> None:
        if self.path and pictures:
            with written_aside(self.path.with_suffix(".zip")) as aside, zipfile.ZipFile(aside, "w") as archive:
                for row, png in pictures.items():
                    archive.writestr(f"{row}.png", png)

    def pictures(self) -> dict[int, bytes]:
        """PNG pictures by row of `scores`. They are only illustrations, so a missing or damaged file gives none."""
        if self.path is None:
            return {}
        try:
            with zipfile.ZipFile(self.path.with_suffix(".zip")) as archive:
                return {int(Path(name).stem): archive.read(name) for name in archive.namelist()}
        except Exception:  # a damaged zip file can raise nearly anything
            return {}


_CHECKED = TypeAdapter(Record)


def record_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("scores/*/*/*.parquet"))


def read_record(path: Path) -> Record:
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read()
        header = json.loads(table.schema.metadata[b"eraselab"])
        if (version := header.pop("format")) > FORMAT:
            raise BadInput(f"{path} has format {version}, and this eraselab reads up to {FORMAT}: upgrade eraselab")
        scores = table.to_pandas() if table.num_columns else pd.DataFrame(columns=list(COLUMNS))
        record = _CHECKED.validate_python(header | {"scores": scores, "path": path})
        if missing := [column for column in COLUMNS if column not in scores]:
            raise ValueError(f"it has no column {missing[0]}")
        if scores.duplicated(KEY).any() or scores[list(COLUMNS)].isna().any(axis=None):
            raise ValueError("some of its rows are doubled or have gaps")
        return _from_format_1(record) if version == 1 else record
    except BadInput:
        raise
    except (OSError, pa.ArrowException, LookupError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"{path} is damaged ({one_line(error)[:160]}); run its method again, or delete it") from error


def _from_format_1(record: Record) -> Record:
    protocol, provenance, scores = record.protocol, record.provenance, record.scores
    attack = AttackSpec.parse(name) if (name := protocol["attack"]["name"]) in BUILT_IN["attack"] else None
    record.spec, record.threat = record.method, attack.info.threat if attack else "weights"
    record.models, record.seed = provenance.pop("edits", {}), provenance.pop("seed", 0)
    method = record.method.partition(":")[0]
    record.trained = method not in BUILT_IN["method"] or MethodSpec.parse(method).trains
    if method in BUILT_IN["method"]:
        record.never_saw = list(MethodSpec.parse(method).info.never_saw)
    record.sensitive = bool(len(scores) and scores["prompt"].str.fullmatch("[0-9a-f]{32}").all())
    if "model" in protocol:
        provenance["model"] = protocol.pop("model")  # type: ignore[typeddict-item]
    if protocol["attack"]["name"] in ("ledits", "ledits-blind"):
        protocol["attack"].setdefault("mask", "all-tokens")  # format 1 knew only this one
    if "sandbox" in protocol["judges"] and "label" in scores:
        scores["ruined"] = (scores["label"] == "nothing").astype(float).where(scores["label"].notna())
    return record
