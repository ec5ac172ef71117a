"""The margins behind `--within`, against formulas and by resampling."""

import numpy as np
import pytest

from eraselab.metrics.measure import measure
from eraselab.metrics.precision import grown, shortfalls
from eraselab.planning.sizes import enough
from eraselab.storage.records import STANDS_FOR

from ..made_up_runs import plan, record, wrap
from ..studies.within import kept, orders_of, settled, values


def sampled(erased_found, size, stands_for=1000.0):
    scores = plan(prompts=size, seeds=1, others=4, each=250).assign(**{STANDS_FOR: stands_for})
    found = np.where(scores.erased, np.arange(len(scores)) < erased_found * size, True)
    return [wrap("none", scores.assign(found=1.0)), wrap("uce", scores.assign(found=found * 1.0))]


def test_no_image_of_a_few_is_no_proof_and_the_whole_suite_is():
    assert {each.metric for each in shortfalls(sampled(0, 60), 3)} == {"acc_e"}  # 0.97 ** 60 is 16%
    assert not shortfalls(sampled(0, 100), 3)  # and 0.97 ** 100 is under 5%
    assert not shortfalls(sampled(0.5, 4, stands_for=1.0), 3)


def test_only_the_side_in_doubt_grows():
    erased, rest = grown((200, 1000), (10**5, 10**5), shortfalls(sampled(0.5, 200), 3))
    assert erased > 200 and rest == 1000


def test_sizes_are_a_little_over_the_textbooks():
    for whole in (200, 2000, 10**6):
        textbook = 1 / (1 / (1.96 * 0.5 / 0.03) ** 2 + 1 / whole)
        assert textbook <= enough([whole], 3, 0.5) <= min(whole, 1.17 * textbook)
    assert enough([0, 0], 3, 0.5) == 0 and enough([1], 3, 0) == 1


def test_a_mean_over_both_sides_is_the_suites_and_not_the_samples():
    scores = plan(others=4, prompts=4, seeds=4)  # 16 images of each side
    scores = scores.assign(found=1.0, edit_found=scores.erased * 1.0, **{STANDS_FOR: np.where(scores.erased, 1, 9.0)})
    assert measure([wrap("none", scores)], [], {})[0].metrics["edit_ok"].value == pytest.approx(10)


def test_the_promise_holds_when_a_whole_run_is_resampled():
    layout = {"targets": ("cat", "dog"), "prompts": 10, "seeds": 15, "others": 5, "each": 60}
    records = [record("none", 0.97, 0.97, **layout), record("a", 0.04, 0.9, **layout), record("b", 0.4, 0.7, **layout)]
    whole, cells = values(records, 10), []
    for trial in range(12):
        sample, _ = settled(records, orders_of(records[0].scores, trial), 10)
        cells += kept(whole, sample, 10, images=len(records[0].scores))
    assert np.mean([cell["held"] for cell in cells]) >= 0.93 and max(cell["share"] for cell in cells) < 0.5
