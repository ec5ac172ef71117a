"""A record is the stored per-image scores behind one leaderboard row: one suite, attack and method.

It lives in `DIR/scores/SUITE/ATTACK/METHOD.parquet`, with any sample pictures in a zip file beside it.
`docs/files.md` describes the format.
"""

import json
import zipfile
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from eraselab.errors import BadInput, one_line
from eraselab.files import digest, slug, written_aside

FORMAT = 1


@dataclass
class Record:
    suite: str
    method: str
    attack: str
    protocol: dict[str, Any]  # all that must be equal for two rows to be compared
    scores: pd.DataFrame  # a row for each planned image of each target, scored or not
    problems: dict[str, dict[str, str]] = field(default_factory=dict)  # target: its status and message, unless ok
    set_scores: dict[str, dict[str, float]] = field(default_factory=dict)  # target: scores of all its images, as FID
    costs: dict[str, dict[str, float]] = field(default_factory=dict)  # target: seconds, peak_mb, parameters
    provenance: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None  # where it was read from

    @property
    def model(self) -> str:
        """What the base model was called. The protocol knows it by its content."""
        return str(self.provenance["model"])

    @property
    def protocol_name(self) -> str:
        limit = self.protocol.get("limit")
        return (f"limit{limit}-" if limit else "") + digest(self.protocol)[:10]

    def save(self, folder: Path, pictures: dict[int, bytes] | None = None) -> None:
        """Write the record, with PNG pictures by row of `scores`."""
        self.path = folder / "scores" / slug(self.suite) / slug(self.attack) / f"{slug(self.method)}.parquet"
        header = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("scores", "path")}
        table = pa.Table.from_pandas(self.scores, preserve_index=False)
        table = table.replace_schema_metadata({"eraselab": json.dumps({"format": FORMAT, **header}, default=str)})
        self.path.with_suffix(".zip").unlink(missing_ok=True)
        with written_aside(self.path) as aside:
            pq.write_table(table, aside, compression="zstd", write_page_checksum=True)
        if pictures:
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
        except (FileNotFoundError, zipfile.BadZipFile):
            return {}


def record_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("scores/*/*/*.parquet"))


def read_record(path: Path) -> Record:
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read()
        header = json.loads(table.schema.metadata[b"eraselab"])
    except (OSError, pa.ArrowException, KeyError, TypeError) as error:
        raise BadInput(f"{path} is damaged ({one_line(error)}); run its method again, or delete it") from error
    if (version := header.pop("format")) > FORMAT:
        raise BadInput(f"{path} has format {version}, and this eraselab reads up to {FORMAT}: upgrade eraselab")
    return _upgraded(Record(**header, scores=table.to_pandas(), path=path))


def _upgraded(record: Record) -> Record:
    """Version 0.1 counted the model's name as protocol, and had one mask for LEDITS++, which it did not name."""
    if "model" in record.protocol:
        record.provenance["model"] = record.protocol.pop("model")
        if (attack := record.protocol["attack"])["name"] in ("ledits", "ledits-blind"):
            attack["mask"] = "all-tokens"
    return record
