"""Where weights come from: a folder or the Hub, opened as a config and lazily read tensors."""
