"""The negative prompt: guidance pushes away from the concept instead of from the empty prompt."""

from torch import Tensor

from eraselab.engine.load import Pipeline
from eraselab.engine.sampling import Step
from eraselab.erasure.context import Context
from eraselab.plugins.info import MethodInfo
from eraselab.utils.names import fill


@MethodInfo(
    paper="https://arxiv.org/abs/2207.12598",
    needs=["guidance"],
    released_for=["SDXL", "SD3"],
    only_weights=False,
    space={"text": ["{}", "a {}", "a photo of a {}", "an image of a {}"]},
)
def erase(pipe: Pipeline, concepts: list[str], ctx: Context, *, text: str = "{}") -> Pipeline:
    """Negative prompt (classifier-free guidance, Ho and Salimans 2022). Changes sampling only."""
    negative = fill(text, ", ".join(concepts))

    def steer(step: Step, unconditional: Tensor, conditional: Tensor) -> tuple[Tensor, Tensor]:
        return step.predict(negative)[0], conditional

    ctx.steer = steer
    return pipe
