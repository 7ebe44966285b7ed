"""Where tensors live and how they move: devices, offloading, precision, and groups of processes."""
