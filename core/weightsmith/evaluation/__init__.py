"""Measures quantized models against their source: verification of written files, and `compare`."""
