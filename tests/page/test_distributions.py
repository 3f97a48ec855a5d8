"""The numbers that the page draws, against plain torch."""

import pytest
import torch

from qdqlint.worker.compare.site_ranges import Extremes
from tests.page.reports import unpacked


def test_the_distribution_agrees_with_torch():
    torch.manual_seed(0)
    batches = [torch.randn(2, 130, 5) * torch.arange(1.0, 131).view(-1, 1) for _ in range(3)]
    values, extremes = torch.cat(batches), Extremes()
    for batch in batches:
        extremes.add(batch.amin([0, 2]), batch.amax([0, 2]))
    found = extremes.distribution(values.flatten(), values.min().item(), values.max().item())
    assert unpacked(found.histogram) == values.double().histc(64).tolist()
    groups = values.split(found.channels_per_group, dim=1)
    expected = [bound.item() for group in groups for bound in group.aminmax()]
    unit = values.abs().max().item() / 32767
    assert len(groups) <= 64
    assert [each * unit for each in unpacked(found.channel_ranges)] == pytest.approx(expected, abs=unit)


def test_tensors_without_channels_or_without_a_range():
    extremes = Extremes()
    for length in (3, 4):
        extremes.add(torch.ones(length), torch.ones(length))
    constant = extremes.distribution(torch.ones(14), 1.0, 1.0)
    assert (unpacked(constant.histogram), constant.channel_ranges) == ([14] + [0] * 63, b"")
    assert extremes.distribution(torch.tensor([1.0, torch.nan]), 1.0, 1.0) is None
