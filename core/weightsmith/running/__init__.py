"""Computing a model one block at a time, with transformers' own code wherever it has the class."""
