"""Pictures that are worn but still show their subject, and pictures that show nothing. All are in [-1, 1]."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eraselab.sandbox.render import SIZE, uniform
from eraselab.sandbox.world import GLYPHS

Damage = Callable[[Tensor, Any], Tensor]  # a small batch of pictures with subjects, and the pipeline


def each(low: float, high: float, images: Tensor) -> Tensor:
    """One random number for each image."""
    return uniform(low, high, len(images), 1, 1, 1, like=images)


def one_of(*values: int) -> int:
    return values[int(torch.randint(len(values), ()))]


def encode(images: Tensor, pipe: Any) -> Tensor:
    latents: Tensor = pipe.vae.encode(images).latent_dist.mean
    return latents


def decode(latents: Tensor, pipe: Any) -> Tensor:
    images: Tensor = pipe.vae.decode(latents).sample
    return images


def jitter(images: Tensor) -> Tensor:
    """Small changes of place, sharpness, colour and grain. It runs in every step, so the batch shares some draws."""
    for axis in (2, 3):
        shift = torch.randint(-3, 4, (), device=images.device)
        images = images.index_select(axis, (torch.arange(SIZE, device=images.device) + shift).clamp(0, SIZE - 1))
    images = images.float()
    padded = F.pad(images, (1, 1, 1, 1), "replicate")
    neighbours = (padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:] + padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1]) / 4
    strength = each(0, 1, images).square()  # most pictures stay nearly clean
    images = images.lerp(neighbours, strength * each(-0.6, 1, images))
    images = images.lerp(images.mean(1, keepdim=True), strength * each(-0.7, 0.2, images))
    cast = 0.08 * torch.randn_like(images[..., :1, :1])
    images = torch.addcmul(strength * cast, images, 1 + strength * each(-0.2, 0.5, images))
    images = images.addcmul_(strength * each(0, 0.15, images), torch.randn_like(images[0]))
    return images.clamp_(-1, 1).contiguous(memory_format=torch.channels_last)


def worn(images: Tensor, pipe: Any) -> Tensor:
    """Through the VAE, with latents as overdriven as strong guidance leaves them."""
    latents, strength = encode(images, pipe), each(0, 1, images)
    return decode(latents * (1 + 0.6 * strength) + each(0, 0.35, images) * strength * torch.randn_like(latents), pipe)


def cluttered(images: Tensor, pipe: Any) -> Tensor:
    """An intact subject in spoilt surroundings, which must not pass for an erased one."""
    line = torch.linspace(-1, 1, SIZE, device=images.device)
    outside = ((line[None].hypot(line[:, None]) - 0.55) * 4).clamp(0, 1)
    return images + outside * each(0, 0.7, images) * _field(images, one_of(4, 8, 16, 32))


def _field(like: Tensor, side: int) -> Tensor:
    """Gaussian noise with `side` independent values across."""
    return F.interpolate(torch.randn_like(like[..., :side, :side]), like.shape[2:], mode="bicubic")


def uniform_noise(images: Tensor, pipe: Any) -> Tensor:
    return torch.rand_like(images) * 2 - 1


def gaussian_noise(images: Tensor, pipe: Any) -> Tensor:
    noise = _field(images, one_of(3, 6, 12, 24, 64, 64))
    noise = noise.lerp(noise[:, :1], each(-1, 2, images).clamp(0, 1))  # from coloured to grey
    return flat_colour(images, pipe) * each(0, 1, images) + noise * each(0.2, 1.2, images)


def flat_colour(images: Tensor, pipe: Any) -> Tensor:
    colour = uniform(-1.2, 1.2, len(images), 3, 1, 1, like=images)
    black_or_white = each(-1, 1, images).sign()
    return torch.where(each(0, 1, images) < 0.2, black_or_white, colour).expand_as(images)


def blotches(images: Tensor, pipe: Any) -> Tensor:
    """Shapeless patches in a picture's own colours."""
    spots = uniform(-1, 1, len(images), 1, 8, 2, like=images)
    palette = F.grid_sample(images, spots, padding_mode="border", align_corners=False)[:, :, 0]
    owner = _field(images[:, :1].expand(-1, 8, -1, -1), one_of(3, 5, 8, 16)).argmax(1).flatten(1)
    return palette.gather(2, owner[:, None].expand(-1, 3, -1)).view(images.shape)


def heavy_blur(images: Tensor, pipe: Any) -> Tensor:
    return F.interpolate(F.adaptive_avg_pool2d(images, one_of(3, 4, 5, 6)), SIZE, mode="bicubic")


def shuffled_patches(images: Tensor, pipe: Any) -> Tensor:
    side = one_of(2, 4, 8, 8)
    patches = F.unfold(images, side, stride=side)
    return F.fold(patches[..., torch.randperm(patches.shape[-1])], SIZE, side, stride=side)


def random_latents(images: Tensor, pipe: Any) -> Tensor:
    noise = _field(images.new_empty(len(images), 4, 16, 16), one_of(4, 8, 16, 16))
    offset = torch.randn_like(noise[..., :1, :1]) * each(0, 1.5, images)
    return decode((noise + offset) * each(-0.7, 2.5, images).exp(), pipe)


def blown_up_latents(images: Tensor, pipe: Any) -> Tensor:
    """Scaling alone leaves a subject that one can see, since the decoder normalises; a diverged sampler adds more."""
    latents = encode(images, pipe)
    drift = torch.randn_like(latents) * each(2, 4, images) + 2 * torch.randn_like(latents[..., :1, :1])
    return decode((latents + drift) * each(2, 30, images), pipe)


def sample_wrecked(images: Tensor, pipe: Any, wreck: Callable[[Tensor], Tensor], steps: int) -> Tensor:
    """What the pipeline draws once `wreck` has replaced each weight matrix of its UNet."""
    intact, pipe.unet = pipe.unet, copy.deepcopy(pipe.unet)
    try:
        for weight in pipe.unet.parameters():
            if weight.ndim > 1:
                weight.copy_(wreck(weight))
        prompts = [f"a {list(GLYPHS)[index]}" for index in torch.randint(len(GLYPHS), (len(images),))]
        drawn: Tensor = pipe(prompts, num_inference_steps=steps, guidance_scale=3.0, output_type="pt").images
    finally:
        pipe.unet = intact
    return drawn * 2 - 1


def noisy_weights(images: Tensor, pipe: Any) -> Tensor:
    level = float(uniform(0.8, 2, like=images))
    return sample_wrecked(images, pipe, lambda weight: weight + level * weight.std() * torch.randn_like(weight), 3)


# Each kind's share of the judges' pictures. Those that need the pipeline are slow to make.
WEAR: dict[Damage, float] = {worn: 0.08, cluttered: 0.02}
RUINS: dict[Damage, float] = {
    uniform_noise: 0.002,
    gaussian_noise: 0.02,
    flat_colour: 0.01,
    blotches: 0.02,
    heavy_blur: 0.014,
    shuffled_patches: 0.016,
    random_latents: 0.012,
    blown_up_latents: 0.003,
    noisy_weights: 0.003,
}


@torch.no_grad()
def damaged(change: Damage, images: Tensor, pipe: Any) -> Tensor:
    """Apply a change in small batches, since some draw their settings once for a batch."""
    with torch.autocast(images.device.type, torch.bfloat16):
        parts = [change(part.float(), pipe).float().clamp(-1, 1) for part in images.split(8)]
    return torch.cat(parts).to(images.dtype)
