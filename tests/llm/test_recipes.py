"""Recipes of llm-compressor in YAML and as objects, from a dead rule's line to a model that still loads."""

import json
import re

import pytest
from lsprotocol import types

from qdqlint.fixes.effects import unmet_promise
from qdqlint.planner.goal import Goal
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.edit_trials import EditTrials
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from qdqlint.source.edits import edit_between
from qdqlint.source.saving import save
from tests.editor import Editor
from tests.project import diagnostics_of, report_of

pytestmark = pytest.mark.llm

SCRIPT = """\
import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

torch.manual_seed(0)
batches = [torch.randint(0, 256, (1, 32)) for _ in range(2)]
loader = torch.utils.data.DataLoader([{"input_ids": ids[0]} for ids in batches])
words = models.WordLevel({str(i): i for i in range(256)}, unk_token="0")
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0")
sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 1}
LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)).save_pretrained("float")


@torch.no_grad()
def logits(model):
    return torch.cat([model(input_ids=ids).logits for ids in batches]).double()


def quantized(recipe):
    model = AutoModelForCausalLM.from_pretrained("float")
    oneshot(model=model, processor=tokenizer, dataset=loader, recipe=recipe)
    logits(model)
    return model

"""
"""It has the imports of the case, so that it shares that one's warm worker."""
RELOADING = """
model = quantized("recipe.yaml")
want = logits(model)
model.save_pretrained("saved")
got = logits(AutoModelForCausalLM.from_pretrained("saved"))
print("largest difference", float((want - got).abs().max()))
"""
RECIPE = """\
# For serving.
quant_stage:
  quant_modifiers:
    QuantizationModifier:
      scheme: W4A16  # Not down_proj
      ignore: [lm_head, down_proj]
"""
LAYER = "model.layers.0.{}_proj".format


def dead_rules(session):
    """The file, the line and the underlined text of each."""
    found = (each for each in diagnostics_of(session) if each.code == "unused-override")
    sources = ((each, on_disk(each.path)) for each in found)
    return [(source.line(x.line).strip(), source.between(x.span.start, x.span.end)) for x, source in sources]


def respelling(session):
    """The offer for the only dead rule."""
    offers = Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))
    (diagnostic,) = (each for each in diagnostics_of(session) if each.code == "unused-override")
    (offer,) = offers.for_finding(diagnostic.findings[0])
    return offer


CASE_IN_YAML = r"""
quant_stage:
  quant_modifiers:
    SmoothQuantModifier: {smoothing_strength: 0.8}
    GPTQModifier:
      scheme: W8A8
      ignore: [lm_head, 're:.*layers\.0\.mlp\.down_proj']
"""


@pytest.mark.parametrize(
    ("recipe", "holder"),
    [("recipe", "quantize.py"), (f'r"""{CASE_IN_YAML}"""', "quantize.py"), ('"recipe.yaml"', "recipe.yaml")],
    ids=["objects", "string", "file"],
)
def test_a_misspelled_rule_in_the_case_is_reported_and_mended(project, recipe, holder):
    project.copy("llmcompressor").write("recipe.yaml", CASE_IN_YAML)
    path = project.replace("quantize.py", "recipe=recipe", f"recipe={recipe}").root / holder
    correct = path.read_text()
    path.write_text("down_prj".join(correct.rsplit("down_proj", 1)))

    session = project.analyze()
    ((line, underlined),) = dead_rules(session)
    assert ("ignore" in line, underlined[-9:-1]) == (True, "down_prj")
    assert report_of(session).conversions[0].layers_by_name()[LAYER("mlp.down")].quantized
    save(respelling(session).edits)

    session = project.analyze()
    (run,) = report_of(session).conversions
    assert dead_rules(session) == []
    assert [x.fqn for x in run.layers if "proj" in x.fqn and not x.quantized] == [LAYER("mlp.down")]
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)


def check_trial(project, offer, **settings):
    trial = TrialRunner(project.session(**settings)).execute(offer.edited_sources, RunCallbacks())
    assert not trial.conversions[0].layers_by_name()[LAYER("mlp.down")].quantized
    assert (project.root / "recipe.yaml").read_text() == RECIPE


async def test_a_yaml_file_gets_diagnostics_trials_and_a_quick_fix(project):
    project.write("quantize.py", SCRIPT + 'quantized("recipe.yaml")\n')
    project.write("recipe.yaml", RECIPE)
    session = project.analyze()
    assert dead_rules(session) == [("ignore: [lm_head, down_proj]", "down_proj")]

    offer = respelling(session)
    check_trial(project, offer)

    project.write("recipe.yaml", f"# More.\n{RECIPE}")
    assert not session.staleness()
    project.write("recipe.yaml", RECIPE.replace("W4A16", "W8A16"))
    assert session.staleness() == "recipe.yaml changed"
    project.write("recipe.yaml", RECIPE)

    settings = {"python": session.settings.python, "env": session.settings.env}
    editor = await Editor(project.root).start(project.cache.folder, settings)
    try:
        editor.open("recipe.yaml")
        editor.type("recipe.yaml", f"# More.\n{RECIPE}".replace("[lm_head", "['lm_head'"))
        there = types.Range(types.Position(6, 26), types.Position(6, 35))
        await editor.until(lambda: [each.range for each in editor.diagnostics("recipe.yaml")] == [there])
        action, *_ = await editor.actions("recipe.yaml", there)
        editor.apply(action.edit)
        assert r"['lm_head', 're:.*\.down_proj$']" in editor.texts["recipe.yaml"]
        editor.save("recipe.yaml")
        await editor.until(lambda: any("Analyzing" in each.title for _, each in editor.progress("begin")))
    finally:
        await editor.stop()

    project.write("recipe.yaml", RECIPE)
    project.analyze(**{"allow-writes": True})
    check_trial(project, offer, **{"allow-writes": True})


def test_mixed_groups_with_gptq_are_saved_so_that_they_load(project):
    project.write("quantize.py", SCRIPT + RELOADING)
    recipe = project.root / "recipe.yaml"
    recipe.write_bytes(RECIPE.replace(", down_proj", "").replace("\n", "\r\n").encode("utf-8-sig"))
    session = project.analyze()
    (before,) = report_of(session).conversions
    assert before.repairs.possible == ("gptq",)

    keys = {"mlp.down": "int8-channel", "mlp.up": "int6-g64-asymmetric", "self_attn.o": "float"}
    fix = SetConfig(0, {LAYER(name): (key,) for name, key in keys.items()}, ("int4-g32",), repairs=("gptq",))
    ((path, text),) = EditTrials(session, RunCallbacks(), Goal()).texts_with(fix).items()
    save([edit_between(path, on_disk(path).text, text)])
    assert recipe.read_bytes().startswith("# For serving.\r\n".encode("utf-8-sig"))
    assert b"\n" not in recipe.read_bytes().replace(b"\r\n", b"")

    session = project.analyze()
    (after,) = report_of(session).conversions
    assert unmet_promise(fix, before, after) is None
    assert ([step.kind for step in after.config.steps], after.repairs.possible) == (["GPTQModifier"], ())
    assert dead_rules(session) == []
    assert float(re.search(r"largest difference (\S+)", project.output)[1]) < 1e-4
    saved = json.loads((project.root / "saved" / "config.json").read_text())["quantization_config"]
    assert sorted(each["weights"]["num_bits"] for each in saved["config_groups"].values()) == [4, 6, 8]


STRINGS = r'''
import textwrap
from pathlib import Path

bits, filled_in = 8, "k_proj"
quantized(textwrap.dedent(f"""
    quant_stage:
      quant_modifiers:
        QuantizationModifier:
          ignore:
            - lm_head
            - 're:.*\\.upp_proj'
            - {filled_in}
            - v_proj  # qdqlint: ignore
          scheme: {{W{bits}A16: [Linear], W4A16: ["*.o_proj"]}}
"""))
quantized(Path("read.yml").read_text())
Path("written.yaml").write_text("""
quant_stage:
  quant_modifiers:
    QuantizationModifier: {scheme: W8A16, ignore: [lm_haed]}
""")
quantized("written.yaml")
'''


def test_a_dead_rule_in_a_string_sits_where_the_user_wrote_it(project):
    project.write("quantize.py", SCRIPT + STRINGS)
    project.write("read.yml", RECIPE)
    session = project.analyze()
    assert sorted(dead_rules(session)) == [
        (r"- 're:.*\\.upp_proj'", r"'re:.*\\.upp_proj'"),
        ("QuantizationModifier: {scheme: W8A16, ignore: [lm_haed]}", "lm_haed"),
        ('bits, filled_in = 8, "k_proj"', '"k_proj"'),
        ("ignore: [lm_head, down_proj]", "down_proj"),
        ('scheme: {{W{bits}A16: [Linear], W4A16: ["*.o_proj"]}}', '"*.o_proj"'),
    ]
    assert str(project.root / "written.yaml") not in report_of(session).sources
    offers = Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))
    for diagnostic in (each for each in diagnostics_of(session) if each.code == "unused-override"):
        (offer,) = offers.for_finding(diagnostic.findings[0])
        assert [each.path for each in offer.edits] == [diagnostic.path]


PRUNING = """
model = AutoModelForCausalLM.from_pretrained("float")
model.model.layers[0].mlp.up_proj.weight.data[:, ::2] = 0
model.save_pretrained("float")
weight = quantized({modifier}(scheme="W4A16", ignore=["lm_head"])).model.layers[0].mlp.up_proj.weight
print("zeros kept:", not weight[:, ::2].any())
"""
PRUNED_BACKBONE = """
from llmcompressor.modifiers.quantization import QuantizationModifier

model = AutoModelForCausalLM.from_pretrained("float")
model.model.layers[0].mlp.up_proj.weight.data[:, ::2] = 0
oneshot(model=model.model, processor=tokenizer, dataset=loader, recipe=QuantizationModifier(scheme="W4A16"))
logits(model)
"""


def test_a_pruned_model_is_offered_no_gptq_since_that_fills_in_its_zeros(project):
    project.write("quantize.py", SCRIPT + PRUNING.format(modifier="GPTQModifier"))
    project.run()
    assert "zeros kept: False" in project.output

    plain = "from llmcompressor.modifiers.quantization import QuantizationModifier\n"
    project.write("quantize.py", SCRIPT + plain + PRUNING.format(modifier="QuantizationModifier"))
    repairs = project.run().repairs

    assert "zeros kept: True" in project.output
    assert repairs.possible == ()
    assert repairs.limit.startswith("model.layers.0.mlp.up_proj is pruned")


def test_a_pruned_model_is_known_as_such_where_only_its_backbone_is_quantized(project):
    project.write("quantize.py", SCRIPT + PRUNED_BACKBONE)

    assert project.run().repairs.limit.startswith("model.layers.0.mlp.up_proj is pruned")
