"""What SD3 and FLUX share. With s = t / 1000, x_t = (1 - s) x + s noise, and the network predicts noise - x.

The network is a transformer in which the image's patches and the text's tokens attend to each other.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, get_args

from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor, nn

from eraselab.engine.backbones.base import Role
from eraselab.engine.backbones.large import Large
from eraselab.engine.compiling import compiling
from eraselab.engine.load import Pipeline
from eraselab.engine.schedulers import FlowEuler, Scheduler, make_scheduler, on_straight_path
from eraselab.errors import unknown
from eraselab.models.families import FLOW_SAMPLERS, Need


class Flow(Large):
    """A rectified-flow model."""

    pipeline: ClassVar[type]
    remembers_on_device = False  # a text of FLUX takes 4 MB

    @property
    def offers(self) -> Collection[Need]:
        pipe = self.pipe
        is_euler = type(pipe.scheduler) is FlowMatchEulerDiscreteScheduler and not pipe.scheduler.config.invert_sigmas
        return self._offers(loop=type(pipe) is self.pipeline and is_euler)

    @property
    def network(self) -> Any:
        return self.pipe.transformer

    def layers(self, role: Role) -> dict[str, Any]:
        modules = dict(self.network.named_modules())
        joint = [name for name in modules if name.endswith(".attn")]
        two_streams = [name for name in joint if name.startswith("transformer_blocks.")]
        match role:
            case "cross":
                names = joint
            case "self" | "layout":
                raise self.lacking("cross")
            case "text_kv":
                names = ["context_embedder"]
            case "pooled":
                names = ["time_text_embed.text_embedder.linear_1"]
            case "joint_qk":
                names = [
                    f"{n}.{matrix}" for n in two_streams for matrix in ("to_q", "to_k", "add_q_proj", "add_k_proj")
                ]
            case "blocks":
                inside = tuple(f"{name}." for name in joint)
                names = [name for name, m in modules.items() if name.startswith(inside) and isinstance(m, nn.Linear)]
            case "textless":
                names = [name.removesuffix("attn") + "ff" for name in two_streams]
            case "ends":
                names = ["time_text_embed.timestep_embedder", "norm_out", "proj_out"]
            case _:
                raise unknown("role", role, get_args(Role))
        return {name: modules[name] for name in names}

    def schedule(self, sampler: str, steps: int | None = None, **changes: Any) -> Scheduler:
        if sampler not in FLOW_SAMPLERS:
            raise self.lacking("ddim")
        if "loop" not in self.offers:
            return make_scheduler(self.pipe, sampler, **changes)
        return self._euler(steps, self.latent_shape[1:], **changes)

    def training_sampler(self, steps: int, sides: Sequence[int]) -> Scheduler:
        return self._euler(steps, sides)

    def add_noise(self, clean: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        return on_straight_path(clean, noise, t), noise - clean

    def guides_in_one_pass(self, scale: float) -> bool:
        return scale == 1 or self.takes_guidance

    def gradient_bytes(self, size: int) -> int:
        config, blocks = self.network.config, len(self.layers("cross"))
        tokens = (size // self.downscale // self.patch) ** 2 + 512
        a_map = tokens * config.num_attention_heads * config.attention_head_dim * self.dtype.itemsize
        in_a_block = 60
        return int(a_map * (blocks + 2 * in_a_block if self._recomputes else blocks * in_a_block))

    def _decode(self, latents: Tensor) -> Tensor:
        return self.pipe.vae.decode(latents).sample

    def _running(self, latents: Tensor) -> AbstractContextManager[None]:
        """How the blocks run in one pass."""
        if not self._compiles(latents):
            return self._recomputing()
        return compiling([*self.network.transformer_blocks, *getattr(self.network, "single_transformer_blocks", ())])

    def _euler(self, steps: int | None, sides: Sequence[int], **changes: Any) -> Scheduler:
        scheduler: Scheduler = FlowEuler.from_config(self.pipe.scheduler.config, **changes)
        if steps:
            # A model with dynamic shifting spends more steps at high noise the more patches its image has.
            config, patches = scheduler.config, math.prod(sides) / self.patch**2
            share = (patches - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
            mu = config.base_shift + share * (config.max_shift - config.base_shift)
            scheduler.set_timesteps(steps, sigmas=self._unshifted_levels(steps), mu=mu)
        return scheduler

    def _unshifted_levels(self, steps: int) -> Any:
        """The values of s that the pipeline gives its scheduler, if it gives any."""
        return None

    @classmethod
    def fits(cls, pipe: Pipeline) -> bool:
        return isinstance(pipe, cls.pipeline)
