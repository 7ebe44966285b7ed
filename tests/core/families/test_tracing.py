"""What tracing learns about a model, against a declaration and against the model's own function."""

import pytest
import torch

from support.checkpoints import distance, plan, read_json
from support.current_models import VOCABULARY, save_current
from support.families import build_case
from support.models import random_tokens
from weightsmith.algorithms.folding import Smoother
from weightsmith.algorithms.scaled_weights import ScaledWeights
from weightsmith.evaluation.verifier import Verifier
from weightsmith.events import ignore
from weightsmith.formats.catalogue import FORMATS
from weightsmith.models.trace.process import trace
from weightsmith.sources.tensors import SourceWeights

CPU = torch.device("cpu")


def input_groups(architecture):
    """Each group of the last layer, as its fused sets of linears and the module that absorbs its scale, by path."""
    block = architecture.layer_block(architecture.layers - 1)
    paths = {module.key: module.path for module in block.modules}
    return {
        frozenset(frozenset(map(paths.get, keys)) for keys in group.fused): paths.get(group.prev_op)
        for group in block.input_groups
    }


@pytest.mark.parametrize("name", ["llama3", "qwen3", "phi3", "gemma2", "starcoder2", "mixtral", "qwen2-moe"])
def test_tracing_finds_the_input_groups_and_folds_that_a_family_declares(name, tmp_path):
    folder = build_case(name, tmp_path).folder
    traced = trace(read_json(folder / "config.json"), {}, "F32")
    assert input_groups(traced) == input_groups(plan(folder).model.architecture)


class Folding:
    """Reads the source with a random scale folded into every input group that can take one."""

    def __init__(self, model):
        self.source, self.head_size, self.folded = SourceWeights(model), model.architecture.head_size, set()

    def read(self, layout, placement):
        weights = ScaledWeights(self.source.read(layout.block, placement), CPU)
        for group in (group for group in reversed(layout.block.input_groups) if group.prev_op):
            smoother = Smoother(layout, group, FORMATS["int4_awq"].scheme, self.head_size)
            width = layout.block.module(group.linears[0]).shape[1]
            smoother.apply(weights, smoother.feasible(torch.randn(width).exp()))
            self.folded.add(layout.block.module(group.prev_op).path.rpartition(".")[2])
        return weights.finished()


@pytest.mark.parametrize(
    ("name", "some_folds"),
    [
        ("qwen3-next", {"input_layernorm", "post_attention_layernorm", "v_proj", "up_proj"}),
        ("deepseek-v3.2", {"input_layernorm", "q_a_layernorm", "up_proj"}),
        ("nemotron-h", {"norm", "v_proj"}),
        ("gemma4-moe", {"input_layernorm", "pre_feedforward_layernorm", "up_proj"}),
        ("gemma4-e", {"input_layernorm", "up_proj"}),
        ("llama4", {"post_attention_layernorm", "v_proj", "up_proj"}),
        ("lfm2-moe", {"operator_norm", "w3"}),
    ],
)
@torch.no_grad()
def test_folding_any_scales_leaves_a_traced_models_function_as_it_was(name, some_folds, tmp_path):
    planned = plan(save_current(name, tmp_path / "model"), format="full_prec", dtype="float32", runtime="vllm")
    model, reader = planned.model, Folding(planned.model)
    verifier = Verifier(model, SourceWeights(model), planned.layout, reader, model.architecture, CPU)
    logits = zip(*verifier.logits(random_tokens(2, 24, VOCABULARY), ignore), strict=True)
    source, folded = map(torch.cat, logits)
    assert 0 < distance(folded, source) < 1e-4
    assert reader.folded >= some_folds
