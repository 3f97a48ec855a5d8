"""The mathematics of one layer's repairs, against slow versions in float64."""

from itertools import pairwise

import pytest
import torch

from qdqlint.repairs import correct_bias, round_weights, tune_weight_range
from qdqlint.repairs.grid import Grid
from qdqlint.repairs.layer_fit import LayerFit, Moments
from qdqlint.repairs.rounding import _damped_factor


def layer_and_data(groups=1, columns=96, samples=400, drift=0.0, **kind):
    torch.manual_seed(0)
    mixing = torch.randn(groups, columns, columns) * torch.logspace(0, -1.5, columns)[:, None]
    original = torch.randn(groups, samples, columns) @ mixing + 0.5
    x = original + drift * torch.randn_like(original)
    weight = torch.randn(groups * 6, columns)
    y = original @ weight.view(groups, 6, columns).mT
    ones = torch.ones(len(weight), 1 if kind.get("is_per_tensor") else 3)
    grid = Grid(ones, 0 * ones, -8, 7, **kind).spanning(weight)
    return LayerFit(weight, torch.zeros(len(weight)), grid, Moments.of(x, y)), x, y


def output_of(layer, x):
    return x @ layer.by_group(layer.grid.nearest(layer.weight)).mT + layer.by_group(layer.bias)[:, None]


def plain_gptq(weight, x, y, damping, order, scale, zero_point):
    """Solves for the columns that are still free, and rounds the first of them."""
    hessian, wanted = x.T @ x + damping.diag(), y.T @ x + weight * damping
    rounded = torch.zeros_like(weight)
    for at, column in enumerate(order):
        free = order[at:]
        best = torch.linalg.solve(hessian[free][:, free], (wanted - rounded @ hessian)[:, free].T)[0]
        step, zero = scale[:, column], zero_point[:, column]
        rounded[:, column] = (((best / step).round() + zero).clamp(-8, 7) - zero) * step
    return rounded


@pytest.mark.parametrize(("groups", "is_symmetric"), [(1, True), (3, False)])
def test_rounding_is_that_of_plain_gptq(groups, is_symmetric):
    layer, x, y = layer_and_data(groups, drift=0.3, is_symmetric=is_symmetric)
    weight = layer.by_group(layer.weight).double()
    damping = _damped_factor(layer.moments.xx, layer.moments.count)[1].double()
    order = x.square().sum((0, 1)).argsort(descending=True)
    grid = [
        layer.by_group(each.repeat_interleave(32, 1)) for each in (layer.grid.scale, layer.grid.zero_point)
    ]
    parts = zip(weight, x.double(), y.double(), damping, [order] * groups, *grid, strict=True)
    expected = torch.cat([plain_gptq(*each) for each in parts])
    round_weights(layer)
    torch.testing.assert_close(layer.weight, expected.float())


@pytest.mark.parametrize("kind", [{}, {"is_per_tensor": True}, {"scale_dtype": torch.bfloat16}])
def test_each_repair_lowers_the_error_and_keeps_the_kind_of_grid(kind):
    layer, x, y = layer_and_data(**kind)
    errors = [output_of(layer, x).dist(y)]
    for repair in (tune_weight_range, round_weights, correct_bias):
        repair(layer)
        errors.append(output_of(layer, x).dist(y))
    assert all(after < before for before, after in pairwise(errors))
    torch.testing.assert_close(output_of(layer, x).mean(1), y.mean(1), atol=1e-3, rtol=0)
    scale = layer.grid.scale
    assert torch.equal(scale, scale.to(layer.grid.scale_dtype).float())
    assert (len(scale.unique()) == 1) == layer.grid.is_per_tensor


@pytest.mark.parametrize("dead", [slice(0, 60), slice(None)])
def test_a_column_without_data_is_rounded_to_the_nearest_value(dead):
    layer, x, _ = layer_and_data(samples=2)
    x[..., dead] = 0
    layer.moments = Moments.of(x, x @ layer.weight.T)
    weight, nearest = layer.weight, layer.grid.nearest(layer.weight)
    round_weights(layer)
    torch.testing.assert_close((layer.weight - weight)[:, dead].abs(), (nearest - weight)[:, dead].abs())
    assert layer.weight.isfinite().all()


def test_a_hessian_that_rounding_errors_made_indefinite_gets_more_damping():
    hessian = torch.tensor([[[1.0, 1.5], [1.5, 1.0]]])
    factor, damping = _damped_factor(hessian, 1000)
    torch.testing.assert_close(factor @ factor.mT, hessian + damping.diag_embed())


def test_an_input_that_is_not_finite_is_refused():
    layer, x, y = layer_and_data()
    layer.moments = Moments.of(x / 0, y)
    with pytest.raises(ValueError, match="not finite"):
        round_weights(layer)
