"""The store keeps finished work under keys made from its content, so resuming is doing the missing keys.

A bucket is a folder of zip files, one for each batch. A batch is written aside and renamed, so after a crash it is
whole or absent, the rest is batched as before, and several workers can fill one bucket without locks.
"""

import json
import shutil
import time
import uuid
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from eraselab.errors import cannot_write
from eraselab.utils.files import digest, written_aside
from eraselab.utils.versions import code_digest

FORMAT = 2
KINDS = ("edits", "images", "scores")
ONE_RUN = "once-"  # begins a key that no later run can ask for
LABEL = "bucket.json"
RECEIPT = "store/receipt.json"  # in a run's folder; see runner/receipt.py


def one_run_key() -> str:
    return ONE_RUN + uuid.uuid4().hex


class Bucket:
    """Bytes by name. With no folder it keeps nothing. Its `label` tells `clean` what the work belongs to."""

    def __init__(self, folder: Path | None, label: dict[str, object] | None = None) -> None:
        self.folder, self.label = folder, label or {}
        self._batch_of: dict[str, Path] = {}
        for path in sorted(folder.glob("*.zip")) if folder else ():
            try:
                with zipfile.ZipFile(path) as batch:
                    self._batch_of |= dict.fromkeys(batch.namelist(), path)
            except Exception:  # a damaged zip file can raise nearly anything
                continue  # it is missing work, and is done again

    def __contains__(self, name: str) -> bool:
        return name in self._batch_of

    def get(self, name: str) -> bytes | None:
        if name not in self._batch_of:
            return None
        try:
            with zipfile.ZipFile(self._batch_of[name]) as batch:
                return batch.read(name)
        except Exception:
            return None

    def put(self, items: Mapping[str, bytes]) -> None:
        if not self.folder or not items:
            return
        path = self.folder / f"{time.time_ns()}-{digest(list(items))[:8]}.zip"  # a later batch replaces a damaged one
        try:
            if not self._batch_of:
                with written_aside(self.folder / LABEL) as aside:
                    aside.write_text(json.dumps(self.label))
            with written_aside(path) as aside, zipfile.ZipFile(aside, "w") as batch:
                for name, content in items.items():
                    batch.writestr(name, content)
        except OSError as error:
            raise cannot_write(self.folder, error) from error
        self._batch_of |= dict.fromkeys(items, path)


class Store:
    """A run's cache of erased models, images and scores, in buckets that are named for all that they depend on."""

    def __init__(self, folder: Path | None, sensitive: bool = False, edits: Path | None = None) -> None:
        """`edits` is another run's folder, whose store has the erased models."""
        self._root = folder and folder / "store" / f"v{FORMAT}"
        self._edits = edits and edits / "store" / f"v{FORMAT}"
        self._sensitive = sensitive
        self._buckets: dict[str, Bucket] = {}

    def refresh(self) -> None:
        """See what other workers have stored since."""
        self._buckets = {}

    def bucket(self, kind: str, code: Sequence[str], *key: object, edit: str | None = None) -> Bucket:
        """The bucket of one of `KINDS` for `key`, under today's version of the modules in `code`.

        `edit` is the key of the edited model that the work belongs to, if any.
        """
        if not self._root or (self._sensitive and kind == "images"):
            return Bucket(None)
        version = code_digest(*code)
        name = f"{kind}/{digest(version, key, edit)}"
        if name not in self._buckets:
            root = self._edits if self._edits and kind == "edits" else self._root
            self._buckets[name] = Bucket(root / name, {"code": code, "version": version, "edit": edit})
        return self._buckets[name]


def clean(folder: Path, replaced: Collection[str], everything: bool) -> Iterator[tuple[str, int]]:
    """Delete a run's stale buckets, and yield each one's kind and bytes.

    A bucket is stale if other code or libraries made it, or if its edited model is `replaced` or served only one run.
    """
    if everything:
        (folder / RECEIPT).unlink(missing_ok=True)
    for kind in KINDS:
        for bucket in sorted(folder.glob(f"store/v[0-9]*/{kind}/*/")):
            try:
                label = json.loads((bucket / LABEL).read_bytes())
                unused = label["edit"] in replaced or str(label["edit"]).startswith(ONE_RUN)
                stale = unused or label["version"] != code_digest(*label["code"])
            except (OSError, ValueError, KeyError):  # as in a store of format 1
                stale = True
            if stale or everything:
                yield kind, sum(file.stat().st_size for file in bucket.iterdir())
                shutil.rmtree(bucket)
