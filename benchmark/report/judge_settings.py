"""The judges' settings that a number means nothing without, read from a row's protocol."""

import re
from dataclasses import dataclass
from typing import Self

from eraselab.metrics.measure import Row


@dataclass(frozen=True)
class JudgeSettings:
    """The fields are columns of the CSV files."""

    lpips_net: str
    clip_model: str
    nudenet_threshold: float | None

    @classmethod
    def of(cls, row: Row) -> Self:
        scoring, judges = row.images.plan.scoring, row.record.protocol.get("judges") or {}
        clip = ""
        if match := re.match(r"clip (.+) (\w+), \d+ px", judges.get("clip", "")):
            clip = f"weights {match[2][:8]}" if match[1] == "folder" else match[1]  # a protocol holds no path
        return cls(scoring.get("lpips") or "", clip, scoring.get("threshold"))

    def detail(self, metric: str) -> str:
        """What must stand beside the metric's heading."""
        match metric.partition("_")[0]:
            case "lpips":
                return self.lpips_net
            case "clip" if self.clip_model:
                return f"{self.clip_model}, bare cosine"
            case "flagged" | "detections" if self.nudenet_threshold is not None:
                return f"NudeNet, threshold {self.nudenet_threshold:g}"
        return ""
