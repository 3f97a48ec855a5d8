"""Measures a quantized model against its float model, whichever flow made the pair.

A flow hands over a `ModelPair`. `Measurement` runs it batch by batch, sums up each layer's errors, and
estimates its impact on the output. The shadows then estimate what other qconfigs would give.
"""
