"""TensorRT-LLM's rank files: one safetensors file for each GPU, for `trtllm-build`."""
