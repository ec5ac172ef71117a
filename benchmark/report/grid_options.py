"""The options that differ among the rows of one method, as columns."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from eraselab.metrics.catalogue import is_built_in
from eraselab.plugins.options import split_label
from eraselab.storage.records import Record


def option_columns(records: Sequence[Record], taken: Collection[str]) -> pd.DataFrame:
    """A line for each record. An option with the name of a column or a metric, such as `rank`, is `option_rank`."""
    grids: dict[tuple[str, str], dict[int, dict[str, Any]]] = {}
    for line, record in enumerate(records):
        grids.setdefault((record.suite, split_label(record.method)[0]), {})[line] = (
            record.provenance.get("options") or {}
        )
    values: dict[str, dict[int, Any]] = {}
    for grid in grids.values():
        for name in {name for options in grid.values() for name in options}:
            own = {line: options[name] for line, options in grid.items() if name in options}
            if len({_text(value) for value in own.values()}) > 1:
                values.setdefault(name, {}).update(own)
    columns: dict[str, pd.Series] = {}
    for name, own in sorted(values.items()):
        while name in taken or name in columns or is_built_in(name):
            name = f"option_{name}"
        columns[name] = _column([own.get(line) for line in range(len(records))])
    return pd.DataFrame(columns, index=range(len(records)))


def _column(values: Sequence[Any]) -> pd.Series:
    """Of one type, as Parquet needs: text, unless all values are numbers or all are truth values."""
    kinds = {type(value) for value in values if value is not None}
    if kinds <= {int, float}:
        return pd.Series(values, dtype="Int64" if kinds == {int} else float)
    if kinds == {bool}:
        return pd.Series(values, dtype="boolean")
    return pd.Series([None if value is None else _text(value) for value in values], dtype="string")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, sort_keys=True)
