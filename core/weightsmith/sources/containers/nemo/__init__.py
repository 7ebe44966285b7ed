"""Reads NeMo checkpoints as models in the Hugging Face layout."""
