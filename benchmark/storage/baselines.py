"""The committed scores of the built-in suites, which ship in the package and go by their suite's name."""

from pathlib import Path

from eraselab import results
from eraselab.errors import BadInput
from eraselab.storage.records import record_paths
from eraselab.suites.loading import suite_names

SHIPPED = Path(results.__file__).parent


def names_shipped(place: str | Path) -> bool:
    """A folder of that name comes first."""
    return str(place) in suite_names() and not Path(place).is_dir()


def scores_folder(place: str | Path) -> Path:
    """The folder that a path or a built-in suite's name stands for."""
    if not names_shipped(place):
        return Path(place).expanduser()
    if not record_paths(SHIPPED / place):
        shipped = ", ".join(name for name in suite_names() if record_paths(SHIPPED / name))
        raise BadInput(
            f"no scores of {place} ship with eraselab: run that suite, and give its --out folder; "
            f"these have scores: {shipped}"
        )
    return SHIPPED / place
