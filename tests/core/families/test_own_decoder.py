"""What only ChatGLM-6B and Phi-3-small compute. No other implementation is at hand, so these are plain restatements."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from support.checkpoints import convert, distance, our_logits
from support.families import TOKENS, build_case
from weightsmith.models.declared.own_decoder import _alibi_slopes


class Weights(dict):
    def linear(self, name, x):
        return x @ self[f"{name}.weight"].T + self[f"{name}.bias"]

    def norm(self, name, x):
        return functional.layer_norm(x, [128], self[f"{name}.weight"], self[f"{name}.bias"])


def turned(x, positions, base):
    """As complex numbers: the first half of the channels is real, and the second imaginary."""
    half = x.shape[-1] // 2
    angles = torch.tensor([[position * base ** (-k / half) for k in range(half)] for position in positions])
    result = torch.complex(x[:, :half], x[:, half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat((result.real, result.imag), -1)


def attended(q, k, v, scale, sees):
    visible = torch.tensor([[sees(i, j) for j in range(16)] for i in range(16)])
    return (q @ k.T * scale).masked_fill(~visible, -math.inf).softmax(-1) @ v


def chatglm(w, tokens):
    x, series = w["transformer.word_embeddings.weight"][tokens], ([*range(8), *[7] * 8], [0] * 8 + [*range(1, 9)])
    for layer in ("transformer.layers.0", "transformer.layers.1"):
        x, heads = w.norm(f"{layer}.input_layernorm", x), []
        for head in w.linear(f"{layer}.attention.query_key_value", x).view(16, 8, 3, 16).unbind(1):
            q, k = (
                torch.cat([turned(half, s, 1e4) for half, s in zip(head[:, n].chunk(2, -1), series, strict=True)], -1)
                for n in (0, 1)
            )
            heads.append(attended(q, k, head[:, 2], 1 / 4, lambda i, j: j <= i or j < 8))
        x = w.norm(
            f"{layer}.post_attention_layernorm",
            x * 56**0.5 + w.linear(f"{layer}.attention.dense", torch.cat(heads, -1)),
        )
        x = x * 56**0.5 + w.linear(
            f"{layer}.mlp.dense_4h_to_h", functional.gelu(w.linear(f"{layer}.mlp.dense_h_to_4h", x), approximate="tanh")
        )
    return w.norm("transformer.final_layernorm", x) @ w["transformer.word_embeddings.weight"].T


def phi3_small(w, tokens):
    x = w["model.embed_tokens.weight"][tokens] * 10
    for layer, is_dense in (("model.layers.0", False), ("model.layers.1", True)):
        groups, heads = (
            w.linear(f"{layer}.self_attn.query_key_value", w.norm(f"{layer}.input_layernorm", x)).view(16, 2, 4, 32),
            [],
        )
        for head in range(4):

            def sees(i, j, head=head, is_dense=is_dense):
                return j <= i and (is_dense or i // 2 - j // 2 < 2 or (j // 2 + head + 1) % 4 == 0)

            q, k = (turned(groups[:, head // 2, slot], range(16), 1e6) for slot in (head % 2, 2))
            heads.append(attended(q, k, groups[:, head // 2, 3], 1 / 32, sees))
        x = x + w.linear(f"{layer}.self_attn.dense", torch.cat(heads, -1))
        a, b = (
            w.linear(f"{layer}.mlp.up_proj", w.norm(f"{layer}.post_attention_layernorm", x)).view(16, -1, 2).unbind(-1)
        )
        x = x + w.linear(f"{layer}.mlp.down_proj", a * torch.sigmoid(1.702 * a) * (b + 1))
    return w.norm("model.final_layernorm", x) @ w["model.embed_tokens.weight"].T / 8


@pytest.mark.parametrize(("name", "restated"), [("chatglm", chatglm), ("phi3-small", phi3_small)])
def test_the_own_decoder_computes_the_published_formulas(name, restated, tmp_path, out):
    folder = build_case(name, tmp_path / "model").folder
    convert(folder, out, format="full_prec", dtype="float32", target="trtllm-ranks", tp=2)
    assert (
        distance(our_logits(out, TOKENS)[1][0], restated(Weights(load_file(folder / "model.safetensors")), TOKENS[0]))
        < 1e-5
    )


@pytest.mark.parametrize("heads", [8, 20, 40])
def test_alibi_slopes_are_blooms(heads):
    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    torch.testing.assert_close(torch.tensor(_alibi_slopes(heads)), theirs)
