"""What rank files call each module. Modules with one name are stacked, in the family's order."""

from ...architecture import Module, Role
from ...models.declared.rank_form import RankForm

QKV = "attention.qkv"
_NAMES: dict[Role, str] = {
    "embedding": "transformer.vocab_embedding",
    "position_embedding": "transformer.position_embedding",
    "block_embedding": "transformer.block_embedding",
    "embedding_norm": "transformer.ln_embed",
    "attention_norm": "input_layernorm",
    "query": QKV,
    "key": QKV,
    "value": QKV,
    "key_value": QKV,
    "qkv": QKV,
    "query_norm": "attention.q_layernorm",
    "key_norm": "attention.k_layernorm",
    "attention_inner_norm": "attention.inner_layernorm",
    "attention_out": "attention.dense",
    "mlp_norm": "post_layernorm",
    "router": "mlp.router",
    "shared_gate": "mlp.shared_expert_gate",
    "gate_proj": "mlp.fc",
    "up_proj": "mlp.gate",
    "gate_up_proj": "mlp.fc",
    "mlp_inner_norm": "mlp.inner_layernorm",
    "down_proj": "mlp.proj",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}
POSITION_TABLE = _NAMES["position_embedding"]
# A list of exclusions replaces the loader's own, so ours has to repeat them.
USUALLY_EXCLUDED = (
    "*lm_head",
    "*router",
    "*vocab_embedding",
    "*position_embedding",
    "*block_embedding",
    "*shared_expert_gate",
)


def rank_name(form: RankForm, module: Module) -> str:
    if module.key in form.names:
        return form.names[module.key]
    if module.role == "other":
        return module.path
    if module.expert is None:
        return _NAMES[module.role]
    parent = "mlp" if module.is_routed else "mlp.shared_expert"
    return f"{parent}.proj" if module.role == "down_proj" else f"{parent}.fc"
