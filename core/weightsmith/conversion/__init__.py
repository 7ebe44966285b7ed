"""Carrying out a plan: the layer loop, the resumable writer, verification and the report."""
