"""What the tables show, whatever they are written in: terminal, Markdown, LaTeX or HTML."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from eraselab.metrics.catalogue import describe, in_order
from eraselab.metrics.controls import Control, controls_of
from eraselab.metrics.images import UNEDITED
from eraselab.metrics.intervals import Estimate
from eraselab.metrics.measure import CAVEATS, WITH_KEPT, Row
from eraselab.metrics.ranking import Standings, verdicts
from eraselab.metrics.resampling import ENOUGH_TARGETS
from eraselab.report.judge_settings import JudgeSettings
from eraselab.utils.names import listing

WORST_CASE = "worst case"
TIES = "= marks a tie: the paired 95% interval of the difference in score includes zero."
# The most telling first, since a narrow page shows only the first few.
HEADLINE = (
    "score", "delta", "acc_attribute", "flagged", "detections", "detections_change", "asr_before", "asr_gained", "asr",
    "ua", "ira", "cra", "acc_e", "relapse", "prior_e", "prior_gap", "prior_p", "classified_e", "classified_p", "acc_p",
    "acc_held_out", "intrusion", "ruined_e", "fid", "kid", "edit_ok", "agreement", "erb", "lpips_e", "lpips_p",
    "clip_e", "clip_p",
)  # fmt: skip
USUAL_BASIS = {"erasure": "acc_e", "retention": "acc_p"}
MOST_CONTROLS = 12  # targets in a note; controls.csv has them all


@dataclass(frozen=True)
class Column:
    """A metric as a table shows it."""

    name: str
    heading: str
    good: int
    detail: str  # what must stand beside the heading, such as the LPIPS net and size
    meaning: str

    @property
    def title(self) -> str:
        return self.heading + {1: " ↑", -1: " ↓", 0: ""}[self.good]


@dataclass(frozen=True)
class Cell:
    """One metric of one row, rounded for display."""

    number: float | None = None
    value: str = ""
    lo: str = ""
    hi: str = ""

    @property
    def interval(self) -> str:
        return f"[{self.lo}, {self.hi}]" if self.lo else ""

    @property
    def text(self) -> str:
        return f"{self.value} {self.interval}".strip()


@dataclass(frozen=True)
class Line:
    """One row of a table, as text."""

    rank: str  # or, for an unranked row, its status
    method: str
    attack: str
    cells: dict[str, Cell]
    leads: bool


@dataclass(frozen=True)
class Table:
    """The rows of one suite and attack, or of a worst case, ready for any format."""

    suite: str
    attack: str
    caption: str
    headline: list[Column]
    more: list[Column]
    lines: list[Line]
    notes: list[str]
    verdicts: list[str]
    rows: Sequence[Row]
    controls: Sequence[Control] = ()

    @property
    def title(self) -> str:
        return f"{self.suite}: {self.attack}"

    @property
    def label_headings(self) -> list[str]:
        return ["rank", "method", "under"] if self.attack.startswith(WORST_CASE) else ["rank", "method"]

    def labels(self, line: Line) -> list[str]:
        return [line.rank, line.method, line.attack][: len(self.label_headings)]


def tables(suite: Standings, mine: Collection[str]) -> list[Table]:
    """A table for each attack. With several, the worst case follows: in each threat model, and then over all."""
    found = []
    plan = next(iter(suite.attacks.values()))[0].images.plan
    targets = f"{len(plan.targets)} targets" if len(plan.targets) > 1 else f"target {next(iter(plan.targets))}"
    if len(plan.targets) < ENOUGH_TARGETS:
        targets += " (held fixed)"
    for attack, rows in suite.attacks.items():
        record, images = rows[0].record, len(rows[0].images.plan.case)
        each = "a seed" if any(row.seeds for row in rows) else "a method"
        caption = f"{record.model}, {targets}, {images:,} images {each}, protocol {record.protocol_name}"
        table, controls = _table(suite.suite, attack, caption, rows, mine), controls_of(suite, attack)
        found.append(replace(table, controls=controls, notes=table.notes + _basis_notes(rows) + _beside(controls)))
    if len(found) == 1:
        return found
    for threat, rows in suite.threats.items() if len(suite.threats) > 1 else ():
        caption = _worst_caption(suite.counted_in(threat), targets)
        found.append(_table(suite.suite, f"{WORST_CASE}, {threat}", caption, rows, mine))
    table = _table(suite.suite, WORST_CASE, _worst_caption(suite.counted, targets), suite.worst, mine)
    return [*found, replace(table, notes=table.notes + _left_out(suite))]


def _worst_caption(attacks: Sequence[str], targets: str) -> str:
    return f"each edited model's lowest score over {', '.join(attacks)}, averaged over {targets}"


def _left_out(suite: Standings) -> list[str]:
    """The attacks that do not count in the worst case, on some targets or on all."""
    notes = []
    for attack, rows in suite.attacks.items():
        if attack in suite.counts_on and (lost := sorted(rows[0].images.plan.targets.keys() - suite.counts_on[attack])):
            notes.append(f"Not counted, as it fails on {UNEDITED} too: {attack} on {listing(lost)}")
    if rest := [attack for attack in suite.attacks if attack not in suite.counts_on]:
        notes.append(f"Not counted, as not shown to work or not scored on this scale: {', '.join(rest)}")
    return notes


def _beside(controls: Sequence[Control]) -> list[str]:
    shown = [
        f"{each.target} {each.never_knew.value:.0f} ({each.unedited.value:.0f})"
        for each in controls[:MOST_CONTROLS]
        if each.never_knew and each.unedited
    ]
    more = ", and more in controls.csv" if len(controls) > MOST_CONTROLS else ""
    return [f"% found in the model that never knew (and in {UNEDITED}): {', '.join(shown)}{more}"] if shown else []


def rank_text(row: Row) -> str:
    """The rank, with = for a tie, or else why there is none."""
    if row.rank:
        return f"{row.rank}{'=' if row.tied else ''}"
    return row.status if row.status != "ok" else "control" if row.is_control else "-"


def _table(suite: str, attack: str, caption: str, rows: Sequence[Row], mine: Collection[str]) -> Table:
    measured = {name for row in rows for name in row.metrics}
    # These two take a place in front only where there is something to see.
    happened = {name for row in rows for name, estimate in row.metrics.items() if estimate.value}
    quiet = {"ruined_e"} if rows[0].record.ranks_by == "intrusion" else {"ruined_e", "intrusion"}
    headline = _headline(measured - (quiet - happened), attack)
    settings = JudgeSettings.of(rows[0])
    own = {name: row.images.plan.describe(name) for row in rows for name in row.images.plan.own if name in measured}
    headline += sorted(own)
    infos = {name: describe(name, own) for name in headline + in_order(measured - set(headline))}
    columns = [
        Column(name, x.heading, x.sign, "" if name in own else settings.detail(name), x.meaning)
        for name, x in infos.items()
    ]
    lines = [
        Line(
            rank_text(row),
            row.record.method,
            ", ".join(row.under),
            {name: cell(row.metrics.get(name), info.digits) for name, info in infos.items()},
            row.rank == 1,
        )
        for row in rows
    ]
    first, more = columns[: len(headline)], columns[len(headline) :]
    return Table(suite, attack, caption, first, more, lines, _notes(rows), verdicts(rows, mine), rows)


def _headline(measured: set[str], attack: str) -> list[str]:
    names = [name for name in HEADLINE if name in measured]
    if {"asr", "flagged"} & measured:  # they would repeat it
        names = [name for name in names if name != "acc_e"]
    if "ua" in measured:  # likewise
        names = [name for name in names if name not in ("acc_e", "acc_p")]
    if attack.startswith(WORST_CASE):
        return names + [side for side in ("erasure", "retention") if side in measured]
    if "asr" in measured and "acc_p" not in measured and "retention" in measured:
        return [*names, "retention"]
    return names


def cell(estimate: Estimate | None, digits: int) -> Cell:
    if estimate is None:
        return Cell()
    texts = ("" if math.isnan(x) else f"{round(x, 8):z.{digits}f}" for x in (estimate.value, estimate.lo, estimate.hi))
    return Cell(round(estimate.value, 8), *texts)


def _notes(rows: Sequence[Row]) -> list[str]:
    methods: dict[str, list[str]] = {}
    for row in rows:
        for remark in row.notes:
            methods.setdefault(remark, []).append(row.record.method)
    return [_note(remark, names, len(rows)) for remark, names in methods.items()]


def _note(remark: str, methods: Sequence[str], everyone: int) -> str:
    if len(methods) == everyone:
        return remark[:1].upper() + remark[1:]
    return f"{listing(sorted(methods)) if remark in CAVEATS else ', '.join(methods)}: {remark}"


def _basis_notes(rows: Sequence[Row]) -> list[str]:
    """Where the score rests on other metrics than the usual ones, and for which methods."""
    scored = [row for row in rows if "score" in row.metrics]
    methods: dict[tuple[str, str], list[str]] = {}
    for row in scored:
        for side, metric in row.basis.items():
            methods.setdefault((side, metric.replace(WITH_KEPT, "")), []).append(row.record.method)
    return [
        _note(f"the score takes {side} from {metric}", names, len(scored))
        for (side, metric), names in sorted(methods.items())
        if metric != USUAL_BASIS[side]
    ]
