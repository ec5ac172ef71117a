"""Trains the sandbox's two judges."""

import json
import math

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from eraselab.sandbox.classifier import ANSWERS, NOTHING, Classifier
from eraselab.sandbox.recipe.damage import RUINS, WEAR, damaged, jitter
from eraselab.sandbox.recipe.fit import fit
from eraselab.sandbox.recipe.job import Job
from eraselab.sandbox.render import SIZE
from eraselab.sandbox.world import FACTORS, SUBJECTS

NO_LABEL = -100  # cross_entropy skips it

CLIP_CONFIG = {
    "model_cfg": {
        "embed_dim": 32,
        "quick_gelu": True,
        # A convolutional tower, because it has to learn in minutes on a CPU.
        "vision_cfg": {
            "image_size": SIZE,
            "timm_model_name": "resnet10t",
            "timm_model_kwargs": {"stem_width": 16, "channels": [32, 64, 96, 96]},
        },
        # CLIP's own vocabulary, whose embedding is most of the file even at this width.
        "text_cfg": {"vocab_size": 49408, "context_length": 32, "width": 20, "heads": 2, "layers": 2},
    },
    "preprocess_cfg": {"size": SIZE, "mean": [0.5] * 3, "std": [0.5] * 3},
}


def train_classifier(job: Job) -> None:
    images, labels, _ = _examples(job)
    network = Classifier().to(job.device).to(memory_format=torch.channels_last)

    def loss() -> Tensor:
        rows = job.pick(images)
        heads = zip(network(jitter(images[rows])), labels[rows].T, strict=True)
        total = sum(F.cross_entropy(logits, truth, reduction="sum", label_smoothing=0.02) for logits, truth in heads)
        return torch.as_tensor(total) / job.batch

    fit(job, network.parameters(), loss, 4e-3)
    save_file(_in_half(network), job.out / "classifier.safetensors")


def train_clip(job: Job) -> None:
    import open_clip  # the other stages do without it

    images, labels, captions = _examples(job)
    model = open_clip.CLIP(**CLIP_CONFIG["model_cfg"]).to(job.device).to(memory_format=torch.channels_last)
    tokenize = open_clip.SimpleTokenizer(context_length=model.context_length)
    names, shown = _bare_names(labels)
    caption_ids, name_ids = tokenize(captions).to(job.device), tokenize(names).to(job.device)
    diagonal = torch.arange(job.batch, device=job.device)

    def loss() -> Tensor:
        rows = job.pick(images)
        seen = model.encode_image(jitter(images[rows]))
        with torch.autocast(job.device.type, enabled=False):
            said = model.encode_text(torch.cat([caption_ids[rows], name_ids]), normalize=True)
            cosines = F.normalize(seen.float()) @ said.T
            pairs, named = (model.logit_scale.exp() * cosines).split([job.batch, len(names)], 1)
            contrast = F.cross_entropy(pairs, diagonal) + F.cross_entropy(pairs.T, diagonal)
            # The benchmark asks with bare names, which few captions are, so each is also scored as shown or not.
            threshold = 0.3 * model.logit_scale.exp()
            naming = F.binary_cross_entropy_with_logits(named - threshold, shown[rows], reduction="sum")
        return contrast + naming / job.batch

    fit(job, model.parameters(), loss, 4e-3, graph=False)
    folder = job.out / "clip"
    folder.mkdir()
    save_file(_in_half(model), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps(CLIP_CONFIG, indent=2) + "\n")


def _examples(job: Job) -> tuple[Tensor, Tensor, list[str]]:
    """The world's pictures, a few of them worn and a few replaced by ruins."""
    images, labels, captions = job.draw()
    pipe = job.load_pipeline()
    free = (labels[:, 0] != SUBJECTS.index("none")).nonzero()[:, 0]  # a blurred landscape is still a landscape
    ruined = labels.new_tensor([ANSWERS["subject"].index(NOTHING), NO_LABEL, NO_LABEL, NO_LABEL])
    for damage, share in (RUINS | WEAR).items():
        rows, free = free.tensor_split([math.ceil(share * len(images))])
        images[rows] = damaged(damage, images[rows], pipe)
        if damage in RUINS:
            labels[rows] = ruined
            for row in rows.tolist():
                captions[row] = "noise"
    return images, labels, captions


def _bare_names(labels: Tensor) -> tuple[list[str], Tensor]:
    """Every concept's name, and for each picture whether it shows that concept."""
    names, columns = [], []
    for column, values in zip(labels.T, FACTORS.values(), strict=True):
        for index, name in enumerate(values):
            if name not in ("none", "plain"):
                names.append(name)
                columns.append(column == index)
    return names, torch.stack(columns, 1).float()


def _in_half(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.contiguous().cpu() for name, tensor in network.half().state_dict().items()}
