"""The layer loop, and what feeds it: the stream of blocks, the calibration samples, and the device."""
