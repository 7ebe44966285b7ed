"""Reads models from the Hugging Face Hub: tokens and errors, listings, searching and downloads."""
