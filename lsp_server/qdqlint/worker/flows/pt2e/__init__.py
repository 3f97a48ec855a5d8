"""PyTorch 2 export quantization: `prepare_pt2e`, `prepare_qat_pt2e` and `convert_pt2e`."""

HOOKS = {
    "torch": "qdqlint.worker.flows.graphs.exports:record_exports",
    "torchao.quantization.pt2e.quantizer.quantizer": f"{__name__}.quantizers:record_quantizers",
    "torchao.quantization.pt2e.quantize_pt2e": f"{__name__}.hooks:wrap_entry_points",
}
