"""Sample text, the runner that passes it through one layer at a time, and the methods that learn from it."""
