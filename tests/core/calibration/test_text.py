import argparse
import bz2
import csv
import gzip
import inspect
import io
import json
import lzma
import tracemalloc
import zipfile

import datasets
import pyarrow
import pytest
from tokenizers.processors import TemplateProcessing

from support.checkpoints import convert, recipe_for
from support.models import random_tokens, save_tiny, save_tokens, tiny_tokenizer
from weightsmith import Calibration, HubAccess, Refused, load_recipe
from weightsmith.data.documents import Text, Tokens, builtin_documents
from weightsmith.data.origin import find_data
from weightsmith.data.samples import Packer, documents_of
from weightsmith.sources.opening import open_model

TEXTS = ['Tea, "milk"; and café.', "Two lines\nof verse", "1984"]
JSONL = "".join(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(TEXTS))


def table(separator=",", header=("id", "text")):
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator).writerows([header, *enumerate(TEXTS)])
    return stream.getvalue()


def zstd_compress(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def documents(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(documents_of(find_data(Calibration(data=str(path), **settings)), HubAccess()))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"').encode("utf-8-sig") + b'{"text": " "}'),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.json", JSONL),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps({"version": 1, "rows": [{"text": text} for text in TEXTS]})),
        ("a.jsonl", json.dumps([{"text": text} for text in TEXTS])),
        ("a.jsonl", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("a.jsonl", "".join(json.dumps({"text": text}, indent=2) for text in TEXTS)),
        ("a.jsonl", JSONL.replace("\n", ",\n")),
        ("a.jsonl", "".join(f"\ufeff{line}\n" for line in JSONL.splitlines())),
        ("a.json", json.dumps({"id": [0, 1, 2], "text": TEXTS})),
        ("a.txt", JSONL),
        ("a.csv", table()),
        ("a.csv", "sep=|\nText\n" + table("|")),
        ("a.csv", table().replace("2,1984", "id,text\n2,1984")),
        ("a.csv", 'text\nTea, "milk"; and café.\n"Two lines\nof verse"\n1984\n'),
        ("a.csv", ("Export of notes\n\n" + table(";", ("ID", " Text ")) + ";\n\n").encode("utf-8-sig")),
        ("a.tsv", table("\t").encode("utf-16")),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_files_as_people_save_them_give_the_same_documents(name, content, tmp_path):
    assert documents(tmp_path / name, content) == list(map(Text, TEXTS))


def test_plain_text_is_kept_as_it_is_but_for_its_line_endings(tmp_path):
    assert documents(tmp_path / "a.txt", "one \r\n\r\n  two\r\n".encode("utf-8-sig")) == [Text("one \n\n  two")]
    source = inspect.getsource(argparse) + "x" * 3_000_000 + "\n \n\n\tend"
    first, *others = documents(tmp_path / "a.py", source)
    assert "".join(piece.text for piece in (first, *others)) == source
    assert (first.continues, {piece.continues for piece in others}) == (False, {True})


@pytest.mark.parametrize(
    ("ending", "compress"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("XZ", lzma.compress), ("zst", zstd_compress), ("zip", None)],
)
@pytest.mark.parametrize(("name", "content"), [("a.jsonl", JSONL.encode()), ("a.csv", table(";").encode("utf-16"))])
def test_compressed_files_are_read(name, content, ending, compress, tmp_path):
    path = tmp_path / f"[1] {name}.{ending}"
    if compress:
        path.write_bytes(compress(content))
    else:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for member in (f"one/{name}", f"two/{name}", f"__MACOSX/{name}"):
                archive.writestr(member, content)
    assert documents(path) == list(map(Text, TEXTS)) * (1 if compress else 2)
    with pytest.raises(Refused, match="damaged or cut short"):
        documents(path, path.read_bytes()[:-9])


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_json_array_is_read_a_few_rows_at_a_time(indent, tmp_path):
    texts = [f"Row {n} says \u00e9" + " more" * (n % 400) + "." for n in range(8000)] + ["long" * 100_000]
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in texts], indent=indent))
    tracemalloc.start()
    read = documents_of(find_data(Calibration(data=str(path))), HubAccess())
    assert all(document.text == text for document, text in zip(read, texts, strict=True))
    amax = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert amax < path.stat().st_size / 2
    with pytest.raises(Refused, match="never ends"):
        documents(path, path.read_text()[:-1])


def test_a_folder_of_plain_files_is_read_as_each_of_them_is(tmp_path):
    (folder := tmp_path / "my [texts]").mkdir()
    (folder / "a.csv").write_text(table(";"), "utf-16", newline="")
    (folder / "b.JSONL").write_text(JSONL, "utf-8-sig")
    (folder / ".DS_Store").write_bytes(b"\0\xff")
    assert documents(folder) == list(map(Text, TEXTS * 2))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "[5, 6, 7]"),
        ("a.json", '{"input_ids": [[5, 6, 7]]}'),
        ("a.jsonl", '{"input_ids": [0, 0, 5, 6, 7], "attention_mask": [0, 0, 1, 1, 1]}'),
        ("a.csv", 'input_ids,attention_mask\n"[5, 6, 7, 0]","[1, 1, 1, 0]"\n'),
    ],
)
def test_token_ids_come_without_their_padding(name, content, tmp_path):
    assert documents(tmp_path / name, content) == [Tokens([5, 6, 7])]


def test_half_an_emoji_does_not_stop_the_tokenizer(tmp_path):
    (document,) = documents(tmp_path / "a.jsonl", '{"text": "So good \\ud83d"}')
    assert tiny_tokenizer().decode(tiny_tokenizer().encode(document.text)) == "So good \ufffd"


def test_parquet_files_and_dataset_folders_are_read(tmp_path):
    rows = datasets.Dataset.from_dict({"id": [0, 1, 2], "body": TEXTS})
    rows.to_parquet(str(tmp_path / "a.parquet"))
    rows.to_parquet(str(tmp_path / "files/test.parquet"))
    datasets.DatasetDict({"train": rows.select([0]), "test": rows}).save_to_disk(tmp_path / "saved")
    odd_name = (tmp_path / "a.parquet").rename(tmp_path / "a [1].parquet")
    for path, split in ((odd_name, None), (tmp_path / "files", "test"), (tmp_path / "saved", "test")):
        assert documents(path, column="body", split=split) == list(map(Text, TEXTS))
    with pytest.raises(Refused, match=r"no split 'dev'. Choose train or test"):
        documents(tmp_path / "saved", split="dev")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + "{broken\n", "line 4 is not valid JSON"),
        ("a.jsonl", '{"id": 1, "body": "x"}', "Name one of id or body with --calib-column"),
        ("a.jsonl", '{"text": 5}', "must hold text"),
        ("a.jsonl", '{"messages": [{"content": "x"}]}', "without a role"),
        ("a.csv", "id,body\n1,x\n", "no column 'text'"),
        ("a.csv", "id,text\n1,x,y\n", "line 2 has more cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,x\n', "line 2 has a stray or unclosed quote"),
        ("a.csv", "text,id,Text\nx,1,y\n", "two columns named 'text'"),
        ("a.csv", "input_ids\n1 2 3\n", "as a JSON list"),
        ("a.csv", b"PK\x03\x04\x14\0\6\0", "such as a spreadsheet"),
        ("a.jsonl", '{"body": "x", "tags": ["a", "b"]}', "Name one of body or tags"),
        ("a.jsonl", '[\n{"text": "x"},\n{"text": }\n]', "line 3 is not valid JSON"),
        ("a.jsonl", "[" * 10**5, "nested too deeply"),
        ("a.jsonl", gzip.compress(JSONL.encode(), mtime=0), "is compressed. Unpack it"),
        ("a.bin", b"ELF\2\1\1\0\0\0", "is a binary file"),
        ("a.csv", "text\nfirst\nsecond\0\n", "NUL character in its line 3"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        ("a.txt", b"caf\xe9 au lait", "Save it as UTF-8"),
        ("a.parquet", b"not parquet", "not a readable Parquet file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_data_is_explained(name, content, message, tmp_path):
    with pytest.raises(Refused, match=message):
        documents(tmp_path / name, content)


def test_short_names_stand_for_full_dataset_ids():
    settings = find_data(Calibration(data="cnn_dailymail", split="test")).settings
    assert (settings.data, settings.config, settings.split) == ("abisee/cnn_dailymail", "3.0.0", "test")


def test_documents_are_packed_end_to_end_and_every_window_has_the_start_token(own_llama):
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save_pretrained(own_llama)
    windows = Packer(open_model(recipe_for(own_llama))).first(map(Text, TEXTS * 9), "texts", 5, 16).windows
    assert [(window[0], len(window)) for window in windows] == [(0, 16)] * 5
    assert "</s>".join(TEXTS * 9).startswith(tokenizer.decode([token for window in windows for token in window[1:]]))


def test_start_tokens_never_fill_a_whole_window(own_llama):
    tokenizer, marks = tiny_tokenizer(), TemplateProcessing(single="<s> <s> $A", special_tokens=[("<s>", 0)])
    tokenizer.backend_tokenizer.post_processor = marks
    tokenizer.save_pretrained(own_llama)
    windows = Packer(open_model(recipe_for(own_llama))).first(map(Text, TEXTS), "texts", 3, 2).windows
    assert [len(window) for window in windows] == [2, 2, 2]


def test_chats_go_through_the_models_template(own_llama, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    chats = documents(tmp_path / "a.jsonl", json.dumps(chat))
    with pytest.raises(Refused, match="no chat template"):
        Packer(open_model(recipe_for(own_llama))).first(chats, "chats", 1, 64)
    tokenizer = tiny_tokenizer(chat_template="{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    tokenizer.save_pretrained(own_llama)
    (window,) = Packer(open_model(recipe_for(own_llama))).first(chats, "chats", 1, 64).windows
    assert tokenizer.decode(window) == "[user]Hi[assistant]Hello"


def test_the_seed_picks_the_samples(llama):
    packer = Packer(open_model(recipe_for(llama)))
    first, again, other = (packer.draw(builtin_documents("calibration"), "", 4, 64, seed) for seed in (1, 1, 2))
    assert first == again != other


def test_too_little_or_changed_data_is_said(llama, tmp_path):
    calibration = save_tokens(tmp_path / "tokens.jsonl", random_tokens(2)) | {"samples": 8}
    report = convert(llama, "first", format="int4_awq", calibration=calibration)
    assert "only 2 x 64 tokens, not the 8 x 64" in report.warnings[0]
    save_tokens(tmp_path / "tokens.jsonl", random_tokens(8, seed=1))
    report = convert(**load_recipe("first").model_dump() | {"output": "second"})
    assert "not those that the recipe recorded" in report.warnings[0]


def test_without_a_tokenizer_only_token_ids_can_calibrate(llama, tmp_path, out):
    bare = save_tiny(tmp_path / "bare", tokenizer=False)
    with pytest.raises(Refused, match="no tokenizer"):
        convert(bare, out, format="int4_awq")
    with pytest.raises(Refused, match="outside the model's vocabulary"):
        convert(bare, out, format="int4_awq", calibration=save_tokens(tmp_path / "t.jsonl", random_tokens() + 300))
    report = convert(
        bare, out, format="int4_awq", verify=True, calibration=save_tokens(tmp_path / "t.jsonl", random_tokens())
    )
    assert (report.quality, report.warnings) == (
        None,
        ["The model has no tokenizer, so the result will not be verified."],
    )
    assert convert(bare, "borrowed", format="int8_wo", tokenizer=str(llama), verify=True).quality.kl > 0


def test_no_passage_of_the_builtin_text_repeats():
    lines = [
        line.strip()
        for part in ("calibration", "verification")
        for d in builtin_documents(part)
        for line in d.text.splitlines()
    ]
    passages = [line for line in lines if len(line) > 100]
    assert len(set(passages)) == len(passages) > 200
