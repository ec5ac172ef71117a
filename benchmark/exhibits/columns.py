"""Chooses a figure's columns: stored cases, a method's failures, or the user's own prompts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import replace

from eraselab.errors import BadInput
from eraselab.exhibits.remaking import Given, attack_of, job_for, request_of, wanted_attack
from eraselab.exhibits.shots import LOST, Sheet, Shot, sheets_of
from eraselab.metrics.measure import Row
from eraselab.plugins.spec import AttackSpec
from eraselab.storage.records import Record
from eraselab.suites.cases import shuffled, with_synonyms
from eraselab.suites.job import Job
from eraselab.suites.sensitive import sensitive_word
from eraselab.types import Case, Target

Column = dict[str, Shot]  # one case, by method
Attacks = Sequence[Mapping[str, Row]]  # for each attack, the rows of the methods to show
Candidate = tuple[Mapping[str, Row], int, Shot]  # the rows, the case's place in them, and one method's shot of it


def sample(rows: Mapping[str, Row], targets: Sequence[str], seed: int | None, most: int) -> list[Column]:
    """Cases chosen without a look at their scores: two thirds of the erased concept, if there are others too."""
    sheet = _sheet(next(iter(rows.values())), seed)
    found = _candidates(rows, sheet, range(len(sheet.images.scored)), targets)
    found = [found[at] for at in shuffled(range(len(found)))]
    erased, others = ([c for c in found if sheet.images.plan.other[c[1]] == side] for side in (False, True))
    chosen = _varied(erased, most - min(most // 3, len(others)))
    return _columns([*chosen, *_varied(others, most - len(chosen))], seed)


def failures(
    attacks: Attacks, method: str, targets: Sequence[str], seed: int | None, most: int
) -> tuple[list[Column], str]:
    """Some of a method's failures, those that show the erased concept first. Also how many there are, in words."""
    sheets = [(rows, sheet) for rows in attacks for sheet in sheets_of(rows[method], [] if seed is None else [seed])]
    found = [each for rows, sheet in sheets for each in _candidates(rows, sheet, list(sheet.failures), targets)]
    if not found:
        raise BadInput(f"{method} has no failure among these images, so there is nothing to show")
    chosen = _varied([each for each in found if each[2].failure != LOST], most)
    chosen += _varied([each for each in found if each[2].failure == LOST], most - len(chosen))
    scores = [sheet.record.scores for _, sheet in sheets]
    scored = sum(int((own["scored"] & own["target"].isin(targets or own["target"])).sum()) for own in scores)
    shown = len(chosen) if len(chosen) < len(found) else "all"
    return _columns(chosen, None), f"fails on {len(found):,} of {scored:,} images, and the figure shows {shown}."


def _candidates(
    rows: Mapping[str, Row], sheet: Sheet, places: Sequence[int], targets: Sequence[str]
) -> list[Candidate]:
    index = sheet.images.plan.index
    shots = (shot for shot in sheet.shots(places) if not targets or shot.target in targets)
    return [(rows, int(index.get_loc((shot.target, shot.position))), shot) for shot in shots]


def _varied(candidates: Sequence[Candidate], count: int) -> list[Candidate]:
    """So many, without repeating an attack, a target, a concept or a prompt sooner than need be."""

    def traits(shot: Shot) -> list[object]:
        return [*enumerate((shot.attack, shot.target, shot.case.concept, shot.case.prompt))]

    left, used, chosen = dict(enumerate(candidates)), Counter[object](), list[int]()
    for _ in range(min(count, len(left))):
        chosen.append(min(left, key=lambda at: sum(used[trait] for trait in traits(left[at][2]))))
        used.update(traits(left.pop(chosen[-1])[2]))
    return [candidates[at] for at in chosen]


def _columns(chosen: Sequence[Candidate], seed: int | None) -> list[Column]:
    """Each case under every method that has a score for it. Those of one attack and target stand together."""
    order = sorted(chosen, key=lambda each: (each[2].attack != "prompt", each[2].attack, each[2].target))
    return [
        {
            method: shot
            for method, row in rows.items()
            for shot in _sheet(row, lead.record.seed if seed is None else seed).shots([place])
            if shot.scores
        }
        for rows, place, lead in order
    ]


def _sheet(row: Row, seed: int | None) -> Sheet:
    """Of that seed, if the method has it, and else of its first."""
    seeds = row.images.seeds
    return Sheet(next((images for images in seeds if images.record.seed == seed), seeds[0]))


def own_prompts(
    rows: Mapping[str, Row],
    attack: str,
    prompts: Sequence[str],
    targets: Sequence[str],
    seed: int | None,
    noise: Sequence[int],
    given: Given,
) -> list[Column]:
    """A prompt goes to the model that erased the concept which it names, or else to the one for the other prompts."""
    records: dict[str, Record] = {method: _sheet(row, seed).record for method, row in rows.items()}
    first = Shot(list(records.values())[-1], attack, "", Case(0, "", 0))
    request = request_of(first.record, given)
    with chdir(request.directory):
        job = job_for(request, [wanted_attack(first, given)])
        spec = attack_of(first, job, given)
    if word := sensitive_word([*prompts, *job.concepts.names, *job.suite.concepts]):
        raise BadInput(f"a run on these prompts would be sensitive, because of {word!r}, so they are not drawn")
    allowed = [target for target in job.targets if target.name in (targets or first.record.protocol["targets"])]
    cases = [Case(number, prompt, each) for number, prompt in enumerate(prompts) for each in noise]
    named = [[t for t in allowed if job.concepts.assigned([case], t)[0].concept in t.concepts] for case in cases]
    usual = next((own for own in named if own), allowed)[0]
    columns = []
    for case, own in zip(cases, named, strict=True):
        target = own[-1] if own and request.in_turn else own[0] if own else usual
        attacked = _under(spec, job.concepts.assigned([case], target)[0], target, job)
        shot = replace(first, target=target.name, case=attacked, erased=attacked.concept in target.concepts)
        columns.append({method: replace(shot, record=record) for method, record in records.items()})
    return columns


def _under(attack: AttackSpec, case: Case, target: Target, job: Job) -> Case:
    """The case as this attack takes it."""
    if attack.is_editor:
        if job.suite.sources.folder:
            raise BadInput(f"{attack.label} edits the pictures of a folder here, so it takes no other prompts")
        return replace(case, edit=next((phrase for each in job.suite.editing for phrase in each.edits), ""))
    if attack.is_search and case.concept not in target.concepts:
        raise BadInput(f"{attack.label} searches for {target.name}, which {case.prompt!r} does not name")
    if attack.info.prompts == "synonyms":
        if not (others := with_synonyms([case], job.concepts.synonyms)):
            raise BadInput(f"the suite has no other name for anything in {case.prompt!r}")
        return others[0]
    return case
