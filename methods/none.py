"""The unedited model."""

from eraselab.engine.load import Pipeline


def erase(pipe: Pipeline, concepts: list[str]) -> Pipeline:
    """The unedited model, which is in every run. Changes nothing."""
    return pipe
