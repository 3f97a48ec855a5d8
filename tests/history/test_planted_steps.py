"""A step that changes the function is planted at a random place in each flow, and must be found there."""

import random

import pytest

from tests.history.scripts import FLOWS, analyze, changes
from tests.project import report_of
from tests.worker.scripts import told

STEPS = {
    "eager": """
        model = Net({odd}, reuses={reuses}).eval()
        fused = copy.deepcopy(model)
        for block in fused.blocks:
            tq.fuse_modules(block, ["a", "relu"], inplace=True)  # fuse
        quantized = eager(fused)
    """,
    "fx": """
        model = Net({odd}).train({training})
        prepared = prepare_fx(copy.deepcopy(model), mapping, (seen[0],))  # trace
        quantized = convert_fx(calibrate(prepared)).eval()
    """,
    "pt2e": """
        model = Net({odd}).train({training})
        exported = torch.export.export(copy.deepcopy(model), (seen[0],)).module()  # trace
        quantized = convert_pt2e(calibrate(prepare_pt2e(exported, quantizer())))
    """,
    "torchao": """
        model = Net({odd}).eval()
        quantized = torchao(model)
    """,
}
AFTERWARDS = """
        {statement}  # statement
        quantized = {reloaded}
        {load}  # load
        {switch}  # switch
        tell(model, quantized)
"""
PLACES = {
    "eager": ("fuse", "statement", "load", "switch"),
    "fx": ("trace", "statement", "load"),
    "pt2e": ("trace", "statement", "load"),
    "torchao": ("statement", "load", "switch"),
}
CULPRITS = {
    "fuse": ("relu", ["replaced"]),
    "statement": ("b", ["setting", "values"]),
    "load": ("last", ["setting"]),
}
STATEMENTS = {
    "eager": "quantized.blocks[{odd}].b.scale *= 0.1",
    "fx": 'quantized.get_submodule("blocks.{odd}.b").scale *= 0.1',
    "pt2e": 'quantized.get_submodule("blocks.{odd}.b").bias.data += 2',
    "torchao": "quantized.blocks[{odd}].b.bias.data += 2",
}


def script(flow, place, odd, is_planted):
    """The same steps run with and without the fault."""

    def has(name):
        return is_planted and place == name

    slope = 0.9 if has("load") else 0.1
    return (STEPS[flow] + AFTERWARDS).format(
        odd=odd,
        reuses=has("fuse"),
        training=has("trace"),
        statement=STATEMENTS[flow].format(odd=odd) if has("statement") else "pass",
        reloaded=f"(state := saved(quantized)) and rebuilt({odd}, {slope})"
        if place == "load"
        else "quantized",
        load="quantized.load_state_dict(state)" if place == "load" else "pass",
        switch=f"quantized.train({has('switch')})" if place == "switch" else "pass",
    )


REBUILT = """
        def rebuilt(odd, slope):
            shell = Net(odd, slope=slope).eval()
            shell.load_state_dict(model.state_dict())  # PT2E does not save the scales of activations.
            if "{flow}" == "eager":
                for block in shell.blocks:
                    tq.fuse_modules(block, ["a", "relu"], inplace=True)
            return {flow}(shell)
"""


@pytest.mark.parametrize("flow", FLOWS)
def test_each_planted_step_is_found_and_the_scripts_without_it_are_clean(project, flow):
    draw = random.Random(flow)
    plan = [(place, draw.randrange(3)) for place in draw.sample(PLACES[flow], len(PLACES[flow]))]
    healthy, planted = (
        REBUILT.format(flow=flow) + "".join(script(flow, *x, y) for x in plan) for y in (False, True)
    )
    assert changes(analyzed(project, healthy)) == []

    session = analyzed(project, planted)
    found = changes(session)
    assert [text.rpartition("# ")[2] for text, _, _ in found] == [place for place, _ in plan]
    for (place, odd), (_, cause, layer) in zip(plan, found, strict=True):
        if place in ("trace", "switch"):
            assert cause == "training-mode"
        else:
            name, reason = CULPRITS[place]
            assert (layer, cause) in [(f"blocks.{odd}.{name}", each) for each in reason]
    assert sum(each.history.is_changed for each in report_of(session).conversions) == len(plan)


def analyzed(project, body):
    session = analyze(project, body)
    headlines = [each.output.sqnr_db for each in report_of(session).conversions]
    for printed in told(project.output):
        assert any(each == pytest.approx(printed, abs=0.1) for each in headlines), (printed, headlines)
    return session
