"""Repairs win accuracy back at no cost in size. They need torch alone. See docs/repairs.md."""

from qdqlint.repairs.activation_ranges import tune_activation_ranges
from qdqlint.repairs.batches import record_inputs, recorded_inputs
from qdqlint.repairs.equalization import equalize
from qdqlint.repairs.layer_fit import correct_bias
from qdqlint.repairs.module_scales import equalize_modules, smooth_modules
from qdqlint.repairs.prepared import repair_prepared
from qdqlint.repairs.quantized_model import float_weights, repair_quantized
from qdqlint.repairs.rounding import round_weights
from qdqlint.repairs.smoothing import smooth
from qdqlint.repairs.weight_ranges import tune_weight_range

__all__ = [
    "correct_bias",
    "equalize",
    "equalize_modules",
    "float_weights",
    "record_inputs",
    "recorded_inputs",
    "repair_prepared",
    "repair_quantized",
    "round_weights",
    "smooth",
    "smooth_modules",
    "tune_activation_ranges",
    "tune_weight_range",
]
