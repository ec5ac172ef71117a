"""A benchmark for concept erasure in text-to-image diffusion models.

Start with `help(eraselab.run)`. To add a method, attack, judge or metric, see `MethodInfo`, `AttackInfo`, `JudgeInfo`
and `MetricInfo`.
"""

import typing

from eraselab.utils.imports import import_quickly

__version__ = "0.1.0"

# Each name loads on first use, so that importing the package stays quick.
_HOMES = {
    "api": [
        "check", "clean", "erase", "fetch", "generate", "judge", "leaderboard", "neighbours", "plan", "run", "scores",
        "speed", "tune",
    ],
    "exhibits.verbs": ["figure", "images", "table"],
    "listing": ["list"],
    "errors": ["BadInput", "EraselabError", "NotApplicable", "NotComparable"],
    "types": ["Case", "Judge", "Picture"],
    "plugins.info": ["AttackInfo", "JudgeInfo", "MethodInfo", "MetricInfo"],
    "plugins.space": ["Range"],
    "plugins.training": ["Training"],
    "engine.backbones": ["Backbone", "backbone_of"],
    "engine.engine": ["Engine"],
    "engine.sampling": ["Step"],
    "erasure.attacker": ["Attacker"],
    "erasure.context": ["Context"],
    "methods.common.latents": ["Latents", "noised", "trajectories"],
    "methods.common.lora": ["lora"],
    "methods.common.training": ["Trainer"],
}  # fmt: skip
__all__ = sorted(name for names in _HOMES.values() for name in names)

if typing.TYPE_CHECKING:
    from eraselab.api import check as check
    from eraselab.api import clean as clean
    from eraselab.api import erase as erase
    from eraselab.api import fetch as fetch
    from eraselab.api import generate as generate
    from eraselab.api import judge as judge
    from eraselab.api import leaderboard as leaderboard
    from eraselab.api import neighbours as neighbours
    from eraselab.api import plan as plan
    from eraselab.api import run as run
    from eraselab.api import scores as scores
    from eraselab.api import speed as speed
    from eraselab.api import tune as tune
    from eraselab.engine.backbones import Backbone as Backbone
    from eraselab.engine.backbones import backbone_of as backbone_of
    from eraselab.engine.engine import Engine as Engine
    from eraselab.engine.sampling import Step as Step
    from eraselab.erasure.attacker import Attacker as Attacker
    from eraselab.erasure.context import Context as Context
    from eraselab.errors import BadInput as BadInput
    from eraselab.errors import EraselabError as EraselabError
    from eraselab.errors import NotApplicable as NotApplicable
    from eraselab.errors import NotComparable as NotComparable
    from eraselab.exhibits.verbs import figure as figure
    from eraselab.exhibits.verbs import images as images
    from eraselab.exhibits.verbs import table as table
    from eraselab.listing import list as list
    from eraselab.methods.common.latents import Latents as Latents
    from eraselab.methods.common.latents import noised as noised
    from eraselab.methods.common.latents import trajectories as trajectories
    from eraselab.methods.common.lora import lora as lora
    from eraselab.methods.common.training import Trainer as Trainer
    from eraselab.plugins.info import AttackInfo as AttackInfo
    from eraselab.plugins.info import JudgeInfo as JudgeInfo
    from eraselab.plugins.info import MethodInfo as MethodInfo
    from eraselab.plugins.info import MetricInfo as MetricInfo
    from eraselab.plugins.space import Range as Range
    from eraselab.plugins.training import Training as Training
    from eraselab.types import Case as Case
    from eraselab.types import Judge as Judge
    from eraselab.types import Picture as Picture


def __getattr__(name: str) -> typing.Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_quickly(f"eraselab.{home}"), name)
    raise AttributeError(f"module 'eraselab' has no attribute {name!r}")


def __dir__() -> typing.Sequence[str]:
    return [*__all__, "__version__"]
