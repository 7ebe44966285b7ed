"""Which tokens are drawn from the data, and what the plan says about its column and its length."""

import json
import tracemalloc
from dataclasses import replace

import datasets
import pytest

from support.checkpoints import convert, plan, recipe_for
from support.models import tiny_tokenizer
from weightsmith import Calibration, HubAccess, Refused
from weightsmith.data import samples
from weightsmith.data.documents import Text, builtin_documents
from weightsmith.data.origin import find_data
from weightsmith.data.samples import Packer
from weightsmith.pipeline.sampling import verification_samples
from weightsmith.sources.opening import open_model

ENGLISH = [f"Row {n}: " + "the tide comes in twice a day, and the boats go out with it. " * 12 for n in range(400)]
CHINESE = [f"{n}" + "潮水每天涨两次船也随之出海" * 8 for n in range(3600)]
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def save_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def sample(model, path, count=32, **settings):
    return Packer(open_model(recipe_for(model))).sample(find_data(Calibration(data=str(path), **settings)), count, 64)


def share_in_chinese(drawn):
    return sum(
        "潮" in tiny_tokenizer().decode(window) or "海" in tiny_tokenizer().decode(window) for window in drawn.windows
    ) / len(drawn.windows)


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths, load = [], samples.load_tokenizer

    def counting(*arguments, **settings):
        tokenizer = load(*arguments, **settings)
        return replace(tokenizer, encode=lambda text: lengths.append(len(text)) or tokenizer.encode(text))

    monkeypatch.setattr(samples, "load_tokenizer", counting)
    return lengths


@pytest.mark.parametrize("form", ["rows.jsonl", "chats.jsonl", "line.txt", "folder", "dataset"])
def test_the_sample_comes_from_all_of_the_data(form, own_llama, tmp_path):
    """The English rows at the start fill the pool by themselves."""
    path, texts = tmp_path / form, ENGLISH + CHINESE
    tiny_tokenizer(chat_template=TEMPLATE).save_pretrained(own_llama)
    if form == "rows.jsonl":
        save_rows(path, ({"text": text} for text in texts))
    elif form == "chats.jsonl":
        chats = (texts[start : start + 100] for start in range(0, len(texts), 100))
        save_rows(path, ({"messages": [{"role": "user", "content": text} for text in chat]} for chat in chats))
    elif form == "line.txt":
        path.write_text(" ".join(texts))
    elif form == "folder":
        path.mkdir()
        (path / "a.md").write_text("\n".join(ENGLISH))
        (path / "b.md").write_text("\n".join(CHINESE))
    else:
        datasets.Dataset.from_dict({"text": texts}).save_to_disk(path)
    english, chinese = (len(tiny_tokenizer().encode("".join(part))) for part in (ENGLISH, CHINESE))
    drawn = sample(own_llama, path, 200 if form != "chats.jsonl" else 32)
    assert english > 2**17
    assert share_in_chinese(drawn) == pytest.approx(chinese / (english + chinese), abs=0.12)


def test_the_seed_fixes_the_sample_of_a_large_file(llama, tmp_path):
    path = save_rows(tmp_path / "a.jsonl", ({"input_ids": [n % 384, n // 384] * 32} for n in range(5000)))
    first, again, other = (sample(llama, path, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    rows = [window[0] + 384 * window[1] for window in first.windows]
    assert first.windows == [[n % 384, n // 384] * 32 for n in sorted(set(rows))]
    assert rows[0] < 1000 < 4000 < rows[-1]


def test_verification_also_samples_all_of_a_file_and_names_no_option_that_it_lacks(llama, tmp_path):
    model = open_model(recipe_for(llama))
    path = save_rows(tmp_path / "a.jsonl", ({"text": text} for text in ENGLISH + CHINESE))
    assert share_in_chinese(verification_samples(Packer(model), model, path, HubAccess())) >= 0.5
    with pytest.raises(Refused, match="Rename the column that holds the text"):
        verification_samples(Packer(model), model, save_rows(path, [{"a": "x", "b": "y"}]), HubAccess())


def test_tokenizing_and_memory_follow_the_tokens_used_and_not_the_size_of_the_file(llama, tmp_path, encoded):
    costs = []
    for megabytes in (4, 32):
        (path := tmp_path / "line.txt").write_text("the tide comes in. " * (megabytes * 2**20 // 19))
        encoded.clear()
        tracemalloc.start()
        assert sample(llama, path).tokens == 32 * 64
        costs.append((sum(encoded), tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
        assert max(encoded) < 2**17
    assert costs[1][0] < 1.1 * costs[0][0] < 2**20
    assert costs[1][1] < 1.5 * costs[0][1]


def test_the_builtin_text_and_small_files_give_the_tokens_that_recipes_have_recorded(llama, tmp_path):
    """The digests are those that version 0.1.0 drew."""
    model, texts = open_model(recipe_for(llama)), [document.text for document in builtin_documents("verification")]
    lines = [line.rstrip() for text in texts for line in text.splitlines() if line.strip()]
    (tmp_path / "a.txt").write_text("\n".join(lines) + "\n")
    drawn = {
        "builtin": sample(llama, "builtin"),
        "verification": verification_samples(Packer(model), model, None, HubAccess()),
        "rows": sample(llama, save_rows(tmp_path / "a.jsonl", ({"text": text} for text in texts)), seed=3),
        "lines": sample(llama, tmp_path / "a.txt", 200),
    }
    assert {name: found.sha256[:16] for name, found in drawn.items()} == {
        "builtin": "76d864709e7d3cb0",
        "verification": "51764e0d150cf6c0",
        "rows": "09f56ea3beb34771",
        "lines": "5102b7f8545ae814",
    }


def test_a_recipe_that_recorded_tokens_from_the_start_of_a_large_file_keeps_them(llama, tmp_path):
    path = save_rows(tmp_path / "a.jsonl", ({"text": text} for text in ENGLISH + CHINESE))
    recorded = Packer(open_model(recipe_for(llama))).draw((Text(text.strip()) for text in ENGLISH), "", 32, 64, 0)
    assert sample(llama, path, sha256=recorded.sha256) == recorded != sample(llama, path)


@pytest.mark.parametrize(
    ("header", "row", "used"),
    [
        ("code,description", "E11.9,Type 2 diabetes", None),
        ("code,description", "E11.9,Flu", None),
        ("prompt,notes", "Say something about the tide please,And here is a much longer text about the tide", None),
        ("id,code,description", "1,def add(first; second): return first + second,Adds", "code"),
        ("id,Prompt", "1,Say hello", "prompt"),
        ("text,source", "Short,A much longer name of a source", "text"),
    ],
)
def test_the_plan_names_the_column_and_asks_where_it_is_unclear(header, row, used, llama, tmp_path):
    (path := tmp_path / "a.csv").write_text("\n".join([header, *[row] * 200]))
    settings = {"data": str(path), "samples": 2}
    if used is None:
        first, used = header.split(",")
        (problem,) = plan(llama, format="fp8", calibration=settings).problems
        assert str(problem).endswith(f"the column '{first}' or '{used}'. Name the right one with --calib-column.")
        settings["column"] = used
    planned = plan(llama, format="fp8", calibration=settings)
    assert planned.notes[-1] == f"The text of {path} is read from the column '{used}'."
    assert next(planned.data.plain_documents()).text == row.split(",")[header.lower().split(",").index(used)]


def test_too_little_text_is_refused_by_the_plan_or_else_before_the_work(llama, tmp_path, out):
    (path := tmp_path / "a.txt").write_text("Hi")
    (problem,) = plan(llama, format="fp8", calibration={"data": str(path)}).problems
    assert "holds too little text" in problem.cause
    datasets.Dataset.from_dict({"text": ["Hi there"]}).save_to_disk(tmp_path / "saved")
    with pytest.raises(Refused, match="holds too little text"):
        convert(llama, out, format="fp8", calibration={"data": str(tmp_path / "saved")})
    assert not out.exists()


def test_the_plan_says_when_the_text_is_shorter_than_what_was_asked_for(llama, tmp_path):
    def warnings(**settings):
        return [text for text in plan(llama, format="fp8", calibration=settings).warnings if "fewer than" in text]

    assert warnings() == []
    assert "builtin has about 52,000 tokens, fewer than the 16384 x 64 asked for" in warnings(samples=16384)[0]
    path = save_rows(tmp_path / "a.jsonl", [{"input_ids": [5] * 64}] * 3)
    assert warnings(data=str(path), samples=3) == []
    assert "has 192 tokens, fewer than the 4 x 64" in warnings(data=str(path), samples=4)[0]
