"""The loader process. It runs in a runtime's environment, and imports nothing from weightsmith."""
