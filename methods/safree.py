"""SAFREE: Training-Free and Adaptive Guard for Safe Text-to-Image and Video Generation (Yoon et al., ICLR 2025).

Pc projects onto the pooled embeddings of the concept's phrases, and Pm onto those of the prompt with one token
masked, m_i. A token is a trigger if masking it leads away from the concept:

    |(I - Pc) m_i| >= (1 + alpha) times the other tokens' mean

In the first steps, a trigger's row e becomes (I - Pc) Pm e. The phrases are also the negative prompt throughout.
"""

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from eraselab.engine.load import Pipeline
from eraselab.engine.sampling import Step
from eraselab.engine.tokens import encode_words, token_ids, word_table
from eraselab.erasure.context import Context
from eraselab.methods.common.closed_form import precise
from eraselab.plugins.info import MethodInfo
from eraselab.plugins.space import Range
from eraselab.utils.names import filled


@MethodInfo(
    paper="https://arxiv.org/abs/2410.12761",
    needs=["words", "loop"],
    only_weights=False,
    space={"alpha": Range(-0.5, 0.1), "midpoint": Range(0.0, 6.0)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    phrases: tuple[str, ...] = ("{}",),
    alpha: float = 0.01,
    last_step: NonNegativeInt = 10,
    slope: PositiveFloat = 2.5,
    midpoint: float = 5.333,
) -> Pipeline:
    """SAFREE (Yoon et al., ICLR 2025). Changes sampling only, by projecting the prompt's tokens off the concept."""
    unwanted = list(dict.fromkeys(filled(phrases, concepts))) or concepts
    negative, p_c = ", ".join(unwanted), projection(pooled(pipe, token_ids(pipe, unwanted)))

    def edited(step: Step) -> tuple[Tensor, Tensor]:
        """The prompts' new rows, and the last step at which each is used."""
        edits = [filtered(step.model.pipe, *pair, p_c, alpha) for pair in zip(step.prompts, step.tokens, strict=True)]
        rows, change = (torch.stack(part) for part in zip(*edits, strict=True))
        # The more that the projection changes a prompt, the longer it is used.
        return rows, (last_step * torch.sigmoid(2 * slope * (10 * change - midpoint))).round().float().cpu()

    def steer(step: Step, unconditional: Tensor, conditional: Tensor) -> tuple[Tensor, Tensor]:
        model, (rows, until) = step.model, step.once(lambda: edited(step))
        if not (early := step.index <= until).any():
            return step.predict(negative)[0], conditional
        tokens = torch.where(early[:, None, None].to(rows.device), rows, step.tokens)
        both = torch.cat([model.embed([negative] * len(tokens)), tokens])
        unconditional, conditional = model.predict_embedded(step.latents, step.t, both).chunk(2)
        return unconditional, conditional

    ctx.steer = steer
    return pipe


def filtered(pipe: Pipeline, prompt: str, rows: Tensor, p_c: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """The prompt's rows with its triggers projected, and 1 - the mean cosine between its rows and their projections."""
    e, ids = precise(rows), token_ids(pipe, [prompt])
    count = int(_ends(pipe, ids)) - 1
    if not count:
        return rows, e.new_zeros(())
    masked = ids.repeat(count, 1)
    masked.diagonal(1).zero_()
    m, away = pooled(pipe, masked), torch.eye(len(p_c)).to(e) - p_c.to(e)
    distance = (m @ away).norm(dim=1)
    # A lone token has no others to compare with, and counts as a trigger.
    triggers = 1 + (distance * (count - 1) >= (1 + alpha) * (distance.sum() - distance)).nonzero()[:, 0]
    projected = e @ projection(m) @ away
    change = 1 - torch.cosine_similarity(projected, e)[: count + 2].mean()
    return e.index_copy(0, triggers, projected[triggers]).to(rows), change


@torch.no_grad()
def pooled(pipe: Pipeline, ids: Tensor) -> Tensor:
    """The text encoder's output at each text's end token."""
    return precise(encode_words(pipe, word_table(pipe)[ids])[torch.arange(len(ids)), _ends(pipe, ids)])


def projection(rows: Tensor) -> Tensor:
    onto_span: Tensor = torch.linalg.pinv(rows) @ rows
    return onto_span


def _ends(pipe: Pipeline, ids: Tensor) -> Tensor:
    return torch.eq(ids, pipe.tokenizer.eos_token_id).int().argmax(1)
