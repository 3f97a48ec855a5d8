import pytest

from qdqlint.source.text import Source
from qdqlint.source.unread import no_longer_read

SCRIPT = """\
import torch
BITS = 4
args = parser.parse_args()
name = args.model
def keep(module, name): ...
def quantize(model, config):
    load(name)
    quantize_(model, {})
"""


@pytest.mark.parametrize(
    ("replaced", "expected"),
    [
        ("Config(BITS, torch.int4)", ["BITS"]),
        ("make(args.scheme)", ["args.scheme"]),
        ("config.weights, keep", ["config", "keep"]),
        ("Config(), lambda model, name: model.in_features and name.endswith('_proj')", []),
        ("Config(args.model, name.lower())", []),
    ],
)
def test_what_an_edit_takes_out_of_use(replaced, expected):
    before, after = (Source(SCRIPT.format(each)) for each in (replaced, "Other()"))
    assert sorted(no_longer_read(before, after)) == expected
