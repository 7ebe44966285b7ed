"""Estimates of memory and time, for serving a checkpoint and for converting it."""
