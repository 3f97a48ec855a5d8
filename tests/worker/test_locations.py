"""Layers land on the lines that build and call them."""

from tests.worker.scripts import runs_of, text_at

MODEL = """
    import copy, torch
    from torch import nn
    from torchvision.ops import MLP

    def dense():
        return nn.Linear(8, 8)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(8, 8)

        def forward(self, x):
            return self.inner(x) + x

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.helped = dense()
            self.looped = nn.ModuleList()
            for _ in range(2):
                self.looped.append(nn.Linear(8, 8))
            self.block = Block()
            self.twin = copy.deepcopy(self.block)
            self.clone = copy.deepcopy(self.helped)
            self.library = MLP(8, [8])

        def forward(self, x):
            x = self.helped(x)
            for layer in self.looped:
                x = layer(x)
            x = self.twin(self.block(x))
            x = self.clone(self.library(x))
            return self.helped(x)
    """
DEFINITIONS = {
    "helped": "self.helped = dense()",
    "looped.0": "self.looped.append(nn.Linear(8, 8))",
    "looped.1": "self.looped.append(nn.Linear(8, 8))",
    "block.inner": "self.inner = nn.Linear(8, 8)",
    "block.add": "return self.inner(x) + x",
    "twin.inner": "self.inner = nn.Linear(8, 8)",
    "twin.add": "return self.inner(x) + x",
    "library.0": "self.library = MLP(8, [8])",
    "clone": "self.clone = copy.deepcopy(self.helped)",
}


def test_definitions_and_calls(project):
    project.write("model.py", MODEL)
    built, copied, unpickled = runs_of(
        project,
        """
        import pickle
        from model import Net

        batch = torch.randn(4, 8)
        for model in (Net(), copy.deepcopy(Net()), pickle.loads(pickle.dumps(Net()))):
            prepared = prepare_pt2e(torch.export.export(model.eval(), (batch,)).module(), xnnpack())
            prepared(batch)
            convert_pt2e(prepared)
        """,
    )
    # A pickle keeps no lines, so a member of a container goes to the line that assigns the container.
    container = dict.fromkeys(("looped.0", "looped.1"), "self.looped = nn.ModuleList()")
    for conversion, expected in (
        (built, DEFINITIONS),
        (copied, DEFINITIONS),
        (unpickled, DEFINITIONS | container),
    ):
        assert {layer.fqn: text_at(layer.definition) for layer in conversion.layers} == expected
        calls = {layer.fqn: list(map(text_at, layer.calls)) for layer in conversion.layers}
        assert calls["helped"] == ["x = self.helped(x)", "return self.helped(x)"]
        assert calls["looped.1"] == ["x = layer(x)"]
        assert calls["twin.inner"] == ["return self.inner(x) + x"]
        assert calls["library.0"] == ["x = self.clone(self.library(x))"]
    assert "torchvision" in built.layers_by_name()["library.0"].library_definition.path
    assert [each.occurrence for each in (built, copied, unpickled)] == [1, 2, 3]
