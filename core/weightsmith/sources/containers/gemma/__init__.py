"""Reads Gemma's own JAX, Keras and PyTorch checkpoints as models in the Hugging Face layout."""
