"""Learns a model's layers and linears by running transformers' class without weights."""
