"""The verbs, as Python functions. Each checks its input before it imports torch or loads a model."""

from eraselab.api.results import check, clean, leaderboard, scores
from eraselab.api.running import fetch, plan, run, speed, tune
from eraselab.api.tools import erase, generate, judge, neighbours

__all__ = [
    "check", "clean", "erase", "fetch", "generate", "judge", "leaderboard", "neighbours", "plan",
    "run", "scores", "speed", "tune",
]  # fmt: skip
