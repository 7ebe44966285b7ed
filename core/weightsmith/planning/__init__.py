"""From a recipe and a model's headers to everything that the job will write, or every reason that it cannot."""
