"""The LPIPS judge (Zhang et al. 2018), with the networks and calibrated heads of the `lpips` package."""

import warnings
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files
from typing import Any

import lpips
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from eraselab.errors import BadInput
from eraselab.judges.batches import Memo, in_batches, on_threads
from eraselab.judges.origins import LPIPS_BACKBONES, LPIPS_NET, LpipsNet
from eraselab.judges.weights import frozen, loading, read_state_dict, weights_digest
from eraselab.plugins.info import JudgeInfo
from eraselab.types import Picture, Pixels, Scores, batches
from eraselab.utils import winograd

SMALLEST = {"alex": 31, "vgg": 16, "timm-vgg16": 16}


@JudgeInfo(
    paper="https://arxiv.org/abs/1801.03924", columns={}, weights=lambda options: [LPIPS_BACKBONES[options["net"]]]
)
class Lpips:
    """Perceptual distance to a reference image; comparable only at one net and size."""

    needs_reference = True

    def __init__(self, device: str, *, net: LpipsNet = LPIPS_NET, size: int = 64) -> None:
        if size < SMALLEST[net]:
            raise BadInput(f"LPIPS with {net} needs a size of at least {SMALLEST[net]}, not {size}")
        self.device, self.size = device, size
        with loading(f"LPIPS's {net} backbone", "the file does not hold that network; delete it and fetch it again"):
            network = stock_network(net)
        self.scoring = {"lpips": f"{net}, {size} px"}
        self.identity = f"lpips {net} {weights_digest(network)}, {size} px bilinear"
        self.network = frozen(network, device).to(memory_format=torch.channels_last)
        if device == "cpu":
            _use_winograd(self.network.net)
        # An image's features take 2 MB at 64 px, and grow with its area.
        self.batch_size = max(1, (16 if device == "cpu" else 128) * 64**2 // size**2)
        # Every method is compared with the same references.
        self._reference_features = Memo(self._features, megabytes=512)

    def score(self, pictures: Sequence[Picture]) -> list[Scores]:
        return [{"lpips": d} for batch in batches(pictures, self.batch_size) for d in self._distances(batch)]

    def _distances(self, pictures: Sequence[Picture]) -> list[float]:
        pairs = on_threads(self._resized_pair, pictures)
        distances = torch.zeros(len(pairs))
        if unlike := [row for row, (image, reference) in enumerate(pairs) if image != reference]:
            images = self._features([pairs[row][0] for row in unlike])
            images -= self._reference_features([pairs[row][1] for row in unlike])
            distances[unlike] = images.square_().sum(dim=1).cpu()
        return distances.tolist()

    def _resized_pair(self, picture: Picture) -> tuple[bytes, bytes]:
        def resized(pixels: Pixels) -> bytes:
            return Image.fromarray(pixels).resize((self.size, self.size), Image.Resampling.BILINEAR).tobytes()

        if picture.reference is None:
            raise BadInput("LPIPS needs a reference image")
        return resized(picture.pixels), resized(picture.reference)

    def _features(self, images: list[bytes]) -> Tensor:
        """A vector for each resized image, scaled so that LPIPS is the squared distance between two of them."""

        def prepare(image: bytes) -> Tensor:
            return torch.tensor(np.frombuffer(image, np.uint8)).view(self.size, self.size, 3)

        def features(batch: Tensor) -> Tensor:
            layers = self.network.net(self.network.scaling_layer(batch.permute(0, 3, 1, 2) / 127.5 - 1))
            return torch.cat(list(map(_scaled, layers, self.network.lins)), dim=1)

        return in_batches(features, prepare, images, self.device, self.batch_size)


def _scaled(layer: Tensor, head: Any) -> Tensor:
    """Each pixel's features at length 1, and then weighted by channel. It overwrites the layer."""
    pixels = layer.permute(0, 2, 3, 1).flatten(1, 2)
    pixels /= torch.linalg.vector_norm(pixels, dim=2, keepdim=True) + 1e-10
    return pixels.mul_((head.model[-1].weight.flatten() / pixels.shape[1]).sqrt()).flatten(1)


class _Winograd(nn.Module):
    """Stands in for a convolution whose weights never change."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    @cached_property
    def kernels(self) -> Tensor:
        return winograd.evaluated(self.layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        return winograd.convolve(x, self.kernels, self.layer.bias)


def _use_winograd(backbone: nn.Module) -> None:
    for name, layer in list(backbone.named_modules()):
        if winograd.fits(layer) and layer.in_channels > 3:  # on the three colours it would save nothing
            backbone.set_submodule(name, _Winograd(layer))


def stock_network(net: str) -> Any:
    """The `lpips` package's own module, on this backbone."""
    kind = "alex" if net == "alex" else "vgg"
    path = LPIPS_BACKBONES[net].fetch()
    backbone = read_state_dict(path / "model.safetensors" if path.is_dir() else path)
    # On the meta device, the classifier head that lpips builds and throws away costs nothing,
    # and a weight that is not filled below is an error instead of a random number.
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        network = lpips.LPIPS(net=kind, pretrained=False, pnet_rand=True, verbose=False)
    trunk = {key: backbone["features." + key.partition(".")[2]] for key in network.net.state_dict()}
    network.net.load_state_dict(trunk, assign=True)
    heads = torch.load(str(files("lpips") / f"weights/v0.1/{kind}.pth"), map_location="cpu", weights_only=True)
    network.lins.load_state_dict({key.removeprefix("lin"): value for key, value in heads.items()}, assign=True)
    return network
