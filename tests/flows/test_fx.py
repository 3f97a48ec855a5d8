import pytest

from tests.flows.fx_scripts import analyze, runs_of
from tests.project import diagnostics_of, report_of
from tests.worker.scripts import text_at, told


def test_every_conversion_of_a_healthy_model_is_measured_as_it_runs(project):
    session = analyze(
        project,
        """
        model = Net().eval()
        decomposed = quantize_fx._convert_to_reference_decomposed_fx
        for convert in (convert_fx, quantize_fx.convert_to_reference_fx, decomposed):
            tell(sqnr(model, convert(calibrated(model, QConfigMapping().set_global(MIN_MAX)))))
        """,
    )
    project.check_markers(session)
    for run, expected in zip(report_of(session).conversions, told(project.output), strict=True):
        layers = run.layers_by_name()
        assert run.output.sqnr_db == pytest.approx(expected, abs=0.01)
        assert list(layers) == ["stem", "body", "add", "pool", "mix", "head"]
        assert layers["stem"].fused == ("batch_norm", "relu")
        assert text_at(layers["body"].definition).startswith("self.body =")
        assert text_at(layers["add"].definition) == "x = F.relu(x + self.body(x))"
        assert [text_at(call) for call in layers["stem"].calls] == ["x = self.act(self.norm(self.stem(x)))"]
        assert all(layer.local_sqnr_db > 25 and layer.propagated_sqnr_db > 20 for layer in run.layers)
        assert sum(layer.impact for layer in run.layers) == pytest.approx(1)


def test_rules_are_judged_by_what_they_did(project):
    session = analyze(
        project,
        """
        mapping = get_default_qconfig_mapping("qnnpack").set_global(MIN_MAX)
        mapping.set_module_name("haed", None)  # expect: unused-override
        mapping.set_object_type(nn.Linear, MIN_MAX)  # expect: unused-override
        mapping.set_module_name_regex("he.*", tq.default_dynamic_qconfig)
        mapping.set_module_name_regex("tail.*", None)  # expect: unused-override
        mapping.set_module_name("body", MIN_MAX)  # expect: unused-override
        mapping.set_module_name("body", None)
        mapping.set_module_name_object_type_order("", F.linear, 0, None)
        mapping.set_module_name_object_type_order("", F.linear, 1, MIN_MAX)  # expect: unused-override
        convert_fx(calibrated(Net(), mapping))
        """,
    )
    project.check_markers(session)
    (run,) = report_of(session).conversions
    taken = {each.pattern: each.taken for each in run.overrides if each.taken}
    assert taken == {
        "": ("stem", "add", "pool"),
        "he.*": ("head",),
        "body": ("body",),
        'call 0 of linear in ""': ("mix",),
    }
    messages = " ".join(each.message for each in diagnostics_of(session))
    assert 'did you mean "head"?' in messages
    assert 'the rule for Linear is overridden by the one for "he.*"' in messages


def test_float_layers_and_missing_calibration_are_explained(project):
    dynamic, partial, uncalibrated, withdrawn, fused = runs_of(
        project,
        """
        convert_fx(calibrated(Net(), QConfigMapping().set_global(tq.default_dynamic_qconfig)))
        convert_fx(calibrated(Net(), {"module_name": [("head", MIN_MAX)]}))
        convert_fx(prepare_fx(Net().eval(), QConfigMapping().set_global(MIN_MAX), (images[0],)))
        mapping = QConfigMapping().set_global(MIN_MAX)
        convert_fx(calibrated(Net(), mapping), qconfig_mapping=mapping.set_module_name("head", None))
        mapping = QConfigMapping().set_global(MIN_MAX).set_object_type(nn.Conv2d, None)
        convert_fx(calibrated(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()), mapping))
        """,
    )
    assert "no conv2d for uint8 dynamic activations" in dynamic.layers_by_name()["body"].left_in_float
    assert "no rule covers it" in partial.layers_by_name()["body"].left_in_float
    assert partial.layers_by_name()["body"].candidate("default")
    assert uncalibrated.calibration.fault == "no data"
    head = withdrawn.layers_by_name()["head"]
    assert (head.quantized, head.left_in_float) == (False, None)
    assert fused.layers[0].quantized
    assert "does not reach a fused module" in fused.overrides[-1].failure


def test_kernels_with_other_inputs_and_outputs(project):
    runs = runs_of(
        project,
        """
        model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).eval()
        rows = [torch.randint(256, (64, 32)) / 64 for _ in range(2)]
        static = QConfigMapping().set_global(MIN_MAX)
        config = PrepareCustomConfig().set_input_quantized_indexes([0]).set_output_quantized_indexes([0])
        quantized = convert_fx(calibrated(model, static, rows, prepare_custom_config=config))
        tell(sqnr(model, lambda x: quantized(torch.quantize_per_tensor(x, 1 / 64, 0, torch.quint8)), rows))
        dynamic = [tq.default_dynamic_qconfig]
        if "x86" in torch.backends.quantized.supported_engines:
            dynamic.append(tq.float16_dynamic_qconfig)
        for qconfig in dynamic:
            torch.backends.quantized.engine = "x86" if len(dynamic) > 1 else "qnnpack"
            tell(sqnr(model, convert_fx(calibrated(model, QConfigMapping().set_global(qconfig), rows)), rows))
        """,
    )
    assert [run.output.sqnr_db for run in runs] == pytest.approx(told(project.output), abs=0.05)
    assert {len(run.layers) for run in runs} == {2}
    assert all(layer.quantized and layer.local_sqnr_db < 100 for run in runs for layer in run.layers)


def test_modules_that_the_graph_does_not_open_are_named(project):
    session = analyze(
        project,
        """
        class Branchy(nn.Module):
            def forward(self, x):
                return x * 2 if x.sum() > -1e9 else x

        class Custom(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = nn.Linear(8, 8)

            def forward(self, x):
                return self.inner(x)

        class Observed(Custom):
            @classmethod
            def from_float(cls, module):
                observed = cls()
                observed.inner, observed.qconfig = module.inner, module.qconfig
                return observed

        class Quantized(Custom):
            @classmethod
            def from_observed(cls, module):
                module.inner.qconfig = module.qconfig
                module.inner.activation_post_process = module.activation_post_process
                quantized = cls()
                quantized.inner = torch.ao.nn.quantized.Linear.from_float(module.inner)
                return quantized

        class Mixed(nn.Module):
            def __init__(self):
                super().__init__()
                self.words = nn.Embedding(50, 8)
                self.rnn = nn.LSTM(8, 8, batch_first=True)
                self.branchy = Branchy()  # expect: unshadowable-op branchy
                self.custom = Custom()  # expect: unshadowable-op custom
                self.head = nn.Linear(8, 8)

            def forward(self, tokens, mask=None):
                x = self.rnn(self.words(tokens))[0][:, -1]
                return self.head(self.custom(self.branchy(x))).sigmoid().view(tokens.size(0), -1)

        model, tokens = Mixed().eval(), [torch.randint(50, (8, 5)) for _ in range(2)]
        mapping = get_default_qconfig_mapping("qnnpack").set_global(MIN_MAX)
        mapping.set_object_type(nn.LSTM, tq.default_dynamic_qconfig)
        mapping.set_object_type(nn.Embedding, tq.float_qparams_weight_only_qconfig)
        config = PrepareCustomConfig().set_non_traceable_module_classes([Branchy])
        config.set_float_to_observed_mapping(Custom, Observed)
        prepared = calibrated(model, mapping, tokens, prepare_custom_config=config)
        config = ConvertCustomConfig().set_observed_to_quantized_mapping(Observed, Quantized)
        quantized = convert_fx(prepared, config)
        tell(sqnr(model, quantized, tokens))
        """,
    )
    project.check_markers(session)
    (run,) = report_of(session).conversions
    layers = run.layers_by_name()
    assert [run.output.sqnr_db] == pytest.approx(told(project.output), abs=0.01)
    assert [layers[name].quantized for name in ("words", "rnn", "branchy", "custom")] == [
        True,
        True,
        False,
        True,
    ]
    assert layers["words"].weight_sqnr_db > 40
    assert layers["head"].local_sqnr_db > 30


@pytest.mark.parametrize(
    ("module", "result"),
    [
        ("nn.LSTM(32, 32, 2, batch_first=True)", "[0][:, -1]"),
        pytest.param("nn.GRU(32, 32, batch_first=True)", "[1][0]", marks=pytest.mark.system),
    ],
)
def test_a_dynamic_rnn_is_measured_as_a_whole(project, module, result):
    session = analyze(
        project,
        f"""
        class Tagger(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = {module}  # expect: low-sqnr rnn
                self.head = nn.Linear(32, 32, bias=False)

            def forward(self, x):
                return self.head(self.rnn(x){result})

        model, rows = Tagger().eval(), torch.randn(4, 16, 6, 32)
        model.rnn.weight_ih_l0.data[7] *= 100
        mapping = QConfigMapping().set_global(tq.default_dynamic_qconfig)
        quantized = convert_fx(calibrated(model, mapping, rows))
        sqnr(model, quantized, rows)
        alone = copy.deepcopy(model)
        alone.rnn = quantized.rnn
        tell(sqnr(lambda x: model.rnn(x)[0], lambda x: alone.rnn(x)[0], rows))
        tell(sqnr(model, alone, rows))
        """,
    )
    project.check_markers(session)
    rnn = report_of(session).conversions[0].layers_by_name()["rnn"]
    assert [rnn.local_sqnr_db, rnn.alone_sqnr_db] == pytest.approx(told(project.output), abs=0.1)
    assert rnn.propagated.sqnr_db == pytest.approx(rnn.local_sqnr_db, abs=0.01)
    assert rnn.candidate("per-channel").local_sqnr_db > rnn.local_sqnr_db + 10


def test_a_bag_whose_kernel_ignores_its_mode_is_blamed(project):
    session = analyze(
        project,
        """
        bag = nn.EmbeddingBag(50, 16, mode="mean")  # expect: low-sqnr 0
        model, rows = nn.Sequential(bag), torch.randint(50, (2, 16, 8))
        mapping = QConfigMapping().set_global(tq.float_qparams_weight_only_qconfig)
        tell(sqnr(model, convert_fx(calibrated(model, mapping, rows)), rows))
        """,
    )
    project.check_markers(session)
    (layer,) = report_of(session).conversions[0].layers
    assert [layer.local_sqnr_db] == pytest.approx(told(project.output), abs=0.01)
    assert [each.cause.kind for each in diagnostics_of(session) if each.code == "low-sqnr"] == [
        "ignored-mode"
    ]


def test_figures_agree_with_the_numeric_suite(project):
    converted, shadowed = runs_of(
        project,
        """
        from torch.ao.ns import _numeric_suite_fx as ns
        from torch.ao.ns.fx.qconfig_multi_mapping import QConfigMultiMapping
        from torch.ao.ns.fx.utils import compute_sqnr
        from torch.ao.quantization.backend_config import get_native_backend_config

        def figures(results):
            found = {}
            for kinds in results.values():
                (sides,) = kinds.values()
                first, second = sides["float"][0], sides["int8"][0]
                want, got = (torch.cat([x.dequantize() for x in each["values"]]) for each in (first, second))
                found[second["ref_node_name"]] = compute_sqnr(want, got).item()
            return found

        if "x86" in torch.backends.quantized.supported_engines:
            torch.backends.quantized.engine = "x86"
        model, batch = Net().eval(), images[:1]
        prepared = calibrated(model, QConfigMapping().set_global(tq.default_qconfig), batch)
        reference = copy.deepcopy(prepared)
        quantized = convert_fx(prepared)
        tell(figures(ns.extract_weights("float", reference, "int8", quantized)))
        logged = ns.add_loggers("float", reference, "int8", copy.deepcopy(quantized), ns.OutputLogger)
        for each in logged:
            each(*batch)
        tell(figures(ns.extract_logger_info(*logged, ns.OutputLogger, "int8")))

        qconfigs = [tq.default_qconfig, tq.get_default_qconfig("x86"), tq.default_dynamic_qconfig]
        multi = QConfigMultiMapping().set_global(qconfigs)
        shadows = ns.prepare_n_shadows_model(model, tuple(batch), multi, get_native_backend_config())
        shadows(*batch)
        shadows = ns.convert_n_shadows_model(shadows)
        ns.loggers_set_enabled(shadows, True)
        shadows(*batch)
        grouped = ns.group_results_by_subgraph(ns.extract_results_n_shadows_model(shadows))
        tell({
            each["ref_node_name"]: [float(found["cmp_mean"]) for found in each["candidates"].values()]
            for each in ns.create_results_comparison(grouped).values()
        })
        """,
    )
    weights, activations, shadows = told(project.output)
    layers = converted.layers_by_name()
    by_node = {"linear": "mix", "add_relu": "add"}
    assert len(weights) == 4
    for node, expected in weights.items():
        assert layers[by_node.get(node, node)].weight_sqnr_db == pytest.approx(expected, abs=0.1)
    for node in ("stem", "body", "add_relu", "linear", "head"):
        assert layers[by_node.get(node, node)].propagated_sqnr_db == pytest.approx(activations[node], abs=0.1)
    for run in (converted, shadowed):
        for node, count in {"stem": 2, "body": 2, "linear": 3, "head": 3}.items():
            layer = run.layers_by_name()[by_node.get(node, node)]
            found = [layer.candidate(f"multi:{number + 1}").local_sqnr_db for number in range(count)]
            assert found == pytest.approx(shadows[node][:count], abs=0.1), node
            assert layer.local_sqnr_db == pytest.approx(shadows[node][0], abs=0.1)
    assert layers["add"].local_sqnr_db > 25  # N-shadows skips it.
