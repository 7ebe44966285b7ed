"""`serve` starts a full installation of vLLM on a published model's output, and the server is held to the report."""

import shutil
from math import exp
from statistics import fmean

import httpx2
import pytest

import weightsmith
from support.models import SMOLLM2

from .check import replanned, report_tokens

pytestmark = [
    pytest.mark.hub,
    pytest.mark.skipif(not shutil.which("vllm"), reason="needs a full installation of vLLM on the PATH"),
]
CASES = {
    "fp8": {"format": "fp8"},
    "fp8_dynamic": {"format": "fp8_dynamic"},
    "fp8_with_cache": {"format": "fp8", "kv_cache": "fp8"},
    "int8_sq": {"format": "int8_sq"},
    "int4_awq": {"format": "int4_awq"},
    "zero_points": {"format": "int4_awq", "zero_point": True, "method": "gptq"},
    "mix": {"format": "int4_wo", "layer_format": {"down_proj": "int8_sq"}, "exclude": ["0-1"]},
    "nvfp4_wo": {"format": "nvfp4_wo", "method": "rtn"},
}
TOLERANCE = 0.02  # of the perplexity, since the server computes in bfloat16 and verification in float32


def perplexity(client, windows):
    """Of the tokens after each window's first, as the server gives their log-probabilities."""
    request = {"prompt": windows, "max_tokens": 1, "prompt_logprobs": 0}
    choices = client.post("/completions", json=request).raise_for_status().json()["choices"]
    return exp(
        -fmean(
            place[str(token)]["logprob"]
            for choice in choices
            for place, token in zip(choice["prompt_logprobs"][1:], windows[choice["index"]][1:], strict=True)
        )
    )


@pytest.mark.parametrize("case", CASES)
def test_the_server_answers_and_has_the_perplexity_of_the_report(case, out):
    recipe = weightsmith.Recipe.of({"model": SMOLLM2, "calibration": {"samples": 8, "length": 256}} | CASES[case])
    if problems := weightsmith.plan(recipe).problems:
        pytest.skip(f"the plan refuses it: {problems[0].cause}")
    quality = weightsmith.convert(recipe, out).quality
    with (
        weightsmith.serve(out) as server,
        httpx2.Client(base_url=f"{server.url}/v1", timeout=300, trust_env=False) as client,
    ):
        question = {"role": "user", "content": "What is the capital of France?"}
        request = {"messages": [question], "temperature": 0, "max_tokens": 32}
        answer = client.post("/chat/completions", json=request).raise_for_status().json()
        served = perplexity(client, report_tokens(replanned(out)))
    print(f"{case}: served {served:.3f}, reported {quality.perplexity:.3f}, source {quality.source_perplexity:.3f}")
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert served == pytest.approx(quality.perplexity, rel=TOLERANCE)
