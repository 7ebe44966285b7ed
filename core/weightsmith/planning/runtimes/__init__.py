"""What each runtime loads, on which GPU, and the command that serves it."""
