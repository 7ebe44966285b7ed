import json
import shutil
import threading

import pytest
from huggingface_hub import ModelCard

import weightsmith
from support.checkpoints import QUICK, convert, read_json
from support.command import weightsmith as command
from support.writable_hub import TOKEN, Uploaded, WritableHub
from weightsmith import Refused


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with WritableHub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": "1", "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0"}).items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


@pytest.fixture
def output(llama, out):
    convert(llama, out, format="int8_wo")
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_only_the_outputs_files_are_sent_privately_and_a_second_try_resumes(output, hub, tmp_path):
    own = contents(output)
    for name in (".env", "notes.txt", "mine.safetensors"):
        (output / name).write_text("private")
    listing = command("push", output, "me/model", "--dry-run").stdout
    assert all(name in listing for name in own) and ".env, mine.safetensors and notes.txt" in listing
    assert not hub.requests

    hub.failing_commits = 1
    failed = command("push", output, "me/model", exit_code=1)
    assert "model.safetensors" in failed.stdout and "Run the same command again" in failed.stderr
    done = command("push", output, "me/model", "--token", TOKEN, "--json")
    assert json.loads(done.stdout)["url"] == f"{hub.url}/me/model"
    assert hub.repositories == {"me/model": Uploaded(True, own)}
    assert sum(request.startswith("PUT /blobs") for request in hub.requests) == 1
    assert TOKEN not in done.stdout + done.stderr + failed.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]

    hub.repositories["me/model"].files |= {"model-00001-of-00002.safetensors": b"old", "figure.png": b"kept"}
    command("push", output, "me/model", "--public")
    assert hub.repositories == {"me/model": Uploaded(False, own | {"figure.png": b"kept"})}


def test_nothing_goes_to_a_public_or_foreign_repository_or_without_a_token(output, hub, monkeypatch):
    hub.repositories = {"me/open": Uploaded(False), "me/source": Uploaded(True, {"model.safetensors": b"floats"})}
    assert "is public" in command("push", output, "me/open", exit_code=2).stderr
    assert "did not upload" in command("push", output, "me/source", exit_code=2).stderr
    refusal = command("push", output, "me/new", "--token", "expired-secret", exit_code=2).stderr
    assert "write access" in refusal and "expired-secret" not in refusal
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in command("push", output, "me/new", exit_code=2).stderr
    assert not hub.blobs and len(hub.repositories) == 2


def edit_report(folder, **changes):
    (folder / "weightsmith-report.json").write_text(json.dumps(read_json(folder / "weightsmith-report.json") | changes))


def test_a_folder_that_is_not_fit_to_publish_is_refused(output, tmp_path):
    (tmp_path / "secret").write_text("private")
    changes = [
        ("lies outside", lambda folder: edit_report(folder, files={"../secret": 7})),
        ("lies outside", lambda f: ((f / "README.md").unlink(), (f / "README.md").symlink_to(tmp_path / "secret"))),
        ("only a part", lambda folder: (folder / "model.safetensors").write_bytes(b"cut")),
        ("failed its verification", lambda folder: edit_report(folder, quality={"kl": 3})),
        ("An earlier weightsmith", lambda folder: edit_report(folder, digests={})),
        ("not an output", lambda folder: (folder / "weightsmith.yaml").unlink()),
    ]
    for number, (message, change) in enumerate(changes):
        change(copy := shutil.copytree(output, tmp_path / str(number)))
        with pytest.raises(Refused, match=message):
            weightsmith.plan_upload(copy, "me/model")
    with pytest.raises(Refused, match="owner/name"):
        weightsmith.plan_upload(output, "a/b/c")


def test_the_card_keeps_the_sources_licence_and_says_how_it_was_made(own_llama, out):
    settings = "license: other\r\nlicense_name: 'own: terms'\r\nlanguage: [no, en]\r\npipeline_tag: translation"
    (own_llama / "README.md").write_text(f"---\r\n{settings}\r\ndatasets: [acme/private]\r\n---\r\nInternal notes.")
    report = convert(own_llama, out, exclude="down_proj", calibration=QUICK, verify=True)
    card = ModelCard.load(out / "README.md")
    kept = {key: card.data[key] for key in ("license", "license_name", "language", "pipeline_tag")}
    assert list(kept.values()) == ["other", "own: terms", ["no", "en"], "translation"]
    assert "acme" not in card.content and "Internal" not in card.content
    for words in ("down&#95;proj", "8 x 64 tokens of weightsmith's built-in", "vllm serve .", report.quality.kl_text):
        assert words in card.text
    assert (out / "README.md").stat().st_size == report.files["README.md"]
