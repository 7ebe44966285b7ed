"""Scores the source and a checkpoint on the tasks of lm-evaluation-harness, which is an optional extra."""
