"""Reads a suite: its file, those that it extends, and what of them holds on the model that is named."""

import json
import operator
import tomllib
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from eraselab import prompts
from eraselab.errors import BadInput, unknown
from eraselab.models.families import FLOW_SAMPLERS, SD, Family, family_of
from eraselab.models.files import BUNDLED
from eraselab.models.size import PAPERS_MODEL, sandbox_of
from eraselab.suites.schema import Suite
from eraselab.utils.files import slug

BUILT_IN = Path(prompts.__file__).parent
PUBLIC_LISTS = BUILT_IN / "public-lists.toml"  # every suite has these
SuiteLike = str | Path | Mapping[str, Any]  # a built-in suite's name, a TOML file, or what such a file would hold
Layer = tuple[Path, dict[str, Any]]  # a suite file and its own table
# The keys that are tuned to a model, where the others say what the task is.
TUNED = {"sampler", "neighbourhood", "judges", "method", "training", "space", "attack", "judge"}
FAMILIES = Path(__file__).with_name("families.toml")
PATHS = {"model", "path", "file", "folder", "real_images", "classes", "weights", "edit_texts", "styles", "objects"}
REAL_JUDGES = ["clip:zero_shot=concepts", "lpips"]


def suite_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml") if path != PUBLIC_LISTS)


def load_suite(suite: SuiteLike, model: str | None = None, revision: str | None = None) -> Suite:
    """On its own model or another."""
    if isinstance(suite, Mapping):
        path = Path(f"{slug(str(suite.get('name', 'suite')))}.toml")
        layers = _layers(path, json.loads(json.dumps(dict(suite), default=str)), ())
    else:
        path = locate_suite(str(suite), Path())
        layers = _read(path, ())
    name = slug(str(given)) if (given := layers[-1][1].get("name")) else path.stem
    chosen = {"model": model, "revision": revision} if model else {"revision": revision} if revision else {}
    table, remark = _for_model(layers, chosen)
    try:
        table = merged_tables(tomllib.loads(PUBLIC_LISTS.read_text(encoding="utf-8")), table)
        loaded = Suite.model_validate({**table, "name": name})
        loaded._is_built_in, loaded._remark = path.parent == BUILT_IN, remark
        loaded._users_tables = [own for file, own in layers if file.parent != BUILT_IN]
        loaded._family = family = family_of(loaded.model, loaded.revision)
        loaded._sandbox = sandbox_of(loaded.model, loaded.revision)
        if family and "flow" in family.offers and loaded.sampler.name not in FLOW_SAMPLERS:
            remedy = " or ".join(f'"{name}"' for name in FLOW_SAMPLERS)
            raise BadInput(
                f"{path}: {family.title} is a flow model, so its sampler is {remedy}, not {loaded.sampler.name}"
            )
        return loaded
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{part}: " for part in first["loc"][:3])
        raise BadInput(f"{path}: {place}{first['msg'].removeprefix('Value error, ')}") from error


def restored_suite(table: dict[str, Any]) -> Suite:
    """From the `model_dump` of one that was loaded, and so is fitted to its model already."""
    suite = Suite.model_validate(table)
    suite._family, suite._sandbox = family_of(suite.model, suite.revision), sandbox_of(suite.model, suite.revision)
    return suite


def _for_model(layers: list[Layer], chosen: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The files' tables as one, and a remark. What was tuned to a bundled model or to a family holds only there."""
    final = reduce(merged_tables, [*(table for _, table in layers), chosen])
    model = str(final.get("model", PAPERS_MODEL))
    revision = str(final.get("revision") or "") or None
    on_sandbox, family = sandbox_of(model, revision), family_of(model, revision) or SD
    theirs = {key for path, table in layers if path.parent != BUILT_IN for key in _keys(table.get("training"))}
    merged = _own_settings(on_sandbox, family, theirs)
    remarks = []
    for path, table in layers:
        made_for = str(table.get("model") or merged.get("model", PAPERS_MODEL))
        # A user's file that only extends one of ours may well be meant for the model that they now name.
        declared = "model" in table or path.parent == BUILT_IN
        for_sandbox = sandbox_of(made_for)
        if declared and for_sandbox and not on_sandbox:
            table = {key: value for key, value in table.items() if key not in TUNED} | {"judges": REAL_JUDGES}
            remarks.append("the papers' defaults and real judges take the place of the sandbox's settings")
        elif path.parent == BUILT_IN and (for_sandbox != on_sandbox if for_sandbox else family != SD):
            table = _untuned(table)
            if not any(own.get("model") == model and file.parent == BUILT_IN for file, own in layers):
                remarks.append(f"{on_sandbox or family.title}'s own sampler and method settings replace the suite's")
        elif table.get("model", merged.get("model")) == "" or (on_sandbox and on_sandbox == for_sandbox):
            pass  # made for whichever copy the user names
        elif table.keys() & {"method", "training"} and made_for != model:
            remarks.append(f"the methods' settings in {path.name} stay, although that suite is for {made_for}")
        merged = merged_tables(merged, table)
    return merged | chosen, f"on {model}, {'; '.join(dict.fromkeys(remarks))}" if remarks else ""


def _own_settings(sandbox: str, family: Family, overridden: set[str]) -> dict[str, Any]:
    """What lies beneath every suite on such a model. A family's defaults yield to a user's `[training]` options."""
    if sandbox == "sandbox-flux":
        return {
            key: value
            for key, value in _read(BUILT_IN / f"{sandbox}.toml", ())[-1][1].items()
            if key in TUNED - {"judges"}
        }
    own: dict[str, Any] = tomllib.loads(FAMILIES.read_text(encoding="utf-8")).get(family.name, {})
    for options in own.get("method", {}).values():
        for option in overridden & options.keys():
            del options[option]
    return own


def _keys(table: Any) -> list[str]:
    return list(table) if isinstance(table, dict) else []


def _untuned(table: dict[str, Any]) -> dict[str, Any]:
    """One of our suites for another kind of model. Of a method's settings, the texts stay, as they state the task."""

    def is_text(option: str, value: Any) -> bool:
        values = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
        return option != "form" and bool(values) and all(isinstance(each, str) for each in values)

    methods = {
        name: {option: value for option, value in options.items() if is_text(option, value)}
        for name, options in table.get("method", {}).items()
    }
    return {key: value for key, value in table.items() if key not in ("sampler", "training", "space")} | {
        "method": methods
    }


def locate_suite(name: str, folder: Path) -> Path:
    if name in suite_names():
        return BUILT_IN / f"{name}.toml"
    if name.lower().endswith(".toml"):
        return folder / Path(name).expanduser()
    raise unknown("suite", name, suite_names())


def _read(path: Path, children: tuple[Path, ...]) -> list[Layer]:
    if path.resolve() in children:
        raise BadInput(f"{path} extends itself")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read the suite {path}: {error}") from error
    return _layers(path, table, children)


def _layers(path: Path, table: dict[str, Any], children: tuple[Path, ...]) -> list[Layer]:
    """A file's table, after those of the suites which it `extends`."""
    table = {key: anchored(key, value, path.parent) for key, value in table.items()}
    if "model" in table:
        table.setdefault("revision", None)  # a parent's is of another model
    parent = table.pop("extends", None)
    return [
        *(_read(locate_suite(str(parent), path.parent), (*children, path.resolve())) if parent else []),
        (path, table),
    ]


def merged_tables(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    both = {key for key, value in child.items() if isinstance(value, dict) and isinstance(parent.get(key), dict)}
    # A concept's shares and a list make sense only whole, so a child's replace its parent's.
    merge = {key: operator.or_ if key in ("shares", "lists") else merged_tables for key in both}
    return parent | child | {key: merge[key](parent[key], child[key]) for key in both}


def anchored(key: str, value: Any, folder: Path) -> Any:
    """Data paths count from the suite's own folder, and a list of names may be given as a text file."""
    if isinstance(value, dict):
        return {inner: anchored(inner, item, folder) for inner, item in value.items()}
    if isinstance(value, list):
        return [anchored(key, item, folder) if isinstance(item, dict) else item for item in value]
    if key in ("concepts", "candidates") and isinstance(value, str):
        return read_names(folder / value)
    if key in PATHS and isinstance(value, str):
        return str(folder / value) if value not in ("", *BUNDLED) and (folder / value).exists() else value
    return value


def read_names(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read the list {path}: {error}") from error
    return [line.strip() for line in lines if line.strip() and not line.startswith("#")]
