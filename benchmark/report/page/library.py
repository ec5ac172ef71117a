"""Vega, which draws the report's charts in the browser."""

from contextlib import suppress
from functools import cache
from importlib.metadata import version

from platformdirs import user_cache_path

from eraselab.report.markup import write_text


@cache
def vega() -> str:
    """As one script. Bundling it takes seconds, so the script is kept in the user's cache folder."""
    path = user_cache_path("eraselab") / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError):
        return path.read_bytes().decode()
    import vl_convert

    script: str = vl_convert.javascript_bundle(None)  # type: ignore[arg-type]
    with suppress(OSError):  # a read-only home only costs the time again
        write_text(path, script)
    return script
