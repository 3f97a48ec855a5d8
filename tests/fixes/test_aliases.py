"""An edit spells a library's names as the file does."""

import pytest

from qdqlint.rules.fix_types import SetConfig
from tests.fixes.dialects import CONFIGS, edit_of

ALIAS = "import torch.ao.quantization as tq\n"
CALL = "tq.quantize_dynamic(model, {Linear})\n"
NEW = "per_channel_dynamic_qconfig"


def edited(text, layer="conv"):
    fix = SetConfig(0, {layer: ("per-channel",)})
    return edit_of(CONFIGS["dynamic"], text, fix, (layer, "head")).after


@pytest.mark.parametrize("alias", [ALIAS, "from torch.ao import quantization as tq\n"])
def test_a_name_goes_under_the_alias_and_needs_no_import(alias):
    assert edited(alias + CALL) == f'{alias}model.get_submodule("conv").qconfig = tq.{NEW}\n{CALL}'


def test_a_string_stays_as_it_is():
    assert f'get_submodule("{NEW}").qconfig = tq.{NEW}\n' in edited(ALIAS + CALL, layer=NEW)


@pytest.mark.parametrize("own", [f"{NEW} = 3\n", f"def {NEW}():\n    pass\n"])
def test_a_name_that_the_file_defines_itself_is_spelled_in_full(own):
    after = edited(own + CALL)
    assert "import torch.ao.quantization\n" in after
    assert f".qconfig = torch.ao.quantization.{NEW}\n" in after


def test_the_module_is_imported_beside_other_names_from_it():
    fix = SetConfig(0, {"conv": ("per-channel",), "head": ("float",)})
    text = "FqnToConfig = 3\n" + CONFIGS["torchao"].text
    after = edit_of(CONFIGS["torchao"], text, fix).after
    assert "import torchao.quantization\n" in after
    assert "torchao.quantization.FqnToConfig(" in after
    assert "import Int4WeightOnlyConfig, Int8WeightOnlyConfig, quantize_\n" in after


def test_a_helper_spells_such_a_name_in_full_too():
    text = CONFIGS["xnnpack, returned"].text + "class Quantizer:\n    pass\n"
    after = edit_of(CONFIGS["xnnpack, returned"], text, SetConfig(0, {"conv": ("float",)})).after
    assert "class KeepFloat(torchao.quantization.pt2e.quantizer.Quantizer):" in after
    assert "import torchao.quantization.pt2e.quantizer\n" in after


@pytest.mark.parametrize(
    "text",
    [
        f"{ALIAS}from torch.ao.quantization import QConfig\n{CALL}",
        f"{ALIAS}def shrink(tq):\n    {CALL}",
        f"{ALIAS}tq = other\n{CALL}",
        f"def shrink():\n    {CALL}{ALIAS}",
    ],
    ids=["names are imported too", "a parameter hides it", "it is assigned anew", "it comes later"],
)
def test_otherwise_the_name_is_imported(text):
    after = edited(text)
    assert f".qconfig = {NEW}\n" in after
    assert any(line.startswith("from torch.ao") and NEW in line for line in after.splitlines())
