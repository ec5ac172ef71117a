"""A run's folder over time. No finished record is overwritten: it moves to `earlier/`, or is marked as earlier."""

import filecmp
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path

from eraselab.errors import BadInput, one_line
from eraselab.storage.records import Record, read_record, record_paths
from eraselab.utils.files import slug, written_aside

UNEDITED_FILE = "none.parquet"


@dataclass
class State:
    """What the latest runs of one suite know about its records. It is stored beside them, unless there is nothing."""

    path: Path
    suite: str = ""
    unfinished: list[list[str]] = field(default_factory=list)  # the attack and method of rows still to be made
    outdated: list[str] = field(default_factory=list)  # methods whose code or settings have changed since their rows

    @classmethod
    def read(cls, path: Path) -> "State":
        try:
            return cls(path, **json.loads(path.read_bytes())) if path.exists() else cls(path)
        except (OSError, ValueError, TypeError) as error:
            raise BadInput(f"{path} is damaged ({one_line(error)}); delete it, and run the suite again") from error

    def write(self) -> None:
        if not (self.unfinished or self.outdated):
            return self.path.unlink(missing_ok=True)
        with written_aside(self.path) as aside:
            aside.write_text(json.dumps({key: value for key, value in asdict(self).items() if key != "path"}))
        return None


def states(folder: Path) -> list[State]:
    return [State.read(path) for path in sorted(folder.glob("scores/*/state.json"))]


def current_records(folder: Path) -> list[Record]:
    """A run's records, each saying so if it is not what the latest inputs would give."""
    known, records = {state.suite: state for state in states(folder)}, []
    for record in map(read_record, record_paths(folder)):
        state = known.get(record.suite, State(folder))
        if [record.attack, record.method] in state.unfinished:
            record.remarks.append("from before a run that did not finish")
        if record.method in state.outdated:
            remarks = [*record.remarks, "its code or settings have changed since"]
            record = replace(record, method=f"{record.method} (earlier)", remarks=remarks)
        if len(record.scores):
            records.append(record)
    return records


def replaced_models(folder: Path) -> set[str]:
    """The erased models that have moved to `earlier/` to make way for another of the same name."""
    now = [read_record(path) for path in record_paths(folder)]
    names = {(record.suite, record.method) for record in now if all(record.models.values())}
    unfinished = {(state.suite, method) for state in states(folder) for _, method in state.unfinished}
    earlier = _readable(path for run in folder.glob("earlier/*") for path in record_paths(run))
    replaced = {key for old in earlier if (old.suite, old.method) in names - unfinished for key in old.models.values()}
    return replaced - {key for record in now for key in record.models.values()}


def _readable(paths: Iterable[Path]) -> Iterator[Record]:
    for path in paths:
        with suppress(BadInput):
            yield read_record(path)


class History:
    """One suite's records in the folder that a run is writing to."""

    def __init__(self, folder: Path, suite: str) -> None:
        self.folder, self._scores = folder, folder / "scores" / slug(suite)
        self._state = replace(State.read(self._scores / "state.json"), suite=suite)
        self._to_come = Counter[tuple[str, str]]()  # by attack and method: a record for each seed

    def begin(self, rows: Iterable[tuple[str, str]]) -> None:
        """Note the attack and method of each record to come. An earlier run's stay noted while they have an old one."""
        self._to_come = Counter(rows)
        rest = [(attack, method) for attack, method in self._state.unfinished if self._paths(method, attack)]
        self._state.unfinished = sorted(map(list, {*self._to_come, *rest}))
        self._state.write()

    def mark_outdated(self, methods: Iterable[str]) -> None:
        self._state.outdated = sorted(set(methods))
        self._state.write()

    def records(self, method: str | None = None) -> list[Record]:
        """Those that can be read. The leaderboard names a damaged one, unless this run takes its place."""
        return list(_readable(self._paths(method)))

    def _paths(self, method: str | None = None, attack: str | None = None) -> list[Path]:
        paths = self._scores.glob(f"{slug(attack) if attack else '*'}/*.parquet")
        return sorted(path for path in paths if method is None or path.name.partition(".")[0] == slug(method))

    def add(self, record: Record, pictures: dict[int, bytes]) -> Iterator[tuple[Record, Path]]:
        """Store a record. Yields each one that made way, with its new folder.

        All of this name's other models do, except those that differ only in their seed.
        """
        place = record.place_in(self.folder)
        for old in self.records(record.method):
            if old.path == place and _same_result(old, record):
                record.path = place
                record.save_pictures(pictures)
            elif old.path == place or _gives_way(old, record):
                yield old, self.set_aside(old)
        if not record.path:
            if place.exists():
                self._move(place, "damaged")
            record.save(self.folder, pictures)
        self._to_come[made := (record.attack, record.method)] -= 1
        if self._to_come[made] <= 0:
            self._state.unfinished = [row for row in self._state.unfinished if tuple(row) != made]
        self._state.outdated = [method for method in self._state.outdated if method != record.method]
        self._state.write()

    def set_aside(self, record: Record) -> Path:
        """Move a record to a folder of its own protocol, which gets the unedited model's row too, to be ranked by."""
        assert record.path
        folder = self._move(record.path, record.protocol_name)
        unedited = record.path.with_name(UNEDITED_FILE)
        copy = folder / unedited.relative_to(self.folder)
        with suppress(BadInput):
            if not copy.exists() and read_record(unedited).protocol_name == record.protocol_name:
                shutil.copy(unedited, copy)
        return folder

    def unmarked(self, targets: list[str]) -> list[Record]:
        """Anywhere in the folder, the records of this suite or these targets that are not marked as sensitive."""
        records = _readable(path for run in (self.folder, *self.folder.glob("earlier/*")) for path in record_paths(run))
        related = (r for r in records if r.suite == self._state.suite or {*r.protocol["targets"]} & {*targets})
        return [record for record in related if not record.sensitive]

    def remove_pictures(self, records: list[Record]) -> int:
        """Delete these records' pictures and the store's images, and return in how many files they were."""
        beside = (record.path.with_suffix(".zip") for record in records if record.path)
        files = [*filter(Path.exists, beside), *self.folder.glob("store/v[0-9]*/images/*/*.zip")]
        for file in files:
            file.unlink()
        return len(files)

    def _move(self, path: Path, name: str) -> Path:
        folders = (self.folder / "earlier" / (name if number == 1 else f"{name}-{number}") for number in count(1))
        inside = path.relative_to(self.folder)
        folder = next(f for f in folders if not (f / inside).exists() or filecmp.cmp(f / inside, path, shallow=False))
        (folder / inside).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            path.with_suffix(".zip").replace((folder / inside).with_suffix(".zip"))
        path.replace(folder / inside)
        return folder


def _gives_way(old: Record, new: Record) -> bool:
    if old.seed != new.seed:
        return old.recipe != new.recipe
    return old.attack == new.attack or old.models != new.models


def _same_result(old: Record, new: Record) -> bool:
    """Apart from the time and memory that the edit took, and from how the run was asked for."""
    beside = {"costs": None, "chosen": None, "arguments": None, "papers": None}
    same_header = old.header | beside == new.header | beside
    return same_header and old.scores.to_json() == new.scores.to_json()
