"""The suite that loads converted folders with vLLM's and SGLang's own loaders. docs/serving.md describes it."""
