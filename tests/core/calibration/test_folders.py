"""Which files of a folder are read, and what the plan says about them."""

import gzip
import json

import pytest

from support.checkpoints import plan
from weightsmith import Calibration, HubAccess, Refused
from weightsmith.data.origin import find_data
from weightsmith.data.samples import documents_of

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def rows(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def texts_of(folder, **settings):
    return [
        document.text for document in documents_of(find_data(Calibration(data=str(folder), **settings)), HubAccess())
    ]


@pytest.mark.parametrize(
    ("used", "skipped"),
    [
        ({"README.md": "# Notes\n\nHello.", "guide.md": "A guide."}, {}),
        ({"a.py": "import b\n\n\nb.run()", "requirements.txt": "numpy", "src/b.py": "def run(): ..."}, {}),
        ({"dev-log.txt": "Monday.", "ideas.txt": "A kite.", "old/2020/test plan.md": "None."}, {}),
        (
            {
                "README.md": "A tool.",
                "a.js": "let a",
                "package.json": '{"name": "a", "files": ["a.js"]}',
                "test/a.js": "1",
            },
            {
                ".git/config": "[core]",
                ".env": "KEY=1",
                "node_modules/b/b.js": "b",
                "logo.png": PNG,
                "x.o": b"\x7fELF\0",
            },
        ),
    ],
    ids=["markdown", "code", "names of splits", "repository"],
)
def test_all_the_prose_and_code_under_a_folder_is_read(used, skipped, tmp_path):
    folder = written(tmp_path / "data", used | skipped)
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to("absent")
    assert texts_of(folder) == list(used.values())


def test_a_folder_of_tables_is_read_without_its_readme_and_each_must_be_readable(tmp_path):
    files = {
        "README.md": "About.",
        "a/dev-chats.jsonl": rows("one"),
        "b/prod.jsonl.gz": gzip.compress(rows("two").encode()),
    }
    assert texts_of(written(tmp_path / "data", files)) == ["one", "two"]
    with pytest.raises(Refused, match=r"c\.jsonl, line 1 has no column"):
        texts_of(written(tmp_path / "data", {"c.jsonl": '{"id": 1, "body": "three"}'}))


def test_a_folder_with_splits_or_a_dataset_card_is_a_dataset(tmp_path):
    files = {"README.md": "About.", "make.py": "pass", "train.jsonl": rows("one"), "test.jsonl": rows("two")}
    assert (texts_of(written(tmp_path / "splits", files)), texts_of(tmp_path / "splits", split="test")) == (
        ["one"],
        ["two"],
    )
    card = "---\nconfigs:\n- config_name: default\n  data_files: b.jsonl\n---\n"
    assert texts_of(written(tmp_path / "card", {"README.md": card, "a.jsonl": rows("a"), "b.jsonl": rows("b")})) == [
        "b"
    ]


def test_the_plan_says_what_kinds_of_file_are_used_and_names_none(llama, tmp_path):
    files = {"merger.md": "word " * 400, "src/salaries.py": "x = 1\n" * 100, "notes.alice": "hello", "scan.png": PNG}
    folder = written(tmp_path / "data", files)
    planned = plan(llama, format="fp8", calibration={"data": str(folder), "samples": 4})
    assert planned.notes[-1] == (
        f"Calibration draws from 3 file(s) in {folder}: 2.0 KiB of .md, 600 B of .py and 5 B of other files. "
        "It skips 1 file(s) that are binary or not UTF-8."
    )


def test_a_folder_without_text_is_refused(llama, tmp_path):
    (problem,) = plan(
        llama, format="fp8", calibration={"data": str(written(tmp_path / "data", {"a.png": PNG}))}
    ).problems
    assert "holds no text to use" in problem.cause
