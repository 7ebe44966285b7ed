"""Reads PyTorch's pickled checkpoints without running anything that they hold."""
