"""Which repairs a report offers, and on which data."""

from tests.worker.scripts import runs_of, text_at, told

DATA = """
from torch.utils.data import DataLoader, TensorDataset
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

INT4 = IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(8))

def real(rows):
    return torch.randn(rows, 8).cumsum(1).exp().clamp(max=9)
"""


def test_calibrated_models(project):
    one_set, two_sets, one_batch, on_noise, dynamic = (
        each.repairs
        for each in runs_of(
            project,
            DATA
            + """
seen, unseen = real(32).split(8), real(16).split(8)
check(mlp(), seen)
compare(model := mlp(), quantize(model, seen, xnnpack(is_per_channel=True)), unseen)
check(mlp(), seen[:1])
check(mlp(), noise(32, 8))
check(nn.Sequential(nn.Linear(8, 8, bias=False)), seen, xnnpack(is_dynamic=True, is_per_channel=True))
""",
        )
    )
    everything = ("equalize", "smooth", "activation-ranges", "weight-ranges", "rounding", "biases")
    assert (one_set.possible, one_set.fitted_batches, one_set.limit) == (everything, 3, None)
    assert text_at(one_set.prepared_at).startswith("prepared = prepare_pt2e(")
    assert (two_sets.possible, two_sets.fitted_batches, two_sets.fitted_rows) == (everything[1:], None, None)
    assert (one_batch.fitted_batches, one_batch.fitted_rows) == (None, 6)
    assert on_noise.possible == ("equalize",)
    assert "noise" in on_noise.limit
    assert dynamic.possible == ("smooth", "weight-ranges", "rounding")


def test_the_data_of_a_model_that_is_quantized_in_place(project):
    conversions = runs_of(
        project,
        DATA
        + """
class Masked(nn.Sequential):
    def forward(self, x, mask=1):
        return super().forward(x * mask)

def given(make, calls):
    data, mask, model = make(), torch.rand(16, 8), Masked(*mlp())
    quantize_(model, INT4)
    calls(model, data, mask)

def each(calls):
    return lambda model, data, mask: [calls(model, item) for item in data]

given(lambda: real(16), lambda model, x, mask: model(x, mask=mask))
given(lambda: {"x": real(16), "mask": real(16)}, lambda model, data, mask: model(**data))
given(lambda: real(16), lambda model, x, mask: [model(x[i : i + 4]) for i in range(0, 16, 4)])
given(lambda: real(16), lambda model, x, mask: [model(*pair) for pair in zip(x.split(8), mask.split(8))])
given(lambda: real(16).view(2, 8, 8), each(call))
given(lambda: DataLoader(TensorDataset(real(16), torch.arange(16)), 4), each(lambda model, b: model(b[0])))
given(lambda: iter(real(16).split(4)), lambda model, data, mask: tell(len([model(x) for x in data])))
given(lambda: noise(32, 8), each(call))
""",
    )
    by_order = [each.repairs for each in conversions]
    assert [(each.data, each.fitted_batches, each.fitted_rows) for each in by_order[:-3]] == [
        ('[((data,), {"mask": mask})]', None, 12),
        ("[data]", None, 12),
        ("data.split(4)", 3, None),
        ("[(data[i : i + 8], mask[i : i + 8]) for i in range(0, len(data), 8)]", 1, None),
        ("list(data)", 1, None),
    ]
    loader, iterator, on_noise = by_order[-3:]
    assert (loader.data, loader.possible) == (
        "[x for x, _ in data]",
        ("smooth", "weight-ranges", "rounding", "biases"),
    )
    assert (iterator.possible, told(project.output)) == ((), [4])
    assert 'inputs = "file.py:function"' in iterator.limit
    assert (on_noise.possible, "noise" in on_noise.limit) == ((), True)
