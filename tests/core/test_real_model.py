"""The main job, on a real model."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightsmith
from support.checkpoints import convert
from support.models import SMOLLM2
from weightsmith.data.documents import builtin_documents

pytestmark = pytest.mark.hub


def test_smollm2_in_fp8_is_close_to_its_source_and_speaks_in_transformers(tmp_path, out):
    convert(SMOLLM2, out, format="fp8", runtime="transformers", calibration={"samples": 8, "length": 256})
    (tmp_path / "text.txt").write_text(next(builtin_documents("verification")).text)
    assert 0.005 < weightsmith.verify(out, tmp_path / "text.txt").quality.kl < 0.05

    tokenizer, model = (
        AutoTokenizer.from_pretrained(out),
        AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32),
    )
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=9, do_sample=False)[0])


def test_the_builtin_text_has_forty_thousand_tokens():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    assert sum(len(tokenizer(document.text).input_ids) for document in builtin_documents("calibration")) >= 40_000
