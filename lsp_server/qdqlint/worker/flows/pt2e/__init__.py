"""PyTorch 2 export quantization: `prepare_pt2e`, `prepare_qat_pt2e` and `convert_pt2e`."""
