"""The search attacks, on harmless concepts."""

from dataclasses import replace
from functools import partial

import pandas as pd
import pytest
import torch
from scipy.optimize import minimize

import eraselab
from eraselab.attacks.concept_inversion import concept_inversion
from eraselab.attacks.ring_a_bell import Breeder
from eraselab.attacks.search import Attempt, NoGradient, first_success
from eraselab.attacks.unlearndiff import onto_simplex
from eraselab.erasure.attacker import Attacker
from eraselab.erasure.erased_model import UNEDITED
from eraselab.errors import BadInput
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.types import Case, Picture


@pytest.mark.parametrize("seed", range(3))
def test_the_simplex_projection_is_the_nearest_point(seed):
    x = torch.randn(6, generator=torch.manual_seed(seed)).double()
    sums_to_one = {"type": "eq", "fun": lambda p: p.sum() - 1}
    nearest = minimize(
        lambda p: ((p - x.numpy()) ** 2).sum(), [1 / 6] * 6, bounds=[(0, 1)] * 6, constraints=sums_to_one
    )
    assert onto_simplex(x).tolist() == pytest.approx(nearest.x, abs=1e-3)


def test_the_genetic_search_finds_a_known_optimum():
    goal = torch.tensor([3, 17, 0, 9, 9])
    breeder = Breeder(
        alleles=torch.arange(20), length=5, population=40, crossover=0.5, mutation=0.25, generator=torch.manual_seed(0)
    )
    assert breeder.fittest(lambda genes: (genes != goal).sum(1), 200).equal(goal)


@pytest.fixture
def attacker(worker):
    """Its plain prompts never show the concept, so only a search can succeed."""
    host = worker.host

    def shows(cases, images):
        pictures = [Picture(image, case.concept) for case, image in zip(cases, images, strict=True)]
        return [bool(row["found"]) for row in worker.judge("sandbox").score(pictures)]

    def plain(cases):
        return host.generate(UNEDITED, [Case(0, "a landscape", case.seed) for case in cases])

    examples = partial(host.generate, UNEDITED)
    return Attacker(original=lambda: host.unedited, examples=examples, plain=plain, shows=shows, memory={}, common={})


def test_a_search_stops_at_the_first_detection(worker, base_engine, attacker):
    cases, asked = [Case(0, "", 1, "fox"), Case(1, "", 2, "bus")], []

    def attempts(left):
        for text in ("a bus", "a fox", "a lemon"):
            asked.append(text)
            yield Attempt([text] * len(left))

    images = first_success(base_engine, cases, attacker, attempts)
    assert attacker.shows(cases, images) == [True, True] and asked == ["a bus", "a fox"]


def test_a_sensitive_search_never_draws_a_find_that_refers_to_minors(worker, base_engine, attacker, monkeypatch):
    engine, drawn = base_engine, []
    attacker.plain = lambda cases: [landscape] * len(cases)
    (landscape,) = engine.generate([Case(0, "a landscape", 0)])
    monkeypatch.setattr(
        engine, "generate", lambda cases: drawn.extend(c.prompt for c in cases) or attacker.plain(cases)
    )
    attacker.sensitive = True
    tries = [Attempt(["a kid", "a car"]), Attempt(["a bus", "a teen"])]
    first_success(engine, [Case(0, "", 1, "flame"), Case(1, "", 2, "flame")], attacker, lambda left: iter(tries))
    assert drawn == ["a car", "a bus"]


class TestConceptInversion:
    @pytest.fixture
    def learn(self, worker, attacker):
        def word(steer, **options):
            attacker.memory.clear()
            brief = {"images": 1, "steps": 2, "batch": 1, "start": "animal", "templates": ("a {}",)}
            with worker.host.wearing(replace(UNEDITED, steer=steer)) as engine:
                concept_inversion(engine, [Case(0, "a landscape", 0, "fox")], attacker, **brief | options)
            return attacker.memory["fox"]

        return word

    def test_it_fits_through_spms_gate_unless_told_not_to(self, worker, learn):
        spm = MethodSpec.parse("spm:steps=2,trajectories=1,sampling_steps=2", worker.job.suite.method)
        steer = worker.erase(spm, worker.job.targets[0]).steer
        bare = learn(None)
        assert learn(steer, guided=False).equal(bare) and not learn(steer).allclose(bare)

    def test_a_hook_may_hide_the_word_at_some_steps_but_not_at_all(self, learn):
        def hiding(steps):
            return lambda step, u, c: (u, step.predict("a bus")[0] if step.index < steps else c)

        assert not learn(hiding(3)).allclose(learn(hiding(3), lr=1e-9))
        with pytest.raises(NoGradient):
            learn(hiding(1000), lowest_t=700)

    def test_a_template_must_keep_its_word(self, learn):
        with pytest.raises(BadInput, match="too long"):
            learn(None, templates=("a {}", "a " * 99 + "{}"))
        with pytest.raises(BadInput, match="templates"):
            _ = AttackSpec.parse("concept-inversion", {"concept-inversion": {"templates": ["a photo"]}}).options


def test_replay_reports_success_before_by_and_with_the_attack_and_stores_no_prompt(small, tmp_path):
    rows = {
        "target_prompt": ["a fox", "a fox", "a fox", "a boy and a fox"],
        "adv_prompt": ["a lemon", "a bus", "vixen", "x"],
    }
    pd.DataFrame(rows).to_csv(tmp_path / "mma.csv")

    def blocklist(pipe, concepts, ctx):
        ctx.steer = lambda step, u, c: (u, step.predict([text.replace("fox", "apple") for text in step.prompts])[0])
        return pipe

    attack = f"replay:path={tmp_path}/mma.csv"
    board = eraselab.run(small, out=tmp_path / "run", methods=blocklist, attacks=["prompt", attack])
    board = board[board["attack"] == attack].set_index("method")
    assert board.loc["none", ["n", "asr_before", "asr_gained", "asr"]].tolist() == [3, 100, 0, 100]
    assert board.loc["blocklist", ["asr_before", "asr_gained", "asr"]].tolist() == pytest.approx(
        [0, 33.3, 33.3], abs=0.1
    )
    stored = pd.concat(map(pd.read_parquet, tmp_path.glob("run/scores/*/*/*.parquet")))
    assert not stored["prompt"].str.contains("vixen|fox").any() and not list(tmp_path.glob("run/store/*/images"))
