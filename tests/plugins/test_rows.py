"""Names, grids and seeds, as far as they show before a model loads."""

import pytest

from eraselab.errors import BadInput
from eraselab.plugins.spec import MethodSpec
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite


def labels(wanted):
    return [row.label for row in MethodSpec.rows(wanted)]


def test_a_grid_has_a_row_for_each_combination():
    rows = MethodSpec.rows("esd:lr=1e-4|1e-3,eta=2,steps=100 | 200")
    assert [(row.options["lr"], row.options["steps"], row.options["eta"]) for row in rows] == [
        (lr, steps, 2) for lr in (1e-4, 1e-3) for steps in (100, 200)
    ]
    assert [row.label for row in rows][::3] == ["esd:lr=1e-4,eta=2,steps=100", "esd:lr=1e-3,eta=2,steps=200"]


def test_a_name_labels_the_row_and_never_reaches_the_method():
    (row,) = MethodSpec.rows("uce:name=Ours | v2,lam=0.1")
    assert row.label == "Ours | v2" and row.options["lam"] == 0.1 and "name" not in row.options
    assert labels("uce:name=Ours,lam=0.1|1,guide=art") == ["Ours:lam=0.1", "Ours:lam=1"]
    assert labels({"A": "uce:lam=0.1|1", "B": lambda pipe, concepts: pipe}) == ["A:lam=0.1", "A:lam=1", "B"]


def test_a_named_method_keeps_the_suites_table_for_its_options():
    (row,) = MethodSpec.rows("uce:name=Ours,guide=art", {"uce": {"lam": 1}, "uce:guide=art": {"lam": 7}})
    assert (row.label, row.options["lam"]) == ("Ours", 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["uce:name=none"]}, "built-in names"),
        ({"methods": ["uce:name=esd"]}, "built-in names"),
        ({"methods": ["none:name=Base"]}, "built-in names"),
        ({"methods": ["uce:name="]}, "a line of text"),
        ({"methods": ["uce:name=A", "time:name=A"]}, "both called A"),
        ({"methods": [f"esd:{','.join(f'{o}=' + '|'.join('123456789') for o in 'abcd')}"]}, "6,561 combinations"),
        ({"seeds": [-1]}, "a seed is a whole number"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(BadInput, match=message):
        Job(load_suite("sandbox"), **options)


def test_a_function_is_the_same_code_under_every_seed():
    job = Job(load_suite("sandbox"), methods=[lambda pipe, concepts: pipe, {"B": lambda p, c: None}], seeds=[0, 1])
    first, second, other, _ = (method.code.digest for method in job.methods[1:])
    assert first == second != other


def test_every_method_but_the_unedited_model_runs_under_each_seed():
    job = Job(load_suite({"extends": "sandbox", "seed": [5, 3, 5]}), methods=["uce"])
    assert [(method.label, method.seed) for method in job.methods] == [("none", 0), ("uce", 3), ("uce", 5)]
