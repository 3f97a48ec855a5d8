"""Small configs in each dialect, with the report that a run of them would give. Nothing imports torch."""

import ast
from dataclasses import dataclass

from qdqlint.fixes import writing
from qdqlint.fixes.builder import EditBuilder
from qdqlint.report import (
    Candidate,
    ConfigSource,
    Conversion,
    Error,
    Inputs,
    Layer,
    Location,
    Output,
    Override,
    QParams,
    Report,
)
from qdqlint.source.ranges import callee
from qdqlint.source.text import Source

PATH = "/project/quantize.py"
UINT8 = QParams("uint8", quant_min=0, quant_max=255)


@dataclass(frozen=True)
class Config:
    flow: str
    dialect: str
    text: str
    override: tuple[str, str] = ("global", "")
    keys: tuple[str, ...] = ("per-channel", "float", "min-max")


_XNNPACK = """\
import os
from backend import XNNPACKQuantizer, get_symmetric_quantization_config
from torchao.quantization.pt2e import AnObserver, ZObserver
from torchao.quantization.pt2e.quantizer import Annotation, Backend
"""
_CONFIG = 'get_symmetric_quantization_config(is_qat=flags["qat"], act_qmin=-127)'
_TORCHAO = "from torchao.quantization import Int4WeightOnlyConfig, quantize_\n"
_AO = "from torch.ao.quantization import QConfig, get_default_qconfig\n"
_INT4 = 'Int4WeightOnlyConfig(group_size=sizes["a"], packing="plain")'

CONFIGS = {
    "xnnpack, returned": Config(
        "pt2e",
        "xnnpack",
        f"{_XNNPACK}def build():\n    return XNNPACKQuantizer().set_global({_CONFIG})"
        '.set_module_name("head", other)\nprepare_pt2e(model, build())\n',
    ),
    "xnnpack, by statements": Config(
        "pt2e",
        "xnnpack",
        f'{_XNNPACK}usage = """\n# no comment"""\nclass Job:\n'
        "    def run(self):\n        self.q = XNNPACKQuantizer()\n"
        f'        self.q.set_global(pick("a", size=2))\n        self.q.set_module_name("head", other)\n'
        "        prepare_pt2e(model, self.q)\n",
    ),
    "xnnpack, swapped before": Config(
        "pt2e",
        "xnnpack",
        f"{_XNNPACK}q = XNNPACKQuantizer().set_global({_CONFIG})\n"
        'q = ComposableQuantizer([KeepFloat(in_layers("conv")), KeepFloat(in_layers("head", "tail")), q])\n'
        "prepare_pt2e(model, q)\n",
    ),
    "x86": Config(
        "pt2e", "x86", 'prepare_pt2e(model, X86InductorQuantizer().set_global(configs["static"]))\n'
    ),
    "arm": Config(
        "pt2e",
        "arm",
        f'q = TOSAQuantizer("spec")\nq.set_global({_CONFIG})\n'
        'q.set_module_name("head", other)\nprepare_pt2e(model, q)\n',
        keys=("per-channel", "float", "int16"),
    ),
    "fx": Config(
        "fx",
        "fx",
        f'{_AO}mapping = QConfigMapping().set_global(get_default_qconfig("x86"))\n'
        'mapping.set_module_name("head", other)\nprepare_fx(model, mapping, inputs)\n',
    ),
    "fx, a dict": Config(
        "fx", "fx-dict", f'{_AO}prepare_fx(model, {{"": get_default_qconfig("x86")}}, inputs)\n'
    ),
    "eager": Config(
        "eager",
        "static",
        f'{_AO}def run():\n    nets["a"].qconfig = QConfig(observer("a"), weight=other)\n'
        '    prepare(nets["a"].eval())\n',
    ),
    "eager, swapped before": Config(
        "eager",
        "static",
        f'{_AO}model.qconfig = get_default_qconfig("x86")._replace(weight=observer("w"))\nprepare(model)\n',
    ),
    "dynamic": Config(
        "eager", "dynamic", 'quantize_dynamic(model, dtype=dtypes["a"])\n', keys=("per-channel", "float")
    ),
    "dynamic, by types": Config(
        "eager", "dynamic", 'quantize_dynamic(nets["a"], {Linear, LSTM})\n', keys=("float16", "float")
    ),
    "torchao": Config("torchao", "quantize_", f"{_TORCHAO}quantize_(model, {_INT4})\n"),
    "torchao, filtered": Config(
        "torchao",
        "quantize_",
        f'{_TORCHAO}quantize_(model, {_INT4}, lambda m, n: "a" in n)\n',
        ("filter", ""),
    ),
    "torchao, by name": Config(
        "torchao",
        "quantize_",
        f'{_TORCHAO}table = {{"head": None, "_default": {_INT4}}}\n'
        "quantize_(model, FqnToConfig(table), None)\n",
        ("global", "_default"),
    ),
    "torchao, unpacked": Config(
        "torchao",
        "quantize_",
        f'{_TORCHAO}quantize_(model, FqnToConfig({{"_default": {_INT4}, **more}}), None)\n',
        ("global", "_default"),
    ),
    "transformers": Config("torchao", "transformers", f"{_TORCHAO}load(TorchAoConfig(quant_type={_INT4}))\n"),
}

_USES = ("prepare_pt2e", "prepare_fx", "prepare", "quantize_dynamic", "quantize_", "TorchAoConfig")
_BUILDS = ("XNNPACKQuantizer", "X86InductorQuantizer", "TOSAQuantizer", "QConfigMapping")


def report_for(config, text, names=("conv", "head"), path=PATH):
    nodes = list(ast.walk(ast.parse(text)))

    def last(*callees):
        calls = [node for node in nodes if isinstance(node, ast.Call) and callee(node) in callees]
        call = max(calls, key=lambda each: (each.end_lineno, each.end_col_offset), default=None)
        return call and Location(path, call.func.end_lineno, (call.end_lineno, call.end_col_offset))

    used, place, dialect = last(*_USES), last("set_global"), config.dialect
    if dialect == "static":
        assigned = (x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
        place = next(Location(path, node.lineno) for node in assigned)
        dialect = "eager"
    override = Override(*config.override, place or used, dialect, covered=names, taken=names, used=used)
    source = ConfigSource(config.dialect, last(*_BUILDS) or used, last("set_global", "set_module_name"), used)
    candidates = tuple(
        Candidate(key, key, 40.0, 30.0, activation=UINT8, spelling="Int8WeightOnlyConfig()")
        for key in config.keys
    )
    layers = tuple(
        Layer(
            name,
            op,
            True,
            module=name,
            definition=last(op.capitalize()),
            output_qparams=None if config.dialect == "dynamic" else UINT8,
            local=Error(local_db),
            impact=0.5,
            candidates=candidates,
            override=0,
        )
        for name, op, local_db in zip(names, ("conv2d", "linear"), (5.0, 6.0), strict=True)
    )
    conversion = Conversion(
        config.flow,
        used,
        output=Output(Error(10.0)),
        layers=layers,
        modules=names,
        overrides=(override,),
        config=source,
        inputs=Inputs("script", 1),
    )
    return Report(path, (conversion,), sources={path: text})


def edit_of(config, text, fix, names=("conv", "head"), path=PATH, candidates=None):
    source = Source(text)
    builder = EditBuilder(lambda _: source, lambda location: location)
    (edit,) = writing.edits_for(fix, report_for(config, text, names, path), builder, candidates)
    return edit
