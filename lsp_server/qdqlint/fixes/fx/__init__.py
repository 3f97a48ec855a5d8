"""How a swap is spelled in a `QConfigMapping`."""
