"""Options are a function's keyword arguments: parsed from `a=1,b=x` and checked against its signature."""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import product
from typing import Any, Unpack, cast, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from eraselab.errors import BadInput, unknown
from eraselab.plugins.training import Training

# The arguments that come from the harness, and so are not options.
SUPPLIED = {"pipe", "concepts", "ctx", "device", "engine", "cases", "sources", "attacker"}
MAX_COMBINATIONS = 1000


def parse_options(text: str) -> dict[str, str]:
    """A comma starts a new option only before `name=`, so values may hold commas."""
    options: dict[str, str] = {}
    for item in re.split(r",(?=\s*[\w-]+\s*=)", text) if text.strip() else ():
        name, equals, value = item.partition("=")
        name = name.strip().replace("-", "_")
        if not equals:
            raise BadInput(f"write an option as name=value, not {item!r}")
        if name in options:
            raise BadInput(f"the option {name!r} is given twice")
        options[name] = value.strip()
    return options


def split_label(label: str) -> tuple[str, str]:
    """What a label such as `my.py:erase:lr=1,steps=2` names, and its options."""
    name, *options = re.split(r":(?=\s*[\w-]+\s*=)", label.strip(), maxsplit=1)
    return name, "".join(options)


def with_options(name: str, options: Mapping[str, Any]) -> str:
    """The reverse of `split_label`."""
    return f"{name}:{','.join(f'{option}={value}' for option, value in options.items())}" if options else name


def combinations(given: Mapping[str, Any], names: Iterable[str]) -> list[dict[str, str]]:
    """Each choice of one value for every named option that is written as "a|b|c"."""
    several = {name: str(given[name]).split("|") for name in names if "|" in str(given.get(name))}
    if (count := math.prod(map(len, several.values()))) > MAX_COMBINATIONS:
        raise BadInput(f"{', '.join(several)} have {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}")
    return [dict(zip(several, map(str.strip, values), strict=True)) for values in product(*several.values())]


def takes_training(function: Callable[..., Any]) -> bool:
    """Whether a method's `**` argument is for the training options."""
    parameters = inspect.signature(function).parameters.values()
    name = next((p.name for p in parameters if p.kind is p.VAR_KEYWORD), "")
    return name == "training" or _hints(function).get(name) == Unpack[Training]


def checked_options(
    function: Callable[..., Any], given: dict[str, Any], owner: str, skip: int = 2, whole: bool = True
) -> dict[str, Any]:
    """The options with their defaults. A function's first `skip` arguments are the harness's, whatever their names.

    Unless `whole`, an option that has no default may still be to come.
    """
    parameters, hints = list(inspect.signature(function).parameters.values()), _hints(function)
    if not inspect.isclass(function):
        parameters = [p for i, p in enumerate(parameters) if i >= skip or p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    types: dict[str, Any] = {}
    options: dict[str, Any] = {}
    for p in parameters:
        if p.kind is p.VAR_KEYWORD:
            shared = get_origin(hints.get(p.name)) is Unpack
            named = get_type_hints(get_args(hints[p.name])[0], include_extras=True) if shared else {}
            types = (named or dict.fromkeys(given, Any)) | types
        elif p.name not in SUPPLIED and p.kind is not p.VAR_POSITIONAL:
            types[p.name] = hints.get(p.name, str if isinstance(p.default, str) else Any)
            if p.default is not p.empty:
                options[p.name] = p.default
            elif whole and p.name not in given:
                raise BadInput(f"{owner} needs the option {p.name}, as in {owner}:{p.name}=...")
    for name, value in given.items():
        if name == "sensitive" and name not in types:
            raise BadInput(f"{owner} has no option `sensitive`: in a suite file, that belongs above the first table")
        if name not in types:
            raise unknown(f"{owner} option", name, types)
        options[name] = _converted(value, types[name], f"{owner} option {name}")
    return options


def checked_training(table: dict[str, Any]) -> Training:
    """A suite's `[training]` table."""

    def signature(**training: Unpack[Training]) -> None: ...

    return cast(Training, checked_options(signature, table, "[training]"))


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_type_hints(function.__init__ if inspect.isclass(function) else function, include_extras=True)
    except (NameError, TypeError):  # a user's annotations need not resolve
        return {}


def _converted(value: Any, annotation: Any, what: str) -> Any:
    """Text may stand for JSON, for itself, or for a list joined by "+"."""
    readings = [value]
    if isinstance(value, str) and annotation is not str:
        readings.append([item.strip() for item in value.split("+") if item.strip()])
        with suppress(ValueError):
            readings.insert(0, json.loads(value.lower() if value in ("True", "False") else value))
    # Wrapped in a list, since pydantic takes no settings for a dataclass itself.
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    adapter = TypeAdapter(list[annotation], config=config)
    problems = []
    for reading in readings:
        try:
            return adapter.validate_python([reading])[0]
        except ValidationError as error:
            problems.append(error.errors()[0]["msg"].lower())
    raise BadInput(f"{what}: {problems[0]}, not {value!r}")
