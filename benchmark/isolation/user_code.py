"""A user's method as it was when the run began, in a form that another process can load."""

import hashlib
import io
import linecache
import marshal
import sys
import sysconfig
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from eraselab.errors import BadInput, one_line
from eraselab.versions import ROOTS


@dataclass
class UserCode:
    pickled: bytes  # its `Choice`
    digest: str = ""  # of its code and options, wherever they were typed
    options: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # the user's modules that it imports, by path

    def file_digests(self) -> dict[str, str]:
        return {path: hashlib.sha256(content).hexdigest() for path, content in sorted(self.files.items())}


def is_users(file: str | None) -> bool:
    """Whether a module's file is neither Python's, nor an installed package's, nor ours."""
    if not file or not Path(file).is_file() or {"site-packages", "dist-packages"} & {*Path(file).parts}:
        return False
    homes = (Path(sysconfig.get_path("stdlib")), *ROOTS.values())
    return not any(Path(file).resolve().is_relative_to(home.resolve()) for home in homes)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps each function's file name and lines, for tracebacks and the debugger. A notebook's are only in memory."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        return _code, (marshal.dumps(value), linecache.getlines(value.co_filename))


def _code(marshalled: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(marshalled)
    linecache.cache[code.co_filename] = (0, None, lines, code.co_filename)
    return code


def pickled(value: object, name: str) -> UserCode:
    """With the user's modules as they are in memory, so that whatever a notebook has changed in them goes along."""
    with ExitStack() as registered:
        for key, module in list(sys.modules.items()):
            own = getattr(module, "__dict__", {})
            if (
                own.get("__name__") == key != "__main__"
                and str(own.get("__file__")).endswith(".py")
                and is_users(own["__file__"])
            ):
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _Pickler(file := io.BytesIO()).dump(value)
            return UserCode(file.getvalue(), hashlib.sha256(cloudpickle.dumps(value)).hexdigest())
        except Exception as error:
            raise BadInput(
                f"{name} cannot be sent to its own process ({one_line(error)[:120]}): "
                "open files and connections inside it, or name it as FILE.py:FUNCTION"
            ) from error
