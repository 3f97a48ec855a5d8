"""Each layer's figures, against plain torch and torchao's numeric debugger."""

import dataclasses

import pytest

from tests.worker.scripts import runs_of, told


def test_local_and_weight_figures_and_qparams_agree_with_plain_torch(project):
    (conversion,) = runs_of(
        project,
        """
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
        first, norm, _, last = model.requires_grad_(False)
        norm.running_var.uniform_(0.2, 3), norm.running_mean.normal_(0, 0.2)
        batches = noise(2, 3, 8, 8, count=3)
        quantized = quantize(model, batches)

        op = torch.ops.quantized_decomposed.quantize_per_tensor.default
        grids = [node.args[1:3] for node in quantized.graph.nodes if node.target is op]
        folded = nn.utils.fuse_conv_bn_eval(first, norm)

        def figures(x, y):
            x, y = flat(x), flat(y)
            distance, cosine = (x - y).norm() / x.norm(), F.cosine_similarity(x, y, 0)
            return [sqnr(x, y), F.mse_loss(x, y).item(), distance.item(), cosine.item()]

        x = torch.cat(batches)
        for conv, after, into, out in ((folded, F.relu, *grids[:2]), (last, torch.clone, *grids[1:])):
            scale = conv.weight.abs().max().item() / 127
            weight = torch.fake_quantize_per_tensor_affine(conv.weight, scale, 0, -127, 127)
            y = after(F.conv2d(torch.fake_quantize_per_tensor_affine(x, *into, -128, 127), weight, conv.bias))
            y, x = torch.fake_quantize_per_tensor_affine(y, *out, -128, 127), after(conv(x))
            tell([figures(x, y), figures(conv.weight, weight), [into, (scale, 0), out]])
        """,
    )
    assert [(layer.fqn, layer.fused) for layer in conversion.layers] == [
        ("0", ("batch_norm", "relu")),
        ("3", ()),
    ]
    for layer, (local, weight, grids) in zip(conversion.layers, told(project.output), strict=True):
        assert dataclasses.astuple(layer.local) == pytest.approx(local, rel=2e-3)
        assert dataclasses.astuple(layer.weight) == pytest.approx(weight, rel=2e-3)
        assert 1 - layer.local.cosine == pytest.approx(1 - local[3], rel=1e-2)
        recorded = (*layer.input_qparams, layer.weight_qparams, layer.output_qparams)
        for qparams, (scale, zero_point) in zip(recorded, grids, strict=True):
            assert (qparams.dtype, qparams.zero_point) == ("int8", zero_point)
            assert qparams.scale == pytest.approx(scale, rel=1e-5)


@pytest.mark.parametrize("quantizer", ["xnnpack()", "inductor()"])
def test_propagated_sqnr_agrees_with_the_numeric_debugger(project, quantizer):
    (conversion,) = runs_of(
        project,
        f"""
        from torchao.quantization.pt2e import _numeric_debugger as debugger

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Linear(8, 5)

            def forward(self, x):
                x = F.relu(self.a(x))
                return self.head(F.relu(self.b(x)).flatten(2).transpose(1, 2))

        batches = noise(2, 3, 8, 8, count=3)
        exported = torch.export.export(Net().eval(), (batches[0],)).module()
        reference = debugger.prepare_for_propagation_comparison(exported)
        prepared = prepare_pt2e(exported, {quantizer})
        for batch in batches:
            prepared(batch)
        quantized = convert_pt2e(prepared)
        logged = debugger.prepare_for_propagation_comparison(quantized)
        for batch in batches:
            reference(batch), logged(batch)
        results = debugger.compare_results(*map(debugger.extract_results_from_loggers, (reference, logged)))

        # The debugger logs an op before its output is rounded, and takes the quantized value as the signal.
        nodes, found = {{node.name: node for node in quantized.graph.nodes}}, {{}}
        for summary in results.values():
            want, got = [each.ref for each in summary.results], [each.actual for each in summary.results]
            node = nodes[summary.actual_node_name]
            user = next(iter(node.users), node)
            if "quantize_per_tensor" in str(user.target) and node.meta.get("quantization_annotation"):
                if node.meta["quantization_annotation"].output_qspec:
                    got = [torch.fake_quantize_per_tensor_affine(each, *user.args[1:5]) for each in got]
            found[summary.ref_node_name] = sqnr(want, got)
        tell(found)
        """,
    )
    (by_node,) = told(project.output)
    layers = conversion.layers_by_name()
    for name, node in {"a": "relu", "b": "relu_1", "head": "linear"}.items():
        assert layers[name].propagated_sqnr_db == pytest.approx(by_node[node], abs=0.1)
