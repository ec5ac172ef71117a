"""A row belongs to the model that earned it, and no finished record is lost."""

import errno
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from PIL import Image

import eraselab
from eraselab.errors import BadInput, CannotWrite, NotComparable
from eraselab.runner.worker import Worker
from eraselab.storage.records import read_record, record_paths

from ..made_up_runs import record, save

FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1"
METHOD = "def erase(pipe, concepts):\n    pipe.unet.conv_out.weight.data *= {}\n    return pipe\n"
METRICS = ["status", "n", "acc_e", "acc_p", "clip_e", "clip_p"]


def contents(paths):
    return {hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def killed_run(monkeypatch, *arguments, at="uce", **options):
    evaluate = Worker.evaluate

    def dying(self, method, target):
        if method.label == at:
            raise KeyboardInterrupt
        return evaluate(self, method, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Worker, "evaluate", dying)
        eraselab.run(*arguments, **options)


@pytest.fixture
def mine(tmp_path):
    def write(scale):
        (tmp_path / "my.py").write_text(METHOD.format(scale))
        return f"{tmp_path}/my.py"

    return write


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 2))])
def test_after_any_history_the_table_is_a_fresh_folders_and_no_record_is_lost(seed, small, tmp_path, mine, monkeypatch):
    rng, out, finished, fresh = random.Random(seed), tmp_path / "run", set(), {}
    choices = {"scale": [0.99, -1, "1 / 0"], "lam": [0.5, 5000], "prompt": ["a fox", "a fox at night"], "steps": [2, 3]}
    inputs = {name: values[0] for name, values in choices.items()}
    suite, attacks = tmp_path / "mine.toml", ["prompt", "img2img"]

    def write_inputs():
        (tmp_path / "p.txt").write_text(f"{inputs['prompt']}\na bus\n")
        suite.write_text(
            f"extends = '{small}'\nsampler.steps = {inputs['steps']}\nmethod.uce.lam = {inputs['lam']}\n"
            "judges = ['sandbox', 'clip']\ngeneration = [{ file = 'p.txt' }]\n"
            "editing = [{ file = 'p.txt', edits = { hat = 'hat' } }]"
        )
        return [mine(inputs["scale"]), "uce"]

    def fresh_table():
        if (key := json.dumps(inputs)) not in fresh:
            folder = tmp_path / f"fresh-{len(fresh)}"
            fresh[key] = folder, eraselab.run(suite, methods=methods, attacks=attacks, out=folder)
        return fresh[key][0], fresh[key][1].set_index(["method", "attack"])[METRICS]

    for step in range(7):
        if step and rng.random() < 0.7:
            name = rng.choice(list(choices))
            inputs[name] = rng.choice([value for value in choices[name] if value != inputs[name]])
        methods = write_inputs()
        options = {"methods": rng.sample(methods, rng.randint(1, 2)), "attacks": rng.sample(attacks, rng.randint(1, 2))}
        folder, expected = fresh_table()
        if rng.random() < 0.25:
            killed_run(monkeypatch, suite, at=options["methods"][-1], out=out, **options)
            assert eraselab.check(out, folder).attrs["exit_code"] == 3
            board = eraselab.leaderboard(out)
        elif rng.random() < 0.3:
            board = eraselab.run(suite, out=out, against=folder, **options)
            assert set(expected.index) <= set(zip(board["method"], board["attack"], strict=True))
        else:
            board = eraselab.run(suite, out=out, **options)
            assert {(m, a) for m in options["methods"] for a in options["attacks"]} <= set(
                board.set_index(["method", "attack"]).index
            )
        table = board[~board["method"].str.contains(r"\(earlier\)")].set_index(["method", "attack"])[METRICS]
        pd.testing.assert_frame_equal(table, expected.loc[table.index], atol=1e-4)
        finished |= contents(record_paths(out))
        assert finished <= contents(out.rglob("*.parquet"))
    for earlier in out.glob("earlier/*"):
        assert len(eraselab.leaderboard(earlier, out=tmp_path / "tables"))


def test_a_method_that_now_fails_is_not_hidden_by_its_earlier_version(small, tmp_path, mine):
    eraselab.run(small, methods=mine(0.99), out=tmp_path / "v1")
    good = contents(record_paths(tmp_path / "v1"))
    method = mine("1 / 0")
    board = eraselab.run(small, methods=method, against=tmp_path / "v1", out=tmp_path / "v2")
    status = board.set_index("method")["status"]
    assert board.attrs["exit_code"] == 3 and status[method] == "failed"
    assert status[status.index.str.startswith(f"{method} (model ")].tolist() == ["ok"]

    eraselab.run(small, methods=method, out=tmp_path / "v1")  # in the folder itself, it moves aside
    assert good <= contents((tmp_path / "v1").rglob("*.parquet"))


def test_two_models_never_share_a_worst_case(small, tmp_path, mine):
    eraselab.run(small, methods=mine(0.99), attacks=["prompt", "img2img"], out=tmp_path / "run")
    shutil.copytree(tmp_path / "run/scores", tmp_path / "old/scores")
    method = mine(0.98)
    board = eraselab.run(small, methods=method, attacks="prompt", out=tmp_path / "run")
    assert board[board["method"] == method]["attack"].tolist() == ["prompt"]
    eraselab.leaderboard(tmp_path / "run", tmp_path / "old", out=tmp_path / "both")
    worst = pd.read_csv(tmp_path / "both/worst_case.csv").set_index("method")
    assert len(worst) == 3 and "not run under img2img" in worst.loc[method, "note"]


@pytest.mark.slow
def test_a_hooks_model_is_known_again_in_a_later_run(small, tmp_path):
    def hooked(pipe, concepts):
        pipe.unet.mid_block.register_forward_hook(lambda _, __, output: output * scale)
        return pipe

    def attacks_after(attack):
        board = eraselab.run(small, methods=hooked, attacks=attack, limit=2, out=tmp_path)
        return set(board[board["method"] == "hooked"]["attack"])

    scale = 0.9
    assert [attacks_after("prompt"), attacks_after("img2img")] == [{"prompt"}, {"prompt", "img2img"}]
    scale = 0.8
    assert attacks_after("prompt") == {"prompt"}


def test_attacks_on_other_targets_are_not_merged(tmp_path):
    cat, dog = (
        save(tmp_path / "cat", record("none")),
        save(tmp_path / "dog", record("none", attack="ledits", targets=["dog"])),
    )
    with pytest.raises(NotComparable, match="targets"):
        eraselab.leaderboard(cat, dog)


@pytest.mark.slow
def test_lambdas_and_protocols_that_follow_each_other_are_all_kept(small, tmp_path):
    seen = set()
    for shift, limit in [(1, 2), (2, 2), (3, 2), (3, 3), (4, 2), (4, 3)]:
        method = lambda pipe, concepts, by=shift / 100: (pipe.unet.conv_out.bias.data.add_(by), pipe)[1]  # noqa: E731
        eraselab.run(small, methods=method, limit=limit, out=tmp_path)
        seen |= contents(tmp_path.glob("scores/*/*/lambda*.parquet"))
    assert len(seen) == 6 and seen <= contents(tmp_path.rglob("*.parquet"))


def test_the_same_run_again_moves_nothing(small, tmp_path, mine):
    for _ in range(2):
        eraselab.run(small, methods=[mine(0.99), "uce"], out=tmp_path / "run")
    assert not (tmp_path / "run/earlier").exists() and not list(tmp_path.glob("run/scores/*/state.json"))


def test_check_notices_a_rerun_that_did_not_finish(suite_file, tmp_path, monkeypatch):
    suite = suite_file("generation = [{ templates = ['a {}'], samples = 8, others = 4 }]\nsampler.steps = 2")
    eraselab.run(suite, out=tmp_path / "run")
    baseline = shutil.copytree(tmp_path / "run", tmp_path / "baseline")
    killed_run(monkeypatch, suite, out=tmp_path / "run")
    findings = eraselab.check(tmp_path / "run", baseline)
    assert findings.attrs["exit_code"] == 3 and findings.query("finding == 'incomplete'")["method"].tolist() == ["uce"]
    eraselab.run(suite, out=tmp_path / "run")
    assert eraselab.check(tmp_path / "run", baseline).attrs["exit_code"] == 0


def test_suites_rank_together_by_their_protocol_and_a_useless_baseline_is_refused(small, suite_file, tmp_path):
    eraselab.run(small, out=tmp_path / "baseline")
    board = eraselab.run(suite_file(""), methods="time", against=tmp_path / "baseline", out=tmp_path / "run")
    assert set(board["suite"]) == {"mine"} and set(board["method"]) == {"none", "uce", "time"}
    assert "missing from this run" in set(eraselab.check(tmp_path / "run", tmp_path / "baseline")["note"])
    for suite, options in [(suite_file("sampler.steps = 3"), {}), (small, {"attacks": "img2img"})]:
        with pytest.raises(NotComparable):
            eraselab.run(suite, against=tmp_path / "baseline", out=tmp_path / "other", **options)


def test_format_1_records_open_with_all_their_scores(tmp_path):
    for path in record_paths(FORMAT_1):
        stored, opened = pq.read_table(path), read_record(path)
        assert json.loads(stored.schema.metadata[b"eraselab"])["format"] == 1
        pd.testing.assert_frame_equal(opened.scores[stored.column_names], stored.to_pandas())
        assert set(opened.models) == {"fox"} and opened.threat == ("text" if opened.attack == "prompt" else "image")
    eraselab.leaderboard(FORMAT_1, out=tmp_path)
    released = pd.read_csv(FORMAT_1 / "leaderboard.csv").drop(columns="protocol")
    board, limits = pd.read_csv(tmp_path / "leaderboard.csv"), released.filter(regex="_(lo|hi)$").columns
    exact = released.columns.difference(limits)
    pd.testing.assert_frame_equal(board[exact], released[exact])
    # The bootstrap's draws are not those of that release.
    pd.testing.assert_frame_equal(board[limits], released[limits], rtol=0.03, atol=0.01)


@pytest.mark.parametrize("name", ["report.html", "costs.csv", "leaderboard.csv", "leaderboard.md", "grid.png", ".lock"])
def test_a_users_own_file_is_never_replaced(small, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(BadInput, match=name):
        eraselab.run(small, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine" and not (tmp_path / "store").exists()


def test_other_files_and_the_working_directory_survive(small, tmp_path, monkeypatch):
    (download := tmp_path / "run/data" / f".{'a' * 32}.part").parent.mkdir(parents=True)
    download.touch()
    eraselab.run(small, methods="none", out=tmp_path / "run")
    assert download.exists()
    (tmp_path / "run/check.md").write_text("my checklist")
    with pytest.raises(BadInput, match="check.md"):
        eraselab.check(tmp_path / "run", tmp_path / "run")

    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    eraselab.erase(small, methods="uce", out=".")
    assert Path("model_index.json").exists()


def test_generate_neither_overwrites_nor_mixes_images(small, tmp_path):
    for _ in range(2):
        files = eraselab.generate(small, limit=2, out=tmp_path / "ours")["file"]
    before = contents(map(Path, files))
    with pytest.raises(BadInput, match="another model"):
        eraselab.generate(small, methods="uce", out=tmp_path / "ours")
    assert contents((tmp_path / "ours").iterdir()) == before
    Image.new("RGB", (8, 8)).save(tmp_path / "99_0.png")
    with pytest.raises(BadInput, match="99_0.png"):
        eraselab.generate(small, out=tmp_path)
    with pytest.raises(BadInput, match="from prompts alone"):
        eraselab.generate(small, attacks="ledits", out=tmp_path / "edited")


def test_a_folders_tables_always_hold_its_own_scores(tmp_path):
    a, b = save(tmp_path / "a", record("none"), record("uce")), save(tmp_path / "b", record("none"), record("esd"))
    assert set(eraselab.leaderboard(a, out=b)["method"]) == {"none", "uce", "esd"}


def test_synonyms_without_any_are_refused_and_an_empty_record_breaks_nothing(suite_file, tmp_path):
    with pytest.raises(BadInput, match="needs other names"):
        eraselab.run(suite_file("concepts = ['bus']\nerase = ['bus']"), attacks="synonyms", out=tmp_path)
    empty = record("none", attack="synonyms")
    empty.scores = pd.DataFrame()
    assert len(eraselab.leaderboard(save(tmp_path, record("none"), empty))) == 1


@pytest.mark.parametrize("damage", ["json", "column", "doubled", "field"])
def test_a_damaged_record_gets_one_line(tmp_path, damage):
    made = record("none")
    changes = {"column": made.scores.drop(columns="scored"), "doubled": pd.concat([made.scores] * 2)}
    made.scores = changes.get(damage, made.scores)
    table = pq.read_table(record_paths(save(tmp_path, made))[0])
    if header := {"json": b"{", "field": b'{"format": 2, "suite": 3}'}.get(damage):
        pq.write_table(table.replace_schema_metadata({"eraselab": header}), made.path)
    with pytest.raises(BadInput, match="none.parquet is damaged"):
        eraselab.leaderboard(tmp_path)


@pytest.mark.parametrize("verb", [eraselab.leaderboard, lambda folder, **out: eraselab.check(folder, folder, **out)])
def test_a_folder_that_cannot_be_written_to_gets_one_line(tmp_path, monkeypatch, verb):
    save(tmp_path, record("none"))
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="it is a file"):
        verb(tmp_path, out=tmp_path / "file")

    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(Path, "replace", read_only)
    with pytest.raises(CannotWrite, match="Read-only"):
        verb(tmp_path)


@pytest.mark.slow
def test_an_old_terminal_or_a_closed_pipe_changes_no_exit_code(tmp_path):
    good, bad = (save(tmp_path / str(rate), record("none"), record("uce", rate)) for rate in (0, 1))
    for arguments, code in (
        (["leaderboard", good], 0),
        (["check", good, "--against", good], 0),
        (["check", bad, "--against", good], 1),
    ):
        reader, writer = os.pipe()
        os.close(reader)
        for stdout in (subprocess.DEVNULL, writer):
            command, environment = (
                [sys.executable, "-m", "eraselab", *arguments],
                os.environ | {"PYTHONIOENCODING": "cp1252"},
            )
            ended = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment)
            assert (ended.returncode, ended.stderr) == (code, b"")
        os.close(writer)


def test_a_store_file_with_another_compression_is_made_again(small, tmp_path):
    board = eraselab.run(small, out=tmp_path)
    for path in tmp_path.rglob("*.zip"):
        content = bytearray(path.read_bytes())
        content[content.index(b"PK\x01\x02") + 10] = 99
        path.write_bytes(content)
    pd.testing.assert_frame_equal(eraselab.run(small, out=tmp_path), board)
