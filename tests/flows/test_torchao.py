"""torchao's `quantize_`. The scripts print what plain torch measures."""

import re
import textwrap

import pytest

from qdqlint.fixes import writing
from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.rules.fix_types import SetConfig
from qdqlint.rules.summary import headline
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of

PRELUDE = """\
import copy
import torch
from torch import nn
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, PerGroup, PerTensor, quantize_
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, IntxWeightOnlyConfig

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(64, 64)
        self.middle = nn.Linear(64, 64)
        self.last = nn.Linear(64, 32)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(self.middle(x).tanh())

def show(want, got):
    print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")

torch.manual_seed(0)
x = torch.randn(16, 64)
reference = Net()
"""
FAULT = "reference.middle.weight.data[5] *= 300\n"
LANGUAGE = """
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, TorchAoConfig
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=96)
tokens = torch.randint(3, 96, (2, 6))
"""


def analyze(project, *parts, **settings):
    project.write("quantize.py", PRELUDE + "".join(map(textwrap.dedent, parts)))
    session = project.analyze(**settings)
    assert report_of(session).failure is None, project.output
    return session


def printed(project):
    return [float(each) for each in re.findall(r"output SQNR (\S+) dB", project.output)]


def agrees_with_the_script(project, session):
    return [run.output.sqnr_db for run in report_of(session).conversions] == pytest.approx(
        printed(project), abs=0.05
    )


def messages(session, code):
    return [each.message for each in diagnostics_of(session) if each.code == code]


def apply(project, session, fix):
    builder = EditBuilder(on_disk, lambda location: location)
    (edit,) = writing.edits_for(fix, report_of(session), builder, None)
    project.write("quantize.py", edit.after)
    return project.analyze()


def precisions(run):
    return [layer.weight_qparams and layer.weight_qparams.label for layer in run.layers]


def test_healthy_configs_agree_with_plain_torch(project):
    session = analyze(
        project,
        """
        from torchao.quantization import Float8WeightOnlyConfig, Int8DynamicActivationIntxWeightConfig
        for config in (
            Int8WeightOnlyConfig(),
            Int8DynamicActivationInt8WeightConfig(),
            Int8DynamicActivationIntxWeightConfig(torch.int6, PerGroup(32)),
            Float8WeightOnlyConfig(),
        ):
            model = copy.deepcopy(reference)
            quantize_(model, config)
            show(reference(x), model(x))
        """,
    )
    assert agrees_with_the_script(project, session)
    assert diagnostics_of(session) == []
    runs = report_of(session).conversions
    assert [precisions(run)[0] for run in runs] == [
        *["int8 per-channel"] * 2,
        "int6 groups of 32",
        "float8_e4m3fn per-channel",
    ]
    assert [len(run.layers[0].input_qparams) for run in runs] == [0, 1, 1, 0]


def test_a_planted_fault_is_found_and_its_fix_keeps_the_promise(project):
    session = analyze(
        project,
        FAULT,
        """
        model = copy.deepcopy(reference)
        quantize_(model, Int8WeightOnlyConfig(granularity=PerTensor()))
        show(reference(x), model(x))
        """,
    )
    (found,) = diagnostics_of(session)
    assert (found.code, found.line, found.layers, found.cause.kind) == (
        "low-sqnr",
        11,
        ["middle"],
        "weight-range",
    )
    layer = report_of(session).conversions[0].layers_by_name()["middle"]
    assert [call.line for call in layer.calls] == [16]

    before = project.printed_sqnr()
    offers = Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))
    own = next(
        each
        for each in offers.for_layer(0, layer)
        if list(each.fix.layers) == ["middle"] and not each.fix.everywhere
    )
    offers.measure([own], RunCallbacks())
    best = next(each for each in offers.for_layer(0, layer) if each.measured)
    project.write("quantize.py", best.edits[0].after)
    session = project.analyze()
    assert project.printed_sqnr() == pytest.approx(best.measured.sqnr_db, abs=0.05)
    assert project.printed_sqnr() > before + 15

    session = apply(project, session, SetConfig(0, {"middle": ("float",)}))
    assert (project.root / "quantize.py").read_text().count('"middle"') == 1
    assert precisions(report_of(session).conversions[0]) == ["int8", None, "int8"]
    session = apply(project, session, SetConfig(0, everywhere=("per-channel",)))
    assert precisions(report_of(session).conversions[0]) == ["int8 per-channel", None, "int8 per-channel"]


def test_several_calls_on_a_model_and_its_parts_are_one_run(project):
    session = analyze(
        project,
        """
        model = nn.Sequential(copy.deepcopy(reference), nn.Tanh())
        quantize_(model, IntxWeightOnlyConfig(torch.int4), lambda _, name: name in ("0.first", "0.middle"))
        quantize_(model[0], FqnToConfig({"last": Int8WeightOnlyConfig()}), filter_fn=None)
        show(reference(x).tanh(), model(x))
        """,
    )
    assert agrees_with_the_script(project, session)
    session = apply(project, session, SetConfig(0, {"0.first": ("int8",), "0.last": ("float",)}))
    assert precisions(report_of(session).conversions[0]) == ["int8 per-channel", "int4 per-channel", None]


def test_dead_and_losing_rules_are_reported_on_their_lines(project):
    session = analyze(
        project,
        """
        rules = {
            "frist": None,  # expect: unused-override
            "re:last.weight": None,  # expect: unused-override
            "re:.*weight": Int8WeightOnlyConfig(),
        }
        quantize_(reference, FqnToConfig(rules), filter_fn=None)
        reference(x)
        """,
    )
    project.check_markers(session)
    misspelled, loser = sorted(messages(session, "unused-override"))
    assert 'did you mean "first"' in misspelled
    assert 'overridden by the one for "re:.*weight"' in loser
    assert report_of(session).conversions[0].layers_by_name()["last"].quantized


def test_a_model_that_is_never_called_gets_weight_error_and_skipped_layers(project):
    session = analyze(
        project,
        """
        from torchao.quantization import Int4WeightOnlyConfig
        weight = reference.first.weight.clone()
        rules = {"first": Int8WeightOnlyConfig(), "last": Int4WeightOnlyConfig(group_size=128)}
        quantize_(reference, FqnToConfig(rules), filter_fn=None)
        show(weight, reference.first.weight.dequantize())
        """,
    )
    (run,) = report_of(session).conversions
    first, middle, last = run.layers
    assert first.weight_sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.05)
    assert any("inputs =" in note for note in run.notes)
    assert middle.left_in_float is None
    assert last.left_in_float == "the group size 128 does not divide its 64 input features"


def test_a_generation_is_replayed_as_one_sequence(project):
    session = analyze(
        project,
        LANGUAGE,
        """
        reference = LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=None)).eval()
        model = copy.deepcopy(reference)
        quantize_(model, IntxWeightOnlyConfig(torch.int4))
        mask = torch.ones_like(tokens)
        mask[0, :2] = 0
        text = model.generate(tokens, attention_mask=mask, max_new_tokens=5, pad_token_id=0)
        rows = text[:1, 2:], text[1:]
        want, got = (torch.cat([each.forward(row).logits[0] for row in rows]) for each in (reference, model))
        show(want, got)
        kl = nn.functional.kl_div(got.log_softmax(1), want.softmax(1), reduction="batchmean")
        print("tokens", kl.item(), (want.argmax(1) == got.argmax(1)).float().mean().item())

        gpt2 = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=96)).eval()
        quantize_(gpt2, Int8WeightOnlyConfig())
        gpt2(tokens, labels=tokens)
        """,
    )
    llama, gpt2 = report_of(session).conversions
    kl, agreement = map(float, re.search(r"tokens (\S+) (\S+)\n", project.output).groups())
    assert llama.inputs.batches == 1
    assert llama.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.05)
    assert llama.output.kl_divergence == pytest.approx(kl, rel=0.01)
    assert llama.output.next_token_agreement == pytest.approx(agreement)
    assert f"next-token top-1 agreement {agreement:.0%}" in headline(llama)
    reasons = {layer.fqn: layer.left_in_float for layer in gpt2.layers if layer.left_in_float}
    assert "tied to that of lm_head" in reasons.pop("transformer.wte")
    assert ["Conv1D" in reason for reason in reasons.values()] == [True] * 4


def test_a_new_default_names_no_layer_that_the_old_one_never_selected(project):
    session = analyze(
        project,
        LANGUAGE,
        """
        gpt2 = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=96)).eval()
        quantize_(gpt2, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
        gpt2(tokens)
        """,
    )
    fix, builder = SetConfig(0, everywhere=("int6-g32",)), EditBuilder(on_disk, lambda location: location)
    (edit,) = writing.edits_for(fix, report_of(session), builder, None)
    assert edit.after == edit.before.replace("int4", "int6")


def test_from_pretrained_is_measured_and_edited(project):
    session = analyze(
        project,
        LANGUAGE,
        """
        import tempfile
        reference = LlamaForCausalLM(LlamaConfig(**sizes, mlp_bias=True)).eval()
        config = TorchAoConfig(IntxWeightOnlyConfig(torch.int4), modules_to_not_convert=["lm_head", "o_porj"])
        with tempfile.TemporaryDirectory() as folder:
            reference.save_pretrained(folder)
            model = LlamaForCausalLM.from_pretrained(folder, quantization_config=config)
        show(reference(tokens).logits, model(tokens).logits)
        """,
    )
    assert agrees_with_the_script(project, session)
    (dead,) = messages(session, "unused-override")
    assert '"o_porj" matches no layer' in dead
    assert "quantized as it loads" in report_of(session).conversions[0].repairs.limit
    mlp = "model.layers.0.mlp"
    session = apply(
        project, session, SetConfig(0, {f"{mlp}.up_proj": ("int8",), f"{mlp}.down_proj": ("float",)})
    )
    assert agrees_with_the_script(project, session)
    assert precisions(report_of(session).conversions[0]) == [
        None,
        *["int4 per-channel"] * 5,
        "int8 per-channel",
        None,
        None,
    ]


def test_an_edit_has_no_rule_for_the_head_that_transformers_spares(project):
    session = analyze(
        project,
        LANGUAGE,
        """
        LlamaForCausalLM(LlamaConfig(**sizes)).save_pretrained("float")
        config = TorchAoConfig(IntxWeightOnlyConfig(torch.int4))
        LlamaForCausalLM.from_pretrained("float", quantization_config=config)(tokens)
        """,
    )
    session = apply(project, session, SetConfig(0, {"model.layers.0.mlp.up_proj": ("int8",)}))
    assert precisions(report_of(session).conversions[0]).count("int4 per-channel") == 6
    assert messages(session, "unused-override") == []


def test_rescaled_layers_are_compared_at_their_borders(project):
    session = analyze(
        project,
        """
        from torchao.prototype.awq import AWQConfig
        from torchao.prototype.smoothquant import SmoothQuantConfig
        x[:, 3] *= 50
        for method in (SmoothQuantConfig, AWQConfig):
            model = copy.deepcopy(reference)
            quantize_(model, method(Int8DynamicActivationInt8WeightConfig(), step="prepare"))
            model(x)
            quantize_(model, method(Int8DynamicActivationInt8WeightConfig(), step="convert"))
            show(reference(x), model(x))
            want, got = reference.first(x), model.first(x)
            print("local", 20 * torch.log10(want.norm() / (want - got).norm()).item())
        """,
    )
    assert agrees_with_the_script(project, session)
    firsts = [run.layers[0] for run in report_of(session).conversions]
    local = [float(each) for each in re.findall(r"local (\S+)", project.output)]
    assert [layer.local_sqnr_db for layer in firsts] == pytest.approx(local, abs=0.05)
    assert all(layer.weight_sqnr_db > 20 and layer.definition.line == 10 for layer in firsts)
    with pytest.raises(NotEditableError, match="prepare step"):
        apply(project, session, SetConfig(0, {"first": ("float",)}))


def test_qat_shows_a_mismatch_between_training_and_deployment(project):
    session = analyze(
        project,
        """
        from torchao.quantization.qat import QATConfig
        trained = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
        for deployed in (trained, IntxWeightOnlyConfig(torch.int4)):
            model = copy.deepcopy(reference)
            quantize_(model, QATConfig(trained, step="prepare"))
            model(x).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            plain = Net()
            plain.load_state_dict(model.state_dict())
            fake = model(x)
            quantize_(model, QATConfig(deployed, step="convert"))
            show(plain(x), model(x))
        print("mismatch", 20 * torch.log10(fake.norm() / (fake - model(x)).norm()).item())
        """,
    )
    assert agrees_with_the_script(project, session)
    same, other = (run.output.converted_against_fake.sqnr_db for run in report_of(session).conversions)
    assert same > 60
    assert other == pytest.approx(float(re.search(r"mismatch (\S+)", project.output)[1]), abs=0.05)
    session = apply(project, session, SetConfig(0, {"first": ("int8",), "last": ("float",)}))
    assert agrees_with_the_script(project, session)
    assert precisions(report_of(session).conversions[0]) == ["int8 per-channel", "int4 groups of 32", None]


def test_training_a_float_head_after_qat_is_no_mismatch(project):
    session = analyze(
        project,
        """
        from torchao.quantization.qat import QATConfig
        model, config = copy.deepcopy(reference), IntxWeightOnlyConfig(torch.int8, PerGroup(32))
        quantize_(model, QATConfig(config, step="prepare"), lambda _, name: name == "first")
        fake = model(x)
        quantize_(model, QATConfig(config, step="convert"), lambda _, name: name == "first")
        assert torch.allclose(model(x), fake, atol=1e-5)
        optimizer = torch.optim.SGD(model.last.parameters(), lr=1)
        for batch in torch.randn(3, 16, 64):
            model(batch).square().mean().backward()
            optimizer.step()
        assert not torch.allclose(model(x), fake, atol=1e-3)
        """,
    )
    (run,) = report_of(session).conversions
    assert run.output.converted_against_fake.sqnr_db > 60


def test_compiled_models_are_compared_uncompiled(project):
    session = analyze(
        project,
        """
        from functools import partial
        compiled = partial(torch.compile, backend="eager")
        before, after, inside = compiled(copy.deepcopy(reference)), *map(copy.deepcopy, [reference] * 2)
        inside.forward = compiled(inside.forward)
        for model in (before, after, inside):
            quantize_(model, Int8WeightOnlyConfig())
        with torch.no_grad():
            for model in (before, compiled(after), inside):
                show(reference(x), model(x))
        """,
    )
    assert agrees_with_the_script(project, session)


def test_a_tied_table_of_several_names_is_reported_once(project):
    session = analyze(
        project,
        """
        model = nn.ModuleDict({name: nn.Embedding(32, 16) for name in ("shared", "encoder", "decoder")})
        model.head = nn.Linear(16, 32)
        model.head.weight = model.encoder.weight = model.decoder.weight = model.shared.weight
        quantize_(model, Int8WeightOnlyConfig())
        """,
    )
    (run,) = session.record.report.conversions
    assert [layer.fqn for layer in run.layers if layer.left_in_float] == ["shared"]
