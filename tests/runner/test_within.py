"""`--within` in whole runs."""

import pytest

import eraselab
from eraselab.errors import BadInput
from eraselab.runner import eraser

LARGER = 'generation = [{ templates = ["a picture of a {}", "a {} at night"], samples = 14 }]'
USERS = """
import pathlib

def noted(name):
    with pathlib.Path({log!r}).open("a") as file:
        file.write(name + " ")

def weights(pipe, concepts):
    noted("weights")
    for name, weight in pipe.unet.named_parameters():
        if "attn2.to_v" in name:
            weight.data *= 0.45
    return pipe

def hooks(pipe, concepts):
    noted("hooks")
    pipe.unet.register_forward_hook(lambda module, inputs, output: output)
    return pipe

def fails(pipe, concepts):
    noted("fails")
    raise ValueError("no")
"""


@pytest.fixture
def users(tmp_path):
    (tmp_path / "my.py").write_text(USERS.format(log=str(tmp_path / "log")))
    return lambda name: f"{tmp_path}/my.py:{name}:name={name}"


def test_rows_share_one_sample_and_say_what_it_promises(suite_file, tmp_path):
    board = eraselab.run(suite_file(LARGER), within=45, out=tmp_path / "run")
    assert board.n.nunique() == 1 and board.n[0] < 42 and board.note.str.contains("within 45 points").all()


@pytest.mark.slow
def test_the_sample_grows_alike_for_all_and_no_method_is_applied_twice(
    suite_file, users, tmp_path, drawn, monkeypatch, capsys
):
    applied, apply_here = [], eraser.apply_here
    monkeypatch.setattr(eraser, "apply_here", lambda *given: applied.append(given[1].label) or apply_here(*given))
    suite, options = suite_file(LARGER), {"out": tmp_path / "run", "within": 22}
    board = eraselab.run(suite, methods=["uce", users("weights"), users("fails")], **options).set_index("method")
    assert capsys.readouterr().err.count("on a sample of") > 2  # so there was a second round
    assert applied == ["uce"] and (tmp_path / "log").read_text().split() == ["weights", "fails"]
    assert board.status["fails"] == "failed" and board.n["none"] == board.n["uce"] == board.n["weights"] < 84
    assert "within 22 points" in board.note["uce"] and board.protocol["uce"].startswith("within22-")
    assert len(list(tmp_path.glob("run/store/*/edits/*"))) == 1  # the user's weights are gone again

    sampled = board.n["uce"]
    drawn.clear()
    whole = eraselab.run(suite, methods="uce", out=tmp_path / "run").set_index("method")
    assert sum(drawn) == 2 * (84 - sampled) and applied == ["uce"]
    assert (whole[["acc_e", "acc_p"]] - board[["acc_e", "acc_p"]]).abs().max().max() <= 22

    quick = eraselab.run(suite, methods="none", against=tmp_path / "run", within=40, out=tmp_path / "quick")
    assert set(quick.method) == {"none", "uce"} and quick.n.nunique() == 1 and quick.n[0] < 84


@pytest.mark.slow
def test_a_method_with_hooks_is_applied_once_too(suite_file, users, tmp_path):
    options = {"methods": ["sld", users("hooks")], "attacks": ["prompt", "prior"], "within": 25, "workers": 2}
    board = eraselab.run(suite_file(LARGER), out=tmp_path / "run", **options).query("attack == 'prompt'")
    assert (tmp_path / "log").read_text() == "hooks " and set(board.status) == {"ok"}
    assert board.n.nunique() == 1 and board.n.max() < 84


@pytest.mark.slow
def test_a_later_method_joins_the_sample_of_the_earlier_rows(suite_file, tmp_path):
    suite, options = suite_file(f"sensitive = true\n{LARGER}"), {"out": tmp_path / "run", "within": 25}
    eraselab.run(suite, methods="uce", **options)
    board = eraselab.run(suite, methods="none", attacks="img2img", concepts="fox", **options)
    assert "uce" in set(board.method) and not list(tmp_path.glob("run/**/images/*/*.zip"))


@pytest.mark.slow
def test_earlier_rows_also_stay_if_their_sample_grew_to_the_whole_suite(suite_file, tmp_path, monkeypatch):
    suite, options = suite_file(LARGER.replace("14", "7")), {"out": tmp_path / "run", "within": 45}
    with monkeypatch.context() as in_doubt:
        in_doubt.setattr("eraselab.runner.growing.grown", lambda sizes, whole, found: whole)
        eraselab.run(suite, methods="uce", **options)
    board = eraselab.run(suite, methods="none", **options)
    assert dict(zip(board.method, board.n, strict=True)) == {"uce": 42, "none": 42}


def test_plan_gives_the_range():
    options = {"methods": "uce", "attacks": "prompt"}
    fewest, most = eraselab.plan("characters", within=3, **options).attrs["images"]
    assert 0 < fewest < most <= eraselab.plan("characters", **options).attrs["images"][1] / 5


@pytest.mark.parametrize(
    "options", [{"within": bad} for bad in (0, 100, float("nan"), "3")] + [{"within": 3, "limit": 9}]
)
def test_bad_points_are_refused(options):
    with pytest.raises(BadInput, match="--within"):
        eraselab.plan(**options)
