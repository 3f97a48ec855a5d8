"""What the flows with a graph share: quantization that can be switched off, its layers and their passes."""
