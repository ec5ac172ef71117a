"""The stock ways: diffusers' own pipelines, and training and scoring as the papers' scripts do them.

The tests hold the engine to these, and `eraselab speed` times it against them.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any
from unittest.mock import patch

import diffusers
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from eraselab.engine.load import Pipeline
from eraselab.engine.noise import generator_for, starting_noise
from eraselab.engine.schedulers import make_scheduler
from eraselab.suites.schema import Sampler
from eraselab.types import Case, Picture, Pixels, Scores, batches, box_slices


def _as(kind: str, pipe: Pipeline, scheduler: Any) -> Pipeline:
    """Another of diffusers' pipelines on the same networks."""
    parts = {name: getattr(pipe, name) for name in ("vae", "text_encoder", "tokenizer", "unet")}
    config = pipe.unet._internal_dict
    other = getattr(diffusers, kind)(
        **parts, scheduler=scheduler, safety_checker=None, feature_extractor=None, requires_safety_checker=False
    )
    pipe.unet._internal_dict = config  # some pipelines overwrite a small sample size
    other.set_progress_bar_config(disable=True)
    return other


def _sampling(sampler: Sampler) -> dict[str, Any]:
    return {"num_inference_steps": sampler.steps, "guidance_scale": sampler.guidance}


def _float32_noise() -> Any:
    """Pipelines draw noise in their own precision, and in some versions of torch that makes it other noise."""
    randn = torch.randn
    return patch("torch.randn", lambda *size, dtype=None, **options: randn(*size, **options).to(dtype))


def generate(pipe: Pipeline, sampler: Sampler, cases: Sequence[Case], batch_size: int) -> list[Pixels]:
    stock = _as("StableDiffusionPipeline", pipe, make_scheduler(pipe, sampler.name))
    side, images = (sampler.size or 0) // pipe.vae_scale_factor or pipe.unet.config.sample_size, []
    for batch in batches(cases, batch_size):
        noise, generators = starting_noise(batch, (4, side, side))
        start = {"latents": noise.to(pipe.device, pipe.unet.dtype), "generator": generators}
        images += stock([case.prompt for case in batch], **start, **_sampling(sampler)).images
    return list(map(np.asarray, images))


def repaint(
    pipe: Pipeline, sampler: Sampler, cases: Sequence[Case], sources: Sequence[Pixels], batch_size: int, **options: Any
) -> list[Pixels]:
    """Inpainting when the options hold a `box`, and else image-to-image at their `strength`."""
    inpaints = "box" in options
    kind = "StableDiffusionInpaintPipeline" if inpaints else "StableDiffusionImg2ImgPipeline"
    stock, size = _as(kind, pipe, make_scheduler(pipe, sampler.name)), len(sources[0])
    mask = np.zeros((size, size, 1), np.uint8)
    mask[box_slices(options.get("box", (0, 0, 1, 1)), mask.shape)] = 255
    images = []
    for batch, pictures in zip(
        batches(cases, batch_size), batches(list(map(Image.fromarray, sources)), batch_size), strict=True
    ):
        generators = [generator_for(case, "inpaint" if inpaints else "img2img") for case in batch]
        if inpaints:
            side = size // pipe.vae_scale_factor
            noise = torch.stack([torch.randn(4, side, side, generator=generator) for generator in generators])
            extra = {"mask_image": [Image.fromarray(mask[..., 0])] * len(batch), "height": size, "width": size}
            extra["latents"] = noise.to(pipe.device, pipe.unet.dtype)
        else:
            extra = {"strength": options["strength"]}
        prompts = [f"{case.prompt} {case.edit}" for case in batch]
        with _float32_noise():
            images += stock(prompts, image=pictures, generator=generators, **extra, **_sampling(sampler)).images
    return [np.where(mask, np.asarray(image), source) for image, source in zip(images, sources, strict=True)]


def ledits(pipe: Pipeline, cases: Sequence[Case], sources: Sequence[Pixels], **options: Any) -> list[Pixels]:
    """One edit at a time, since images in a batch change each other's masks. Each source is inverted once."""
    solver = make_scheduler(pipe, "dpm", algorithm_type="sde-dpmsolver++", solver_order=2)
    stock, processors = _as("LEditsPPPipelineStableDiffusion", pipe, solver), dict(pipe.unet.attn_processors)
    guided, images = options.get("source_guidance"), []
    if options["mask"] == "words":
        stock.tokenizer = _counting_words(pipe.tokenizer)
    try:
        for _, group in groupby(zip(cases, sources, strict=True), lambda pair: (pair[0].number, pair[0].sample)):
            edits = list(group)
            case, source = edits[0]
            with _float32_noise():
                stock.invert(
                    Image.fromarray(source),
                    **({"source_prompt": case.prompt, "source_guidance_scale": guided} if guided else {}),
                    num_inversion_steps=options["steps"],
                    skip=options["skip"],
                    generator=generator_for(case, "ledits"),
                )
            strength = {"edit_guidance_scale": options["guidance"], "edit_threshold": options["threshold"]}
            images += [stock(editing_prompt=[case.edit], **strength).images[0] for case, _ in edits]
    finally:
        pipe.unet.set_attn_processor(processors)
    return list(map(np.asarray, images))


def _counting_words(tokenizer: Any) -> Any:
    """A copy whose `return_length` leaves the padding out, as under transformers 4, which LEDITS++ was written for."""

    class Counting(type(tokenizer)):  # type: ignore[misc]
        def __call__(self, texts: list[str], **options: Any) -> Any:
            tokens = super().__call__(texts, **options)
            if options.get("return_length"):
                tokens["length"] = torch.tensor(list(map(len, tokenizer(texts, truncation=True).input_ids)))
            return tokens

    counting = copy.copy(tokenizer)
    counting.__class__ = Counting
    return counting


def esd(pipe: Pipeline, concept: str, options: Mapping[str, Any]) -> None:
    """ESD-x as its script runs: float32, a new trajectory of the model in training for each update.

    It has our ESD's `Training` options for the amount of work, and for the learning rate.
    """
    steps, rows, sampling_steps = options["steps"], options["batch"], options["sampling_steps"]
    frozen, scheduler = copy.deepcopy(pipe.unet), make_scheduler(pipe, "ddim", sampling_steps)
    trained = [p.requires_grad_() for name, p in pipe.unet.requires_grad_(False).named_parameters() if "attn2" in name]
    optimiser, side = torch.optim.Adam(trained, options["lr"]), pipe.unet.config.sample_size
    with torch.no_grad():
        c, empty = pipe.encode_prompt(concept, pipe.device, rows, True)
    for step in range(steps):
        # Evenly spread, as the script's random stops are on average.
        stop = int((step + 0.5) / steps * options["noisy"] * sampling_steps)
        z = torch.randn(rows, 4, side, side, device=pipe.device)
        with torch.no_grad():
            for t in scheduler.timesteps[:stop]:
                e0, ec = pipe.unet(torch.cat([z, z]), t, torch.cat([empty, c])).sample.chunk(2)
                z = scheduler.step(e0 + 3 * (ec - e0), t, z).prev_sample
            t = scheduler.timesteps[stop]
            e0, ec = frozen(z, t, empty).sample, frozen(z, t, c).sample
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(pipe.unet(z, t, c).sample, e0 - (ec - e0)).backward()
        optimiser.step()


@torch.no_grad()
def uce(pipe: Pipeline, concepts: Sequence[str], keep: Sequence[str]) -> None:
    """UCE's last-token edit as its 2025 script runs: a text at a time, and a new inverse for every matrix."""

    def row(text: str) -> Tensor:
        embedding: Tensor = pipe.encode_prompt(text, pipe.device, 1, False)[0]
        return embedding[0, len(pipe.tokenizer(text).input_ids) - 2, :, None]

    rows = {text: row(text) for text in ("", *concepts, *keep)}
    for name, matrix in pipe.unet.named_modules():
        if name.endswith(("attn2.to_k", "attn2.to_v")):
            w = matrix.weight
            left, right = 0.5 * w, 0.5 * torch.eye(w.shape[1], device=w.device)
            for text, wanted in [(c, "") for c in concepts] + [(p, p) for p in keep]:
                left += w @ rows[wanted] @ rows[text].T
                right += rows[text] @ rows[text].T
            w.copy_(left @ right.inverse())


@torch.no_grad()
def lpips(network: Any, size: int, pictures: Sequence[Picture]) -> list[Scores]:
    """By the `lpips` package's own module, a pair at a time."""
    device = next(network.parameters()).device

    def tensor(pixels: Any) -> Tensor:
        return to_tensor(Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR))[None].to(device)

    return [{"lpips": network(tensor(p.pixels), tensor(p.reference), normalize=True).item()} for p in pictures]
