"""Which code and libraries a piece of work depends on, so that only a change to those makes it stale."""

import ast
from collections.abc import Iterable
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import eraselab
from eraselab import methods
from eraselab.utils.files import digest, file_digest

ROOTS = {"eraselab.methods": Path(methods.__file__).parent, "eraselab": Path(eraselab.__file__).parent}
# By the name that is imported: the distributions whose arithmetic it brings.
LIBRARIES = {
    "torch": ["torch"], "torchvision": ["torchvision"], "diffusers": ["diffusers", "scipy"], "scipy": ["scipy"],
    "transformers": ["transformers", "tokenizers"], "open_clip": ["open-clip-torch", "timm", "torchvision"],
    "timm": ["timm"], "lpips": ["lpips"], "nudenet": ["nudenet", "onnxruntime", "opencv-python-headless"],
    "torch_fidelity": ["torch-fidelity"], "numpy": ["numpy"], "PIL": ["pillow"],
}  # fmt: skip
# These touch no number, or only through what is in the keys already: weights, cases and options.
BYSTANDERS = {
    "engine.identity", "engine.load", "errors", "judges.weights", "models.files", "models.size", "planning.workload",
    "plugins.info", "plugins.space", "plugins.spec", "runner.protocol", "storage.cache", "storage.image_cache",
    "storage.records", "suites.job", "suites.loading", "suites.schema", "utils.devices", "utils.downloads",
    "utils.progress", "utils.versions",
}  # fmt: skip


@cache
def versions() -> dict[str, str]:
    """For a record's provenance: every library that results depend on, and a digest of all our code."""
    sources = sorted({file_digest(path) for folder in ROOTS.values() for path in folder.rglob("*.py")})
    return {"eraselab": f"{eraselab.__version__}+{digest(sources)[:8]}"} | _installed(LIBRARIES)


@cache
def code_digest(*modules: str) -> str:
    """Of these modules and all that they import, without comments, docstrings and layout, and of their libraries."""
    code: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        if (name := waiting.pop()) not in code and name.removeprefix("eraselab.") not in BYSTANDERS:
            code[name], imported = _read(name)
            waiting += imported
    ours = {name: text for name, text in code.items() if text}
    return digest(ours, _installed(LIBRARIES.keys() & {name.partition(".")[0] for name in code}))[:12]


@cache
def _read(module: str) -> tuple[str, list[str]]:
    """One of our modules as a digest, and the names that it imports. Any other name has neither."""
    if not (file := _file(module)):
        return "", []
    tree, imported = ast.parse(file.read_bytes()), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return digest(ast.unparse(tree)), imported


def _file(module: str) -> Path | None:
    for package, folder in ROOTS.items():
        if module.startswith(f"{package}."):
            path = folder.joinpath(*module.removeprefix(f"{package}.").split("."))
            # By listing, since some disks would take the class `Engine` for the file `engine.py`.
            return next(
                (f for f in (path.with_suffix(".py"), path / "__init__.py") if f in f.parent.glob("*.py")), None
            )
    return None


def _installed(imports: Iterable[str]) -> dict[str, str]:
    names = sorted({name for imported in imports for name in LIBRARIES[imported]})
    return {name: version for name in names if (version := _version(name))}


@cache
def _version(name: str) -> str | None:
    return next((found.version for found in distributions(name=name)), None)
