"""The CLIP judge, through open_clip."""

from collections.abc import Sequence
from pathlib import Path

import open_clip
import torch
from PIL import Image
from torch import Tensor

from eraselab.core import Picture, Pixels, Scores
from eraselab.errors import BadInput, unknown
from eraselab.files import digest
from eraselab.judges.batches import Memo, in_batches
from eraselab.judges.weights import from_the_hub, frozen, loading, weights_digest


class Clip:
    """CLIP cosine with the concept (or else the prompt) and with the edit, and zero-shot choices."""

    needs_reference = False

    def __init__(
        self,
        device: str,
        *,
        model: str = "ViT-B-32-quickgelu",
        pretrained: str = "openai",
        zero_shot: list[str] | None = None,
    ) -> None:
        self.device = device
        self.zero_shot = list(dict.fromkeys(zero_shot or []))
        source, tag, name, remedy = _locate(model, pretrained)
        with loading(f"the CLIP model {model}", remedy):
            network, self.preprocess = open_clip.create_model_from_pretrained(source, tag)
            self.tokenizer = open_clip.get_tokenizer(source)
        settings = open_clip.get_model_preprocess_cfg(network)
        steps = digest([settings[key] for key in ("mean", "std", "interpolation", "resize_mode")], self.zero_shot)
        size = settings["size"] if isinstance(settings["size"], int) else settings["size"][0]
        self.identity = f"clip {name} {weights_digest(network)}, {size} px {steps[:8]}"
        self.network = frozen(network, device)
        self._texts = Memo(self._encode_texts, megabytes=64)

    def embed_images(self, images: Sequence[Pixels]) -> Tensor:
        """A unit-length row for each image, on the judge's device."""
        return in_batches(
            lambda batch: self.network.encode_image(batch, normalize=True),
            lambda pixels: self.preprocess(Image.fromarray(pixels)),
            images,
            self.device,
        )

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """A unit-length row for each text, on the judge's device."""
        return self._texts(texts)

    def _encode_texts(self, texts: list[str]) -> Tensor:
        tokens = list(self.tokenizer(texts))
        return in_batches(
            lambda batch: self.network.encode_text(batch, normalize=True), torch.clone, tokens, self.device
        )

    def knows(self, concept: str) -> bool:
        """Whether `found` could ever be true for this concept, when there are zero-shot candidates."""
        return not self.zero_shot or concept in self.zero_shot

    def score(self, pictures: Sequence[Picture]) -> list[Scores]:
        if not pictures:
            return []
        asked = [text for p in pictures for text in (p.concept or p.prompt, p.edit, *p.choices)]
        texts = list(dict.fromkeys([*asked, *self.zero_shot]))
        columns = {text: column for column, text in enumerate(texts)}
        images, embedded = self.embed_images([p.pixels for p in pictures]).cpu(), self.embed_texts(texts).cpu()

        def scores(picture: Picture, image: Tensor) -> Scores:
            def cosines(*among: str) -> Tensor:
                return (embedded[[columns[text] for text in among]] * image).sum(dim=1)

            row: Scores = {}
            if text := picture.concept or picture.prompt:
                row["clip"] = cosines(text).item()
            if picture.edit:
                row["clip_edit"] = cosines(picture.edit).item()
            if picture.choices:
                row["attribute"] = picture.choices[int(cosines(*picture.choices).argmax())]
            if self.zero_shot and picture.concept:
                if not self.knows(picture.concept):
                    raise unknown("zero-shot class", picture.concept, self.zero_shot)
                row["found"] = self.zero_shot[int(cosines(*self.zero_shot).argmax())] == picture.concept
            return row

        return [scores(picture, image) for picture, image in zip(pictures, images, strict=True)]


def _locate(model: str, pretrained: str) -> tuple[str, str | None, str, str]:
    """open_clip's model name and tag, a name that holds no path, and what to do if loading fails."""
    if model == "sandbox":
        from eraselab.sandbox import WEIGHTS

        return f"local-dir:{WEIGHTS / 'clip'}", None, model, "reinstall eraselab, which ships it"
    if model.startswith("hf-hub:"):
        return model, None, model, from_the_hub(model.removeprefix("hf-hub:"))
    if model not in open_clip.list_models():
        if not (folder := Path(model).expanduser()).is_dir():
            raise unknown("CLIP model or folder", model, ["sandbox", *open_clip.list_models()])
        remedy = "the folder must hold open_clip_config.json and open_clip_model.safetensors"
        return f"local-dir:{folder}", None, "folder", remedy
    if not (settings := open_clip.get_pretrained_cfg(model, pretrained)):
        if not (file := Path(pretrained).expanduser()).is_file():
            raise unknown(f"{model} weights tag or file", pretrained, open_clip.list_pretrained_tags_by_model(model))
        return model, str(file), model, f"{pretrained} must hold that model's weights"
    # open_clip only warns of the wrong activation, and then gives plausible but wrong scores.
    if settings.get("quick_gelu", False) and not open_clip.get_model_config(model).get("quick_gelu", False):
        raise BadInput(f"the {pretrained} weights were trained with QuickGELU: use model={model}-quickgelu")
    if repository := settings.get("hf_hub"):
        return model, pretrained, model, from_the_hub("/".join(repository.split("/")[:2]))
    return model, pretrained, model, f"download {settings['url']} and give it as pretrained=FILE"
