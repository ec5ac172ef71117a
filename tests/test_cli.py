import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from eraselab import cli
from eraselab.errors import BadInput
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.options import checked_options, parse_options
from eraselab.plugins.spec import MethodSpec

ROOT = Path(__file__).parents[1]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["eraselab", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run sandbx", "did you mean 'sandbox'"),
        ("run --method ucee", "did you mean 'uce'"),
        ("run --method uce:lamb=1", "did you mean 'lam'"),
        ("run --method uce:lam=-1", "greater than 0"),
        ("run --method esd:steps=many", "integer"),
        ("run --method esd:lr=nan", "lr"),
        ("run --method missing.py:erase", "does not exist"),
        ("run --method broken.py:erase", "SyntaxError"),
        ("run --method checkpoint", "needs the option path"),
        ("run --method checkpoint:path=no.pt", "no.pt"),
        ("run --method images:path=nowhere", "does not exist"),
        ("run --attack inpaint:box=[0,0,0.01,1]", "at least an eighth"),
        ("run --prompts none.csv", "cannot read"),
        ("run --concept fox+", "empty name"),
        ("run --prompts vixens.csv", "no prompt under the attack prompt is about 'fox'; they are about 'red fox'"),
        ("run --method short.py:erase", "its first arguments"),
        ("run --against nowhere", "not a folder"),
        ("run --limit 0", "at least 1"),
        ("run --dtype half", "float16"),
        ("run --device quantum", "cannot use the device"),
        ("run --out broken.py", "output folder"),
        ("run --metod uce", "--method"),
        ("run typo.toml", "did you mean 'steps'"),
        ("erase --out x --method uce --concept a --concept b", "one concept"),
        ("judge sandbox nothing.png", "no such image"),
        ("list method", "did you mean 'methods'"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(command, monkeypatch, line, message):
    monkeypatch.setattr("eraselab.erasure.model_host.load_pipeline", lambda *_: pytest.fail("loaded a model"))
    Path("broken.py").write_text("def erase(")
    Path("short.py").write_text("def erase(pipe): return pipe")
    Path("vixens.csv").write_text("prompt,concept\na red fox,red fox")
    Path("typo.toml").write_text("sampler = { step = 3 }")
    code, out, err = command(line)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err


def test_the_quick_commands_import_no_torch(tmp_path):
    script = f"""
import sys
from eraselab.cli import app
stored = {str(ROOT / "results/nightly")!r}
reports = ["leaderboard", stored, "--out", "."], ["check", stored, "--against", stored, "--out", "."]
for line in (["--help"], ["list"], ["plan", "characters"], *reports):
    assert not app(line, standalone_mode=False)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, capture_output=True)


def test_list_shows_every_name_with_a_description(command):
    out = command("list")[1]
    assert all(re.search(rf"^  {name} +\S", out, re.M) for names in BUILT_IN.values() for name in names)
    assert "eta_u=3.0" in out and "sandbox-many" in out


def test_plan_prints_cases_as_text_that_no_spreadsheet_runs(command):
    Path("p.txt").write_text("=cmd()\nTwo Foxes\n")
    code, out, err = command("plan --prompts p.txt --workers 2 --out x --compile")
    assert out.splitlines() == [
        "case_number,prompt,seed,sample,concept,edit",
        "0,'=cmd(),0,0,,",
        "1,Two Foxes,1,0,fox,",
    ]
    assert code == 0 and "prompt: 2 images a model" in err


def test_a_failed_method_exits_with_3_and_shows_why(command, small):
    Path("bad.py").write_text("def erase(pipe, concepts):\n    raise KeyError('[red]oops')\n")
    code, out, _ = command(f"run {small} --method bad.py:erase")
    assert code == 3 and "[red]oops" in out and Path("runs/small/leaderboard.csv").exists()


@pytest.mark.parametrize("line", ["run --debug", "--debug run"])
def test_debug_shows_the_traceback_before_or_after_run(command, monkeypatch, line):
    monkeypatch.setattr("eraselab.run", lambda *_, **__: 1 / 0)
    assert "Traceback" in command(line)[2] and "Traceback" not in command("run")[2]


def test_option_values_take_the_type_of_their_argument():
    def erase(
        pipe, concepts, text="", count=1, names: list[str] | None = None, table: dict[str, float] | None = None
    ): ...

    given = parse_options('text=1, or 2,count=3,names=a b+c,table={"x": 1, "y": 2}')
    assert checked_options(erase, given, "mine") == {
        "text": "1, or 2", "count": 3, "names": ["a b", "c"], "table": {"x": 1.0, "y": 2.0},
    }  # fmt: skip
    with pytest.raises(BadInput, match="twice"):
        parse_options("a=1,a=2")


def test_an_installed_package_adds_a_method_by_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[eraselab.methods]\ntheirs = their_method:erase\n")
    (tmp_path / "their_method.py").write_text("def erase(pipe, concepts, *, k=1): return pipe\n")
    monkeypatch.syspath_prepend(tmp_path)
    choice = MethodSpec.parse("theirs:k=2")
    assert choice.options == {"k": 2} and not choice.is_cached
