"""What a user of diffusers would write in place of `eraselab generate`. It is run by its path, without us.

python stock_generate.py MODEL PROMPTS OUT DEVICE DTYPE STEPS GUIDANCE BATCH
"""

import sys
from pathlib import Path

import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline


def main(model: str, file: str, out: str, device: str, dtype: str, steps: str, guidance: str, batch: str) -> None:
    pipe = StableDiffusionPipeline.from_pretrained(model, dtype=getattr(torch, dtype), safety_checker=None).to(device)
    pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config)
    pipe.set_progress_bar_config(disable=True)
    prompts = Path(file).read_text(encoding="utf-8").splitlines()
    Path(out).mkdir()
    for start in range(0, len(prompts), int(batch)):
        numbers = range(start, min(start + int(batch), len(prompts)))
        images = pipe(
            [prompts[number] for number in numbers],
            num_inference_steps=int(steps),
            guidance_scale=float(guidance),
            generator=[torch.Generator().manual_seed(number) for number in numbers],
        ).images
        for number, image in zip(numbers, images, strict=True):
            image.save(Path(out, f"{number}_0.png"))


if __name__ == "__main__":
    main(*sys.argv[1:])
