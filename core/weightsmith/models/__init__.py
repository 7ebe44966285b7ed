"""Learns what a model is, by tracing transformers' class or from a declaration, and runs it a block at a time."""
