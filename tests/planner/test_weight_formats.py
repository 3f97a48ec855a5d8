"""The `weight-formats` setting, held against the tensors that the edited script makes."""

import re

import pytest

from qdqlint.settings import Settings, SettingsError
from tests.project import report_of

SCRIPT = """\
import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
model[2].weight.data[:, ::32] *= 8
quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(64)))
for batch in torch.randn(4, 8, 256):
    model(batch)
for weight in (each.weight for each in model):
    print("stored", getattr(weight, "target_dtype", torch.int8), weight.block_size[1])
"""


def stored(project):
    project.analyze(measures=["propagated"])
    return set(re.findall(r"stored torch\.(.*)", project.output))


@pytest.mark.system
def test_a_plan_has_only_the_named_formats_and_the_present_one(project, fix):
    goal = "--max-size", "+30%", "--no-repairs"
    project.write("quantize.py", SCRIPT)
    assert "torch.int5" in fix(*goal, "--diff")[1]["edits"][0]["diff"]

    status, result = fix(*goal, "--weight-formats", "INT8-channel, int3")
    assert status == 0
    assert stored(project) == {"int4 64", "int8 256"}
    assert "`weight-formats` names int3, which no fix can give a layer of this model." in result["summary"]


def test_a_dtype_stands_for_all_of_its_formats(project):
    project.write("quantize.py", SCRIPT)
    (conversion,) = report_of(project.analyze(weight_formats=["int6"])).conversions
    layer = conversion.layers[0]
    keys = {each.key for each in (*layer.candidates, *layer.formats)}
    assert {"int6-g32", "int6-channel-asymmetric"} <= keys
    assert {key for key in keys if not key.startswith("int6")} == {"int4-g64", "float"}


@pytest.mark.system
def test_a_candidate_of_a_graph_with_another_format_is_not_offered(project):
    project.copy("weight_range")

    def keys(names):
        (conversion,) = report_of(project.analyze(weight_formats=names)).conversions
        layer = conversion.layers_by_name()["blocks.1.expand"]
        return {each.key for each in (*layer.candidates, *layer.formats)}

    watched = {"per-channel", "int5-weights", "int6-weights", "float"}
    assert keys(["int8-channel"]) & watched == {"per-channel", "float"}
    assert keys(["int6"]) & watched == {"int6-weights", "float"}


@pytest.mark.parametrize("name", ["in4", "int4-32", "int4-asymmetric", "int4_g32", ""])
def test_a_name_that_is_no_format_is_refused(name, tmp_path):
    with pytest.raises(SettingsError, match=f"unknown format `{name}`; write one as int8"):
        Settings().overridden({"weight-formats": [name]}, "here", tmp_path)
