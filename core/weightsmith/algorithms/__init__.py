"""The quantization algorithms, and the statistics that they learn from. docs/methods.md explains each."""
