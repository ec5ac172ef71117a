"""What all judges share: missing weights, remembered results and reading files."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from eraselab.errors import BadInput
from eraselab.judges import fid
from eraselab.judges.batches import Memo
from eraselab.judges.classifiers import Resnet50
from eraselab.judges.files import checked_images, judge_files
from eraselab.judges.lpips import Lpips


@pytest.mark.parametrize(
    ("judge", "file"),
    [(Lpips, "alexnet-owt-7be5be79.pth"), (Resnet50, "resnet50-11ad3fa6.pth"), (fid.Fid, "weights-inception-2015")],
)
def test_missing_weights_say_what_to_fetch_and_where(torch_cache, judge, file):
    with pytest.raises(BadInput, match=f"download https://.*{file}") as caught:
        judge("cpu")
    assert str(torch_cache) in str(caught.value) and "\n" not in str(caught.value)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=8), max_size=6))
def test_memo_is_right_and_bounded(calls):
    memo = Memo(lambda items: torch.tensor(items, dtype=torch.float32)[:, None].expand(-1, 2**16), megabytes=1)
    for items in calls:
        assert memo(items)[:, 0].tolist() == items
        assert len(memo.known) <= 4


def test_memo_still_helps_when_the_items_just_outgrow_it():
    computed = []

    def compute(items):
        computed.extend(items)
        return torch.zeros(len(items), 2**12)  # 64 fit

    memo, state = Memo(compute, megabytes=1), random.getstate()
    for item in [*range(70)] * 5:
        memo([item])
    assert len(computed) < 2 * 70 and random.getstate() == state


def test_files_stream_in_order_and_bad_paths_are_named(tmp_path):
    class Brightness:
        needs_reference = False

        def score(self, pictures):
            assert len(pictures) < 70
            return [{"value": int(picture.pixels[0, 0, 0])} for picture in pictures]

    for paths, message in [([tmp_path], "no images"), ([tmp_path / "absent.png"], "absent.png"), ([], "at least one")]:
        with pytest.raises(BadInput, match=message):
            checked_images(paths)
    for value in range(70):
        Image.new("L", (4, 4), value).save(tmp_path / f"{value:02}.PNG")
    for other in ("notes.txt", "._00.png"):
        (tmp_path / other).write_text("not an image")
    assert judge_files(Brightness(), [tmp_path])["value"].tolist() == list(range(70))
    with pytest.raises(BadInput, match="cannot read the image.*notes.txt"):
        judge_files(Brightness(), [tmp_path / "notes.txt"])
    with pytest.raises(BadInput, match="leave out --reference"):
        judge_files(Brightness(), [tmp_path], reference=[tmp_path])
