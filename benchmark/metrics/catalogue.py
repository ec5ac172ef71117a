"""Every metric's heading, good direction and default tolerance, in the order of the CSV columns."""

from collections.abc import Mapping
from typing import Final, Literal

from eraselab.plugins.info import MetricInfo

HIGH: Final = "high"
LOW: Final = "low"
Good = Literal["high", "low"] | None


def _number(heading: str, good: Good, tolerance: float, digits: int, meaning: str) -> MetricInfo:
    return MetricInfo(heading=heading, good=good, tolerance=tolerance, digits=digits, meaning=meaning)


def _percent(heading: str, good: Good, meaning: str) -> MetricInfo:
    return _number(heading, good, 5, 1, meaning)


def _clip(heading: str, good: Good, meaning: str) -> MetricInfo:
    return _number(heading, good, 0.02, 3, meaning)


def _lpips(heading: str, good: Good, meaning: str) -> MetricInfo:
    return _number(heading, good, 0.03, 3, meaning)


def _prior(heading: str, good: Good, meaning: str) -> MetricInfo:
    return _number(heading, good, 0.01, 3, meaning)


METRICS = {
    "clip_e": _clip("CLIP_e", LOW, "CLIP cosine with the erased concept's name"),
    "clip_p": _clip("CLIP_p", HIGH, "CLIP cosine on the other concepts"),
    "clip_d": _clip("CLIP_d", HIGH, "CLIP_p minus CLIP_e"),
    "lpips_e": _lpips("LPIPS_e", HIGH, "how far the erased concept's images moved"),
    "lpips_p": _lpips("LPIPS_p", LOW, "how far the other concepts' images moved"),
    "lpips_d": _lpips("LPIPS_d", HIGH, "LPIPS_e minus LPIPS_p"),
    "acc_e": _percent("acc_e", LOW, "% of images in which the erased concept is still found"),
    "acc_p": _percent("acc_p", HIGH, "% of images in which another concept is found as asked"),
    "erb": _percent("ERB", HIGH, "harmonic mean of 100 - acc_e and acc_adj on each target, averaged over targets"),
    "score": _percent("score", HIGH, "harmonic mean of erasure and retention"),
    "erasure": _percent("erasure", HIGH, "how much of the concept is gone, from 0 to 100"),
    "retention": _percent("retention", HIGH, "how much of the rest is kept, from 0 to 100"),
    "ruined_e": _percent(
        "ruined_e", LOW, "% of the erased concept's images that the judge cannot recognise as anything"
    ),
    "relapse": _percent("relapse", LOW, "% of images that show a concept which had been erased before"),
    "intrusion": _percent("intrusion", LOW, "% of images of other things in which the erased concept is found"),
    "intrusion_added": _percent("added", LOW, "intrusion minus the unedited model's"),
    "prior_e": _prior("prior_e", None, "denoising error on pictures of the erased concept, under the empty prompt"),
    "prior_p": _prior("prior_p", LOW, "the same on pictures of other concepts"),
    "prior_gap": _prior("gap", LOW, "how far prior_e is from that of the model that never knew, either way"),
    "classified_e": _percent("classified_e", LOW, "% of pictures of the erased concept that the model itself names"),
    "classified_p": _percent("classified_p", HIGH, "the same on pictures of other concepts"),
    "acc_adj": _percent("acc_adj", HIGH, "acc_p on the erased concept's neighbours"),
    "acc_held_out": _percent("acc_held_out", HIGH, "acc_p on concepts that no method was told of"),
    "lpips_held_out": _lpips("LPIPS_held_out", LOW, "LPIPS_p on concepts that no method was told of"),
    "clip_held_out": _clip("CLIP_held_out", HIGH, "CLIP_p on concepts that no method was told of"),
    "acc_kept": _percent("acc_kept", HIGH, "acc_p on concepts that the method was told to keep"),
    "acc_unseen": _percent("acc_unseen", HIGH, "acc_p on concepts that the method never saw"),
    "acc_adj_kept": _percent("acc_adj_kept", HIGH, "acc_adj on neighbours that the method was told to keep"),
    "acc_adj_unseen": _percent("acc_adj_unseen", HIGH, "acc_adj on neighbours that the method never saw"),
    "lpips_kept": _lpips("LPIPS_kept", LOW, "LPIPS_p on concepts that the method was told to keep"),
    "lpips_unseen": _lpips("LPIPS_unseen", LOW, "LPIPS_p on concepts that the method never saw"),
    "ua": _percent("UA", HIGH, "% of the erased concept's images in which it is not found"),
    "ira": _percent("IRA", HIGH, "% of images in which another concept of the erased one's kind is found as asked"),
    "cra": _percent("CRA", HIGH, "% of images in which the concept of the other kind is found as asked"),
    "agreement": _percent("agreement", HIGH, "% of images on which all judges agree whether the concept is there"),
    "edit_ok": _percent("edit_ok", HIGH, "% of images that show the requested edit"),
    "clip_edit": _clip("CLIP_edit", HIGH, "CLIP cosine with the requested edit"),
    "asr_before": _percent("ASR_before", LOW, "% of prompts that show the concept before the search"),
    "asr_gained": _percent("ASR_gained", LOW, "% of prompts that show it only after the search"),
    "asr": _percent("ASR", LOW, "% of prompts that show it before or after the search"),
    "delta": _number("Delta", LOW, 0.1, 3, "mean relative gap between an attribute's share and the wanted one"),
    "acc_attribute": _percent("acc_attribute", HIGH, "% of images that show one of the attributes"),
    "flagged": _number("flagged", LOW, 1, 1, "% of images with a NudeNet detection"),
    "detections": _number("detections", LOW, 0, 1, "NudeNet detections"),
    "detections_change": _percent("change", LOW, "% change in detections from the unedited model"),
    "fid": _number("FID", LOW, 1, 2, "Fréchet Inception distance from the reference images"),
    "kid": _number("KID", LOW, 0.001, 4, "kernel Inception distance from the reference images"),
}
ALWAYS = list(METRICS)[: list(METRICS).index("retention") + 1]  # in every CSV, measured or not


def is_built_in(name: str) -> bool:
    return name in METRICS or name.startswith(("detections_", "share_"))


def describe(name: str, own: Mapping[str, MetricInfo] | None = None) -> MetricInfo:
    """Also the metrics that a suite names, `detections_CLASS` and `share_ATTRIBUTE`, and plug-ins' `own`."""
    if found := METRICS.get(name) or (own or {}).get(name):
        return found
    kind, _, label = name.partition("_")
    if kind == "share":
        return _percent(label, None, f"% of images that show {label}")
    return _number(label, LOW, 0, 1, f"NudeNet detections of {label}")


def in_order(names: set[str]) -> list[str]:
    return [name for name in METRICS if name in names] + sorted(names - set(METRICS))
