"""Generation with a KV cache, against transformers' own."""

import json
from itertools import islice

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightsmith
from support.checkpoints import QUICK, convert, our_logits
from support.command import weightsmith as command
from support.families import LLAMA, VOCABULARY, build_case, save_whole
from support.models import save_tiny, tiny_tokenizer
from weightsmith import Answers, Refused, hardware
from weightsmith.evaluation.continuation import continuation
from weightsmith.evaluation.generation import load_whole
from weightsmith.evaluation.verifier import Verifier
from weightsmith.sources.tensors import SourceWeights

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ 'a:' if add_generation_prompt }}"
TRACED = {
    "granite": LLAMA | {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "mamba": {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2},
}


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("instruct"), max_position_embeddings=128)
    tiny_tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 7], "repetition_penalty": 1.2}))
    return folder


def generated(folder, messages, count):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()
    return tokenizer.decode([token for token in tokens if token not in (1, 7)])


def verifier_of(folder):
    planned = weightsmith.plan(weightsmith.load_recipe(folder).changed(output=None))
    return Verifier.of_folder(planned.model, SourceWeights(planned.model), planned.layout, folder, torch.device("cpu"))


def test_both_answers_are_those_of_transformers_over_two_turns(instruct, out):
    convert(instruct, out, format="int4_wo", dtype="float32")
    conversation, said = weightsmith.chat(out), {instruct: [], out: []}
    for prompt in ("What is it?", "And then?"):
        *steps, last = conversation.ask(prompt, 10)
        for folder, text in ((instruct, last.source), (out, last.result)):
            said[folder].append({"role": "user", "content": prompt})
            assert text == generated(folder, said[folder], 10)
            said[folder].append({"role": "assistant", "content": text})
        assert len(steps) == 10
        assert all(last.result.startswith(step.result) for step in steps)
    assert last.source != last.result

    conversation.reset()
    next(conversation.ask("This turn is dropped."))
    assert list(conversation.ask("What is it?", 10))[-1].source == said[instruct][1]["content"]
    with pytest.raises(Refused, match="reads at most 128"):
        next(conversation.ask("long " * 200))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", {"format": "int8_sq", "kv_cache": "int8", "target": "trtllm-ranks", "tp": 2}),
        ("gpt2", {"format": "fp8_dynamic", "kv_cache": "fp8", "target": "compressed-tensors"}),
        ("baichuan-v2_13b", {"format": "full_prec", "kv_cache": "int8", "target": "trtllm-ranks"}),
        *((name, {"format": "int8_wo"}) for name in ("gemma3", "mixtral", "llava", *TRACED)),
    ],
)
def test_cached_tokens_are_the_likeliest_of_a_pass_without_a_cache(name, settings, tmp_path, out):
    folder = tmp_path / "model"
    case = save_whole(folder, name, TRACED[name]) if name in TRACED else build_case(name, folder)
    (rows := tmp_path / "tokens.jsonl").write_text(json.dumps({"input_ids": case.tokens[0].tolist()}))
    calibration = {"data": str(rows), "samples": 1, "length": case.tokens.shape[1]}
    convert(case.folder, out, dtype="float32", calibration=calibration, **case.settings | settings)
    verifier, prompt = verifier_of(out), case.tokens[0, :5].tolist()
    for index, stream in enumerate((verifier.source, verifier.written)):
        tokens = list(islice(load_whole(stream, verifier.blocks, torch.float32, lambda _: None).greedy(prompt), 10))
        assert our_logits(out, torch.tensor([prompt + tokens]))[index][0, 4:-1].argmax(-1).tolist() == tokens


@pytest.mark.parametrize(
    ("source", "result", "is_finished", "place"),
    [("abc", "abd", False, 2), ("ab", "abc", False, None), ("ab", "abc", True, 2), ("ab", "ab", True, None)],
)
def test_a_shorter_answer_differs_only_once_it_has_ended(source, result, is_finished, place):
    assert Answers("?", source, result, is_finished).first_difference == place


def test_a_model_that_does_not_fit_is_refused_with_the_serve_command(llama, out, monkeypatch):
    convert(llama, out, format="int8_wo")
    monkeypatch.setattr(hardware, "host_memory", lambda: hardware.Memory("RAM", 0, 8 * 2**20))
    events = []
    assert list(weightsmith.chat(out, on_event=events.append).ask("It is", 2))[-1].result
    assert any("16 bits" in getattr(event, "text", "") for event in events)
    monkeypatch.setattr(hardware, "host_memory", lambda: hardware.Memory("RAM", 0, 2**20))
    with pytest.raises(Refused, match=f"RAM has 1.0 MiB free.*vllm serve {out}"):
        weightsmith.chat(out)


def test_the_reports_sample_is_left_out_when_there_is_no_time_for_it(llama, out):
    from weightsmith.data.tokenizer import load_tokenizer

    convert(llama, out, format="fp8", calibration=QUICK)
    tokenizer = load_tokenizer(weightsmith.plan(weightsmith.Recipe(model=str(llama))).model, trust_remote_code=False)
    assert continuation(verifier_of(out), tokenizer, 600).converted
    assert continuation(verifier_of(out), tokenizer, -1) is None


def test_the_command_prints_both_answers_and_finds_a_moved_source(own_llama, out, tmp_path):
    convert(own_llama, out, format="int8_wo")
    moved = own_llama.rename(tmp_path / "moved")
    assert "--source" in command("chat", out, "--prompt", "It is", exit_code=2).stderr
    printed = command("chat", out, "--prompt", "It is", "--max-tokens", 4, "--source", moved, "--json").stdout
    tokenizer = AutoTokenizer.from_pretrained(moved)
    inputs = tokenizer("It is", return_tensors="pt").input_ids
    tokens = AutoModelForCausalLM.from_pretrained(moved, dtype=torch.float32).generate(inputs, max_new_tokens=4)
    assert json.loads(printed)["source"] == tokenizer.decode(tokens[0, inputs.shape[1] :])
    assert json.loads(printed)["result"]
