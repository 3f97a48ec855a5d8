"""What the test scripts have in common. They print their oracle's figures, and the tests read them back."""

import json
import textwrap

PRELUDE = """\
import copy, json, torch
import torch.nn.functional as F
from torch import nn
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer, get_symmetric_quantization_config as config
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

torch.manual_seed(0)

def xnnpack(**options):
    return XNNPACKQuantizer().set_global(config(**options))

def inductor(**options):
    return x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**options))

def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).eval()

def noise(*shape, count=2):
    return [torch.randn(*shape) for _ in range(count)]

def call(model, batch):
    return model(**batch) if isinstance(batch, dict) else model(batch)

def calibrated(model, batches, quantizer=None, **options):
    example = ((), batches[0]) if isinstance(batches[0], dict) else ((batches[0],),)
    exported = torch.export.export(copy.deepcopy(model).eval(), *example, **options)
    prepared = prepare_pt2e(exported.module(), quantizer or xnnpack())
    for batch in batches:
        call(prepared, copy.deepcopy(batch))
    return prepared

def quantize(*args, **options):
    return convert_pt2e(calibrated(*args, **options))  # the conversion

def flat(outputs):
    return torch.cat([leaf.flatten() for leaf in torch.utils._pytree.tree_leaves(outputs)]).double()

def sqnr(want, got):
    want, got = flat(want), flat(got)
    return (20 * torch.log10(want.norm() / (want - got).norm())).item()

def tell(value):
    print("oracle", json.dumps(value))

@torch.no_grad()
def compare(model, quantized, batches):
    models = (model.eval(), quantized)
    tell(sqnr(*([call(each, copy.deepcopy(batch)) for batch in batches] for each in models)))

def check(model, batches, quantizer=None, **options):
    compare(model, quantize(model, batches, quantizer, **options), batches)

"""


def write_script(project, body):
    return project.write("quantize.py", PRELUDE + textwrap.dedent(body))


def analyze(project, body, **settings):
    """The session of a script that must not fail."""
    write_script(project, body)
    session = project.analyze(**settings)
    failure = (session.failed or session.record.report).failure
    assert failure is None, f"{failure.message}\n{failure.traceback}"
    return session


def runs_of(project, body, **settings):
    return analyze(project, body, **settings).record.report.conversions


def told(output):
    lines = (line.partition("oracle ") for line in output.split("\n"))
    return [json.loads(value) for before, word, value in lines if word and not before]


def text_at(location):
    with open(location.path, encoding="utf-8") as file:
        return file.read().split("\n")[location.line - 1].strip()
