"""Made-up conversions whose true loss is known for every plan, and trials that report it."""

import math
from dataclasses import replace

from qdqlint.report import Candidate, Conversion, Error, Layer, Output, Override, QParams, Report
from qdqlint.report.conversion import ConfigSource
from qdqlint.report.losses import Losses
from qdqlint.report.repairs import Repairs
from qdqlint.report.sample import Sample

BITS = (4, 5, 6, 8)


def qparams(bits):
    low = -(2 ** (bits - 1))
    return QParams(f"int{bits}", "per-channel", symmetric=True, quant_min=low, quant_max=-low - 1)


def layer(name, count, loss, group=None):
    """With 4 bits, where each further bit leaves a quarter of `loss`."""
    formats = tuple(
        Candidate(
            f"int{bits}",
            f"int{bits}",
            0.0,
            weight=qparams(bits),
            weight_bytes=count * bits // 8,
            ratios=Losses(4.0 ** (4 - bits)),
        )
        for bits in BITS
    )
    plain = Candidate(
        "float", "float", 140.0, changes_activations=True, weight_bytes=4 * count, ratios=Losses(0.0)
    )
    return Layer(
        name,
        "linear",
        True,
        module=name,
        weight_qparams=qparams(4),
        weight_bytes=count // 2,
        weight_count=count,
        macs=count,
        planning_losses=Losses(loss),
        alone_sqnr_db=-10 * math.log10(loss),
        formats=formats,
        candidates=(plain,),
        input_group=group,
        override=0,
    )


def report(layers, noise=None, repairs=None, fitted_noise=None):
    """Half of the samples are held back. The others have `fitted_noise`, if that is given."""
    noise = sum(each.planning_losses.squared_error or 0 for each in layers) if noise is None else noise
    noises = [fitted_noise or noise] * 4 + [noise] * 4
    names = tuple(each.fqn for each in layers)
    conversion = Conversion(
        "torchao",
        None,
        output=Output(Error(-10 * math.log10(max(sum(noises) / 8, 1e-14)))),
        layers=tuple(layers),
        overrides=(Override("global", "", None, covered=names, taken=names),),
        config=ConfigSource("torchao"),
        samples=tuple(
            Sample(1, 1.0, x, is_held_back=row > 3, place=(0, row)) for row, x in enumerate(noises)
        ),
        repairs=repairs or Repairs(),
    )
    return Report("quantize.py", (conversion,))


def keys_of(fix, name):
    return (*fix.everywhere, *fix.layers.get(name, ()))


class TrueTrials:
    """`worse` multiplies each trial's noise. With a key in `dropped`, the library leaves a layer in float."""

    def __init__(self, layers, worse=1.0, dropped=(), repair_gain=1.0):
        self._repair_gain = repair_gain
        self._layers, self._worse, self._dropped = layers, worse, dropped
        self.fixes, self.voided = [], []

    def can_write(self, fix):
        return True

    def run(self, fix, depth):
        self.fixes.append(fix)
        layers, noise = [], 0.0
        for each in self._layers:
            key = (keys_of(fix, each.fqn) or ("int4",))[-1]
            if not (chosen := each.candidate("float" if (each.fqn, key) in self._dropped else key)):
                layers.append(each)
                continue
            noise += each.planning_losses.squared_error * chosen.ratios.squared_error
            changes = {"weight_qparams": chosen.weight, "weight_bytes": chosen.weight_bytes}
            layers.append(replace(each, quantized=chosen.weight is not None, **changes))
        if fix.repairs:  # They always look good on what they were fitted to.
            return report(layers, noise / self._repair_gain, Repairs(applied=fix.repairs), noise / 100)
        return report(layers, noise * self._worse)

    def void(self, reason):
        self.voided.append(reason)
