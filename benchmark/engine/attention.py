"""Reading and replacing attention inputs, with hooks that leave the fused attention kernels in place."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

Attention = Any


def attention_layers(unet: nn.Module, kind: str) -> dict[str, Attention]:
    """Self-attention ("attn1") or cross-attention ("attn2") layers, in the order in which they run."""
    layers = {name: module for name, module in unet.named_modules() if name.endswith(kind)}
    return {name: layers[name] for part in ("down", "mid", "up") for name in layers if name.startswith(part)}


@contextmanager
def watching(hooks: Mapping[nn.Module, Callable[[Tensor], Tensor | None]]) -> Iterator[None]:
    """Show each module's output to its hook, which may return another."""
    with ExitStack() as stack:
        for module, hook in hooks.items():
            stack.enter_context(module.register_forward_hook(lambda _, __, output, hook=hook: hook(output)))
        yield


class AttentionMaps:
    """The attention probabilities of some layers, in the first pass through the UNet since they were last taken."""

    def __init__(self, layers: list[Attention]) -> None:
        self._layers = layers
        self._outputs: dict[nn.Module, Tensor] = {}

    def recording(self) -> Any:
        def keeper(module: nn.Module) -> Callable[[Tensor], None]:
            return lambda output: None if module in self._outputs else self._outputs.update({module: output})

        return watching({module: keeper(module) for layer in self._layers for module in (layer.to_q, layer.to_k)})

    def take(self, rows: slice = slice(None)) -> list[Tensor]:
        """For each layer: batch x heads x pixels x tokens."""
        maps = []
        for layer in self._layers:
            projected = self._outputs[layer.to_q], self._outputs[layer.to_k]
            q, k = (x[rows].float().unflatten(2, (layer.heads, -1)).transpose(1, 2) for x in projected)
            maps.append((q @ k.mT * layer.scale).softmax(-1))
        self._outputs.clear()
        return maps


def quarter_size_cross_attention(unet: Any) -> list[Attention]:
    """The down and up layers that work at a quarter of the latent size, where attention follows objects best."""
    blocks = ("down_blocks.2.", f"up_blocks.{len(unet.up_blocks) - 3}.")
    return [layer for name, layer in attention_layers(unet, "attn2").items() if name.startswith(blocks)]


def at_quarter_size(values: Tensor, height: int) -> Tensor:
    """Those layers' batch x pixels as batch x 1 x rows x columns. The UNet rounds up when it halves an odd height."""
    return values.unflatten(1, (1, -(-height // 4), -1))
