"""FX graph mode. Its graph is put into the form of an exported one, so that PT2E's analysis serves it."""
