"""The command line and the wizard. Both are front ends to the core, and hold no conversion logic."""
