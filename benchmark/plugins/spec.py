"""A plug-in as the user asked for it: found by name, with its options checked, and imported only when it is used."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from eraselab.errors import BadInput, one_line, unknown
from eraselab.models.families import SD, Family
from eraselab.plugins.built_in import BUILT_IN, Kind, locations
from eraselab.plugins.importing import has_module, import_plugin
from eraselab.plugins.info import AttackInfo, Info, JudgeInfo, MethodInfo, MetricInfo
from eraselab.plugins.isolation.process import read_elsewhere
from eraselab.plugins.isolation.user_code import UserCode, pickled
from eraselab.plugins.options import (
    checked_options,
    combinations,
    parse_options,
    split_label,
    takes_training,
    with_options,
)
from eraselab.plugins.outlines import outline
from eraselab.plugins.sources import package_digest, source_digest
from eraselab.plugins.training import DEFAULTS
from eraselab.types import Judge
from eraselab.utils.files import digest

InfoT = TypeVar("InfoT", bound=Info)
Wanted = str | Callable[..., Any] | Judge  # a name with options, or the plug-in itself
FILE = re.compile(r"(?P<file>(?:(?!:\w+=).)+?\.py)(?::(?P<attribute>\w+)(?![\w=]))?(?::(?P<options>.*))?")
IN_MODULE = re.compile(r"(?P<name>(?P<module>[\w.]+):\w+)(?![\w=])(?::(?P<options>.*))?")


@dataclass(frozen=True)
class PluginSpec(Generic[InfoT]):
    """A plug-in with its options, as in `uce:guide=art`, `my.py:erase:strength=2` or `package.module:erase`."""

    kind: ClassVar[Kind]
    info_type: ClassVar[type]
    arguments: ClassVar[tuple[str, ...]] = ()  # what the harness passes first

    label: str  # as the user wrote it; the row's name in every table
    name: str
    origin: Any  # `module:attribute`, `file:attribute`, or the plug-in itself
    given: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, wanted: Wanted, settings: dict[str, dict[str, Any]] | None = None) -> Self:
        """Options written in `wanted` override the suite's `settings`."""
        if not isinstance(wanted, str | Path):
            if not (callable(wanted) or hasattr(wanted, "score")):
                raise BadInput(f"a {cls.kind} is a name, a function or a class, not {type(wanted).__name__}")
            label = _label_of(wanted)
            return cls(f"{label}()" if label in BUILT_IN[cls.kind] else label, f"{label}()", wanted)
        label = str(wanted).strip()
        name, _, options = label.partition(":")
        known = BUILT_IN[cls.kind] if name in BUILT_IN[cls.kind] else locations(cls.kind)  # which takes a while
        if name in known:
            origin = known[name]
        elif match := FILE.fullmatch(label):
            if not (path := Path(match["file"]).expanduser()).is_file():
                raise BadInput(f"the {cls.kind} file {path} does not exist")
            attribute, options = match["attribute"] or "erase", match["options"] or ""
            name, origin = f"{match['file']}:{attribute}", f"{path.resolve()}:{attribute}"
        elif (match := IN_MODULE.fullmatch(label)) and has_module(match["module"]):
            name = origin = match["name"]
            options = match["options"] or ""
        else:
            raise unknown(cls.kind, name, known)
        settings = settings or {}
        return cls(label, name, origin, settings.get(name, {}) | settings.get(label, {}) | parse_options(options))

    @classmethod
    def rows(cls, wanted: Any, settings: dict[str, dict[str, Any]] | None = None) -> list[Self]:
        """As `parse`, for what may stand for several rows."""
        return [cls.parse(wanted, settings)]

    @property
    def is_built_in(self) -> bool:
        return self.name in BUILT_IN[self.kind]

    @property
    def modules(self) -> list[str]:
        """Ours that hold its code."""
        return [self.origin.partition(":")[0]] if self.is_built_in else []

    @cached_property
    def plugin(self) -> Any:
        """The function or class itself."""
        try:
            return import_plugin(self.origin, self.kind == "method") if isinstance(self.origin, str) else self.origin
        except (Exception, SystemExit) as error:
            raise BadInput(f"cannot load the {self.kind} {self.name}: {one_line(error)}") from error

    @property
    def outline(self) -> Any:
        """What has its signature and description. A built-in one is not imported for it."""
        return outline(self.origin) if self.is_built_in else self.plugin

    @property
    def info(self) -> InfoT:
        described = self.outline.func if isinstance(self.outline, partial) else self.outline
        info: InfoT = getattr(described, "eraselab_info", None) or self.info_type()
        if not isinstance(info, self.info_type):
            raise BadInput(f"{self.name} is described by {type(info).__name__}, so it is no {self.kind}")
        return info

    @property
    def summary(self) -> str:
        """The first paragraph of its docstring."""
        return " ".join((inspect.getdoc(self.outline) or "").split("\n\n")[0].split())

    @cached_property
    def options(self) -> dict[str, Any]:
        """All of them: checked, and with defaults filled in."""
        return self._checked(self.given)

    @cached_property
    def source_digest(self) -> str:
        return source_digest(self.plugin)

    @cached_property
    def whereabouts(self) -> list[str]:
        """What tells it from others in the same files: its attribute, and an installed package's code."""
        if not isinstance(self.origin, str):
            return []
        module, _, attribute = self.origin.rpartition(":")
        return [attribute] if module.endswith(".py") else [self.origin, package_digest(module)]

    def _checked(self, given: dict[str, Any]) -> dict[str, Any]:
        if not callable(self.outline):
            raise BadInput(f"a {self.kind} is a name, a function or a class, not {type(self.outline).__name__}")
        if self.arguments and not inspect.isclass(self.outline):
            try:
                inspect.signature(self.outline).bind_partial(*self.arguments)
            except TypeError as error:
                raise BadInput(f"{self.name} must take ({', '.join(self.arguments)}) as its first arguments") from error
        return checked_options(self.outline, given, self.name, len(self.arguments))

    def check_settings(self, table: dict[str, Any], owner: str) -> None:
        """Check a suite's table for it, to which the command line may yet add."""
        checked_options(self.outline, table, owner, whole=False)

    def __getstate__(self) -> dict[str, Any]:
        """Another process imports it anew."""
        return {name: value for name, value in vars(self).items() if name not in ("plugin", "options")}


@dataclass(frozen=True)
class MethodSpec(PluginSpec[MethodInfo]):
    """A method. A user's is imported only in processes of its own, since importing it may change anything."""

    kind, info_type, arguments = "method", MethodInfo, ("pipe", "concepts")

    training: dict[str, Any] = field(default_factory=dict)  # the suite's `[training]` table
    in_turn: bool = False  # whether it erases a target's concepts one after another
    seed: int = 0  # of the method, and of the searches and trainings that attack its model
    written: str = ""  # the method and its options, which is not its label if it has been given a name

    @classmethod
    def parse(cls, wanted: Wanted, settings: dict[str, dict[str, Any]] | None = None) -> Self:
        """Every method has the options `in_turn` and `name`, which are the harness's to act on."""

        def shared(*, in_turn: bool = False) -> None: ...

        if isinstance(wanted, str) and settings:  # a name does not take the suite's table away from a method
            label, (method_name, text) = wanted.strip(), split_label(wanted)
            unnamed = with_options(method_name, {key: x for key, x in parse_options(text).items() if key != "name"})
            settings = settings | {label: settings.get(unnamed, {}) | settings.get(label, {})}
        spec = super().parse(wanted, settings)
        own = {name: value for name, value in spec.given.items() if name not in ("in_turn", "name")}
        in_turn = checked_options(shared, {"in_turn": spec.given.get("in_turn", False)}, spec.name)["in_turn"]
        method = replace(spec, given=own, in_turn=in_turn, written=spec.label)
        return method.named(spec.given["name"]) if "name" in spec.given else method

    @classmethod
    def rows(cls, wanted: Any, settings: dict[str, dict[str, Any]] | None = None) -> list[Self]:
        """One for each combination of options such as `lr=1e-4|1e-3`. A dictionary names its methods."""
        if isinstance(wanted, Mapping):
            return [row for name, method in wanted.items() for row in cls._grid(method, settings, name)]
        return cls._grid(wanted, settings)

    @classmethod
    def _grid(cls, wanted: Wanted, settings: dict[str, dict[str, Any]] | None, name: str | None = None) -> list[Self]:
        method, text = split_label(wanted) if isinstance(wanted, str) else ("", "")
        options, rows = parse_options(text), []
        for chosen in combinations(options, [option for option in options if option != "name"]):
            row = cls.parse(with_options(method, options | chosen) if chosen else wanted, settings)
            row = row if name is None else row.named(name)
            # Under one name, the values that vary tell the rows apart.
            rows.append(replace(row, label=with_options(row.label, chosen)) if row.label != row.written else row)
        return rows

    def named(self, name: object) -> Self:
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise BadInput(f"a method's name is a line of text, not {name!r}")
        taken = split_label(name)[0]
        if taken != self.name and (taken in BUILT_IN["method"] or self.name == "none"):
            raise BadInput(f"{self.name} cannot be called {name}: built-in names keep their meaning")
        return replace(self, label=name.strip())

    @cached_property
    def code(self) -> UserCode:
        """A user's method, as it was when it was first asked for."""
        code = pickled(replace(self, seed=0), self.name)  # a function's digest must be the same under every seed
        if isinstance(self.origin, str):
            code.options, code.info, code.files = read_elsewhere(code, self.name)
            code.digest = digest(sorted(code.file_digests().values()), self.whereabouts, code.options)
        else:
            code.options, code.info = self.read_here()
        return code

    def __getstate__(self) -> dict[str, Any]:
        """Once a function is packed in `code`, a worker has no use for it, and may be unable to import it."""
        is_packed = "code" in vars(self) and not isinstance(self.origin, str)
        return super().__getstate__() | ({"origin": None} if is_packed else {})

    def read_here(self) -> tuple[dict[str, Any], MethodInfo]:
        """Its options and description, by importing it into this process."""
        options = self._checked((self.training if takes_training(self.outline) else {}) | self.given)
        info = super().info
        return options, info if self.is_built_in else MethodInfo(**{f: getattr(info, f) for f in USERS_FIELDS})

    @cached_property
    def options(self) -> dict[str, Any]:
        return self.read_here()[0] if self.is_built_in else self.code.options

    @property
    def info(self) -> MethodInfo:
        return super().info if self.is_built_in else self.code.info

    @property
    def trains(self) -> bool:
        """Whether the suite's `[training]` table may reach it."""
        return not self.is_built_in or takes_training(self.outline)

    @property
    def takes_seeds(self) -> bool:
        """The unedited model and a folder of images have one record, whatever the run's seeds."""
        return not self.is_built_in or self.info.role not in ("unedited", "reads images")

    @property
    def all_options(self) -> dict[str, Any]:
        """With the training options that were left at their defaults."""
        return {**DEFAULTS, **self.info.training, **self.options} if self.trains else self.options

    @property
    def is_cached(self) -> bool:
        """Whether its result follows from its code and options alone. A user's code may read anything."""
        return "path" not in self.given if self.is_built_in else self.info.cache

    def is_port_to(self, family: Family) -> bool:
        """Whether it is a published method that we, and not its authors, have carried over to that family."""
        return self.is_built_in and bool(self.info.paper) and family.title not in (SD.title, *self.info.released_for)

    def check_settings(self, table: dict[str, Any], owner: str) -> None:
        super().check_settings(self.parse(self.name, {self.name: table}).given, owner)

    def source(self) -> str:
        """Where its code is, with a digest of the user's files."""
        if self.is_built_in:
            return str(self.origin)
        files = self.code.file_digests()
        return f"{self.name} {digest(sorted(files.values()))[:16]}" if files else self.name


class AttackSpec(PluginSpec[AttackInfo]):
    """An attack. Its arguments tell what it starts from."""

    kind, info_type, arguments = "attack", AttackInfo, ("engine", "cases")

    @cached_property
    def is_editor(self) -> bool:
        """Whether it starts from a picture."""
        return self.takes("sources")

    @cached_property
    def is_search(self) -> bool:
        """Whether it tries again until a judge finds the concept."""
        return self.takes("attacker") and not (self.info.measures or self.changes_weights)

    @cached_property
    def changes_weights(self) -> bool:
        """Whether it is applied as a method is, on top of the erased model."""
        return self.takes("pipe")

    @classmethod
    def rows(cls, wanted: Any, settings: dict[str, dict[str, Any]] | None = None) -> list[Self]:
        """One for each value that it sweeps, labelled with the values that set it apart."""
        attack = cls.parse(wanted, settings)
        given = {**attack.info.sweep, **attack.given}
        name, written = split_label(attack.label)
        return [
            replace(
                attack,
                label=with_options(name, parse_options(written) | chosen) if chosen else attack.label,
                given=given | chosen,
            )
            for chosen in combinations(given, attack.info.sweep)
        ]

    def check_settings(self, table: dict[str, Any], owner: str) -> None:
        for chosen in combinations(table, self.info.sweep):
            super().check_settings(table | chosen, owner)

    @cached_property
    def identity(self) -> str:
        """What protocols know it by: an installed one by its name, and any other by its source."""
        if self.is_built_in or self.name in locations(self.kind):
            return self.name
        return f"code {self.source_digest[:12]}"

    def takes(self, argument: str) -> bool:
        if inspect.isclass(self.outline) or not callable(self.outline):
            raise BadInput(f"the attack {self.name} must be a function")
        return argument in inspect.signature(self.outline).parameters


class JudgeSpec(PluginSpec[JudgeInfo]):
    """A judge: a class that is built with the device and its options, or one that the user has built."""

    kind, info_type = "judge", JudgeInfo

    @cached_property
    def options(self) -> dict[str, Any]:
        return {} if self._is_built else self._checked(self.given)

    @property
    def needs_reference(self) -> bool:
        return bool(getattr(self.outline, "needs_reference", False))

    @property
    def is_cached(self) -> bool:
        """One that the user built may hold anything, which no key could know."""
        return self.is_built_in or (self.info.cache and not self._is_built)

    @property
    def chosen(self) -> dict[str, Any]:
        """The options that the user set, in its name or with a partial."""
        return (self.origin.keywords if isinstance(self.origin, partial) else {}) | self.given

    @property
    def _is_built(self) -> bool:
        return hasattr(self.outline, "score") and not inspect.isclass(self.outline)

    def build(self, device: str) -> Any:
        """The judge, with its weights loaded."""
        try:
            judge = self.plugin if self._is_built else self.plugin(device, **self.options)
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"cannot load the judge {self.name}: {one_line(error)}") from error
        if missing := [name for name in ("identity", "score") if not hasattr(judge, name)]:
            raise BadInput(f"the judge {self.name} lacks {' and '.join(missing)}")
        if not hasattr(judge, "needs_reference"):
            judge.needs_reference = False
        return judge


class MetricSpec(PluginSpec[MetricInfo]):
    """A user's metric."""

    kind, info_type, arguments = "metric", MetricInfo, ("scores",)

    @property
    def column(self) -> str:
        """Its name in tables: the function's, with any options."""
        name = self.name.rpartition(":")[2] if isinstance(self.origin, str) else self.label
        return (
            f"{name}({', '.join(f'{option}={value}' for option, value in self.given.items())})" if self.given else name
        )


SPECS: dict[Kind, type[PluginSpec[Any]]] = {spec.kind: spec for spec in (MethodSpec, AttackSpec, JudgeSpec, MetricSpec)}
USERS_FIELDS = ("paper", "cache", "needs", "training", "keep_option", "space")  # the rest would run their code here
UNEDITED_METHOD, PLAIN_ATTACK = MethodSpec.parse("none"), AttackSpec.parse("prompt")


def built_in(kind: Kind) -> list[Any]:
    """A spec for each of ours."""
    return [SPECS[kind].parse(name) for name in BUILT_IN[kind]]


def _label_of(plugin: Any) -> str:
    """`erase`, or for a partial `erase(strength=2)`."""
    if not isinstance(plugin, partial):
        return str(getattr(plugin, "__name__", type(plugin).__name__))
    shown = (f"{name}={value!r}" for name, value in plugin.keywords.items() if " at 0x" not in repr(value))
    return f"{_label_of(plugin.func)}({', '.join(shown)})"
