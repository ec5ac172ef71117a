"""Listing and fetching a job's downloads, against a hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import open_clip
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3
from torchvision.models import AlexNet_Weights, ResNet50_Weights, VGG16_Weights

from eraselab.engine.load import load_pipeline
from eraselab.errors import BadInput, one_line
from eraselab.judges import origins
from eraselab.judges.clip import Clip
from eraselab.judges.weights import weights_digest
from eraselab.models.files import WEIGHTS, model_folder
from eraselab.planning.downloads import Download, check_judge_files, downloads_for, fetch_downloads, job_to_fetch
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.utils import progress
from eraselab.utils.downloads import TorchFile

from ..paper_suites import NEED_USERS_FILES, PAPER_SUITES


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


MODEL, CLIP = contents(WEIGHTS / "pipeline"), contents(WEIGHTS / "clip")
MODEL["model_index.json"] = json.dumps(
    json.loads(MODEL["model_index.json"]) | {"safety_checker": ["stable_diffusion", "StableDiffusionSafetyChecker"]}
).encode()
UNET = "unet/diffusion_pytorch_model"
UNNEEDED = dict.fromkeys(
    ["README.md", "v1.ckpt", "safety_checker/config.json", "safety_checker/model.safetensors", "vae_2/config.json"]
    + [f"{UNET}.{end}" for end in ("bin", "fp16.safetensors", "non_ema.safetensors", "bin.index.json")],
    b"unneeded",
)
HALF = {name.replace(".safetensors", ".fp16.safetensors"): content for name, content in MODEL.items()}


class Hub(BaseHTTPRequestHandler):
    """The hub's answers: a repository's listing, its files, and the headers that tell its refusals apart."""

    def do_GET(self):
        self.server.requests.append((self.command, path := urlsplit(self.path).path))
        if path in self.server.files:
            return self.answer(200, self.server.files[path])
        owner, name, _, revision, *file = [*path.removeprefix("/api/models").strip("/").split("/", 4), "", ""][:5] + [
            ""
        ]
        revisions, revision, file = self.server.models.get(f"{owner}/{name}"), revision or "main", "".join(file)
        if revisions is None:
            return self.answer(401, error="RepoNotFound")
        if revision not in revisions:
            return self.answer(404, error="RevisionNotFound")
        files, commit = revisions[revision], hashlib.sha1(revision.encode()).hexdigest()
        if not file:
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            return self.answer(200, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode())
        if name in ("gated", "forbidden"):
            return self.answer(403, error="GatedRepo" * (name == "gated"))
        if file not in files or file in self.server.broken:
            return self.answer(404, error="EntryNotFound")
        return self.answer(200, files[file], commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        etag = hashlib.sha256(body).hexdigest()
        for header in {
            "Content-Length": len(body),
            "ETag": etag,
            "X-Error-Code": error,
            "X-Repo-Commit": commit,
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def use_endpoint(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.requests, server.files, server.broken = f"http://127.0.0.1:{server.server_port}", [], {}, []
        server.models = {
            f"lab/{name}": {"main": MODEL | UNNEEDED, "half": HALF} for name in ("sd", "gated", "forbidden")
        }
        server.models["lab/clip"] = {"main": CLIP | {"open_clip_pytorch_model.bin": b"unneeded"}}
        use_endpoint(monkeypatch, server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def size(files):
    return sum(map(len, files.values()))


def test_only_the_needed_files_are_fetched_and_then_nothing_is_asked(hub, suite_file, capsys):
    hub.files["/p.csv"] = prompts = b"prompt\na fox\n"
    public = f"{{ file = '{hub.url}/p.csv', sha256 = '{hashlib.sha256(prompts).hexdigest()}' }}"
    suite = load_suite(suite_file(f"model = 'lab/sd'\ngeneration = [{public}]"))
    job = Job(suite, judges=["clip:model=hf-hub:lab/clip", "sandbox"])
    listed = [
        Download("p.csv", 13, True),
        Download("lab/sd", size(MODEL), False),
        Download("lab/clip", size(CLIP), False),
    ]
    assert downloads_for(job) == listed and model_folder("lab/sd") is None
    assert fetch_downloads(job) == listed
    assert contents(model_folder("lab/sd")) == MODEL
    assert "downloading lab/sd (" in capsys.readouterr().err

    hub.requests.clear()
    assert fetch_downloads(job) == downloads_for(job) == [Download(d.name, d.size, True) for d in listed]
    assert load_pipeline("lab/sd").safety_checker is None
    assert job.judges[0].build("cpu").identity.split()[2:] == Clip("cpu", model="sandbox").identity.split()[2:]
    assert hub.requests == []


def test_a_revision_with_only_half_precision_files(hub):
    load_pipeline("lab/sd", "half")
    assert contents(folder := model_folder("lab/sd", "half")) == HALF
    assert model_folder("lab/sd", folder.name) == folder and model_folder("lab/sd") is None


def test_a_download_that_broke_off_is_not_taken_for_whole_and_resumes(hub):
    hub.broken = ["vae/diffusion_pytorch_model.safetensors"]
    with pytest.raises(BadInput, match="the download of lab/sd broke off"):
        load_pipeline("lab/sd")
    assert model_folder("lab/sd") is None
    hub.broken = []
    load_pipeline("lab/sd")
    assert hub.requests.count(("GET", f"/lab/sd/resolve/main/{UNET}.safetensors")) == 1


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("lab/gated", None, "is gated: accept its licence at http.*/lab/gated and log in with `hf auth login`$"),
        ("lab/forbidden", None, "HTTP 403.*accept any licence.*`hf auth login`"),
        ("lab/typo", None, "neither a local path nor a public model.*if it is private.*`hf auth login`$"),
        ("lab/sd", "v9", "has no revision 'v9'"),
        ("lab/clip", None, "has no model_index.json"),
    ],
)
def test_each_refusal_has_its_own_cause(model, revision, message):
    with pytest.raises(BadInput, match=message) as caught:
        load_pipeline(model, revision)
    assert one_line(caught.value) == str(caught.value)


def test_a_hub_that_cannot_be_reached(hub, suite_file):
    hub.shutdown()
    hub.server_close()
    job = Job(load_suite(suite_file("model = 'lab/sd'")))
    assert downloads_for(job) == [Download("lab/sd", None, False)]
    with pytest.raises(BadInput, match="the hub cannot be reached.*copy it to .*models--lab--sd"):
        fetch_downloads(job)


def test_offline_the_prompt_file_the_model_and_the_judge_are_named_together(offline, tmp_path):
    with pytest.raises(BadInput) as caught:
        job_to_fetch(load_suite("imagenette"), methods=["uce"])
    heading, prompts, model, judge = str(caught.value).splitlines()
    assert heading == "3 downloads are missing:"
    assert "data/imagenette.csv" in prompts and str(tmp_path / "cache") in prompts
    assert str(tmp_path / "hub/models--CompVis--stable-diffusion-v1-4") in model
    assert "resnet50-11ad3fa6.pth" in judge and str(tmp_path / "torch/hub/checkpoints") in judge
    with pytest.raises(BadInput, match="timm/vit_large_patch14"):  # FADE finds neighbours with it
        job_to_fetch(load_suite("imagenette"), methods=["fade"], concepts=["tench"])


@pytest.mark.parametrize("name", [name for name in PAPER_SUITES if name not in NEED_USERS_FILES])
def test_offline_every_paper_suite_names_its_model(offline, name):
    with pytest.raises(BadInput, match=f"(?s)downloads are missing.*{load_suite(name).model}"):
        fetch_downloads(job_to_fetch(load_suite(name)))


def test_the_defaults_have_sizes_without_the_network_or_torch(hub, tmp_path):
    code = """
import sys
from eraselab.planning.downloads import Job, downloads_for
from eraselab.suites.loading import load_suite
job = Job(load_suite("fine-grained"), judges=["clip", "lpips", "resnet50", "resnet50-hf", "fid"])
print([round(download.size / 1e6) for download in downloads_for(job)], {"torch", "diffusers"} & sys.modules.keys())
"""
    env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout == "[4265, 605, 244, 103, 102, 96, 1710] set()\n", done.stderr
    assert hub.requests == []


def test_the_stated_origins_are_the_libraries_own():
    files = origins.LPIPS_BACKBONES["alex"], origins.LPIPS_BACKBONES["vgg"], origins.RESNET50
    stock = AlexNet_Weights.IMAGENET1K_V1, VGG16_Weights.IMAGENET1K_V1, ResNet50_Weights.IMAGENET1K_V2
    assert [(f.url, f.stated_size) for f in files] == [(w.url, round(w.meta["_file_size"] * 2**20)) for w in stock]
    assert origins.INCEPTION.url == URL_INCEPTION_V3
    for model, repository in origins.OPENAI_CLIP.items():
        assert open_clip.get_pretrained_cfg(model, "openai")["hf_hub"] == f"{repository.name}/"
        with torch.device("meta"):
            network = open_clip.CLIP(**open_clip.get_model_config(model))
        assert repository.stated_size == 4 * sum(weight.numel() for weight in network.parameters())


def test_a_clip_tag_is_loaded_from_the_cache_with_its_own_preprocessing(hub, monkeypatch):
    tag = {"hf_hub": "lab/clip/", "mean": (0.1, 0.2, 0.3), "std": (0.5,) * 3, "interpolation": "bilinear"}
    config = json.loads(CLIP["open_clip_config.json"])["model_cfg"]
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
    monkeypatch.setitem(
        open_clip.pretrained._PRETRAINED, "Tiny", {"lab": tag | {"resize_mode": "squash", "quick_gelu": True}}
    )
    stock, _ = open_clip.create_model_from_pretrained("Tiny", "lab")
    hub.requests.clear()
    judge = Clip("cpu", model="Tiny", pretrained="lab")
    assert open_clip.get_model_preprocess_cfg(judge.network) == open_clip.get_model_preprocess_cfg(stock)
    assert weights_digest(judge.network) == weights_digest(stock) and hub.requests == []


def test_the_source_model_is_needed_only_for_editing(suite_file):
    suite = load_suite(suite_file("sources = { model = 'lab/sd', revision = 'half' }"))
    assert downloads_for(Job(suite, attacks=["prompt"])) == []
    assert downloads_for(Job(suite, attacks=["inpaint"])) == [Download("lab/sd", size(HALF), False)]


def test_a_single_file_of_another_family_needs_that_familys_configs(hub, suite_file, tmp_path, monkeypatch):
    families = "diffusers.loaders.single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS"
    monkeypatch.setattr(families, {"v2": {"pretrained_model_name_or_path": "lab/sd"}})
    key = "model.diffusion_model.input_blocks.2.1.transformer_blocks.0.attn2.to_k.weight"
    save_file({key: torch.zeros(1, 1024)}, tmp_path / "v2.safetensors")
    configs = {name: content for name, content in MODEL.items() if name.endswith(".json")}
    job = Job(load_suite(suite_file("model = 'v2.safetensors'")))
    assert fetch_downloads(job) == [Download("lab/sd", size(configs), False)]
    hub.requests.clear()
    with pytest.raises(BadInput, match="lacks weights that a StableDiffusionPipeline needs"):
        load_pipeline(job.suite.model)
    assert hub.requests == []


@pytest.mark.parametrize(
    "judge",
    [
        "classifier:model=cub.pt",
        "classifier:model=lab/net,classes=cub.txt",
        "fid:weights=cub.pt",
        "clip:model=cub/clip",
        "clip:model=ViT-B-32,pretrained=cub.pt",
    ],
)
def test_a_judges_missing_local_file_is_refused(hub, small, judge):
    with pytest.raises(BadInput, match="cub"):
        check_judge_files(Job(load_suite(small), judges=[judge]))
    assert hub.requests == []


def test_a_log_gets_plain_lines_of_progress_and_torchs_files_are_checked(hub, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(progress, "LOG_EVERY", 0)
    monkeypatch.setattr("eraselab.utils.downloads.Bar.update", always_shown)
    hub.files["/net.pth"] = content = bytes(500_000)
    with pytest.raises(BadInput, match="arrived with the SHA-256"):
        TorchFile(f"{hub.url}/net.pth", "0000").fetch()
    path = TorchFile(f"{hub.url}/net.pth", hashlib.sha256(content).hexdigest()[:8]).fetch()
    assert path == tmp_path / "torch/hub/checkpoints/net.pth" and path.read_bytes() == content
    log = capsys.readouterr().err
    assert "net.pth: 131kB of 500kB at " in log and "B/s, 00:0" in log and "\r" not in log


def always_shown(bar, count):
    """tqdm would skip updates that come this quickly."""
    bar.n += count
    bar.refresh()
