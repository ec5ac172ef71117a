"""What `eraselab list` shows, read from the source text so that nothing heavy is imported."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from eraselab.errors import unknown
from eraselab.options import SUPPLIED
from eraselab.registry import locations
from eraselab.suite import load_suite, suite_names

KINDS = ("methods", "attacks", "judges", "suites")


def catalogue(kind: str | None = None) -> pd.DataFrame:
    """The methods, attacks, judges or suites that can be named, with what each does and its options."""
    if kind and kind not in KINDS:
        raise unknown("list", kind, KINDS)
    rows = [(k, name, *_read(origin)) for k in ("method", "attack", "judge") for name, origin in locations(k).items()]
    rows += [("suite", name, load_suite(name).description, "") for name in suite_names()]
    table = pd.DataFrame(rows, columns=["kind", "name", "description", "options"])
    return table[table["kind"] + "s" == kind].reset_index(drop=True) if kind else table


def _read(origin: str) -> tuple[str, str]:
    module, _, name = origin.partition(":")
    spec = find_spec(module) if module.startswith("eraselab.") else None
    if not spec or not spec.origin:
        return f"From an installed package: {origin}", ""
    body = ast.parse(Path(spec.origin).read_bytes()).body
    (node,) = (n for n in body if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name == name)
    summary = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
    functions = [n for n in ast.walk(node) if isinstance(n, ast.FunctionDef) and n.name in (name, "__init__")]
    options = [
        argument.arg if default is None else f"{argument.arg}={ast.unparse(default)}"
        for function in functions[:1]
        for argument, default in zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
        if argument.arg not in SUPPLIED
    ]
    if functions and functions[0].args.kwarg:
        options.append(f"and the {functions[0].args.kwarg.arg} options")
    return summary, ", ".join(options)
