"""NVIDIA's Model Optimizer, against what its scripts print."""

import re
import textwrap

import pytest

from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of

pytestmark = pytest.mark.llm

HEAD = """\
import copy

import modelopt.torch.quantization as mtq
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from models import conv_net, gpt2, llama, measure, run

"""
BLOCK = "model.layers.0"


def analyzed(project, text):
    project.copy("modelopt_variants").write("quantize.py", HEAD + textwrap.dedent(text))
    session = project.analyze()
    assert report_of(session).failure is None, project.output
    return session


def printed_sqnrs(project):
    return list(map(float, re.findall(r"output SQNR (\S+) dB", project.output)))


def check_headlines(project, session):
    found = [each.output.sqnr_db for each in report_of(session).conversions]
    assert found == pytest.approx(printed_sqnrs(project), abs=0.1)
    assert "model-changed" not in {each.code for each in diagnostics_of(session)}


def offers_of(session):
    return Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))


def having(session, code):
    return [each for each in diagnostics_of(session) if each.code == code]


def line_of(project, diagnostic):
    return (project.root / "quantize.py").read_text().splitlines()[diagnostic.line - 1]


def test_an_edited_stock_config_and_the_fix_of_its_entry(project):
    session = project.copy("modelopt").analyze()
    check_headlines(project, session)
    (conversion,), before = report_of(session).conversions, project.printed_sqnr()
    worst = max(conversion.layers, key=lambda each: each.impact or 0)
    assert (worst.fqn, worst.weight_qparams.label) == ("model.layers.1.mlp.up_proj", "int4 per-channel")
    floats = {each.fqn for each in conversion.layers if not each.quantized}
    assert floats == {"model.embed_tokens", f"{BLOCK}.mlp.down_proj", "lm_head"}
    assert not having(session, "unused-override") + having(session, "missing-qconfig")

    offers = offers_of(session)

    def wider():
        (offer,) = (x for x in offers.for_layer(0, worst) if x.fix.layers == {worst.fqn: ("int8",)})
        return offer

    offers.measure([wider()], RunCallbacks())
    best, script = wider(), (project.root / "quantize.py").read_text()
    assert best.edits[0].after == script.replace('"num_bits": 4', '"num_bits": 8')
    assert best.measured.sqnr_db > before + 3


def test_every_kind_of_config_and_later_change(project):
    session = analyzed(
        project,
        """
        def smoothed(model):
            mtq.quantize(model, mtq.INT8_SMOOTHQUANT_CFG, run)
            mtq.disable_quantizer(model, "*mlp*")

        def folded(model):
            mtq.fold_weight(mtq.quantize(model, mtq.INT4_AWQ_CFG, run))

        kv = mtq.update_quant_cfg_with_kv_cache_quant(mtq.FP8_DEFAULT_CFG, mtq.FP8_KV_CFG["quant_cfg"])
        measure(llama(), smoothed)
        measure(llama(torch.bfloat16), folded)
        measure(llama(), lambda x: mtq.quantize(x, kv, run))
        measure(llama(), lambda x: mtq.compress(mtq.quantize(x, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG)))
        mtq.fold_weight(measure(llama(), lambda x: mtq.quantize(x, mtq.W4A8_AWQ_BETA_CFG, run)))
        measure(conv_net(), lambda x: mtq.quantize(x, mtq.INT8_DEFAULT_CFG, run))
        measure(gpt2(), lambda x: mtq.quantize(x, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, run))
        """,
    )
    check_headlines(project, session)
    assert not having(session, "unused-override") + having(session, "bad-calibration")
    smoothed, folded, kv, packed, w4a8, conv, gpt2 = (
        x.layers_by_name() for x in report_of(session).conversions
    )
    query = f"{BLOCK}.self_attn.q_proj"
    # Rescaling is no error, in a layer that is quantized or in one that no longer is.
    assert smoothed[query].local_sqnr_db > 30
    assert not smoothed[f"{BLOCK}.mlp.up_proj"].quantized
    for layers in (folded, packed, w4a8):
        assert layers[query].weight_qparams.label == "int4 groups of 128"
        assert layers[query].weight_bytes == 128 * 128 // 2 + 4 * 128
        assert 14 < layers[query].weight_sqnr_db < 20
    # Three bits of mantissa give about 31.5 dB on any data.
    assert kv[f"{BLOCK}.self_attn.k_bmm_quantizer"].local_sqnr_db == pytest.approx(31.5, abs=0.5)
    assert [each.op for each in conv.values()] == ["conv2d", "maxpool2d", "conv2d", "linear"]
    for transposed in (x for x in gpt2.values() if x.quantized):
        assert 16 < transposed.weight_sqnr_db < 22
        assert transposed.candidate("int8").local_sqnr_db > 38
        assert transposed.candidate("awq").local_sqnr_db > transposed.local_sqnr_db - 1


def test_a_mixture_of_experts_a_search_and_an_export(project):
    session = analyzed(
        project,
        """
        from modelopt.torch.export import export_hf_checkpoint
        from models import TOKENS, mixtral

        def search(model):
            formats = [mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, mtq.INT8_WEIGHT_ONLY_CFG]
            steps = TOKENS, lambda model, ids: model(ids, labels=ids), lambda output, ids: output.loss
            given = dict(zip(("data_loader", "forward_step", "loss_func"), steps))
            mtq.auto_quantize(model, {"effective_bits": 7}, formats, **given, disabled_layers="*lm_head*")

        measure(mixtral(), lambda x: mtq.quantize(x, mtq.FP8_DEFAULT_CFG, run))
        measure(llama(), search)
        model = mtq.quantize(llama(), mtq.FP8_DEFAULT_CFG, run)
        model.config.architectures = ["LlamaForCausalLM"]
        export_hf_checkpoint(model, export_dir="exported")
        measure(llama(), lambda x: mtq.quantize(x, mtq.FP8_DEFAULT_CFG, run))
        """,
    )
    assert not having(session, "missing-qconfig") + having(session, "bad-calibration")
    mixture, searched, exported, alike = report_of(session).conversions
    found = [each.output.sqnr_db for each in (mixture, searched, alike)]
    assert found == pytest.approx(printed_sqnrs(project), abs=0.1)
    assert exported.output.sqnr_db == pytest.approx(alike.output.sqnr_db, abs=0.1)
    assert mixture.layers_by_name()[f"{BLOCK}.mlp.experts"].weight_bytes < 1.01 * 4 * 3 * 64 * 64
    assert {x.weight_qparams.dtype for x in searched.layers if x.quantized} == {"int4", "int8"}


def test_dead_entries_are_reported_on_their_lines_and_mended(project):
    session = analyzed(
        project,
        """
        config = copy.deepcopy(mtq.INT8_WEIGHT_ONLY_CFG)
        config["quant_cfg"] += [
            {"quantizer_name": "model.layers.0.mlp.up_proj", "enable": False},
            {"quantizer_name": "*donw_proj*", "enable": False},
            {"quantizer_name": "k_proj", "cfg": {"num_bits": 7, "axis": 0}},
            {"quantizer_name": "*q_proj.weight_quantizer", "cfg": {"num_bits": 7, "axis": 0}},
            {"quantizer_name": "*[qv]_proj*", "enable": False},
            {"quantizer_name": "*v_proj*", "enable": False},
            {"quantizer_name": "*norm*", "enable": False},
            {"quantizer_name": "*router*", "enable": False},
        ]
        measure(llama(), lambda x: mtq.quantize(x, config))
        older = {"*lm_head*": {"enable": False}, "*input_quantizer": {"enable": False}}
        older["*weight_quantizer"] = {"num_bits": 8, "axis": 0}
        measure(llama(), lambda x: mtq.quantize(x, {"quant_cfg": older, "algorithm": "max"}))
        """,
    )
    check_headlines(project, session)
    dead = {each.findings[0].quoted: each for each in having(session, "unused-override")}
    meant = {
        f"{BLOCK}.mlp.up_proj": f"{BLOCK}.mlp.up_proj.*",
        "*donw_proj*": "*down_proj*",
        "k_proj": "*k_proj.weight_quantizer",
    }
    assert dead.keys() == {*meant, "*q_proj.weight_quantizer", "*lm_head*"}
    assert all(f'"{pattern}"' in line_of(project, each) for pattern, each in dead.items())
    assert 'overridden by the one for "*[qv]_proj*"' in dead["*q_proj.weight_quantizer"].findings[0].message
    script = (project.root / "quantize.py").read_text()
    for old, new in meant.items():
        (rename,) = offers_of(session).for_finding(dead[old].findings[0])
        assert rename.edits[0].after == script.replace(f'"{old}"', f'"{new}"')


def test_a_loop_that_feeds_nothing_is_bad_calibration_only_where_one_is_needed(project):
    session = analyzed(
        project,
        """
        run(mtq.quantize(conv_net(), mtq.INT8_DEFAULT_CFG, lambda model: None))  # bad
        run(mtq.quantize(llama(), mtq.INT4_AWQ_CFG))  # bad
        run(mtq.quantize(conv_net(), mtq.INT8_WEIGHT_ONLY_CFG))
        fixed_range = {"num_bits": (4, 3), "use_constant_amax": True}
        cast = [{"quantizer_name": "*[kv]_bmm_quantizer", "cfg": fixed_range}]
        with_cache = mtq.update_quant_cfg_with_kv_cache_quant
        run(mtq.quantize(llama(), with_cache(mtq.FP8_DEFAULT_CFG, cast)))  # bad
        run(mtq.quantize(llama(), with_cache(mtq.INT8_WEIGHT_ONLY_CFG, cast)))
        mtq.quantize(conv_net(), mtq.INT8_DEFAULT_CFG, run)
        """,
    )
    found = having(session, "bad-calibration")
    assert [line_of(project, each).endswith("# bad") for each in found] == [True] * 3
    assert "`forward_loop`" in found[0].findings[0].cause.text
    never_called = report_of(session).conversions[-1]
    assert never_called.inputs.calibrated == 1
    assert never_called.output.sqnr_db > 30


def test_the_best_fix_is_the_librarys_own_algorithm(project):
    text = "measure(llama(), lambda x: mtq.quantize(x, mtq.INT8_DEFAULT_CFG, run))"
    session, before = analyzed(project, text), project.printed_sqnr()
    offers = offers_of(session)
    offers.measure(offers.for_models()[:1], RunCallbacks())
    best = offers.for_models()[0]
    assert "smoothquant" in best.edits[0].after.lower()
    project.write("quantize.py", best.edits[0].after)
    project.analyze()
    assert best.measured.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert project.printed_sqnr() > before + 6


def test_a_restored_model_has_only_a_note_until_it_is_compared(project):
    saving = """
        import modelopt.torch.opt as mto
        mto.save(measure(llama(), lambda x: mtq.quantize(x, mtq.INT4_AWQ_CFG, run)), "model.pth")
        """
    (saved,) = report_of(analyzed(project, saving)).conversions
    restoring = 'import modelopt.torch.opt as mto\nmodel = mto.restore(llama(), "model.pth")\n'
    (restored,) = report_of(analyzed(project, restoring + "run(model)")).conversions
    assert restored.output.sqnr_db is None
    assert "qdqlint.compare" in restored.notes[0]

    comparing = "import qdqlint\nfrom models import TOKENS\nqdqlint.compare(llama(), model, TOKENS)"
    (compared,) = report_of(analyzed(project, restoring + comparing)).conversions
    assert compared.output.sqnr_db == pytest.approx(saved.output.sqnr_db, abs=0.1)
    local = [{x.fqn: x.local_sqnr_db for x in each.layers if x.quantized} for each in (compared, saved)]
    assert local[0] == pytest.approx(local[1], abs=0.1)


def test_a_script_that_only_generates_or_never_calls_the_model(project):
    session = analyzed(
        project,
        """
        from models import TOKENS

        def generate(model):
            return model.generate(TOKENS[0], max_new_tokens=4, do_sample=False)

        model = mtq.quantize(llama(), mtq.INT8_WEIGHT_ONLY_CFG)
        sequences = generate(torch.compile(model))
        mtq.quantize(llama(), mtq.INT8_DEFAULT_CFG, generate)
        mtq.quantize(llama(), mtq.INT8_WEIGHT_ONLY_CFG)
        with torch.no_grad():
            want, got = (each.forward(sequences).logits.double() for each in (llama(), model))
        print(f"output SQNR {20 * torch.log10(want.norm() / (want - got).norm()):.2f} dB")
        """,
    )
    assert not having(session, "bad-calibration")
    generating, calibrated, unused = report_of(session).conversions
    assert generating.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert calibrated.inputs.calibrated == 1
    assert calibrated.output.sqnr_db < generating.output.sqnr_db
    assert unused.output.sqnr_db is None
    assert any("Set `inputs" in note for note in unused.notes)
    assert all(40 < x.weight_sqnr_db < 46 for x in unused.layers if x.quantized)


def test_training_afterwards_leaves_the_figures_as_they_were(project):
    session = analyzed(
        project,
        """
        from models import TOKENS

        measure(llama(), lambda x: mtq.quantize(x, mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, run))
        model = mtq.quantize(llama(), mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG, run).train()
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for ids in TOKENS * 2:
            model(ids).logits.square().mean().backward()
            optimizer.step()
        run(model.eval())
        """,
    )
    untrained, trained = report_of(session).conversions
    assert trained.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert any("trains the converted model" in note for note in trained.notes)
    estimates = [
        [x.candidate("int4-g64").local_sqnr_db for x in each.layers if x.quantized]
        for each in (trained, untrained)
    ]
    assert estimates[0] == pytest.approx(estimates[1], abs=0.01)


def test_a_call_in_training_mode_that_moves_the_statistics_of_a_norm(project):
    session = analyzed(
        project,
        """
        model = mtq.quantize(conv_net().train(), mtq.INT8_DEFAULT_CFG, run)
        for _ in range(10):
            run(model)
        run(model.eval())
        """,
    )
    ((finding,),) = (each.findings for each in having(session, "model-changed"))
    assert (finding.layer, finding.cause.kind) == ("1", "statistics")


RECIPE = """\
metadata:
  recipe_type: ptq
imports:
  stock: configs/ptq/units/default_disabled_quantizers
quantize:
  algorithm: max
  quant_cfg:
    - {quantizer_name: '*', enable: false}
    - quantizer_name: '*weight_quantizer'
      cfg: {num_bits: 4, axis: 0}
    - $import: stock
    # The rule for '*donw_proj*' keeps it in float.
    - quantizer_name: '*donw_proj*'
      enable: false
"""


def test_a_recipe_in_yaml_is_mended_there_and_extended_in_the_script(project):
    project.write("recipe.yaml", RECIPE)
    session = analyzed(
        project,
        """
        from modelopt.recipe import load_recipe

        def quantize(model):
            mtq.quantize(model, load_recipe("recipe.yaml").quantize)

        measure(llama(), quantize)
        """,
    )
    (dead,), before = having(session, "unused-override"), project.printed_sqnr()
    assert (dead.path, dead.line) == (str(project.root / "recipe.yaml"), 13)
    offers, (conversion,) = offers_of(session), report_of(session).conversions
    (rename,) = offers.for_finding(dead.findings[0])
    assert rename.edits[0].after == RECIPE.replace(": '*donw", ": '*down")
    worst = max(conversion.layers, key=lambda each: each.impact or 0)
    (edit,) = next(x for x in offers.for_layer(0, worst) if x.fix.everywhere == ("int8",)).edits

    project.write("recipe.yaml", rename.edits[0].after)
    session = project.analyze()
    assert not having(session, "unused-override")
    assert not report_of(session).conversions[0].layers_by_name()[f"{BLOCK}.mlp.down_proj"].quantized
    project.write("quantize.py", edit.after)
    project.analyze()
    assert project.printed_sqnr() > before + 20
