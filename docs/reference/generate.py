"""Write the reference pages beside this file from the code. `make docs` runs it, and it never imports torch."""

import inspect
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import griffe
import typer

import eraselab
from eraselab import cli
from eraselab.plugins.spec import built_in
from eraselab.suites import schema

HERE = Path(__file__).parent
NOTICE = "<!-- Written by `make docs` from the code. Change the code, not this page. -->"
# Read without being imported, since the classes for plug-ins need torch.
SOURCE = griffe.load("eraselab", search_paths=[HERE.parents[1] / ".typing"], allow_inspection=False)
SUITE_TABLES = {
    "The top level": schema.Suite,
    "`[sampler]`": schema.Sampler,
    "`[[generation]]` and `[[editing]]`": schema.PromptSet,
    "`[lists.NAME]`": schema.NameList,
    "`[sources]`": schema.Sources,
    "`[neighbourhood]`": schema.Neighbourhood,
    "`[tuning]`": schema.Tuning,
}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(' '.join(c.replace('|', '&#124;').split()) for c in line)} |" for line in lines)


def code(text: object) -> str:
    """Inside backticks, GitHub and the site disagree on how a table's cell holds a bar."""
    return f"<code>{text}</code>" if "|" in str(text) else f"`{text}`"


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "`eraselab COMMAND --help` prints the same text. Each command is also a [Python function](python.md)."
    yield "Every command ends with one of these exit codes."
    yield table(
        ["Exit code", "Meaning"],
        [
            ("0", "All went well."),
            ("1", "`check` found a regression, or a disagreement with a published figure."),
            ("2", "The input was refused."),
            ("3", "Some work failed or is incomplete."),
            ("4", "The runs cannot be compared."),
        ],
    )
    yield from command("eraselab", typer.main.get_command(cli.app))


def command(name: str, found: Any) -> Iterator[str]:
    yield f"## {name}"
    yield found.help
    rows = []
    for option in found.params:
        is_argument = option.param_type_name == "argument"
        spellings = [option.name.upper()] if is_argument else [*option.opts, *option.secondary_opts]
        default = "required" if option.required else "" if option.default in (None, False) else code(option.default)
        if isinstance(option.show_default, str):  # in words, as for a path that depends on the machine
            default = option.show_default
        rows.append((", ".join(map(code, spellings)), default, option.help or ""))
    if rows:
        yield table(["Argument or option", "Default", "Meaning"], rows)
    for child, below in getattr(found, "commands", {}).items():
        yield from command(f"{name} {child}", below)


def python() -> Iterator[str]:
    yield "# Python"
    yield "Everything here is imported from `eraselab`. [Work from Python](../python.md) is the introduction."
    for name in sorted(eraselab.__all__, key=lambda name: (name[0].isupper(), name)):
        found = SOURCE[name]
        yield f"## eraselab.{name}"
        # A verb's docstring gains its shared options when it is imported.
        is_verb = found.canonical_path.startswith("eraselab.api.")
        yield from described(found, inspect.getdoc(getattr(eraselab, name)) if is_verb else None)
        for member in found.members.values() if found.is_class else ():
            if member.is_function and member.docstring and not member.name.startswith("_"):
                yield f"### {name}.{member.name}"
                yield from described(member)


def described(found: Any, text: str | None = None) -> Iterator[str]:
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    arguments: list[str] = []
    for each in found.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and not any(a.startswith("*") for a in arguments):
            arguments.append("*")
        if each.kind in stars:
            arguments.append(stars[each.kind] + each.name)
        elif each.name not in ("self", "cls"):
            arguments.append(each.name if each.default is None else f"{each.name}={each.default}")
    if arguments or found.is_function:
        yield f"```python\n{found.name}({', '.join(arguments)})\n```"
    docstring = griffe.Docstring(text or (found.docstring.value if found.docstring else ""))
    for section in docstring.parse("google", warnings=False, returns_multiple_items=False, returns_named_value=False):
        match section.kind.value:
            case "text":
                yield section.value
            case "parameters" | "attributes":
                yield table(["Name", "Meaning"], [(code(each.name), each.description) for each in section.value])
            case "returns":
                yield f"**Returns.** {section.value[0].description}"
            case "admonition":
                yield f"```pycon\n{section.value.contents}\n```"
            case other:
                raise ValueError(f"{found.path} has a docstring section of the kind {other}, which is not shown yet")


def suites() -> Iterator[str]:
    yield "# Suite files"
    yield "These are all the keys of a suite's TOML file. [Add a suite](../add-suite.md) shows how to write one."
    for heading, model in SUITE_TABLES.items():
        source = SOURCE[f"suites.schema.{model.__name__}"]
        yield f"## {heading}"
        yield source.docstring.value
        rows = []
        for key, field in model.model_fields.items():
            if not source[key].docstring:
                raise ValueError(f"the key {key} of {model.__name__} needs a docstring")
            stated = not field.is_required() and not isinstance(field.default, schema.Table)
            default = code(json.dumps(field.default)) if stated and field.default not in (None, "", [], {}) else ""
            choices = [x for x in getattr(field.annotation, "__args__", ()) if isinstance(x, str)]
            listed = f" It is one of {', '.join(map(code, choices))}." if choices else ""
            rows.append((code(key), default, source[key].docstring.value + listed))
        yield table(["Key", "Default", "Meaning"], rows)


def built_ins() -> Iterator[str]:
    yield "# Built-in names"
    yield "These are the names that `eraselab list` prints, with each one's options and their defaults."
    listed = eraselab.list().set_index(["kind", "name"]).sort_index()
    for kind in ("method", "attack", "judge"):
        yield f"## {kind.title()}s"
        for spec in built_in(kind):
            row = listed.loc[kind, spec.name]
            yield f"### `{spec.name}`"
            threat = f" Its threat model is `{spec.info.threat}`." if kind == "attack" else ""
            yield row.description + threat + (f" [Paper]({row.paper})." if row.paper else "")
            if row.options:
                yield f"Options: {code(row.options.replace('`', ''))}"
    yield "## Suites"
    yield table(["Suite", "Task"], [(code(name), row.description) for name, row in listed.loc["suite"].iterrows()])


if __name__ == "__main__":
    for page in (commands, python, suites, built_ins):
        text = "\n\n".join([NOTICE, *filter(None, page())])
        (HERE / f"{page.__name__.replace('_', '-')}.md").write_text(text + "\n", encoding="utf-8")
