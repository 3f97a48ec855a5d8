"""A trial is judged on the tokens of the run that it is compared with."""

import re

import pytest
import torch

from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.workers import RunCallbacks
from qdqlint.worker.analysis.token_batches import as_json, from_json
from qdqlint.worker.capture.batches import StoredBatch
from qdqlint.worker.compare.tensors import Batch
from tests.flows.test_torchao import LANGUAGE, analyze

GENERATES = """
reference = LlamaForCausalLM(LlamaConfig(**sizes, eos_token_id=None)).eval()
model, better = copy.deepcopy(reference), copy.deepcopy(reference)
quantize_(model, IntxWeightOnlyConfig(torch.int2))
texts = [model.generate(row[None], max_new_tokens=12, pad_token_id=0) for row in tokens]

with torch.no_grad():
    for layer in better.modules():
        if isinstance(layer, nn.Linear):
            scale = layer.weight.abs().amax(1, keepdim=True) / 31.5
            layer.weight.copy_((layer.weight * (1 / scale)).round().clamp(-32, 31) * scale)
    want, got = (torch.cat([each.forward(text).logits[0] for text in texts]) for each in (reference, better))
    print("KL", nn.functional.kl_div(got.log_softmax(1), want.softmax(1), reduction="batchmean").item())
    print("same text", better.generate(tokens[:1], max_new_tokens=12, pad_token_id=0).equal(texts[0]))
"""


def trial_of(session, old, new):
    ((path, text),) = session.record.report.sources.items()
    assert old in text
    return TrialRunner(session).run({path: text.replace(old, new)}, RunCallbacks())


def test_a_model_that_generates_is_not_judged_on_a_text_of_its_own(project):
    session = analyze(project, LANGUAGE, GENERATES)
    assert "same text False" in project.output
    trial = trial_of(session, "torch.int2", "torch.int6")

    (before,), (after,) = session.record.report.conversions, trial.report.conversions
    expected = float(re.search(r"^KL (\S+)", project.output, re.MULTILINE)[1])
    assert after.output.kl_divergence == pytest.approx(expected, rel=0.02)
    assert after.inputs == before.inputs
    assert [each.is_held_back for each in after.samples] == [each.is_held_back for each in before.samples]
    assert len(session.record.trials) == 1, "the float output differed, and a control ran"


def test_an_edit_that_breaks_the_scripts_own_call_fails_on_that_line(project):
    session = analyze(project, LANGUAGE, GENERATES)
    trial = trial_of(session, "torch.int2))\n", "torch.int6)); model.generation_config.num_beams = -1\n")
    ((_, text),) = session.record.report.sources.items()
    assert text.splitlines()[trial.report.failure.location.line - 1].startswith("texts = ")


def test_tokens_masks_and_options_come_back_as_they_were():
    mask, empty = torch.tensor([[True, False]]), torch.zeros(0, 3, dtype=torch.int32)
    options = {"mask": mask, "empty": empty, "cache": None, "scale": 0.1, "mode": "é"}
    batch = Batch((torch.tensor([[2**40, -1]]), 3), options, torch.get_rng_state())
    (again,) = map(from_json, as_json([StoredBatch.of(batch)]))
    assert repr((again.args, again.kwargs)) == repr((batch.args, batch.kwargs))
    assert again.random_state.equal(batch.random_state)


@pytest.mark.parametrize("other", [torch.ones(2), (1, 2), torch.zeros(1 << 20, dtype=torch.int64)])
def test_other_inputs_are_not_kept(other):
    tokens = torch.ones(1, 2, dtype=torch.int64)
    assert as_json([StoredBatch.of(Batch((tokens,))), StoredBatch.of(Batch((tokens, other)))]) == ()
