"""The four kinds of plug-in, as docs/plugins.md shows them."""

import inspect
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import eraselab
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.spec import built_in

PAGE = (Path(__file__).parents[2] / "docs/plugins.md").read_text()
(MINE,) = re.findall(r"```python\n# mine.py\n(.*?)```", PAGE, re.S)
BRIEF = "training = { steps = 3, lr = 1e-3, trajectories = 1, sampling_steps = 2 }"
NAMES = {"methods": "erase", "attacks": "twice", "judges": "Orange", "metrics": "wolves"}


def test_every_description_is_read_without_torch():
    script = """
import sys, eraselab
from eraselab.plugins.spec import built_in
print(len([spec.info for kind in ("method", "attack", "judge") for spec in built_in(kind)]))
eraselab.list()
print("torch" in sys.modules)
"""
    count, torch = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (int(count), torch) == (sum(map(len, BUILT_IN.values())), "False")


@pytest.mark.parametrize("kind", ["method", "attack", "judge"])
def test_an_outline_has_the_signature_and_description_of_the_real_thing(kind):
    def told(plugin):
        defaults = {name: repr(p.default) for name, p in inspect.signature(plugin).parameters.items()}
        info = {name: callable(x) or repr(x) for name, x in vars(plugin.eraselab_info).items()}
        return defaults, info, plugin.__doc__, getattr(plugin, "needs_reference", False)

    for spec in built_in(kind):
        assert told(spec.outline) == told(spec.plugin), spec.name


def from_a_file(folder, monkeypatch):
    (folder / "mine.py").write_text(MINE)
    return {kind: f"{folder}/mine.py:{name}" for kind, name in NAMES.items()}


def from_a_module(folder, monkeypatch):
    (folder / "my_lab").mkdir()
    (folder / "my_lab/things.py").write_text(MINE)
    monkeypatch.chdir(folder)
    return {kind: f"my_lab.things:{name}" for kind, name in NAMES.items()}


def from_a_package(folder, monkeypatch):
    (folder / "installed_lab.py").write_text(MINE)
    (info := folder / "installed_lab-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed_lab\nVersion: 1.0\n")
    points = (f"[eraselab.{kind}]\n{name} = installed_lab:{name}\n" for kind, name in NAMES.items())
    (info / "entry_points.txt").write_text("".join(points))
    monkeypatch.syspath_prepend(folder)
    return dict(NAMES)


def from_a_notebook(folder, monkeypatch):
    exec(MINE, cell := {"__name__": "__main__"})
    return {kind: cell[name] for kind, name in NAMES.items()}


@pytest.mark.parametrize(
    "source", [from_a_file, from_a_module, pytest.param(from_a_package, marks=pytest.mark.slow), from_a_notebook]
)
def test_all_four_kinds_load_alike_and_the_cached_ones_work_once(source, suite_file, tmp_path, monkeypatch, capsys):
    mine, out = source(tmp_path, monkeypatch), tmp_path / "run"
    mine["judges"] = ["sandbox", mine["judges"]]
    board = eraselab.run(suite_file(BRIEF), out=out, **mine)
    assert list(board["status"]) == ["ok", "ok"], list(board["note"])
    assert re.findall(r"^(\d) \d", capsys.readouterr().out, re.M) == ["1", "2", "3"]  # the losses

    scores = eraselab.scores(out).query("method == 'none'")
    none = board.set_index("method").loc["none"]
    assert none["orange_e"] == pytest.approx(scores.query("erased")["orange"].mean(), abs=1e-3)
    assert none["orange_e_lo"] < none["orange_e"] < none["orange_e_hi"]
    assert none["wolves"] == 100 * (scores.query("erased")["label"] == "wolf").mean()
    assert "orange_p" in (out / "leaderboard.md").read_text() and "wolves" in (out / "report.html").read_text()

    pd.testing.assert_frame_equal(eraselab.run(suite_file(BRIEF), out=out, **mine), board)
    assert not re.findall(r"^\d \d", capsys.readouterr().out, re.M)


def test_a_cached_method_is_trained_again_when_its_file_changes(suite_file, tmp_path, capsys):
    for text in (MINE, MINE.replace("eta * (ec", "2 * eta * (ec")):
        (tmp_path / "mine.py").write_text(text)
        eraselab.run(suite_file(BRIEF), out=tmp_path / "run", methods=f"{tmp_path}/mine.py:erase", limit=2)
        assert re.findall(r"^3 \d", capsys.readouterr().out, re.M)


class Counting:
    """Gives every picture one number, and notes in a file that it was asked."""

    identity = "constant"

    def __init__(self, device, log="", value=0.5):
        self.log, self.value = Path(log), value

    def score(self, pictures):
        with self.log.open("a") as file:
            file.write("." * len(pictures))
        return [{"level": self.value + picture.pixels.mean() / 1e5} for picture in pictures]


def test_a_judge_is_asked_again_unless_it_opts_in(small, tmp_path):
    cached = eraselab.JudgeInfo(cache=True)(type("Cached", (Counting,), {}))
    for judge, asked_again in ((Counting, True), (cached, False)):
        log = tmp_path / f"{judge.__name__}.txt"
        run = partial(eraselab.run, small, out=tmp_path / judge.__name__, judges=partial(judge, log=str(log)))
        run()
        log.write_text("")
        run()
        assert (len(log.read_text()) > 1) == asked_again  # one grey picture shows which columns it gives


@pytest.mark.parametrize(("good", "finding"), [("low", "regression"), ("high", "improvement")])
def test_a_judges_column_reaches_the_gate_with_its_direction(small, tmp_path, good, finding):
    class Level:
        identity = "level"

        def __init__(self, raised):
            self.raised = raised

        def score(self, pictures):
            return [{"level": picture.pixels.mean() / 1e5 + self.raised * self.is_uce(picture)} for picture in pictures]

        def is_uce(self, picture):
            return picture.concept == "fox" and picture.pixels.tobytes() not in unedited

    eraselab.JudgeInfo(columns={"level": eraselab.MetricInfo(good=good, tolerance=0.1)})(Level)
    files = eraselab.generate(small, out=tmp_path / "base")["file"]
    unedited = {np.asarray(Image.open(file)).tobytes() for file in files}
    for name, raised in (("before", 0), ("after", 1)):
        eraselab.run(small, out=tmp_path / name, judges=["sandbox", Level(raised)])
    findings = eraselab.check(tmp_path / "after", tmp_path / "before").set_index(["method", "metric"])["finding"]
    assert (findings["uce", "level_e"], findings["uce", "level_p"]) == (finding, "unchanged")


def test_of_two_judges_that_find_concepts_the_first_counts_and_their_agreement_is_shown(small, tmp_path):
    class Always:
        identity = "always"

        def score(self, pictures):
            return [{"found": True} for _ in pictures]

    alone = eraselab.run(small, out=tmp_path / "alone").set_index("method").loc["uce"]
    both = eraselab.run(small, out=tmp_path / "both", judges=["sandbox", Always()]).set_index("method").loc["uce"]
    found = eraselab.scores(tmp_path / "alone").query("method == 'uce'")["found"]
    assert both["acc_e"] == alone["acc_e"] < 50 and both["agreement"] == pytest.approx(100 * found.mean(), abs=0.1)
    assert [value for name, value in both.items() if re.fullmatch("found_by_.*_e", name)] == [100]

    swapped = eraselab.run(small, out=tmp_path / "swapped", judges=[Always(), "sandbox"])
    assert set(swapped["acc_e"]) == {100}
    with pytest.raises(eraselab.NotComparable):
        eraselab.leaderboard(tmp_path / "both", tmp_path / "swapped")


def test_an_attack_that_leaves_the_model_changed_ends_the_run(small, tmp_path):
    def vandal(engine, cases):
        engine.model.parameters("cross")[0].data = engine.model.parameters("cross")[0] * 2
        return engine.generate(cases)

    with pytest.raises(eraselab.BadInput, match="left the model"):
        eraselab.run(small, out=tmp_path, attacks=[vandal, "prompt"])
    assert not list(tmp_path.glob("scores/*/*/*.parquet"))


def test_a_metric_that_fails_spares_the_row(small, tmp_path):
    def mean(scores):
        return scores["found"].mean()

    board = eraselab.run(small, out=tmp_path, metrics=mean)
    assert set(board["status"]) == {"ok"} and all("a number for each image" in note for note in board["note"])


def test_two_cached_methods_in_one_file_are_two_models(small, tmp_path):
    scales = {"gentle": 0.99, "harsh": -1}
    code = """
@eraselab.MethodInfo(cache=True)
def {}(pipe, concepts):
    pipe.unet.conv_out.weight.data *= {}
    return pipe
"""
    (tmp_path / "two.py").write_text("import eraselab\n" + "".join(code.format(*pair) for pair in scales.items()))
    methods = [f"{tmp_path}/two.py:{name}" for name in scales]
    board = eraselab.run(small, out=tmp_path / "run", methods=methods, limit=3).set_index("method")
    assert list(board.loc[methods, "acc_p"]) == [100, 0]


@eraselab.JudgeInfo(cache=True)
class Painter:
    """Paints over what it is shown, and scores the paint."""

    identity = "painter"

    def __init__(self, device="cpu", level=0):
        self.level = level

    def score(self, pictures):
        for picture in pictures:
            picture.pixels[:] = self.level
        return [{"paint": picture.pixels.mean()} for picture in pictures]


def test_a_judge_cannot_spoil_anothers_pictures_and_its_settings_are_never_mixed(small, tmp_path):
    boards = [
        eraselab.run(small, out=tmp_path, methods="none", judges=[judge, "sandbox"], limit=3)
        for judge in (Painter(level=1), Painter(level=2), partial(Painter, level=3), partial(Painter, level=4))
    ]
    assert [(board["paint_e"][0], board["acc_e"][0]) for board in boards] == [(n, 100) for n in (1, 2, 3, 4)]
    assert boards[2]["protocol"][0] != boards[3]["protocol"][0]


@pytest.mark.parametrize(
    "slip",
    [
        lambda: eraselab.JudgeInfo(columns=["x"]),
        lambda: eraselab.JudgeInfo(columns={"x": "low"}),
        lambda: eraselab.AttackInfo(needs="words"),
        lambda: eraselab.MethodInfo(needs=["unet"]),
        lambda: eraselab.plan(methods=[3]),
    ],
)
def test_a_slip_in_a_description_is_refused_at_once(slip):
    with pytest.raises(eraselab.BadInput):
        slip()
