"""A table of chosen methods, attacks and metrics, with the best and the tied values of each column marked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from eraselab.errors import BadInput, unknown
from eraselab.exhibits.choosing import WORST, Ranking, display_names, methods_named, ranking
from eraselab.metrics.catalogue import METRICS, in_order
from eraselab.metrics.images import UNEDITED
from eraselab.metrics.intervals import NO_SPREAD, Estimate, difference
from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import Standings
from eraselab.report.judge_settings import JudgeSettings
from eraselab.report.tables import Cell, Column, cell
from eraselab.utils.names import listing

Mark = Literal["best", "tied", ""]
# Under one attack, when no column is named.
USUAL = ("score", "delta", "flagged", "acc_e", "acc_p", "intrusion", "fid", "lpips_e", "lpips_p", "clip_e", "clip_p")
SIDES = ("score", "erasure", "retention")


@dataclass(frozen=True)
class Entry:
    """One method's value in one column."""

    cell: Cell
    mark: Mark
    missing: str  # the row's status, if that is why there is no value


@dataclass(frozen=True)
class Series:
    """One metric under one attack: a column of the table."""

    attack: str
    group: str  # the heading that it shares with the attack's other columns
    column: Column
    entries: dict[str, Entry]  # by method


@dataclass(frozen=True)
class Comparison:
    """The table, ready for any format."""

    suite: str
    caption: str
    methods: dict[str, str]  # with the names to show
    series: list[Series]
    notes: dict[str, list[str]]  # each with the methods that it is about


def comparison(
    suite: Standings,
    attacks: Sequence[str],
    columns: Sequence[str],
    methods: Sequence[str],
    names: Mapping[str, str] | Sequence[str],
) -> Comparison:
    attacks = attacks or [*suite.attacks, *([WORST] if len(suite.attacks) > 1 else [])]
    rankings = list({each.name: each for each in (ranking(suite, name) for name in attacks)}.values())
    everyone = list(dict.fromkeys([UNEDITED, *rankings[-1].rows, *(row.record.method for row in suite.worst)]))
    shown = methods_named(methods, everyone) or [m for m in everyone if any(m in each.rows for each in rankings)]
    metrics = _metrics(rankings, columns)
    known = {*everyone, *suite.attacks, WORST, *suite.threats, *(name for own in metrics for name in own)}
    called = display_names(names, known)
    series = [_series(each, name, shown, called) for each, own in zip(rankings, metrics, strict=True) for name in own]
    caption = _caption(suite, rankings, series)
    notes = _seeds(suite, shown) | _notes(suite, rankings, shown)
    return Comparison(suite.suite, caption, {m: called.get(m, m) for m in shown}, series, notes)


def _metrics(rankings: Sequence[Ranking], wanted: Sequence[str]) -> list[list[str]]:
    """For each attack, those of the wanted columns that were measured under it."""
    measured = [in_order({name for row in each.rows.values() for name in row.metrics}) for each in rankings]
    anywhere = {name for own in measured for name in own}
    for name in wanted:
        if name not in anywhere and name not in METRICS:
            raise unknown("column", name, anywhere)
        if name not in anywhere:
            where, there = listing([each.title for each in rankings]), listing(in_order(anywhere), 20)
            raise BadInput(f"{name} was not measured under {where}; choose from {there}")
    chosen = []
    for each, own in zip(rankings, measured, strict=True):
        usual = ("score",) if len(rankings) > 1 else SIDES if each.over else USUAL
        if not (names := [name for name in dict.fromkeys(wanted or usual) if name in own]) and wanted:
            raise BadInput(f"{each.title} has no {listing(wanted)}; it has {listing(own, 20) or 'no numbers'}")
        chosen.append(names or own[:2] or ["score"])  # an attack that only measures has no score
    return chosen


def _series(ranked: Ranking, metric: str, methods: Sequence[str], called: Mapping[str, str]) -> Series:
    any_row = next((row for row in ranked.rows.values() if metric in row.metrics), ranked.rows[UNEDITED])
    info, rows = any_row.images.plan.describe(metric), {m: ranked.rows[m] for m in methods if m in ranked.rows}
    detail = "" if metric in any_row.images.plan.own else JudgeSettings.of(any_row).detail(metric)
    column = Column(metric, called.get(metric, info.heading), info.sign, detail, info.meaning)
    rivals = {m: row.metrics[metric] for m, row in rows.items() if metric in row.metrics and _competes(row)}
    marked = marks(rivals, info.sign)
    entries = dict.fromkeys(methods, Entry(Cell(), "", ""))
    for method, row in rows.items():
        missing = "" if row.status == "ok" else row.status
        entries[method] = Entry(cell(row.metrics.get(metric), info.digits), marked.get(method, ""), missing)
    return Series(ranked.name, called.get(ranked.name, ranked.title), column, entries)


def _competes(row: Row) -> bool:
    """Doing nothing would win every column of retention, and ruining the model every column of erasure."""
    return row.record.method != UNEDITED and not row.is_control and not row.destroyed


def marks(values: Mapping[str, Estimate], good: int) -> dict[str, Mark]:
    """The best, and those whose paired difference from it may be zero. Without an interval there is no tie."""
    if not good or len({round(each.value, 8) for each in values.values()}) < 2:
        return {}
    best = max(values.values(), key=lambda each: good * round(each.value, 8))

    def mark(value: Estimate) -> Mark:
        if round(value.value, 8) == round(best.value, 8):
            return "best"
        lead = difference(best, value) if good > 0 else difference(value, best)
        return "tied" if lead.lo <= NO_SPREAD else ""

    return {method: mark(value) for method, value in values.items()}


def _caption(suite: Standings, rankings: Sequence[Ranking], series: Sequence[Series]) -> str:
    row = next(iter(suite.attacks.values()))[0]
    parts = [f"Suite {suite.suite}, model {row.record.model}, erasing {listing(list(row.images.plan.targets))}"]
    meanings = {each.column.heading: each.column for each in series}
    parts += [f"{c.heading}: {c.meaning}" + (f" ({c.detail})" if c.detail else "") for c in meanings.values()]
    parts += [
        f"{each.title.capitalize()}: each edited model's lowest score over {', '.join(each.over)}"
        for each in rankings
        if each.over
    ]
    return ". ".join(parts) + "."


def _rows_of(suite: Standings, method: str) -> list[Row]:
    return [row for rows in suite.attacks.values() for row in rows if row.record.method == method]


def _seeds(suite: Standings, methods: Sequence[str]) -> dict[str, list[str]]:
    """A note for each number of seeds above one."""
    notes: dict[str, list[str]] = {}
    for method in methods:
        counts = sorted({len(row.by_seed) for row in _rows_of(suite, method)})
        if method != UNEDITED and counts[-1] > 1:
            notes.setdefault(f"pooled over {' or '.join(map(str, counts))} seeds", []).append(method)
    return notes


def _notes(suite: Standings, rankings: Sequence[Ranking], methods: Sequence[str]) -> dict[str, list[str]]:
    """What the leaderboard says of these rows. A note that holds under only some attacks names them."""
    notes: dict[str, list[str]] = {}
    for method in methods:
        rows = {each.title: each.rows[method] for each in rankings if method in each.rows}
        for note in dict.fromkeys(note for row in rows.values() for note in row.notes):
            under = [title for title, row in rows.items() if note in row.notes]
            is_general = len(under) == len(rows) or all(note in row.notes for row in _rows_of(suite, method))
            notes.setdefault(note if is_general else f"{note} ({listing(under)})", []).append(method)
    return notes
