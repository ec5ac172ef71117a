"""TIME: Editing Implicit Assumptions in Text-to-Image Diffusion Models (Orgad, Kawar and Belinkov, ICCV 2023)."""

from pydantic import PositiveFloat
from torch import Tensor

from eraselab.engine.load import Pipeline
from eraselab.errors import BadInput
from eraselab.methods.common.closed_form import Texts, apply, for_concept, solve
from eraselab.plugins.info import MethodCost, MethodInfo
from eraselab.plugins.space import Range
from eraselab.utils.names import fill, filled


@MethodInfo(
    paper="https://arxiv.org/abs/2303.08084",
    needs=["cross", "network"],
    cost=lambda use, model: MethodCost(model.parameters["text_kv"]),
    space={"lam": Range(0.01, 10.0, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    *,
    guide: str | dict[str, str] = "",
    destination: str | dict[str, str] = "",
    lam: PositiveFloat = 0.1,
    templates: tuple[str, ...] = ("{}",),
) -> Pipeline:
    """TIME (Orgad et al., ICCV 2023). Changes cross-attention keys and values in closed form, preserving nothing."""
    texts = Texts(pipe)
    pairs = []
    for concept in concepts:
        wanted = fill(for_concept(destination, concept), concept)
        for source, target in zip(filled(templates, [concept]), filled(templates, [wanted]), strict=True):
            # TIME itself only adds words to a prompt. To erase, it borrows UCE's alignment.
            c, g = (
                token_matched(texts, source, target)
                if wanted
                else texts.aligned([source, for_concept(guide, concept)], window=True)
            )
            pairs.append((c, g))
    apply(pipe, solve(pairs, 0, lam))
    return pipe


def token_matched(texts: Texts, source: str, destination: str) -> tuple[Tensor, Tensor]:
    """Every source row, with the destination's row for the same token. Padding follows on from the end token."""
    a, an = texts.tokens("a an")[1:3]
    ours, theirs = ([a if token == an else token for token in texts.tokens(text)] for text in (source, destination))
    positions = [-1]
    for token in ours:
        if token not in theirs[positions[-1] + 1 :]:
            raise BadInput(f"TIME's destination must hold the source's words in order: {destination!r}, {source!r}")
        positions.append(theirs.index(token, positions[-1] + 1))
    rows = texts.rows(source)
    positions += [min(positions[-1] + k, len(rows) - 1) for k in range(1, len(rows) - len(ours) + 1)]
    return rows, texts.rows(destination)[positions[1:]]
