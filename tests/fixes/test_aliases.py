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


def test_a_name_goes_under_the_alias_and_needs_no_import():
    assert edited(ALIAS + CALL) == f'{ALIAS}model.get_submodule("conv").qconfig = tq.{NEW}\n{CALL}'


def test_a_string_stays_as_it_is():
    assert f'get_submodule("{NEW}").qconfig = tq.{NEW}\n' in edited(ALIAS + CALL, layer=NEW)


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
