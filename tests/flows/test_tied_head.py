"""A head that shares the embedding's weight, and whose logits have a large common offset, as GPT-2's do."""

import re

import pytest

from qdqlint.report.layer import FLOAT
from tests.project import diagnostics_of, report_of

SCRIPT = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(512, 32), nn.Linear(32, 512, bias=False)
            self.head.weight = self.table.weight
            self.table.weight.data.mul_(0.3)[:, 0] = 1

        def forward(self, input_ids):
            hidden = self.table(input_ids) * 3
            return self.head(hidden + 200 * torch.eye(32)[0])

    torch.manual_seed(0)
    model, ids = Model().eval(), torch.randint(512, (4, 16))
    quantized = torch.ao.quantization.quantize_dynamic(model, {"head"})
    want, got = (each(ids).log_softmax(-1) for each in (model, quantized))
    print("KL", (want.exp() * (want - got)).sum(-1).mean().item())
"""


def test_it_is_reported_by_its_divergence_and_float_frees_its_bytes(project):
    project.write("quantize.py", SCRIPT)
    session = project.analyze()
    (conversion,), true_kl = report_of(session).conversions, float(re.search(r"KL (\S+)", project.output)[1])
    head = conversion.layers_by_name()["head"]
    assert min(conversion.output.sqnr_db, head.local_sqnr_db) > 30
    assert 0.05 < true_kl == pytest.approx(head.alone_kl, rel=0.01)
    (found,) = (each for each in diagnostics_of(session) if each.severity == "warning")
    assert (found.code, found.layers) == ("low-sqnr", ["head"])
    assert "alone takes the KL divergence to" in found.message
    assert head.candidate(FLOAT).weight_bytes == 0
