"""Tiny language models of transformers. The scripts print what plain torch measures."""

import re

import pytest

from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.flows.test_torchao import LANGUAGE, agrees_with_the_script, analyze
from tests.project import diagnostics_of, report_of


def take_first_fix(project, session, name):
    """Returns its title, and the conversion of the edited script."""
    layer = report_of(session).conversions[0].layers_by_name()[name]
    offers = Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))
    first = offers.for_layer(0, layer)[0]
    offers.measure([first], RunCallbacks())
    measured = next(each for each in offers.for_layer(0, layer) if each.fix == first.fix)
    assert measured.measured.objection is None
    project.write("quantize.py", first.edits[0].after)
    conversion = project.run()
    assert project.printed_sqnr() == pytest.approx(measured.measured.sqnr_db, abs=0.05)
    return measured.title, conversion


def test_padded_batches_in_the_flows_that_change_modules(project):
    session = analyze(
        project,
        LANGUAGE,
        """
        from transformers import T5Config, T5ForConditionalGeneration
        t5 = T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=64, num_layers=1, decoder_start_token_id=0)
        mask = torch.ones_like(tokens)
        mask[0, 3:] = 0
        answers = torch.tensor([[5, 9, 7, 1], [8, 1, -100, -100]])
        for reference, labels in (
            (LlamaForCausalLM(LlamaConfig(**sizes)), tokens.masked_fill(mask == 0, -100)),
            (T5ForConditionalGeneration(t5), answers),
        ):
            model = copy.deepcopy(reference.eval())
            quantize_(model, IntxWeightOnlyConfig(torch.int4))
            for each in (lambda: model, lambda: torch.ao.quantization.quantize_dynamic(reference)):
                want, got = (x(tokens, mask, labels=labels) for x in (reference, each()))
                p, q = (x.logits[labels != -100] for x in (want, got))
                show(p, q)
                kl = (p.double().softmax(1) * (p.double().log_softmax(1) - q.double().log_softmax(1))).sum(1)
                print("figures", kl.mean().item(), want.loss.exp().item(), got.loss.exp().item())
        """,
    )
    assert agrees_with_the_script(project, session)
    lines = re.findall("figures (.*)", project.output)
    for run, line in zip(report_of(session).conversions, lines, strict=True):
        figures = [run.output.kl_divergence, run.output.float_perplexity, run.output.perplexity]
        assert figures == pytest.approx(list(map(float, line.split())), rel=0.01)
        assert run.output.loss == "kl"


def test_experts_that_are_bare_parameters_are_reported_and_fixed(project):
    session = analyze(
        project,
        LANGUAGE,
        """
        from transformers import MixtralConfig, MixtralForCausalLM
        sizes |= dict(num_hidden_layers=2, num_key_value_heads=2, num_local_experts=8)
        reference = MixtralForCausalLM(MixtralConfig(**sizes)).eval()  # expect: missing-qconfig
        model = copy.deepcopy(reference)
        quantize_(model, Int8WeightOnlyConfig())
        with torch.no_grad():
            show(reference(tokens).logits, model(tokens).logits)
        """,
    )
    project.check_markers(session)
    assert agrees_with_the_script(project, session)
    (before,), experts = report_of(session).conversions, [f"model.layers.{i}.mlp.experts" for i in (0, 1)]
    assert [layer.fqn for layer in before.layers if layer.left_in_float] == experts
    assert before.layers_by_name()[experts[0]].weight_bytes == 8 * 3 * 32 * 64 * 4

    _, after = take_first_fix(project, session, experts[0])
    assert all(after.layers_by_name()[name].quantized for name in experts)
    assert after.weight_bytes < before.weight_bytes / 2


def test_a_parameter_that_is_only_added_is_no_forgotten_weight(project):
    session = analyze(
        project,
        """
        class Offset(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.randn(256, 64))

            def forward(self, x):
                return x + self.weight[: len(x)]

        model = nn.Sequential(Offset(), reference)
        quantize_(model, Int8WeightOnlyConfig())
        model(x)
        """,
    )
    assert diagnostics_of(session) == []


@pytest.mark.parametrize(
    ("arguments", "is_tied"),
    [
        ("Int8WeightOnlyConfig()", True),
        ("IntxWeightOnlyConfig(torch.int2), lambda module, _: isinstance(module, nn.Embedding)", False),
    ],
)
def test_an_embedding_has_a_fix(project, arguments, is_tied):
    session = analyze(
        project,
        LANGUAGE,
        f"""
        reference = LlamaForCausalLM(LlamaConfig(**sizes, tie_word_embeddings={is_tied})).eval()
        model = copy.deepcopy(reference)
        quantize_(model, {arguments})
        show(reference(tokens).logits, model(tokens).logits)
        """,
    )
    assert [each.layers for each in diagnostics_of(session)] == [["model.embed_tokens"]]
    title, after = take_first_fix(project, session, "model.embed_tokens")
    assert after.layers[0].weight_qparams.dtype == "int8"
    assert f" → {after.output.kl_divergence:.3g}, output" in title
