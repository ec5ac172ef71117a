"""A suite's named lists: what methods get of them, and when they are read."""

from pathlib import Path

import pytest

import eraselab
from eraselab.errors import BadInput
from eraselab.methods import mace
from eraselab.methods.common.closed_form import Texts, keys_and_values
from eraselab.storage.records import read_record
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "prompts"
FROM_FILE = """
held_out = ["bus"]
lists.mine = { file = "keep.csv", column = "thing", prefix = "a photo of " }
method.uce.keep = "@mine"
"""


@pytest.fixture
def with_list(suite_file, tmp_path):
    (tmp_path / "keep.csv").write_text("id,thing\n1,a photo of rose\n2,Foxes\n3,WOLF\n4,bus\n5,rose\n")
    return suite_file(FROM_FILE)


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_a_method_gets_a_list_in_the_suites_spelling_and_without_held_out_concepts(with_list):
    job = Job(load_suite(with_list), methods=["uce", "rece:keep=@candidates"])
    listed, candidates = map(job.with_lists, job.methods[1:])
    assert listed.options["keep"] == ["rose", "fox", "wolf"] and candidates.options["keep"] == ["fox", "wolf"]


def test_a_list_acts_as_if_it_were_typed_and_a_record_only_names_it(with_list, tmp_path):
    board = eraselab.run(with_list, methods=["uce", "uce:keep=rose+wolf"], limit=3, out=tmp_path / "run")
    records = {record.method: record for record in map(read_record, tmp_path.glob("run/scores/**/*.parquet"))}
    listed, typed = records["uce"], records["uce:keep=rose+wolf"]
    assert listed.models == typed.models and listed.provenance["options"]["keep"] == ["@mine"]
    assert set(listed.scores.query("kept")["concept"]) == {"wolf"} and set(board["status"]) == {"ok"}


def test_a_misspelt_or_malformed_list_is_refused(suite_file):
    with pytest.raises(BadInput, match="did you mean '@artists'"):
        eraselab.plan(methods="uce:keep=@artist")
    with pytest.raises(BadInput, match="either names or a file"):
        load_suite(suite_file("lists.empty = {}"))


def test_only_the_lists_of_the_chosen_methods_are_downloaded(offline, tmp_path):
    assert Job(load_suite("styles"), methods=["esd"]).lists == []
    assert "  coco_object_retain.csv: 0.0 MB" in eraselab.plan("styles").attrs["totals"]
    with pytest.raises(BadInput, match="(?s)artists1734.*coco_30k.*coco_object_retain.*stable-diffusion-v1-4"):
        eraselab.fetch("styles")
    with pytest.raises(BadInput, match="artists1734_prompts.csv is not in the cache"):
        eraselab.run("styles", model="sandbox", methods="rece", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the UCE paper's prompt files")
def test_the_published_artists_are_kept_in_styles_and_drawn_alike_for_coco(offline, tmp_path):
    (tmp_path / "cache").mkdir()
    for file in PUBLIC.iterdir():
        (tmp_path / "cache" / file.name).symlink_to(file)
    job = Job(load_suite("styles"), methods=["rece"])
    keep = job.with_lists(job.methods[1]).options["keep"]
    # The list has Caravaggio, but not the other Michelangelo. A method skips its target by this spelling.
    assert len(keep) == 1734 and set(job.concepts.names) - set(keep) == {"Michelangelo"}

    (tmp_path / "captions.txt").write_text("a kite")
    on_coco = Job(load_suite("artists-coco"), [tmp_path / "captions.txt"])
    assert on_coco.targets == Job(load_suite("artists")).targets and not on_coco.sensitive


def test_mace_moves_the_captions_that_it_keeps_less(sandbox_pipe, worker, ctx):
    caption = "a bus at night"
    rows, w0 = Texts(sandbox_pipe).rows(caption).float(), keys_and_values(sandbox_pipe)[0].weight.detach().clone()

    def moved(**options):
        pipe = mace.erase(worker.host.copy(), ["fox"], ctx, steps=1, images=1, templates=["a {}"], lam=1, **options)
        return ((keys_and_values(pipe)[0].weight - w0) @ rows.T).norm()

    assert moved(captions=(caption,), caption_scale=100) < 0.1 * moved()
