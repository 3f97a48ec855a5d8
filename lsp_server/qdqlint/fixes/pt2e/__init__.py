"""How a swap is spelled for a PT2E quantizer."""
