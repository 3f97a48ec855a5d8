"""The fix of a misspelled override is also offered on the layers that it was meant for."""

from fnmatch import fnmatch

from torch import nn

from qdqlint.session.fixing.offers import Offers
from qdqlint.worker.flows.in_place.overrides import PlacedOverride, QuantizeCall
from qdqlint.worker.flows.in_place.patterns import Patterns
from tests.fixes.test_measured_fixes import view_of
from tests.flows.fx_scripts import analyze

THREE_FLOWS = """
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quantize_

def make():
    model = nn.Sequential()
    model.add_module("first", nn.Linear(8, 8))
    model.add_module("second", nn.Sequential(nn.Linear(8, 8)))
    return model.eval()

x = torch.randn(4, 8)
mapping = QConfigMapping().set_module_name("first", MIN_MAX)
mapping.set_module_name("secnod", MIN_MAX)
convert_fx(calibrated(make(), mapping, [x]))
tq.quantize_dynamic(make(), {"first", "secon"})(x)
model, int8 = make(), Int8WeightOnlyConfig()
quantize_(model, FqnToConfig({"first": int8, "secodn.0": int8}), filter_fn=None)
model(x)
"""


def test_in_fx_in_eager_mode_and_in_torchao(project):
    session = analyze(project, THREE_FLOWS)
    view = view_of(session)
    offers = Offers(session, view)
    renames = [("secnod", "second"), ("secon", "second"), ("secodn.0", "second.0")]
    for index, (old, new) in enumerate(renames):
        meant, other = (view.diagnosis.layer(index, name) for name in ("second.0", "first"))
        (edit,) = offers.for_finding(view.problem_of_layer(index, meant))[0].edits
        assert edit.after == edit.before.replace(f'"{old}"', f'"{new}"')
        assert offers.for_layer(index, meant)[0].edits == [edit]
        assert view.problem_of_layer(index, other) is None


def test_a_corrected_pattern_names_the_layers_that_it_selects():
    class Globs:
        def selects(self, pattern, name, module):
            return fnmatch(name, pattern)

        def respellings(self, pattern):
            return ()

    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("query", "value", "value2")})
    entry = Patterns(Globs(), model).override("valeu*", None, excludes=False)
    override = PlacedOverride(entry, QuantizeCall("", None, None, [entry]), "block", 0).described()
    assert (override.respelled, override.meant) == ("value*", ("block.value", "block.value2"))
