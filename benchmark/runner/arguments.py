"""The keyword arguments that the verbs share: declared, documented and checked once."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from textwrap import fill
from typing import Annotated, Any, ParamSpec, TypeAlias, TypedDict, TypeVar, get_args, get_type_hints

import pandas as pd

from eraselab.errors import unknown
from eraselab.plugins.spec import Wanted
from eraselab.runner.objects import as_files

P = ParamSpec("P")
R = TypeVar("R")
Place = str | Path
Plugins = Wanted | Sequence[Wanted] | None
Prompts: TypeAlias = Place | Sequence[Place | Mapping[str, Any]] | pd.DataFrame | None


class Options(TypedDict, total=False):
    """These override the suite. Each list may also be a single value."""

    methods: Annotated[
        Plugins | Mapping[str, Wanted],
        'Names with options, as "uce:lam=0.1", "esd:lr=1e-4|1e-3" or "my.py:erase", or functions. '
        'A dictionary, as {"Ours": function}, names the rows.',
    ]
    seeds: Annotated[int | Sequence[int] | None, "The methods' seeds. A method's are pooled into one row."]
    concepts: Annotated[str | Sequence[str] | None, 'What to erase: a model each, or with "a+b" both in one.']
    attacks: Annotated[Plugins, "Names with options, or functions."]
    judges: Annotated[Plugins, "Names with options, classes or instances. Of two that score alike, the first counts."]
    model: Annotated[Any, "A hub id, a diffusers folder, a single file, or a loaded pipeline."]
    revision: Annotated[str | None, "A branch, tag or commit of the model on the hub."]
    prompts: Annotated[Prompts, "A prompt file, a DataFrame like one, or a list of prompts."]
    columns: Annotated[Mapping[str, str] | None, 'Which column holds what, as in {"prompt": "text"}.']
    about: Annotated[str | None, "The concept that every one of the prompts is about."]
    limit: Annotated[int | None, "Score a balanced, fixed sample of this many images for each model and attack."]
    device: Annotated[str | None, 'As "cpu", "cuda:1" or "mps". By default a GPU, if there is one.']
    dtype: Annotated[str | None, '"float32", "float16" or "bfloat16". By default half precision on a GPU.']
    batch_size: Annotated[int | None, "By default it is chosen from the free memory."]
    compile: Annotated[bool | None, "By default the network is compiled when the job is large enough to repay it."]


class TuneOptions(Options, total=False):
    """Those of `tune`."""

    workers: Annotated[int | None, "How many methods to tune at once."]


class RunOptions(Options, total=False):
    """Those of `run`, which `plan` and `fetch` take too."""

    in_turn: Annotated[bool | None, 'Erase "a+b+c" one after another, and score a, a+b and a+b+c.']
    within: Annotated[float | None, "Grow a sample until each accuracy is within so many points of the whole suite's."]
    metrics: Annotated[Plugins, 'Metrics of your own for the tables, as "my.py:name" or functions.']
    out: Annotated[Place | None, "The run's folder, by default runs/SUITE. Running again resumes."]
    against: Annotated[Place | Sequence[Place] | None, "Stored scores to rank beside: folders or suites' names."]
    workers: Annotated[int | None, "Processes to share the work. By default one, or on a CPU as many as pay."]
    ray_address: Annotated[str | None, "Join this Ray cluster instead of starting one."]
    keep_images: Annotated[bool | None, "Store every image, however many there are."]


def verb(function: Callable[P, R]) -> Callable[P, R]:
    """Spell a verb's `**options` out in its signature and under "Args:" in its docstring, and refuse any others."""
    signature = inspect.signature(function)
    *own, options = signature.parameters.values()
    declared = get_type_hints(get_args(options.annotation)[0], include_extras=True)
    shared = {name: get_args(hint) for name, hint in declared.items()}
    spelt = [
        inspect.Parameter(name, options.KEYWORD_ONLY, default=None, annotation=hint)
        for name, (hint, _) in shared.items()
    ]
    signature = signature.replace(parameters=[*own, *spelt])

    @wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        if extra := keywords.keys() - signature.parameters.keys():
            raise unknown("argument", min(extra), signature.parameters)
        with as_files(keywords) as paths:
            return function(*arguments, **paths)

    lines = [
        fill(f"{name}: {text}", 110, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, (_, text) in shared.items()
    ]
    checked.__doc__ = (inspect.getdoc(function) or "").replace("    **options", "\n".join(lines))
    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked


def listed(value: Any) -> list[Any]:
    """An option that takes a list or one value, as a list."""
    if value is None:
        return []
    is_single = isinstance(value, str | Path | Mapping) or callable(value) or not hasattr(value, "__iter__")
    return [value] if is_single else list(value)
