"""llm-compressor's `oneshot`, and checkpoints of compressed-tensors."""

import json
import re

import pytest

from tests.project import diagnostics_of, report_of

pytestmark = pytest.mark.llm

IMPORTS = """\
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
"""
"""Those of the case, so that all scripts share one warm worker."""
TINY = """
import json

from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.pipelines.cache import IntermediatesCache

IntermediatesCache.pin_memory = lambda *_: None  # AWQ pins memory even where there is no GPU.
torch.manual_seed(0)
batches = [torch.randint(0, 256, (1, 32)) for _ in range(2)]
loader = torch.utils.data.DataLoader([{"input_ids": ids[0]} for ids in batches])
words = models.WordLevel({str(i): i for i in range(256)}, unk_token="0")
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0")
data = {"processor": tokenizer, "dataset": loader}


def tiny(dtype=torch.float32, vocabulary=256, **options):
    torch.manual_seed(1)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    made = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes, **options))
    made.model.layers[0].input_layernorm.weight.data[::16] *= 8
    embeddings = made.model.embed_tokens.weight.data
    embeddings -= embeddings.mean(1, keepdim=True)  # Or SpinQuant, which does so, changes the function.
    made.save_pretrained("float")
    return AutoModelForCausalLM.from_pretrained("float", dtype=dtype)


@torch.no_grad()
def logits(model):
    return torch.cat([model(input_ids=ids).logits for ids in batches])


def sqnr(want, got):
    return float(10 * torch.log10(want.double().square().sum() / (want.double() - got).square().sum()))


def show(value):
    print("SHOWN", json.dumps(value))

"""
Q_PROJ, DOWN_PROJ = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"


def analyze(project, text):
    project.write("quantize.py", IMPORTS + TINY + text)
    session = project.analyze()
    report = report_of(session)
    assert not report.failure, report.failure.traceback
    return session, report.conversions, [json.loads(x) for x in re.findall(r"SHOWN (.*)", project.output)]


def codes(session):
    return {each.code for each in diagnostics_of(session)}


def test_smoothquant_and_gptq_give_the_scripts_figure_and_smoothing_is_no_error(project):
    session = project.copy("llmcompressor").analyze()
    (run,) = report_of(session).conversions
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    project.check_markers(session)
    assert [(step.call, step.outcome) for step in run.history.steps] == [
        ("SmoothQuantModifier", "kept"),
        ("oneshot", "kept"),
    ]
    layers = run.layers_by_name()
    assert [name for name, layer in layers.items() if not layer.quantized] == [
        "model.embed_tokens",
        DOWN_PROJ,
        "lm_head",
    ]
    assert all(x.weight_sqnr_db > 35 and x.local_sqnr_db > 35 for x in layers.values() if x.quantized)
    assert layers[Q_PROJ].weight_qparams.label == "int8 per-channel"
    assert layers[Q_PROJ].input_qparams[0].label == "int8 per-token dynamic"
    assert (run.calibration.batches, run.calibration.fault) == (4, None)


SCHEMES = """
from llmcompressor.modifiers.transform import AWQModifier, QuIPModifier, SpinQuantModifier

def plain(scheme, **options):
    return QuantizationModifier(scheme=scheme, ignore=["lm_head"], **options)

mixed = [
    GPTQModifier(scheme="W8A16", targets="re:.*mlp.*proj"),
    SmoothQuantModifier(mappings=[[["re:.*[qkv]_proj"], "re:.*input_layernorm"]]),
    GPTQModifier(scheme="W4A8", targets="re:.*attn.*proj"),
]
cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
for model, recipe in [
    (tiny(), plain("FP8")),
    (tiny(), plain("FP8_BLOCK")),
    (tiny(), plain("NVFP4")),
    (tiny(), plain("FP8_DYNAMIC", kv_cache_scheme=cache)),
    (tiny(torch.bfloat16), [AWQModifier(), plain("W4A16_ASYM")]),
    (tiny(), mixed),
    (tiny(), [SpinQuantModifier(rotations=["R1", "R2", "R4"]), plain("W4A16")]),
    (tiny(), [QuIPModifier(transform_type="hadamard", ignore=["lm_head"]), plain("W4A16")]),
]:
    want = logits(model)
    oneshot(model=model, recipe=recipe, **data)
    show(sqnr(want, logits(model)))

model = tiny()
want = logits(model)
recipe = [SmoothQuantModifier(), GPTQModifier(scheme="W4A8")]
oneshot(model=model, recipe=recipe, pipeline="sequential", **data)
show(sqnr(want, logits(model)))
"""


def test_schemes_and_transforms(project):
    session, runs, shown = analyze(project, SCHEMES)
    assert [run.output.sqnr_db for run in runs] == pytest.approx(shown, abs=0.1)
    assert not codes(session) & {"model-changed", "unused-override", "bad-calibration", "missing-qconfig"}
    for run in runs:
        assert not [note for note in run.notes if " not " in note]
        assert min(x.local_sqnr_db for x in run.layers if x.quantized) > 14
        assert len(run.layers) == 9
    static, block, nvfp4, cached, *_ = runs
    assert static.layers_by_name()[Q_PROJ].input_qparams[0].label == "float8_e4m3fn"
    assert block.layers_by_name()[Q_PROJ].weight_bytes == 128 * 128 + 4
    assert nvfp4.layers_by_name()[Q_PROJ].weight_bytes == 128 * 128 // 2 + 128 * 128 // 16
    assert any("KV cache" in note for note in cached.notes)
    assert [run.history.steps[0].sqnr_db < 140 for run in runs[4:]] == [True] * 5
    refined = runs[5].layers_by_name()[Q_PROJ]
    assert refined.candidate("int4-g128").ratios.squared_error == pytest.approx(1)


BROKEN = """
model = tiny()
want = logits(model)
smoothing = SmoothQuantModifier(mappings=[[["re:.*q_proj"], "re:.*input_layernorm"]])  # expect: model-changed
oneshot(model=model, recipe=[smoothing, QuantizationModifier(scheme="W8A16")], **data)
show(sqnr(want, logits(model)))
"""


def test_a_transform_that_changes_the_function_is_in_the_headline(project):
    session, (run,), (shown,) = analyze(project, BROKEN)
    assert run.output.sqnr_db == pytest.approx(shown, abs=0.1)
    assert shown < 15
    project.check_markers(session)


SAVED = """
import os

import safetensors.torch

def packed_bytes(folder):
    return sum(x.nbytes for x in safetensors.torch.load_file(folder + "/model.safetensors").values())

want = logits(tiny())
recipe = "s_stage:\\n  q_modifiers:\\n    QuantizationModifier: {scheme: W4A16_ASYM, ignore: [lm_head]}"
oneshot(model="float", recipe=recipe, output_dir="named", **data)
show([sqnr(want, logits(AutoModelForCausalLM.from_pretrained("named"))), packed_bytes("named")])

model = tiny(vocabulary=40_000, tie_word_embeddings=True)  # So large that its versions lie on disk.
want = logits(model)
oneshot(model=model, recipe=[SmoothQuantModifier(), GPTQModifier(scheme="W8A8", ignore=["lm_head"])], **data)
model.save_pretrained("object", save_compressed=True)
show([sqnr(want, logits(model)), packed_bytes("object")])
"""


def test_models_that_are_saved_packed(project):
    session, runs, shown = analyze(project, SAVED)
    for run, (sqnr_db, size) in zip(runs, shown, strict=True):
        assert run.output.sqnr_db == pytest.approx(sqnr_db, abs=0.1)
        assert sum(run.inventory.saved_by_dtype.values()) == size
        assert not [note for note in run.notes if " not " in note]
    assert "model-changed" not in codes(session)


GENERATING = """
from compressed_tensors.offload import dispatch_model

original, model = tiny(), tiny()
oneshot(model=model, recipe=QuantizationModifier(scheme="FP8_DYNAMIC", ignore=["lm_head"]))
dispatch_model(model)
batches = [model.generate(batches[0][:, :4], max_new_tokens=8)]
model.save_pretrained("saved")
show(sqnr(logits(original), logits(AutoModelForCausalLM.from_pretrained("saved"))))
"""


def test_a_script_that_only_generates_is_measured_on_that_text(project):
    _, (run,), (shown,) = analyze(project, GENERATING)
    assert run.output.sqnr_db == pytest.approx(shown, abs=0.1)
    assert (run.inputs.calibrated, run.inputs.held_out) == (0, 1)
    assert sum(each.impact or 0 for each in run.layers) == pytest.approx(1)


RULES = """
ignore = [
    "lm_head",
    "down_proj",
    "*.up_proj",
    "re:self_attn.o_proj",
    "re:.*gate_prj",
    "re:.*norm",
    "re:.*vision.*",
]
oneshot(model=tiny(), recipe=QuantizationModifier(scheme="W8A16", ignore=ignore))

by_channel = {"weights": {"num_bits": 8, "strategy": "channel"}}
groups = {
    "all": {"targets": ["Linear"], **by_channel},
    "mlp": {"targets": ["model.layers.0.mlp"], **by_channel},
    "first": {"targets": ["re:.*q_proj"], **by_channel},
    "second": {"targets": ["re:model.*q_proj"], **by_channel},
}
recipe = [
    QuantizationModifier(config_groups=groups, targets="re:.*k_proj", ignore=["re:.*v_proj"]),
    QuantizationModifier(scheme="W4A16", targets=["re:.*v_proj"]),
]
oneshot(model=tiny(), recipe=recipe)
"""


def test_dead_rules_are_reported_on_their_lines_with_a_spelling_that_works(project):
    session, runs, _ = analyze(project, RULES)
    lines = (project.root / "quantize.py").read_text(encoding="utf-8").split("\n")
    dead = [each for run in runs for each in run.overrides if not each.taken]
    assert {each.pattern: each.respelled for each in dead} == {
        "down_proj": r"re:.*\.down_proj$",
        "*.up_proj": r"re:.*\.up_proj$",
        "re:self_attn.o_proj": "re:.*self_attn.o_proj",
        "re:.*gate_prj": "re:.*gate_proj",
        "re:.*vision.*": None,
        "model.layers.0.mlp": r"re:model\.layers\.0\.mlp\..*",
        "re:model.*q_proj": None,
        "re:.*k_proj": None,
    }
    assert all(f'"{each.pattern}"' in lines[each.location.line - 1] for each in dead)
    reported = {each.line for each in diagnostics_of(session) if each.code == "unused-override"}
    assert reported == {each.location.line for each in dead}
    assert any("Set `inputs" in note for note in runs[0].notes)


GPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel

GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=128, n_layer=1, n_head=4)).save_pretrained("float")
oneshot(model="float", recipe=QuantizationModifier(scheme="W8A16", ignore=["lm_head"]), **data)
"""


def test_conv1d_layers_that_stay_in_float_are_reported(project):
    session, (run,), _ = analyze(project, GPT2)
    assert [x.op for x in run.layers if "Conv1D" in (x.left_in_float or "")] == ["conv1d"] * 4
    assert "missing-qconfig" in codes(session)


ONE_LAYER = f"""
def quantized(preset=None, **group):
    recipe = QuantizationModifier(config_groups={{"one": {{"targets": ["{DOWN_PROJ}"], **group}}}})
    return oneshot(model=tiny(), recipe=recipe, **data)

def reload(model):
    before = logits(model)
    model.save_pretrained("saved")
    show(sqnr(before, logits(AutoModelForCausalLM.from_pretrained("saved"))))

"""
CANDIDATES = """
logits(quantized(weights={"num_bits": 4}, input_activations={"num_bits": 8}))
logits(quantized(weights={"num_bits": 4, "group_size": 128}))
"""


def test_a_candidates_spelling_gives_its_figures_and_can_be_saved_and_loaded(project):
    _, runs, _ = analyze(project, ONE_LAYER + CANDIDATES)
    static, grouped = (run.layers_by_name()[DOWN_PROJ] for run in runs)
    candidates = [each for each in static.candidates if each.spelling]
    assert {x.key for x in candidates} == {"per-channel", "weight-only", "dynamic", "int8", "int4-groups"} | {
        "asymmetric-weights"
    }
    formats = [grouped.candidate(key) for key in ("int5-g32-asymmetric", "int6-g128")]
    assert "'preset': 'W6A16'" in formats[1].spelling
    calls = "".join(f"reload(quantized(**{each.spelling}))\n" for each in (*candidates, *formats))
    _, runs, reloaded_db = analyze(project, ONE_LAYER + calls)
    assert min(reloaded_db) > 80
    layers = [run.layers_by_name()[DOWN_PROJ] for run in runs]
    for candidate, layer in zip((*candidates, *formats), layers, strict=True):
        assert (layer.weight_qparams.label, layer.weight_bytes) == (
            candidate.weight.label,
            candidate.weight_bytes,
        )
        assert candidate in formats or layer.local_sqnr_db == pytest.approx(candidate.local_sqnr_db, abs=0.1)


COMPARED = """
import qdqlint
from llmcompressor.modifiers.transform import AWQModifier, SpinQuantModifier

for recipe in [
    [AWQModifier(), QuantizationModifier(scheme="W4A16_ASYM", ignore=["lm_head"])],
    [QuantizationModifier(scheme="FP8_DYNAMIC", ignore=["lm_head"])],
]:
    original = tiny()
    oneshot(model="float", recipe=recipe, output_dir="saved", **data)
    loaded = AutoModelForCausalLM.from_pretrained("saved")
    before = {name: value.dtype for name, value in loaded.state_dict().items()}
    qdqlint.compare(original, loaded, batches)
    assert before == {name: value.dtype for name, value in loaded.state_dict().items()}
    show(sqnr(logits(original), logits(loaded)))

recipe = [SpinQuantModifier(rotations=["R1"]), QuantizationModifier(scheme="W8A16", ignore=["lm_head"])]
qdqlint.compare(tiny(), oneshot(model="float", recipe=recipe, pipeline="datafree", **data), batches)
"""


def test_compare_takes_a_loaded_checkpoint_and_leaves_it_packed(project):
    _, runs, shown = analyze(project, COMPARED)
    *given, rotated = (run for run in runs if run.inputs.origin == "argument")
    assert [any("rotation" in x for x in run.notes) for run in (*given, rotated)] == [False, False, True]
    for made, compared, sqnr_db in zip(runs[:2], given, shown, strict=True):
        assert compared.flow == "llmcompressor"
        assert compared.output.sqnr_db == pytest.approx(sqnr_db, abs=0.1)
        want, got = ([x.local_sqnr_db for x in run.layers if x.quantized] for run in (made, compared))
        assert got == pytest.approx(want, abs=0.5)
        assert compared.inventory.saved_by_dtype == made.inventory.saved_by_dtype
