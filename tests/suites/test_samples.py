"""The cases that `--limit` and `--within` pick."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

import eraselab
from eraselab.suites.cases import balanced, sides_in_order
from eraselab.types import Case

COUNTS = st.lists(st.integers(1, 12), min_size=2, max_size=6)
quick = settings(max_examples=40, deadline=None, derandomize=True)


def cases_of(counts):
    names = [f"c{n}" for n, count in enumerate(counts) for _ in range(count)]
    return [Case(number, f"{name} {number % 3}", number, name) for number, name in enumerate(names)]


@quick
@given(COUNTS, st.integers(1, 2))
def test_limits_are_nested_and_balanced(counts, erased_count):
    cases, erased, before = cases_of(counts), {f"c{n}" for n in range(erased_count)}, set()
    for limit in range(1, len(cases) + 2):
        chosen = balanced(cases, erased, limit)
        assert before <= set(chosen) and len(chosen) == min(limit, len(cases))
        assert chosen == [case for case in cases if case in chosen]
        taken, before = Counter(case.concept for case in chosen), set(chosen)
        assert sum(taken[name] for name in erased) >= min(limit / 3, sum(counts[:erased_count]))
        for side in (range(erased_count), range(erased_count, len(counts))):
            most = max((taken[f"c{n}"] for n in side), default=0)
            assert all(taken[f"c{n}"] >= min(most - 1, counts[n]) for n in side)


@quick
@given(COUNTS)
def test_any_beginning_of_a_side_has_the_suites_proportions_and_a_limits_cases(counts):
    cases = cases_of(counts)
    erased, rest = sides_in_order(cases, {"c0"})
    assert sorted(erased + rest, key=lambda case: case.number) == cases
    for size in range(len(rest)):
        taken = Counter(case.concept for case in rest[:size])
        for n, count in enumerate(counts[1:], 1):
            share = count / len(rest)
            assert abs(taken[f"c{n}"] - size * share) <= 1 + share * len(counts)
    limited = [case for case in balanced(cases, {"c0"}, 6) if case.concept == "c0"]
    assert set(limited) == set(erased[: len(limited)])


def test_an_editors_sample_is_spread_over_its_sources_and_keeps_their_edits_together():
    cases = eraselab.plan("characters", concepts="Snoopy", attacks="ledits", limit=90).query("concept == 'Snoopy'")
    sources = list(zip(cases["case_number"], cases["sample"], strict=True))
    assert set(Counter(sources).values()) == {2} and sources[::2] == sources[1::2]


def test_targets_do_not_share_their_few_images():
    cases = cases_of([40] * 8)
    picks = [case for n in range(7) for case in balanced(cases, {f"c{n}"}, 16) if case.concept == "c7"]
    assert len(set(picks)) > len(picks) / 2
