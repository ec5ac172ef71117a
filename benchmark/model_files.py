"""Where a base model's files are. Imports no torch."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from eraselab.sandbox import WEIGHTS

INDEX = "model_index.json"


def model_folder(model: str, revision: str | None = None) -> Path | None:
    """The local folder with the model's config files, if there is one without a download."""
    path = WEIGHTS / "pipeline" if model == "sandbox" else Path(model).expanduser()
    if path.exists():
        return path if (path / INDEX).is_file() else None
    try:
        index = try_to_load_from_cache(model, INDEX, revision=revision)
    except HFValidationError:
        return None
    return Path(index).parent if isinstance(index, str) else None
