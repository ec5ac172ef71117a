"""A model as the papers see it: a function from latents, a timestep and a text to a prediction."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from eraselab.engine.load import Pipeline
from eraselab.engine.schedulers import Scheduler, make_scheduler
from eraselab.engine.weights import lent, networks
from eraselab.errors import BadInput, NotApplicable
from eraselab.models.families import OF_THE_SUITE, Family, Need, why_not
from eraselab.types import Case, batches

ROWS_WITHOUT_GRADIENTS = 8  # take about as much memory as one row with them
REMEMBERED_TEXTS = 1024
Text = str | Sequence[str]  # one text for all latents, or one for each
Role = Literal[
    "cross",  # the layers in which the image attends to the text, in the order in which they run
    "self",  # those in which it attends to itself, likewise
    "layout",  # the cross-attention layers whose attention follows objects best
    "text_kv",  # the matrices that read the text's tokens: in a UNet, those that make keys and values of them
    "pooled",  # in a flow model, the matrix that reads the text's pooled vector
    "joint_qk",  # in a flow model, the query and key matrices of the blocks in which image and text have their own
    "blocks",  # every linear layer and convolution inside the attention blocks; in a flow model, of the attention
    "textless",  # a UNet's layers outside "cross" and "ends"; a flow model's feed-forward layers of the image alone
    "ends",  # the embedding of the timestep, and the last layers
]


class Conditioning(NamedTuple):
    """What the network is told of some texts."""

    tokens: Tensor  # texts x tokens x width
    pooled: Tensor | None = None  # texts x width, in families that have it


class Span(NamedTuple):
    """The rows of a text's `tokens` that come from one tokenizer."""

    start: int
    last_word: int  # one before `start` for an empty text, if the tokenizer has no start token
    stop: int

    @classmethod
    def of(cls, tokenizer: Any, text: str, start: int, rows: int) -> Self:
        return cls(start, start + len(tokenizer(text, truncation=True, max_length=rows).input_ids) - 2, start + rows)


class StockLedits(NamedTuple):
    """Where diffusers' LEDITS++ pipelines differ between families."""

    swaps_texts: bool  # in the inversion, the source's prompt and the empty one
    noiseless_steps: int  # at the end of an edit, that do not get the inversion's noise


def rows_of(texts: Sequence[Text], latents: int) -> list[str]:
    return [row for text in texts for row in ([text] * latents if isinstance(text, str) else text)]


class Backbone:
    """What methods and attacks may know of a model, whatever its family. `backbone_of(pipe)` gives one.

    Attributes:
        pipe: The diffusers pipeline.
        network: The UNet or the transformer.
        size: The side of its images in pixels.
        latent_shape: Channels, height and width of one image's latents.

    Example:
        >>> unconditional, conditional = model.predict(latents, t, "", "a photo of a fox")
    """

    family: ClassVar[Family | None] = None
    stock_ledits: ClassVar = StockLedits(swaps_texts=True, noiseless_steps=1)
    texts_at_once: ClassVar = 64
    remembers_on_device: ClassVar = True

    def __init__(self, pipe: Pipeline, size: int | None = None, stock: bool = True) -> None:
        self.pipe, self._may_be_stock = pipe, stock
        self.downscale: int = pipe.vae_scale_factor
        self.size: int = size or self._own_latent_side() * self.downscale
        if self.patch > 1 and self.size % (multiple := self.downscale * self.patch):
            raise BadInput(f"the side of this model's images must be a multiple of {multiple} px, not {self.size}")
        self.latent_shape = (pipe.vae.config.latent_channels, *[self.size // self.downscale] * 2)
        self.micro_batch = sys.maxsize  # the most rows to take gradients of at once
        self.compiled_batch = 0  # the batch size that runs compiled; 0 for none
        self._guidance = 1.0
        self._texts: LRUCache[str, tuple[Tensor, ...]] = LRUCache(REMEMBERED_TEXTS)

    # What each family provides. One that leaves something out makes the rows that need it `n/a`.

    @classmethod
    def fits(cls, pipe: Pipeline) -> bool:
        """Whether the pipeline is of this family."""
        raise NotImplementedError

    @property
    def offers(self) -> Collection[Need]:
        return ()

    @property
    def network(self) -> Any:
        raise self.lacking("network")

    @property
    def sees_mask(self) -> bool:
        """Whether the network also takes an inpainting mask and the image outside it."""
        return False

    @property
    def takes_guidance(self) -> bool:
        """Whether the network was distilled to take the strength of guidance as an input."""
        return False

    @property
    def patch(self) -> int:
        """The sides of latents must be multiples of this."""
        return 1

    @property
    def resting(self) -> list[str]:
        """The parts of the pipeline that stay in main memory while they are not in use."""
        return []

    def guides_in_one_pass(self, scale: float) -> bool:
        """Whether guidance of this strength is done without the unconditional prediction."""
        return False

    def written(self, text: str) -> str:
        """A prompt as someone typed it. An empty one is not, in every family, the "" that stands for no text."""
        return text

    def spans(self, text: str) -> list[Span]:
        raise self.lacking("network")

    def layers(self, role: Role) -> dict[str, Any]:
        """The network's modules that have this role, by name."""
        raise self.lacking("network")

    def as_grid(self, values: Tensor, latent_height: int) -> Tensor:
        """The "layout" layers' batch x pixels as batch x 1 x rows x columns."""
        raise self.lacking("network")

    def encode_image(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and deviation of the latents of images in [-1, 1]."""
        raise self.lacking("network")

    def decode(self, latents: Tensor) -> Tensor:
        """Images in [-1, 1]."""
        raise self.lacking("network")

    def gradient_bytes(self, size: int) -> int:
        """What a backward pass needs for each row of a float32 batch of images of this side."""
        raise self.lacking("network")

    def call_arguments(self, cases: Sequence[Case], guidance: float) -> dict[str, Any]:
        """What makes the pipeline's own call start from these cases' noise, and guide as our loop does."""
        raise NotImplementedError

    def _own_latent_side(self) -> int:
        raise NotImplementedError

    def _encode_text(self, texts: list[str]) -> list[Tensor]:
        """The parts of a `Conditioning`."""
        raise self.lacking("network")

    def _decode(self, latents: Tensor) -> Tensor:
        """As `decode`, of latents as the VAE takes them."""
        raise self.lacking("network")

    def _predict(self, latents: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        """As `predict_embedded`, in one pass and in float32."""
        raise self.lacking("network")

    # What all families share.

    @property
    def device(self) -> torch.device:
        return self._a_weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self._a_weight.dtype

    @property
    def is_stock(self) -> bool:
        """Whether the network is diffusers' own, whatever its weights. A weight may be parametrised, as by `lora`."""
        modules = (module for name, module in self.network.named_modules() if "parametrizations" not in name)
        return self._may_be_stock and all(
            type(module).__module__.startswith(("diffusers.", "torch.")) and "forward" not in vars(module)
            for module in modules
        )

    @property
    def _a_weight(self) -> Tensor:
        return next(self.network.parameters())

    def _compiles(self, latents: Tensor) -> bool:
        """Compiling another shape would cost more than its one batch saves."""
        usual = (len(latents), *latents.shape[2:]) == (self.compiled_batch, *self.latent_shape[1:])
        return usual and not torch.is_grad_enabled()

    def require(self, needs: Collection[Need]) -> None:
        for need in needs:
            if need not in (*self.offers, *OF_THE_SUITE):
                raise self.lacking(need)

    def _offers(self, loop: bool) -> list[Need]:
        """The family's. A pipeline that is unusual in some way is left to its own loop."""
        assert self.family
        return [need for need in self.family.offers if loop or need != "loop"]

    def lacking(self, need: Need) -> NotApplicable:
        name = self.family.title if self.family and need != "loop" else type(self.pipe).__name__
        return NotApplicable(why_not([need], (), name))

    @property
    def text_encoders(self) -> dict[str, Any]:
        return {name: part for name, part in networks(self.pipe).items() if name.startswith("text_encoder")}

    def with_text_encoders(self) -> AbstractContextManager[None]:
        """Have them on the network's device inside this block."""
        return lent([getattr(self.pipe, name) for name in self.resting], self.device) if self.resting else nullcontext()

    @contextmanager
    def guided_by(self, scale: float) -> Iterator[None]:
        """The strength that a network which `takes_guidance` is told inside this block. Elsewhere it is 1."""
        before, self._guidance = self._guidance, scale
        try:
            yield
        finally:
            self._guidance = before

    def parameters(self, role: Role | None = None, without: Sequence[Role] = ()) -> list[nn.Parameter]:
        """The weights of the layers with this role, or of the whole network, less those of the roles `without`."""

        def of(*roles: Role) -> set[nn.Parameter]:
            return {weight for role in roles for layer in self.layers(role).values() for weight in layer.parameters()}

        wanted = (of(role) if role else set(self.network.parameters())) - of(*without)
        return [weight for weight in self.network.parameters() if weight in wanted]

    def schedule(self, sampler: str, steps: int | None = None, **changes: Any) -> Scheduler:
        """A fresh scheduler of a named sampler, on the noise levels that the model was trained with."""
        return make_scheduler(self.pipe, sampler, steps, **changes)

    def training_sampler(self, steps: int, sides: Sequence[int]) -> Scheduler:
        """The scheduler by which methods sample latents of this height and width to train on."""
        return self.schedule("ddim", steps)

    def add_noise(self, clean: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The latents x_t as in the model's training, and what it was trained to predict from them."""
        schedule = self._training_schedule
        predicts_noise = schedule.config.prediction_type == "epsilon"
        return schedule.add_noise(clean, noise, t), noise if predicts_noise else schedule.get_velocity(clean, noise, t)

    @cached_property
    def _training_schedule(self) -> Scheduler:
        return self.schedule("ddim")

    def predict(self, latents: Tensor, t: Tensor, *texts: Text) -> tuple[Tensor, ...]:
        """The prediction under each text, from one pass through the network."""
        return self.predict_embedded(latents, t, *self.encode_text(rows_of(texts, len(latents)))).chunk(len(texts))

    def predict_embedded(self, latents: Tensor, t: Tensor, tokens: Tensor, pooled: Tensor | None = None) -> Tensor:
        """`tokens` holds one or more texts for every latent: all the first texts, then all the second ones."""
        t = t.reshape(-1).to(self.device)
        tokens, pooled = tokens.to(self.dtype), None if pooled is None else pooled.to(self.dtype)

        def part(rows: slice) -> list[Tensor]:
            if rows == slice(None):
                return [self._predict(latents, t, Conditioning(tokens, pooled))]
            own = torch.arange(len(tokens))[rows] % len(latents)
            conditioning = Conditioning(tokens[rows], None if pooled is None else pooled[rows])
            return [self._predict(latents[own], t.expand(len(latents))[own], conditioning)]

        return self.in_micro_batches(part, len(tokens))[0]

    def in_micro_batches(self, function: Callable[[slice], list[Tensor]], rows: int) -> list[Tensor]:
        """What `function` gives for all the rows, from a few at a time.

        The backward pass runs each part again and adds up the gradients, so any loss of the result has the gradient
        that one large batch would give it. A hook that records something must be attached inside `function`.
        """
        size = self.micro_batch * (1 if torch.is_grad_enabled() else ROWS_WITHOUT_GRADIENTS)
        if rows <= size:
            return function(slice(None))
        if torch.is_grad_enabled():
            function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
        parts = [function(slice(at, at + size)) for at in range(0, rows, size)]
        return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]

    def encode_text(self, texts: Sequence[str]) -> Conditioning:
        """Each text is encoded once, while it is among the most recently used."""
        known = self._encoded(texts)
        by_part = zip(*(known[text] for text in texts), strict=True)
        return Conditioning(*(torch.stack(parts).to(self.device) for parts in by_part))

    def encode_anew(self, texts: Sequence[str]) -> Conditioning:
        """With gradients, and through any hooks on the text encoders."""
        with self.with_text_encoders():
            return Conditioning(*self._encode_text(list(texts)))

    def embed(self, texts: Sequence[str]) -> Tensor:
        """The text encoder's output: texts x tokens x width."""
        return self.encode_text(texts).tokens

    def remember(self, texts: Sequence[str]) -> None:
        """Encode texts that will be asked for one by one. In batches that is many times quicker."""
        self._texts = LRUCache(REMEMBERED_TEXTS + len(texts))
        self._encoded(texts)

    def forget(self) -> None:
        """Call when the weights of any part but the network have changed."""
        self._texts.clear()

    @torch.no_grad()
    def _encoded(self, texts: Sequence[str]) -> dict[str, tuple[Tensor, ...]]:
        known = {text: self._texts.get(text, ()) for text in texts}
        new = [text for text, parts in known.items() if not parts]
        with self.with_text_encoders() if new else nullcontext():
            for batch in batches(new, self.texts_at_once):
                parts = [part if self.remembers_on_device else part.cpu() for part in self._encode_text(list(batch))]
                known |= zip(batch, zip(*parts, strict=True), strict=True)
        self._texts.update(known)
        return known
