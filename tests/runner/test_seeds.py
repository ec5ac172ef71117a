"""Seeds and grids in a real run."""

import pytest

import eraselab
from eraselab.engine.backbones.base import Backbone
from eraselab.plugins.spec import MethodSpec
from eraselab.storage.merging import read_folder

BRIEF = "steps=3,trajectories=2,sampling_steps=4"


def test_a_seed_can_be_added_later_and_a_change_of_settings_displaces_all(suite_file, tmp_path):
    def run(seeds, eta=1):
        suite = suite_file(f"method.esd.eta = {eta}")
        eraselab.run(suite, methods=f"esd:name=Ours,{BRIEF}", seeds=seeds, out=tmp_path / "run", workers=1)
        return {
            record.seed: record.models["fox"] for record in read_folder(tmp_path / "run") if record.method == "Ours"
        }

    first, both = run(0), run(7)
    assert both[0] == first[0] != both[7]
    assert run(7, eta=2).keys() == {7}
    moved = [record for record in read_folder(tmp_path / "run/earlier") if record.method == "Ours"]
    assert {record.seed: record.models["fox"] for record in moved} == both


@pytest.mark.parametrize("method", ["esd", "ace:priors=wolf+bus,gamma_images=1"])
def test_settings_share_the_frozen_models_work_and_get_the_same_updates(worker, monkeypatch, method):
    rows, predict = [], Backbone.predict
    monkeypatch.setattr(Backbone, "predict", lambda self, x, *rest: rows.append(len(x)) or predict(self, x, *rest))

    def erase(lr, forget):
        if forget:
            worker.host.memory.clear()
        rows.clear()
        spec = MethodSpec.parse(f"{method}{',' if ':' in method else ':'}{BRIEF},latents=frozen,lr={lr}")
        return worker.erase(spec, worker.job.targets[0]).key, len(rows)

    alone, passes = erase(1e-3, forget=True)
    other, _ = erase(1e-2, forget=True)
    assert erase(1e-3, forget=False) == (alone, 3) and passes > 3 and other != alone


def test_a_teacher_that_learns_shares_nothing_with_other_settings(worker):
    def erase(lr):
        spec = MethodSpec.parse(f"sdd:{BRIEF},noisy=1,refresh=1,decay=0.5,lr={lr}")
        return worker.erase(spec, worker.job.targets[0]).key

    worker.host.memory.clear()
    alone = erase(1e-3)
    worker.host.memory.clear()
    assert erase(1e-2) != alone and erase(1e-3) == alone


def test_whoever_has_the_weights_switches_steering_off(suite_file, tmp_path):
    suite = suite_file("sampler.steps = 10")
    board = eraselab.run(suite, methods=["sld", "uce"], attacks=["prompt", "unguarded"], out=tmp_path, workers=1)
    found = board.set_index(["method", "attack"])["acc_e"]
    assert found["sld", "prompt"] <= 25 and found["sld", "unguarded"] == found["none", "prompt"] == 100
    assert found["uce", "unguarded"] == found["uce", "prompt"]
