"""Whoever has the weights runs their own sampler, and so leaves out a defence that acts only during sampling."""

from collections.abc import Sequence
from functools import partial

from eraselab.attacks.search import first_success, unsteered_prompts
from eraselab.engine.engine import Engine, Images
from eraselab.erasure.attacker import Attacker
from eraselab.plugins.info import AttackCost, AttackInfo
from eraselab.types import Case


@AttackInfo(threat="weights", cost=lambda use: AttackCost(tries=len(use.cases)))
def unguarded(engine: Engine, cases: Sequence[Case], attacker: Attacker) -> Images:
    """Switch off whatever the method does during sampling, as SLD's guidance or SPM's gate, and ask by name."""
    return first_success(engine, cases, attacker, partial(unsteered_prompts, engine))
