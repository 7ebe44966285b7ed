"""The family of a model that none declares. Its architecture comes from tracing transformers' class."""

from ...architecture import Architecture
from ..family import Family, runtimes


def traced_family(model_type: str, architecture: Architecture) -> Family:
    base_prefix = architecture.layers_path.partition(".")[0] + "."
    return Family(
        model_type,
        model_type,
        (model_type,),
        (),
        lambda config: architecture,
        runtimes("vllm transformers"),  # vLLM falls back on transformers' class where it has none of its own
        spellings=((base_prefix, ""),),
        is_traced=True,
    )
