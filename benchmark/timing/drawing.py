"""The races in drawing and editing images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from eraselab.engine.engine import finite
from eraselab.erasure.erased_model import UNEDITED
from eraselab.plugins.spec import AttackSpec, built_in
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.timing import stock
from eraselab.timing.race import PLAINLY, Lap, Race, apart
from eraselab.types import Case, Pixels, batches

EDITS = ["sunglasses", "hat", "cap", "kerchief", "headset", "mask", "crown", "earrings", "tiara", "necklace", "bow"]
REPAINTING = ("img2img", "inpaint", "complete")  # the editors that `stock.repaint` does


def generation(race: Race) -> Iterator[Lap]:
    """The whole job, with any compiling; then its pace once running."""

    def ours(cases: Sequence[Case]) -> list[Pixels]:
        return finite(race.worker.host.generate(UNEDITED, cases))

    best, job = race.stock_batch, list(batches(race.cases, race.engine.batch_size))
    laps, turns, every = [], [], math.ceil(len(job) / 8)
    for index, batch in enumerate(job):
        seconds, images = race.timed(partial(ours, batch))
        laps.append(seconds)
        if index % every == 0:  # in turns, since a machine's speed drifts
            turns.append((race.stock_pace(best), race.stock_pace(1)))
    full = laps[: race.images // len(job[0])]
    whole, running = sum(laps) / race.images, float(np.median(full)) / len(job[0])
    batched, singly = np.median(turns, axis=0).tolist()
    difference = apart(images[:16], stock.generate(race.stock_pipe, race.sampler, job[-1][:16], best))
    yield Lap(f"generation, a job of {race.images}", "image", whole, batched, race.how(best), difference)
    yield Lap("generation, once running", "image", running, batched, race.how(best), difference)
    yield Lap("generation, once running", "image", running, singly, race.how(1))
    if not race.on_cpu:
        single = partial(stock.generate, race.worker.host.copy(), race.sampler, race.cases[:2], 1)
        single()
        yield Lap("generation, once running", "image", running, race.timed(single, 2)[0], "float32, batch 1 (ACE)")


def editors(race: Race) -> Iterator[Lap]:
    attacks = [attack for attack in built_in("attack") if attack.is_editor and not race.job.why_not(attack)]
    return (_editor(race, name) for name in sorted(attack.name for attack in attacks))


def flow(race: Race) -> Iterator[Lap]:
    """The bundled flow model beside diffusers' `FluxPipeline`, and the editor that only such models have."""
    race = Race(replace(race.setup, job=Job(load_suite("sandbox-flux"))), race.images, race.full)
    engine, cases = race.engine, race.cases[: _count(race)]
    engine.generate(cases[:1])
    seconds, images = race.timed(partial(engine.generate, cases), len(cases))
    theirs, expected = race.timed(partial(engine.call_pipeline, cases), len(cases))
    how = f"diffusers' pipeline, batch {min(len(cases), engine.batch_size)}"
    yield Lap("generation, flow model", "image", seconds, theirs, how, apart(images, expected))
    yield _editor(race, "flowedit")


def _count(race: Race) -> int:
    """A whole batch, unless that would take a CPU too long."""
    return race.engine.batch_size if race.full or not race.on_cpu else min(race.engine.batch_size, 16)


def _editor(race: Race, name: str) -> Lap:
    attack, edits = AttackSpec.parse(name, race.job.suite.attack), EDITS if name == "ledits" else EDITS[:1]
    cases = [replace(case, edit=edit) for case in race.cases[: _count(race)] for edit in edits]
    cases = cases if race.full or not race.on_cpu else cases[: 6 * len(EDITS)]
    sources, options = race.worker.sources.of(cases), attack.options
    ours = partial(race.worker.host.draw, UNEDITED, attack=attack)
    warming = 1 if race.on_cpu else race.engine.batch_size  # a GPU's first batch of a size is slow
    ours(cases[:warming], sources=sources[:warming])
    seconds, images = race.timed(partial(ours, cases, sources=sources), len(cases))

    count = len(cases) if name in REPAINTING else min(len(cases), max(2, len(edits)))
    cases, sources = cases[:count], sources[:count]
    if name in REPAINTING:
        how = race.how(min(count, race.stock_batch))
        repaint = partial(stock.repaint, race.stock_pipe, race.sampler, cases, sources, race.stock_batch, **options)
        theirs, expected = race.timed(repaint, count)
    elif name.startswith("ledits"):
        how = f"{race.how(1)}, one inversion a source"
        theirs, expected = race.timed(partial(stock.ledits, race.stock_pipe, cases, sources, **options), count)
    else:
        with race.plain_worker(race.job) as plain:
            how, draw = PLAINLY, partial(plain.host.draw, UNEDITED, cases, attack, sources)
            theirs, expected = race.timed(lambda: finite(draw()), count)
    feature = f"{name}, {len(edits)} edit{'s' if len(edits) > 1 else ''} a source"
    return Lap(feature, "edit", seconds, theirs, how, apart(images[:count], expected))
