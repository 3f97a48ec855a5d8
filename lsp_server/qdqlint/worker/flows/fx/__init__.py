"""FX graph mode. Its graph is put into the form of an exported one, so that PT2E's analysis serves it."""

HOOKS = {
    "torch.ao.quantization.qconfig_mapping": f"{__name__}.mappings:record_mappings",
    "torch.ao.ns.fx.qconfig_multi_mapping": f"{__name__}.mappings:record_multi_mappings",
    "torch.ao.quantization.fx.convert": f"{__name__}.replica:watch_conversion",
    "torch.ao.quantization.quantize_fx": f"{__name__}.hooks:wrap_entry_points",
    "torch.ao.ns._numeric_suite_fx": f"{__name__}.hooks:wrap_numeric_suite",
}
