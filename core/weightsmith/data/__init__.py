"""The text that a job calibrates and verifies on: where it comes from, and how it becomes tokens."""
