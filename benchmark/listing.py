"""What `eraselab list` shows."""

import builtins
import inspect
from typing import Any

import pandas as pd

from eraselab.errors import unknown
from eraselab.metrics.catalogue import METRICS
from eraselab.plugins.built_in import locations
from eraselab.plugins.options import SUPPLIED
from eraselab.plugins.spec import SPECS, PluginSpec
from eraselab.suites.loading import load_suite, suite_names

KINDS = ("methods", "attacks", "judges", "metrics", "suites")


def list(kind: str | None = None) -> pd.DataFrame:
    """What can be named, with what each does, its options and its paper.

    Args:
        kind: "methods", "attacks", "judges", "metrics" or "suites". By default all of them.

    Example:
        >>> eraselab.list("attacks")[["name", "description"]]
    """
    if kind and kind not in KINDS:
        raise unknown("list", kind, KINDS)
    rows: builtins.list[tuple[str, ...]] = [
        (k, name, *_described(SPECS[k].parse(name))) for k in SPECS for name in locations(k)
    ]
    rows += [("metric", name, metric.meaning, "", "") for name, metric in METRICS.items()]
    rows += [("suite", name, load_suite(name).description, "", "") for name in suite_names()]
    table = pd.DataFrame(rows, columns=["kind", "name", "description", "options", "paper"])
    return table[table["kind"] + "s" == kind].reset_index(drop=True) if kind else table


def _described(spec: PluginSpec[Any]) -> tuple[str, str, str]:
    """Its docstring's first paragraph, its options and its paper."""
    if not spec.is_built_in:
        return f"From an installed package: {spec.origin}", "", ""
    options = []
    for name, option in inspect.signature(spec.outline).parameters.items():
        if option.kind is option.VAR_KEYWORD:
            options.append(f"and the {name} options")
        elif option.kind is option.KEYWORD_ONLY and name not in SUPPLIED:
            options.append(name if option.default is option.empty else f"{name}={option.default!r}")
    if space := getattr(spec.info, "space", None):
        options.append(f"and `tune` searches {', '.join(f'{name} in {values}' for name, values in space.items())}")
    return spec.summary, ", ".join(options), spec.info.paper
