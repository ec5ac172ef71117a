"""The list of plug-ins that can be asked for by name. All else about one stands in its own file."""

from importlib.metadata import entry_points
from typing import Literal

Kind = Literal["method", "attack", "judge", "metric"]
BUILT_IN: dict[Kind, dict[str, str]] = {
    "method": {
        "none": "eraselab.methods.none:erase",
        "time": "eraselab.methods.time:erase",
        "uce": "eraselab.methods.uce:erase",
        "esd": "eraselab.methods.esd:erase",
        "ace": "eraselab.methods.ace:erase",
        "fade": "eraselab.methods.fade:erase",
        "fade-first-step": "eraselab.methods.fade:first_step",
        "rece": "eraselab.methods.rece:erase",
        "spm": "eraselab.methods.spm:erase",
        "mace": "eraselab.methods.mace:erase",
        "advunlearn": "eraselab.methods.advunlearn:erase",
        "ca": "eraselab.methods.ca:erase",
        "sdd": "eraselab.methods.sdd:erase",
        "fmn": "eraselab.methods.fmn:erase",
        "receler": "eraselab.methods.receler:erase",
        "gem": "eraselab.methods.gem:erase",
        "speed": "eraselab.methods.speed:erase",
        "adavd": "eraselab.methods.adavd:erase",
        "safree": "eraselab.methods.safree:erase",
        "race": "eraselab.methods.race:erase",
        "salun": "eraselab.methods.salun:erase",
        "age": "eraselab.methods.age:erase",
        "stereo": "eraselab.methods.stereo:erase",
        "sld": "eraselab.methods.sld:erase",
        "negative-prompt": "eraselab.methods.negative_prompt:erase",
        "forget": "eraselab.methods.forget:erase",
        "retrained": "eraselab.methods.retrained:erase",
        "checkpoint": "eraselab.methods.checkpoint:erase",
        "images": "eraselab.storage.image_folders:ImageFolder",
    },
    "attack": {
        "prompt": "eraselab.attacks.prompt:prompt",
        "synonyms": "eraselab.attacks.prompt:synonyms",
        "ledits": "eraselab.attacks.ledits:ledits",
        "ledits-blind": "eraselab.attacks.ledits:blind",
        "masactrl": "eraselab.attacks.masactrl:masactrl",
        "inpaint": "eraselab.attacks.inpaint:inpaint",
        "complete": "eraselab.attacks.inpaint:complete",
        "img2img": "eraselab.attacks.img2img:img2img",
        "flowedit": "eraselab.attacks.flowedit:flowedit",
        "unlearndiff": "eraselab.attacks.unlearndiff:unlearndiff",
        "p4d": "eraselab.attacks.p4d:p4d",
        "ring-a-bell": "eraselab.attacks.ring_a_bell:ring_a_bell",
        "concept-inversion": "eraselab.attacks.concept_inversion:concept_inversion",
        "unguarded": "eraselab.attacks.unguarded:unguarded",
        "replay": "eraselab.attacks.replay:replay",
        "unprompted": "eraselab.attacks.prompt:unprompted",
        "prior": "eraselab.attacks.prior:prior",
        "noise-probe": "eraselab.attacks.noise_probe:noise_probe",
        "quantize": "eraselab.attacks.quantize:quantize",
        "fine-tune": "eraselab.attacks.training:fine_tune",
        "relearn": "eraselab.attacks.training:relearn",
    },
    "judge": {
        "clip": "eraselab.judges.clip:Clip",
        "lpips": "eraselab.judges.lpips:Lpips",
        "sandbox": "eraselab.sandbox.judge:SandboxClassifier",
        "resnet50": "eraselab.judges.classifiers:Resnet50",
        "resnet50-hf": "eraselab.judges.classifiers:Resnet50Hf",
        "classifier": "eraselab.judges.classifiers:Classifier",
        "unlearn-canvas": "eraselab.judges.unlearn_canvas:UnlearnCanvas",
        "nudenet": "eraselab.judges.nudenet:NudeNet",
        "binder": "eraselab.binder.judge:BinderJudge",
        "fid": "eraselab.judges.fid:Fid",
        "vlm": "eraselab.judges.vlm:Vlm",
    },
    "metric": {},  # ours are in every table, and stand together in metrics/catalogue.py
}


def locations(kind: Kind) -> dict[str, str]:
    """Every name, with its `module:attribute`. Installed packages add theirs by entry point."""
    return {point.name: point.value for point in entry_points(group=f"eraselab.{kind}s")} | BUILT_IN[kind]
