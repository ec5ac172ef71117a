"""The one batched denoising loop, used by generation, attacks and training alike."""
