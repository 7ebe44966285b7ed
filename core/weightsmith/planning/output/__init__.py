"""The output folder as it is planned: where it goes, and its files besides the weights."""
