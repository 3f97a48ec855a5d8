"""The cases, each with the one-line edits of its global config that an expert would try."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from benchmarks.fixing.script import Script

AS_IT_IS = "as it is"


@dataclass(frozen=True)
class Case:
    """`edits` starts with the script as it is. `fix` is also run at the size of each edit in `sizes_of`."""

    edits: dict[str, Script]
    sizes_of: tuple[str, ...] = ()
    lowers: bool = False
    counts: bool = True
    """Whether a clear lead counts towards the target, which takes one case of each model."""

    @property
    def script(self) -> Script:
        return self.edits[AS_IT_IS]


def _edits(script: Script, old: str, news: dict[str, str], imports: str = "") -> dict[str, Script]:
    return {AS_IT_IS: script} | {name: script.edited(old, new, imports) for name, new in news.items()}


def _resnet18_per_tensor() -> Case:
    news = {"per-channel": "is_per_channel=True", "dynamic": "is_per_channel=True, is_dynamic=True"}
    script = Script.of_case("resnet18_per_tensor", "photos.py")
    return Case(_edits(script, "is_per_channel=False", news), ("per-channel",), lowers=True)


def _resnet18_4bit() -> Case:
    ranges = {"int5": (-16, 15), "int6": (-32, 31), "int8": (-127, 127)}
    news = {name: f"weight_qmin={low}, weight_qmax={high}" for name, (low, high) in ranges.items()}
    script = Script.of_case("resnet18_4bit", "photos.py")
    return Case(_edits(script, "weight_qmin=-8, weight_qmax=7", news), ("int5", "int6"), counts=False)


def _static_transformer(name: str, helper: str, *sizes_of: str) -> Case:
    news = {"per-tensor": "is_per_channel=False", "dynamic": "is_per_channel=True, is_dynamic=True"}
    return Case(_edits(Script.of_case(name, helper), "is_per_channel=True", news), sizes_of)


def _distilbert_dynamic() -> Case:
    news = {
        "per-channel": "{torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}",
        "float16": "{torch.nn.Linear}, dtype=torch.float16",
    }
    script = Script.of_case("distilbert_dynamic", "reviews.py")
    return Case(_edits(script, "{torch.nn.Linear}, dtype=torch.qint8", news), ("per-channel",), counts=False)


def _smollm2_int4() -> Case:
    present = "weight_dtype=torch.int4, granularity=PerGroup(32)"
    granularities = {"g32": "PerGroup(32)", "g64": "PerGroup(64)", "channel": "PerAxis(0)"}
    mappings = {"": "", "-asymmetric": ", mapping_type=MappingType.ASYMMETRIC"}
    news = {
        f"int{bits}-{groups}{mapping}": (
            f"weight_dtype=torch.int{bits}, granularity={granularities[groups]}{mappings[mapping]}"
        )
        for bits, groups, mapping in product((4, 5, 6), granularities, mappings)
        # The first is the script's own, and the second is far smaller than any size that is compared.
        if (bits, groups, mapping) != (4, "g32", "") and (bits, groups) != (4, "channel")
    }
    news["int4-g32-no-clipping"] = f"{present}, mapping_type=MappingType.SYMMETRIC_NO_CLIPPING_ERR"
    news["int4-g32-hqq"] = f'{present}, intx_choose_qparams_algorithm="hqq_scale_only"'
    news["int8-channel"] = "weight_dtype=torch.int8, granularity=PerAxis(0)"
    script = Script.of_case("smollm2_int4", variable="model")
    edits = _edits(script, present, news, "from torchao.quantization import MappingType, PerAxis\n")
    return Case(edits, ("int5-g64-asymmetric", "int6-g64-asymmetric"))


CASES = {
    "resnet18_per_tensor": _resnet18_per_tensor(),
    "resnet18_4bit": _resnet18_4bit(),
    "dinov2_static": _static_transformer("dinov2_static", "photos.py"),
    # Its static model is 1.1% smaller than the dynamic one, since the position embedding is folded away.
    "distilbert_static": _static_transformer("distilbert_static", "reviews.py", "dynamic"),
    "distilbert_dynamic": _distilbert_dynamic(),
    "smollm2_int4": _smollm2_int4(),
}
