"""Where an exhibit may be written: to a new file, or over one that the same command wrote."""

import re
from collections.abc import Mapping
from pathlib import Path

from eraselab.errors import BadInput

TABLE, FIGURE, IMAGES = "eraselab table", "eraselab figure", "eraselab images"
REPLACED = f"Written by {TABLE}, which replaces this file."


def signed_png(command: str) -> str:
    return rf"\x89PNG.{{,200}}tEXtSoftware\0{command}"


# How a file of ours begins, by its suffix. A paper that includes our figure has its Creator too, but not its start.
TABLES = {".tex": f"% {REPLACED}", ".md": f"<!-- {REPLACED} -->", ".csv": r"suite,method,name,[^\n]*_mark,note\n"}
FIGURES = {".pdf": rf"%PDF-1\.\d\n%\xac\xdc \xab\xba.*/Creator \({FIGURE}\)", ".png": signed_png(FIGURE)}


def destination(out: str | Path, formats: Mapping[str, str]) -> Path:
    """The file to write, in the format that its suffix names."""
    path = Path(out).expanduser().absolute()
    if path.suffix.lower() not in formats:
        raise BadInput(f"the name of --out gives the format, so it must end in {' or '.join(formats)}, unlike {out}")
    require_replaceable(path, formats[path.suffix.lower()])
    return path


def require_replaceable(path: Path, start: str) -> None:
    if not (nearest := next(parent for parent in path.parents if parent.exists())).is_dir():
        raise BadInput(f"cannot write {path}: {nearest} is not a folder")
    if path.exists() and not (path.is_file() and re.match(start.encode(), path.read_bytes(), re.DOTALL)):
        raise BadInput(f"{path} was not written by this command, which will not replace it; choose another --out")
