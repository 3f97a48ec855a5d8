import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qdqlint.report import Conversion
from qdqlint.rules.summary import headline
from qdqlint.worker.compare.outputs import OutputSums
from qdqlint.worker.compare.statistics import ErrorSums
from tests.compare.flow import sqnr_db


def pair(*shape, noise=0.01):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator)
    return x, x + noise * torch.randn(shape, generator=generator)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.integers(-25, 25), st.floats(1e-3, 1))
def test_merged_parts_equal_the_whole(sizes, exponent, noise):
    x, y = (each.abs() * 10.0**exponent for each in pair(sum(sizes), noise=noise))
    merged = ErrorSums()
    for parts in zip(x.split(sizes), y.split(sizes), strict=True):
        sums = ErrorSums()
        sums.add(*parts)
        merged.merge(sums)
    error, x, y = merged.error(), x.double(), y.double()
    assert error.sqnr_db == pytest.approx(sqnr_db(x, y), abs=1e-3)
    assert error.mse == pytest.approx((x - y).square().mean().item(), rel=1e-3, abs=0)
    assert error.cosine == pytest.approx((x @ y / x.norm() / y.norm()).item(), abs=1e-5)


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_masked_positions_are_left_out(mask):
    x, y = pair(8, 8)
    hidden = torch.ones(8, 8).triu(1).bool()
    sums = ErrorSums()
    sums.add(x.where(~hidden, x + mask), y.where(~hidden, y + mask))
    assert sums.error().sqnr_db == pytest.approx(sqnr_db(x[~hidden], y[~hidden]), abs=1e-3)


def test_large_negative_data_is_no_mask():
    x, y = (each * 2e3 - 2e4 for each in pair(64))
    sums = ErrorSums()
    sums.add(x, y)
    assert sums.error().sqnr_db == pytest.approx(sqnr_db(x, y), abs=1e-3)


def summed(reference, other):
    sums = OutputSums()
    sums.add(reference, other)
    return sums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_normalized_embeddings_have_no_classes_but_sure_probabilities_do(dtype):
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    for output, expected in [(torch.nn.functional.normalize(x), None), ((x * 1e4).softmax(1), 1.0)]:
        assert summed({"output": output}, {"output": output}).output().top1_agreement == expected


def test_top1_agreement():
    x, y = pair(200, 10, noise=0.5)
    expected = (x.argmax(1) == y.argmax(1)).double().mean().item()
    assert 0 < expected < 1
    assert summed({"output": x}, {"output": y}).output().top1_agreement == pytest.approx(expected)


def test_wiped_columns_and_small_outputs_are_found():
    x, y = pair(64, 10)
    assert summed({"output": x}, {"output": y}).output().wiped == ()
    (wiped,) = summed({"a": x, "b": x / 1e3}, {"a": y, "b": 0 * y}).output().wiped
    assert (wiped.output, wiped.dim) == ("b", None)
    x[:, 7:] /= 1e3
    y[:, 7:] = 0
    (wiped,) = summed({"output": x}, {"output": y}).output().wiped
    assert (wiped.dim, wiped.indices) == (1, (7, 8, 9))


def test_the_headline_names_an_output_that_the_total_hides():
    (x, y), (small, rough) = pair(64, 10), (each / 100 for each in pair(64, 4, noise=0.1))
    outputs = summed({"logits": x, "boxes": small}, {"logits": y, "boxes": rough}).output()
    expected = f"output {sqnr_db(x, y):.1f} dB ({sqnr_db(small, rough):.1f} dB in boxes)"
    assert headline(Conversion("pt2e", None, output=outputs))[0] == expected
