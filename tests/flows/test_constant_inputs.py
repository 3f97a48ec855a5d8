"""A layer whose input is the same in every call, such as one that makes positions, is still a layer."""

import pytest

from tests.project import diagnostics_of, report_of

SCRIPT = """
    import torch
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torch import nn
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.positions, self.gate, self.head = nn.Embedding(200, 64), nn.Linear(64, 65), nn.Linear(64, 10)
            self.gate.weight.data[0] *= 200

        def forward(self, x):
            return self.head(x * self.gate({positions}).tanh()[:, 1:])

    torch.manual_seed(0)
    model, data = Net().eval(), [torch.randn(8, 12, 64) for _ in range(2)]
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, (data[0],)).module(), quantizer)
    for x in data:
        prepared(x)
    convert_pt2e(prepared)
"""


@pytest.mark.parametrize(
    ("positions", "float_bytes"),
    [("self.positions(torch.arange(12))", 4 * 200 * 64), ("self.positions.weight[:12]", 0)],
)
def test_it_gets_the_blame_and_counts_in_the_size(project, positions, float_bytes):
    project.write("quantize.py", SCRIPT.format(positions=positions))
    session = project.analyze()
    assert [x.layers for x in diagnostics_of(session) if x.severity == "warning"] == [["gate"]]
    (conversion,) = report_of(session).conversions
    assert conversion.weight_bytes == pytest.approx(float_bytes + 64 * 65 + 64 * 10, abs=32)
