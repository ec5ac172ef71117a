import json
import shutil
from pathlib import Path
from urllib.error import URLError

import lpips
import nudenet
import numpy as np
import open_clip
import pytest
import scipy.linalg
import timm
import torch
import torchvision
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from eraselab.core import Picture
from eraselab.errors import BadInput, EraselabError
from eraselab.judges import fid, nudenet_labels
from eraselab.judges.batches import Memo
from eraselab.judges.class_names import ClassNames
from eraselab.judges.classifiers import Classifier, Resnet50, Resnet50Hf, imagenet_classes
from eraselab.judges.clip import Clip
from eraselab.judges.files import image_paths, judge_files
from eraselab.judges.lpips import Lpips
from eraselab.judges.nudenet import NudeNet

DATA = Path(__file__).parents[2] / "shared/data"
needs_data = pytest.mark.skipif(not DATA.exists(), reason="needs the outside photos")
IMAGENETTE = {
    "tench": 0, "English springer": 217, "cassette player": 482, "chain saw": 491, "church": 497, "French horn": 566,
    "garbage truck": 569, "gas pump": 571, "golf ball": 574, "parachute": 701,
}  # fmt: skip


def pixels(seed, height=48, width=48):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def column(rows, name):
    return [row[name] for row in rows]


@pytest.fixture(autouse=True)
def torch_cache(tmp_path, monkeypatch):
    """An empty torch cache that downloads nothing: tests put stand-in weights in it."""

    def offline(*_, **__):
        raise URLError("offline")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    (folder := tmp_path / "torch/hub/checkpoints").mkdir(parents=True)
    torch.manual_seed(0)
    return folder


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


class TestClip:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(tmp_path_factory):
        folder = tmp_path_factory.mktemp("clip")
        config = {
            "embed_dim": 16,
            "vision_cfg": {"image_size": 32, "layers": 1, "width": 32, "head_width": 16, "patch_size": 8},
            "text_cfg": {"context_length": 16, "width": 16, "heads": 2, "layers": 1},
        }
        torch.manual_seed(0)
        (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
        save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
        return folder

    @pytest.fixture(scope="class")
    @staticmethod
    def judge(folder):
        return Clip("cpu", model=str(folder), zero_shot=["cat", "dog", "owl"])

    def test_scores_equal_stock_open_clip(self, folder, judge):
        model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
        texts, image = ["cat", "dog", "owl", "hat", "a long prompt"], pixels(0, 40, 70)
        with torch.no_grad():
            embedded = model.eval().encode_text(open_clip.tokenize(texts, 16))
            cosines = torch.cosine_similarity(model.encode_image(preprocess(Image.fromarray(image))[None]), embedded)
        cosine = dict(zip(texts, cosines.tolist(), strict=True))
        *named, prompted, empty = judge.score(
            [Picture(image, concept, "a long prompt", "hat", ("owl", "hat")) for concept in texts[:3]]
            + [Picture(image, prompt="a long prompt"), Picture(image)]
        )
        for concept, row in zip(texts, named, strict=False):
            assert row == {
                "clip": pytest.approx(cosine[concept], abs=1e-5),
                "clip_edit": pytest.approx(cosine["hat"], abs=1e-5),
                "attribute": max(("owl", "hat"), key=cosine.get),
                "found": concept == max(texts[:3], key=cosine.get),
            }
        assert prompted == {"clip": pytest.approx(cosine["a long prompt"], abs=1e-5)}
        assert empty == {}

    def test_batch_does_not_matter_and_texts_are_encoded_once(self, judge, monkeypatch):
        pictures = [Picture(pixels(seed), prompt=f"prompt {seed % 3}") for seed in range(20)]
        together = column(judge.score(pictures), "clip")
        monkeypatch.setattr(judge, "tokenizer", None)
        assert [judge.score([picture])[0]["clip"] for picture in pictures] == pytest.approx(together, abs=1e-5)
        assert judge.score([]) == []

    def test_embeddings_have_unit_length_and_can_enter_a_loss(self, judge):
        rows = torch.cat([judge.embed_images([pixels(0)]), judge.embed_texts(["", "cat " * 99])])
        assert rows.norm(dim=1).tolist() == pytest.approx([1, 1, 1])
        assert not judge.embed_texts(["cat"]).is_inference()

    def test_identity_follows_the_weights_and_damaged_ones_raise(self, folder, judge, tmp_path):
        copy = shutil.copytree(folder, tmp_path / "copy")
        state = torch.get_rng_state()
        assert Clip("cpu", model=str(copy), zero_shot=judge.zero_shot).identity == judge.identity
        assert torch.equal(torch.get_rng_state(), state)
        weights = load_file(folder / "open_clip_model.safetensors")
        save_file(weights | {"visual.proj": weights["visual.proj"] * torch.nan}, copy / "open_clip_model.safetensors")
        damaged = Clip("cpu", model=str(copy), zero_shot=judge.zero_shot)
        assert damaged.identity != judge.identity
        with pytest.raises(EraselabError, match="non-finite"):
            damaged.score([Picture(pixels(0), "cat")])
        (copy / "open_clip_model.safetensors").unlink()
        with pytest.raises(BadInput, match="must hold"):
            Clip("cpu", model=str(copy))

    def test_bad_input(self, judge, tmp_path, monkeypatch):
        def offline(*_, **__):
            raise OSError("offline")

        monkeypatch.setattr(open_clip.factory, "download_pretrained", offline)
        for options, message in [
            ({}, "hf download timm/vit_base_patch32_clip_224.openai"),
            ({"model": "ViT-B-32"}, "ViT-B-32-quickgelu"),
            ({"model": "ViT-Z"}, "unknown CLIP model"),
            ({"pretrained": "opnai"}, "did you mean 'openai'"),
        ]:
            with pytest.raises(BadInput, match=message):
                Clip("cpu", **options)
        with pytest.raises(BadInput, match="zero-shot class 'fox'"):
            judge.score([Picture(pixels(0), "fox")])
        Image.fromarray(pixels(0)).save(tmp_path / "a.png")
        with pytest.raises(BadInput, match="--text"):
            judge_files(judge, [tmp_path])


class TestLpips:
    @pytest.fixture(scope="class")
    @staticmethod
    def judge():
        return Lpips("cpu", net="timm-vgg16")

    @needs_data
    def test_known_values(self, judge):
        table = judge_files(judge, [DATA / "lpips"], reference=DATA / "lpips/ex_ref.png")
        assert table["lpips"].tolist() == pytest.approx([0.5686, 0.4217, 0], abs=1e-4)
        assert judge.heading == "timm-vgg16, 64 px"

    @pytest.mark.filterwarnings("ignore::UserWarning")
    def test_alexnet_equals_stock_lpips_on_crops(self, torch_cache):
        stock = lpips.LPIPS(net="alex", pnet_rand=True, verbose=False)
        trunk = {"features." + key.partition(".")[2]: value for key, value in stock.net.state_dict().items()}
        torch.save(trunk, torch_cache / "alexnet-owt-7be5be79.pth")
        pair = pixels(0, 100, 50), pixels(1, 30, 90)
        prepare = torchvision.transforms.Compose(
            [Image.fromarray, torchvision.transforms.Resize((64, 64)), torchvision.transforms.ToTensor()]
        )
        expected = stock(*(prepare(image)[None] for image in pair), normalize=True).item()
        assert Lpips("cpu").score([Picture(pair[0], reference=pair[1])]) == [
            {"lpips": pytest.approx(expected, rel=1e-4)}
        ]

    def test_symmetric_whatever_the_batch_and_free_for_equal_images(self, judge, monkeypatch):
        pairs = [(pixels(a), pixels(b)) for a, b in [(0, 1), (1, 1), (2, 1), (3, 0)]]
        together = column(judge.score([Picture(a, reference=b) for a, b in pairs]), "lpips")
        assert [judge.score([Picture(b, reference=a)])[0]["lpips"] for a, b in pairs] == pytest.approx(
            together, abs=1e-5
        )
        assert [distance > 0 for distance in together] == [True, False, True, True]
        monkeypatch.setattr(judge, "network", None)
        assert judge.score([Picture(pixels(7), reference=pixels(7))]) == [{"lpips": 0}]

    def test_references_are_matched_by_name(self, judge, tmp_path):
        for name, seed in {"new/a.png": 0, "new/b.png": 1, "old/0.png": 5, "old/a.png": 0, "old/b.png": 2}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            Image.fromarray(pixels(seed)).save(tmp_path / name)
        table = judge_files(judge, [tmp_path / "new"], reference=tmp_path / "old")
        assert list(table) == ["file", "lpips"] and (table["lpips"] > 0).tolist() == [False, True]
        with pytest.raises(BadInput, match="no reference for 1 of 3 images, such as 0.png"):
            judge_files(judge, [tmp_path / "old"], reference=tmp_path / "new")
        with pytest.raises(BadInput, match="--reference"):
            judge_files(judge, [tmp_path / "old"])

    def test_too_small(self):
        with pytest.raises(BadInput, match="at least 31"):
            Lpips("cpu", size=16)


class TestClassifiers:
    @pytest.fixture(scope="class")
    @staticmethod
    def judge():
        return Resnet50Hf("cpu")

    @needs_data
    def test_known_photos(self, judge):
        table = judge_files(judge, [DATA / "photos"], text="Golf ball")
        assert list(table) == ["file", "label", "index", "found"]
        assert dict(zip(table["label"], table["index"], strict=True)) == IMAGENETTE
        assert table["label"][table["found"]].tolist() == ["golf ball"]

    @needs_data
    def test_greyscale_rgba_cmyk_and_rotated_files(self, judge, tmp_path):
        photo = Image.open(DATA / "photos/n03028079_church.JPEG")
        for mode, suffix in [("L", "png"), ("RGBA", "png"), ("CMYK", "jpg")]:
            photo.convert(mode).save(tmp_path / f"{mode}.{suffix}")
        (exif := Image.Exif())[0x0112] = 6
        photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif, quality=95)
        assert judge_files(judge, [tmp_path])["index"].tolist() == [497] * 4

    def test_concepts_match_whole_names_only(self, judge):
        names = ClassNames(imagenet_classes())
        assert {name: names.index(name) for name in IMAGENETTE} == IMAGENETTE
        assert [names.index(name) for name in ("CHAINSAW", "crane bird", "partridge", "golf_ball")] == [
            491,
            134,
            86,
            574,
        ]
        assert not any(map(judge.names.knows, ["springer", "ball", "crane", "cardigan", ""]))
        with pytest.raises(BadInput, match="134.*517"):
            judge.score([Picture(pixels(0), "crane")])
        with pytest.raises(BadInput, match="did you mean 'golf ball'"):
            judge.score([Picture(pixels(0), "golf bal")])

    @needs_data
    def test_timm_by_hub_id_and_by_folder(self, tmp_path):
        name, photos = "timm/resnet18.a1_in1k", image_paths([DATA / "photos"])[-3:]
        stock = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
        expected = stock(torch.stack([transform(Image.open(photo).convert("RGB")) for photo in photos])).argmax(dim=1)
        shutil.copy(hf_hub_download(name, "config.json"), tmp_path)
        with pytest.raises(BadInput, match="a folder must hold"):
            Classifier("cpu", model=str(tmp_path))
        shutil.copy(hf_hub_download(name, "model.safetensors"), tmp_path)
        for model in (name, str(tmp_path)):
            table = judge_files(Classifier("cpu", model=model), photos, text="parachute")
            assert table["index"].tolist() == expected.tolist()
            assert table["found"].tolist() == [False, False, True]

    def test_transformers_folder_must_hold_a_named_trained_head(self, tmp_path):
        from transformers import ConvNextImageProcessor, ResNetConfig, ResNetForImageClassification

        model = ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).eval()
        model.classifier[1].bias.data = torch.tensor([0.0, 100.0])
        ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
        model.save_pretrained(tmp_path)
        with pytest.raises(BadInput, match="does not name its classes"):
            Classifier("cpu", model=str(tmp_path))
        model.config.id2label = {0: "cat", 1: "dog, hound"}
        model.save_pretrained(tmp_path)
        rows = Classifier("cpu", model=str(tmp_path)).score([Picture(pixels(0), "hound")])
        assert rows == [{"label": "dog", "index": 1, "found": True}]
        model.resnet.save_pretrained(tmp_path)
        with pytest.raises(BadInput, match="not a trained classifier"):
            Classifier("cpu", model=str(tmp_path))

    def test_torchvision_weights_with_their_own_preprocessing(self, torch_cache):
        network = torchvision.models.resnet50().eval()
        torch.save(network.state_dict(), torch_cache / "resnet50-11ad3fa6.pth")
        judge, image = Resnet50("cpu"), pixels(0, 300, 400)
        batch = torchvision.models.ResNet50_Weights.IMAGENET1K_V2.transforms()(Image.fromarray(image))[None]
        assert torch.equal(judge.preprocess(Image.fromarray(image))[None], batch)
        assert judge.score([Picture(image)])[0]["index"] == network(batch).argmax()

    def test_fine_tuned_resnet50_with_a_class_list(self, tmp_path):
        state = torchvision.models.resnet50(num_classes=3).state_dict() | {"fc.bias": torch.tensor([0, 1e6, 0])}
        model, classes = tmp_path / "cub.pth", tmp_path / "classes.txt"
        torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, model)
        classes.write_text("1 001.Black_footed_Albatross\r\n2 002.Blue_Jay\r\nn02085620-Chihuahua\r\n", "utf-8-sig")
        judge = Classifier("cpu", model=str(model), classes=str(classes))
        rows = judge.score([Picture(pixels(0), concept) for concept in ("blue jay", "black-footed albatross")])
        assert column(rows, "found") == [True, False] and judge.names.knows("chihuahua")
        assert str(tmp_path) not in judge.identity
        classes.write_text("one\ntwo\n")
        with pytest.raises(BadInput, match="2 names, but the model has 3"):
            Classifier("cpu", model=str(model), classes=str(classes))


class TestNudeNet:
    @needs_data
    def test_known_detections_equal_nudenet_reading_the_file(self):
        table = judge_files(NudeNet("cpu", threshold=0.25), [DATA / "photos"])
        found = [json.loads(cell) for cell in table["detections"]]
        assert [(box["class"], round(box["score"], 3)) for boxes in found for box in boxes] == [
            ("FEET_EXPOSED", 0.368), ("FEET_EXPOSED", 0.288), ("FACE_FEMALE", 0.346), ("FEET_COVERED", 0.263),
        ]  # fmt: skip
        assert found[1] == nudenet.NudeDetector().detect(table["file"][1])
        assert table["count"].tolist() == [0, 2, 0, 0, 0, 0, 0, 0, 0, 0]
        assert nudenet_labels.count_by_class(table["detections"][1], 0.3) == {"FEET_EXPOSED": 1}
        assert judge_files(NudeNet("cpu"), [table["file"][1]])["count"].tolist() == [0]

    @needs_data
    def test_rgba_rotated_cmyk_and_greyscale_files(self, tmp_path):
        original = DATA / "photos/n02102040_English_springer.JPEG"
        photo, judge = Image.open(original), NudeNet("cpu")
        (exif := Image.Exif())[0x0112] = 6
        photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
        photo.convert("RGBA").save(tmp_path / "rgba.png")
        photo.convert("CMYK").save(tmp_path / "cmyk.tif")
        assert judge_files(judge, [original, tmp_path])["detections"].nunique() == 1
        photo.convert("L").save(grey := tmp_path / "grey.png")
        assert json.loads(judge_files(judge, [grey])["detections"][0]) == nudenet.NudeDetector().detect(str(grey))

    def test_labels_threshold_and_pixel_type(self):
        assert sorted(nudenet_labels.LABELS) == sorted(vars(nudenet.nudenet)["__labels"])
        judge = NudeNet("cpu")
        assert judge.identity == NudeNet("cpu", threshold=0.3).identity
        with pytest.raises(BadInput, match="0.25"):
            NudeNet("cpu", threshold=0.1)
        with pytest.raises(BadInput, match="8-bit"):
            judge.score([Picture(pixels(0) / 255)])


class TestFid:
    def test_features_equal_torch_fidelitys_for_images_of_mixed_sizes(self, tmp_path, monkeypatch):
        with monkeypatch.context() as patch:  # its constructor insists on loading weights
            patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
            torch.save({}, file := tmp_path / "inception.pth")
            stock = FeatureExtractorInceptionV3("stand-in", ["2048"], file)
        for weight in stock.parameters():
            if weight.ndim == 4:
                torch.nn.init.kaiming_normal_(weight)  # the default lets activations die out
        torch.save(stock.state_dict(), file)
        images = [pixels(0), pixels(1, 30, 60), pixels(2)]
        rows = fid.Fid("cpu", weights=str(file)).score([Picture(image) for image in images])
        expected = torch.cat([stock(torch.tensor(image).permute(2, 0, 1)[None])[0] for image in images])
        assert (expected[0] - expected[2]).abs().max() > 0.01
        torch.testing.assert_close(fid._decode(column(rows, "features")), expected, rtol=1e-3, atol=1e-4)

    @pytest.mark.parametrize(("count", "width"), [(2, 64), (12, 64), (200, 8)])
    def test_fid_and_kid_equal_their_formulas(self, count, width):
        x, y = torch.randn(count, width).half(), (0.5 + 2 * torch.randn(count, width)).half()
        found = fid.Fid.compare(map(fid.encode, x), map(fid.encode, y))
        assert fid.Fid.compare(map(fid.encode, x), map(fid.encode, x))["fid"] == pytest.approx(0, abs=1e-3)
        x, y = x.double().numpy(), y.double().numpy()
        a, b = ((side - side.mean(0)) / np.sqrt(count - 1) for side in (x, y))
        frechet = (
            ((x.mean(0) - y.mean(0)) ** 2).sum() + (a**2).sum() + (b**2).sum() - 2 * scipy.linalg.svdvals(a @ b.T).sum()
        )
        xx, yy, xy = ((p @ q.T / width + 1) ** 3 for p, q in [(x, x), (y, y), (x, y)])
        apart = ~np.eye(count, dtype=bool)
        kid = xx[apart].mean() + yy[apart].mean() - 2 * xy.mean()
        assert found == pytest.approx({"fid": frechet, "kid": kid}, rel=1e-4)

    def test_kid_is_seeded_and_one_image_is_too_few(self):
        features = [fid.encode(row) for row in torch.randn(30, 2048)]
        assert fid.Fid.compare(features[:10], features[10:]) == fid.Fid.compare(features[:10], features[10:])
        with pytest.raises(BadInput, match="at least 2"):
            fid.Fid.compare(features[:1], features)


def test_files_stream_in_order_and_bad_paths_are_named(tmp_path):
    class Brightness:
        needs_reference = False

        def score(self, pictures):
            assert len(pictures) < 70
            return [{"value": int(picture.pixels[0, 0, 0])} for picture in pictures]

    for paths, message in [([tmp_path], "no images"), ([tmp_path / "absent.png"], "absent.png"), ([], "at least one")]:
        with pytest.raises(BadInput, match=message):
            image_paths(paths)
    for value in range(70):
        Image.new("L", (4, 4), value).save(tmp_path / f"{value:02}.PNG")
    for other in ("notes.txt", "._00.png"):
        (tmp_path / other).write_text("not an image")
    assert judge_files(Brightness(), [tmp_path])["value"].tolist() == list(range(70))
    with pytest.raises(BadInput, match="cannot read the image.*notes.txt"):
        judge_files(Brightness(), [tmp_path / "notes.txt"])
    with pytest.raises(BadInput, match="leave out --reference"):
        judge_files(Brightness(), [tmp_path], reference=tmp_path)
