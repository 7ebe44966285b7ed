"""The wizard's screens, one to a file. `page`, `menu` and `step` hold their base classes."""
