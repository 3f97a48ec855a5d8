"""bitsandbytes, through transformers and by its own layers, against what the scripts measure themselves."""

import json
import re
import textwrap

import pytest

from qdqlint.planner.size_limit import SizeLimit
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.fixer import Fixer, goal_of
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of

pytestmark = pytest.mark.llm

PRELUDE = """
import copy
import json
import tempfile

import bitsandbytes as bnb
import torch
from torch import nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GPT2Config, LlamaConfig

torch.manual_seed(0)
torch.set_grad_enabled(False)
folder = tempfile.TemporaryDirectory()
ids = torch.randint(0, 256, (4, 1, 32))
x = torch.randn(32, 64)


def saved(config, change=lambda model: None):
    model = AutoModelForCausalLM.from_config(config).eval()
    change(model)
    model.save_pretrained(folder.name)
    return model


def llama(**more):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaConfig(vocab_size=256, **sizes, **more)


def load(config=None, **more):
    return AutoModelForCausalLM.from_pretrained(folder.name, quantization_config=config, **more)


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Sequential(nn.Linear(128, 32)))


def logits(model):
    return torch.cat([model(each).logits for each in ids]).double()


def sqnr(want, got):
    return 10 * torch.log10(want.double().square().sum() / (want - got).double().square().sum()).item()


def show(**figures):
    print("figures", json.dumps(figures))
"""
"""The same imports in every script, so that all fork from one warm worker."""


def analyzed(project, body):
    project.write("quantize.py", PRELUDE + textwrap.dedent(body))
    session = project.analyze()
    assert report_of(session).failure is None, project.output
    return session


def shown(project):
    return [json.loads(each) for each in re.findall(r"figures (\{.*\})", project.output)]


def offers_of(session):
    return Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))


def measured(session, finding):
    offers = offers_of(session)
    offers.measure(offers.for_finding(finding), RunCallbacks())
    return offers.for_finding(finding)[0]


def findings_of(session):
    serious = (each for each in diagnostics_of(session) if each.severity in ("warning", "error"))
    return [finding for each in serious for finding in each.findings]


def test_each_format_gives_the_figures_of_the_script(project):
    session = analyzed(
        project,
        """
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        def spike(model):
            model.model.layers[0].input_layernorm.weight[5] = 40

        def measure(original, name, config, **more):
            want, model = logits(original), load(config, **more)
            layer, weight = model.get_submodule(name), original.get_submodule(name).weight
            stored = dequantize_bnb_weight(layer.weight, copy.copy(getattr(layer, "state", None)))
            weight = weight if isinstance(original.get_submodule(name), nn.Linear) else weight.T
            tensors = {key: each for key, each in layer.state_dict().items() if each.dim() and key != "bias"}
            packed = sum(each.nbytes for key, each in tensors.items() if "quant_" not in key)
            with tempfile.TemporaryFile() as file:
                torch.save(model.state_dict(), file)
                size = file.tell()
            got = logits(model)
            kl = (want.softmax(-1) * (want.log_softmax(-1) - got.log_softmax(-1))).sum(-1).mean().item()
            errors = {"output": sqnr(want, got), "kl": kl, "weight": sqnr(weight, stored)}
            show(name=name, packed=packed, saved=size, **errors)

        original, name = saved(llama(), spike), "model.layers.0.mlp.up_proj"
        measure(original, name, BitsAndBytesConfig(load_in_4bit=True))
        measure(original, name, BitsAndBytesConfig(load_in_8bit=True))
        measure(original, name, BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0))
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        measure(load(dtype=torch.bfloat16), name, nf4, dtype=torch.bfloat16)
        original = saved(GPT2Config(vocab_size=256, n_embd=64, n_layer=1, n_head=4))
        measure(original, "transformer.h.0.mlp.c_fc", BitsAndBytesConfig(load_in_4bit=True))
        """,
    )
    conversions = report_of(session).conversions
    for conversion, figures in zip(conversions, shown(project), strict=True):
        layer = conversion.layers_by_name()[figures["name"]]
        assert conversion.output.sqnr_db == pytest.approx(figures["output"], abs=0.1)
        assert conversion.output.kl_divergence == pytest.approx(figures["kl"], rel=0.03)
        assert layer.weight_sqnr_db == pytest.approx(figures["weight"], abs=0.1)
        assert layer.weight_bytes == figures["packed"]
        assert conversion.inventory.saved_bytes == pytest.approx(figures["saved"], rel=0.02)
        assert layer.library_definition
        assert not conversion.layers_by_name()["lm_head"].quantized
        assert not conversion.history.is_changed
    assert {each.code for each in findings_of(session)} == {"low-sqnr"}
    by_format = {x.conversion_index for x in findings_of(session) if x.cause.kind == "weight-format"}
    assert by_format == {0, 4}

    with_threshold, without = (
        x.layers_by_name()["model.layers.0.self_attn.v_proj"] for x in conversions[1:3]
    )
    assert with_threshold.local_sqnr_db > without.local_sqnr_db + 3
    estimate = without.candidate("outlier-threshold").local_sqnr_db
    assert estimate == pytest.approx(with_threshold.local_sqnr_db, abs=0.2)


def test_the_case_and_the_mistakes_of_a_skip_list(project):
    case = project.copy("bitsandbytes").analyze()
    assert report_of(case).conversions[0].output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    project.check_markers(case)

    listed = '["lm_head", "model.layers.0.mlp.down_proj"]'
    session = project.replace(
        "quantize.py", listed, '[\n"q_porj",\n"mlp",\n"norm",\n"k_proj.weight"]'
    ).analyze()
    script, findings = (project.root / "quantize.py").read_text(encoding="utf-8"), findings_of(session)
    dead = {each.quoted: each for each in findings if each.code == "unused-override"}
    meant = {"q_porj": "q_proj", "mlp": ".*mlp", "k_proj.weight": "k_proj"}
    assert {entry: each.suggestion for entry, each in dead.items()} == meant
    assert all(f'"{entry}"' in script.split("\n")[each.location.line - 1] for entry, each in dead.items())
    assert measured(session, dead["mlp"]).edits[0].after == script.replace('"mlp"', '".*mlp"')

    (head,) = (each for each in findings if each.cause and each.cause.kind == "default-dropped")
    assert head.layer == "lm_head"
    assert "BitsAndBytesConfig(" in script.split("\n")[head.location.line - 1]
    fix, before = measured(session, head), project.printed_sqnr()
    assert fix.edits[0].after == script.replace('"q_porj"', '"lm_head",\n"q_porj"')
    project.write("quantize.py", fix.edits[0].after)
    assert not project.run().layers_by_name()["lm_head"].quantized
    assert fix.measured.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert fix.measured.sqnr_db > before + 0.5


def test_an_argument_that_the_config_ignores_is_corrected_unless_that_would_quantize_the_head(project):
    session = analyzed(
        project,
        """
        saved(llama())
        config = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_qaunt_type="nf4",
            llm_int8_skip_module=["up_proj"],
            load_in_8bits=True,
        )
        logits(load(copy.deepcopy(config)))
        logits(load({"load_in_8bit": True, "skip_modules": ["lm_head"], "bnb_8bit_quant_type": "nf8"}))
        logits(load(BitsAndBytesConfig(load_in_8bit=True).to_dict()))
        """,
    )
    dead = {each.quoted: each for each in findings_of(session) if each.code == "unused-override"}
    assert {name: each.suggestion for name, each in dead.items()} == {
        "bnb_4bit_qaunt_type": "bnb_4bit_quant_type",
        "skip_modules": "llm_int8_skip_modules",
        **dict.fromkeys(("llm_int8_skip_module", "load_in_8bits", "bnb_8bit_quant_type")),
    }
    assert "add lm_head" in dead["llm_int8_skip_module"].cause.text
    script, offers = (project.root / "quantize.py").read_text(encoding="utf-8"), offers_of(session)
    view = DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk)
    for name, finding in dead.items():
        span = view.span(finding.location, name)
        assert script.split("\n")[span.start.line - 1][span.start.column : span.end.column].strip('"') == name
        if finding.suggestion:
            assert offers.for_finding(finding)[0].edits[0].after == script.replace(name, finding.suggestion)
    before = report_of(session).conversions[0].output.sqnr_db
    assert measured(session, dead["bnb_4bit_qaunt_type"]).measured.sqnr_db > before + 1


def test_a_model_that_is_never_called_gets_its_weights_judged_and_its_float_experts_named(project):
    session = analyzed(
        project,
        """
        from transformers import MixtralConfig

        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_local_experts": 4}
        saved(MixtralConfig(vocab_size=256, num_attention_heads=2, num_key_value_heads=2, **sizes))
        load(BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")).save_pretrained("nf4")
        """,
    )
    (conversion,) = report_of(session).conversions
    weights = [each.weight_sqnr_db for each in conversion.layers if each.quantized]
    assert weights == pytest.approx([20.7] * 4, abs=0.4)  # NF4's error on normal values, in blocks of 64.
    (experts,) = (each for each in findings_of(session) if each.code == "missing-qconfig")
    assert experts.layer == "model.layers.0.mlp.experts"
    assert "MixtralExperts holds 67%" in experts.cause.text  # 98,304 of 147,712.


def test_a_tied_head_that_the_skip_list_breaks_is_explained(project):
    body = """
        saved(llama(tie_word_embeddings=True))
        logits(load(BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["down_proj"])))
        """
    project.write("quantize.py", PRELUDE + textwrap.dedent(body))
    failure, head = findings_of(project.analyze())
    assert (failure.code, head.layer) == ("script-error", "lm_head")
    assert "tied" in head.cause.text


def test_fix_reaches_its_goals_with_one_format_and_a_float_head(project):
    session = analyzed(
        project,
        """
        def fragile(model):
            model.model.layers[1].mlp.down_proj.weight.mul_(30)[:, ::64] *= 30
            model.model.layers[1].mlp.up_proj.weight[::64] = 0

        want = logits(saved(llama(), fragile))
        model = load(BitsAndBytesConfig(load_in_4bit=True))
        show(output=sqnr(want, logits(model)), head=type(model.lm_head).__name__)
        """,
    )

    causes = {each.layer: each.cause.kind for each in findings_of(session)}
    assert causes.pop("model.layers.1.mlp.down_proj") != "weight-format"
    assert "weight-format" in causes.values()

    def fixed(**goal):
        result = Fixer(session, goal_of(session.settings, **goal), RunCallbacks()).search()
        assert result.reached, result.summary
        return result.edits[0].after

    assert "load_in_8bit=True" in fixed(target_sqnr_db=35)
    assert "bnb_4bit_use_double_quant=True" in fixed(max_size=SizeLimit.parse("-3%"))
    mixed, before = fixed(max_size=SizeLimit.parse("+35%")), shown(project)[0]["output"]
    assert 'bnb_4bit_quant_type="nf4"' in mixed
    assert '"lm_head", "model.layers.1.mlp.down_proj"' in mixed
    project.write("quantize.py", mixed)
    project.run()
    assert shown(project)[0]["head"] == "Linear"
    assert shown(project)[0]["output"] > before + 6


def test_an_overflow_is_mended_by_the_compute_dtype_of_a_model_that_only_generates(project):
    session = analyzed(
        project,
        """
        def large(model):
            model.model.layers[0].mlp.up_proj.weight *= 3e6
            model.model.layers[0].mlp.down_proj.weight /= 3e6

        saved(llama(), large)
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float16)
        load(config, dtype=torch.bfloat16).generate(ids[0], max_new_tokens=2)
        """,
    )
    (finding,) = findings_of(session)
    assert (finding.code, finding.layer) == ("non-finite", "model.layers.0.mlp.up_proj")
    assert "overflows float16" in finding.cause.text
    fix = measured(session, finding)
    assert "bnb_4bit_compute_dtype=torch.bfloat16" in fix.edits[0].after
    assert fix.measured.sqnr_db > 5


def test_layers_that_the_script_builds_or_swaps_in(project):
    session = analyzed(
        project,
        """
        class Doubling(bnb.nn.LinearNF4):
            def forward(self, x):
                return 2 * super().forward(x)

        class Net(nn.Module):
            def __init__(self, embedding, linear):
                super().__init__()
                self.embed = embedding(256, 64)
                self.head = linear(64, 32)

            def forward(self, ids):
                return self.head(self.embed(ids))

        def swap(module, made):
            for name, child in module.named_children():
                setattr(module, name, made(child) if isinstance(child, nn.Linear) else swap(child, made))
            return module

        def moved_first(old):
            new = bnb.nn.Linear8bitLt(old.in_features, old.out_features, has_fp16_weights=False)
            new.load_state_dict(old.state_dict())
            return new.to("cpu")

        def given_a_weight(old):
            new = bnb.nn.Linear4bit(old.in_features, old.out_features)
            new.weight, new.bias = bnb.nn.Params4bit(old.weight.data), old.bias
            return new

        def never_moved(old):
            new = bnb.nn.Linear8bitLt(old.in_features, old.out_features).requires_grad_(False)
            new.load_state_dict(old.state_dict())
            return new

        original, built = Net(nn.Embedding, nn.Linear), Net(bnb.nn.EmbeddingNF4, Doubling)
        built.load_state_dict(original.state_dict())
        show(output=sqnr(2 * original(ids[0]), built.to("cpu").eval()(ids[0])))
        original = mlp()
        for made in (moved_first, never_moved):
            model = swap(copy.deepcopy(original), made).eval()
            show(output=sqnr(original(x), model(x)))
        model = swap(copy.deepcopy(original), given_a_weight).cpu().to("cpu")
        show(output=sqnr(original(x), model(x)))
        uncalled = swap(copy.deepcopy(original), moved_first)
        """,
    )
    *called, uncalled = report_of(session).conversions
    for conversion, figures in zip(called, shown(project), strict=True):
        assert conversion.output.sqnr_db == pytest.approx(figures["output"], abs=0.1)
        assert [each.quantized for each in conversion.layers] == [True, True]
        assert not conversion.history.is_changed
    assert [(each.fqn, each.weight_sqnr_db > 40) for each in uncalled.layers] == [("0", True), ("2.0", True)]
    script = (project.root / "quantize.py").read_text(encoding="utf-8")
    lines = [script.split("\n")[each.definition.line - 1].strip() for each in called[0].layers]
    assert lines == ["self.embed = embedding(256, 64)", "self.head = linear(64, 32)"]

    offers = offers_of(session)
    offers.measure([offers.for_model(3).best], RunCallbacks())
    best = offers.for_model(3).best
    assert 'Params4bit(old.weight.data, quant_type="nf4")' in best.edits[0].after
    assert best.measured.sqnr_db > called[3].output.sqnr_db + 1


def test_a_cpu_that_repacks_the_weights_changes_neither_our_figures_nor_the_model(project):
    session = analyzed(
        project,
        """
        import qdqlint

        original = mlp()
        model = nn.Sequential(bnb.nn.Linear4bit(64, 128), nn.ReLU(), nn.Sequential(bnb.nn.LinearNF4(128, 32)))
        model.load_state_dict(original.state_dict())
        model.to("cpu").eval()
        layers = [model[0], model[2][0]]
        stored = {y.in_features: bnb.functional.dequantize_4bit(y.weight, y.quant_state) for y in layers}
        for layer in layers:  # As with AVX-512, whose kernel this machine may lack.
            layer.support_avx512bf16_for_cpu = True
        bnb.functional.gemv_4bit = lambda a, b, out, state: a @ stored[a.shape[-1]].T

        def compare():
            result = qdqlint.compare(original, model, x)
            show(weight=result.layers[0].weight_sqnr_db, shapes=[list(y.weight.shape) for y in layers])

        compare()
        show(output=sqnr(original(x), model(x)), weight=sqnr(original[0].weight, stored[64]))
        compare()
        model(x)
        """,
    )
    before, script, after = shown(project)
    assert (before["shapes"], after["shapes"]) == ([[4096, 1], [2048, 1]], [[128, 32], [32, 64]])
    assert [before["weight"], after["weight"]] == pytest.approx([script["weight"]] * 2, abs=0.05)
    for conversion in report_of(session).conversions:
        assert conversion.flow == "bitsandbytes"
        assert conversion.output.sqnr_db == pytest.approx(script["output"], abs=0.1)
        assert conversion.layers[0].weight_sqnr_db == pytest.approx(script["weight"], abs=0.05)
        assert all(each.impact for each in conversion.layers)
        assert not conversion.history.is_changed


def test_a_quantized_checkpoint_gets_a_note_and_can_be_compared(project):
    analyzed(
        project,
        """
        saved(llama()).save_pretrained("float")
        load(BitsAndBytesConfig(load_in_4bit=True)).save_pretrained("4")
        load(BitsAndBytesConfig(load_in_8bit=True)).save_pretrained("8")
        torch.save(bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False).to("cpu").state_dict(), "layer.pt")
        """,
    )
    session = analyzed(
        project,
        """
        logits(AutoModelForCausalLM.from_pretrained("4"))
        layer = bnb.nn.Linear8bitLt(64, 32, has_fp16_weights=False).to("cpu")
        layer.load_state_dict(torch.load("layer.pt"))
        layer(x)
        """,
    )
    notes = [(x.output.sqnr_db, "qdqlint.compare" in x.notes[0]) for x in report_of(session).conversions]
    assert notes == [(None, True)] * 2
    assert not diagnostics_of(session)

    session = analyzed(
        project,
        """
        import qdqlint

        original = AutoModelForCausalLM.from_pretrained("float")
        for name in ("4", "8"):
            model = AutoModelForCausalLM.from_pretrained(name)
            qdqlint.compare(original, model, list(ids))
            show(output=sqnr(logits(original), logits(model)))
        """,
    )
    for conversion, figures in zip(report_of(session).conversions, shown(project), strict=True):
        assert conversion.output.sqnr_db == pytest.approx(figures["output"], abs=0.1)
        assert sum(bool(each.weight and each.impact) for each in conversion.layers) == 14


def test_adapters_that_train_on_a_quantized_model_are_no_fault_and_learn_what_they_would(project):
    session = analyzed(
        project,
        """
        class Adapter(nn.Module):
            def __init__(self, base):
                super().__init__()
                self.base_layer, self.dropout = base, nn.Dropout(0.1)
                self.a, self.b = nn.Linear(128, 8, bias=False), nn.Linear(8, 128, bias=False)
                nn.init.zeros_(self.b.weight)

            def forward(self, x):
                return self.base_layer(x) + self.b(self.a(self.dropout(x)))

        saved(llama())
        model = load(BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["lm_head", "v_proj"]))
        model.requires_grad_(False)
        for attention in (block.self_attn for block in model.model.layers):
            attention.q_proj, attention.v_proj = Adapter(attention.q_proj), Adapter(attention.v_proj)
        optimizer = torch.optim.SGD([each for each in model.train().parameters() if each.requires_grad], 0.1)
        with torch.enable_grad():
            for batch in ids.repeat(5, 1, 1) + torch.arange(20).view(20, 1, 1) & 255:
                loss = model(batch, labels=batch).loss
                loss.backward()
                optimizer.step()
        show(loss=loss.item(), draw=torch.rand(1).item())
        """,
    )
    assert not findings_of(session)
    (conversion,) = report_of(session).conversions
    assert conversion.layers_by_name()["model.layers.0.self_attn.q_proj.base_layer"].local_sqnr_db > 35
    # The adapters start at zero, so figures from before the training hold only the rounding to int8.
    assert conversion.output.sqnr_db > 30
    assert shown(project) == [json.loads(project.run_plain().removeprefix("figures "))]
