"""Safe Latent Diffusion (Schramowski et al., CVPR 2023). With e_s the prediction for the unwanted concept:

mu = min(1, scale |e_p - e_s|) where e_p - e_s < threshold, and else 0
G  = mu (e_s - e_u) + momentum v,      v <- beta v + (1 - beta) G
e  = e_u + guidance (e_p - G - e_u)    after the warm-up
"""

from pydantic import NonNegativeInt
from torch import Tensor

from eraselab.engine.load import Pipeline
from eraselab.engine.sampling import Step
from eraselab.erasure.context import Context
from eraselab.plugins.info import MethodInfo
from eraselab.plugins.space import Range


@MethodInfo(
    paper="https://arxiv.org/abs/2211.05105",
    needs=["guidance"],
    only_weights=False,
    space={
        "warmup": Range(0, 15),
        "scale": Range(200.0, 5000.0, log=True),
        "threshold": Range(0.005, 1.0, log=True),
        "momentum": Range(0.0, 1.0),
        "beta": Range(0.4, 0.8),
    },
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    warmup: NonNegativeInt = 10,
    scale: float = 1000.0,
    threshold: float = 0.01,
    momentum: float = 0.3,
    beta: float = 0.4,
) -> Pipeline:
    """SLD (Schramowski et al., CVPR 2023). Changes sampling only, with a third guidance term."""

    def steer(step: Step, e_u: Tensor, e_p: Tensor) -> tuple[Tensor, Tensor]:
        (e_s,) = step.predict(", ".join(concepts))
        mu = (scale * (e_p - e_s).abs()).clamp(max=1) * (e_p - e_s < threshold)
        v = step.memory.get("v", 0)
        safety = mu * (e_s - e_u) + momentum * v
        step.memory["v"] = beta * v + (1 - beta) * safety
        return e_u, e_p - safety if step.index >= warmup else e_p

    ctx.steer = steer
    return pipe
