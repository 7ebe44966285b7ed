"""Loading and using tokenizers, including those that come with their publisher's code."""

import base64
import json

import pytest
import sentencepiece
from transformers import AutoTokenizer

import weightsmith
from support.checkpoints import plan
from support.containers import sentencepiece_model
from support.models import save_config, tiny_tokenizer
from weightsmith.data.documents import builtin_documents
from weightsmith.data.tokenizer import Tokenizer, load_tokenizer

CODE = """
from pathlib import Path
from transformers import PreTrainedTokenizer

Path({marker!r}).touch()

class Own(PreTrainedTokenizer):
    vocab_size = 128
    get_vocab = lambda self: {{chr(n): n for n in range(128)}}
    _tokenize = lambda self, text: list(text)
    _convert_token_to_id = lambda self, token: ord(token)
"""


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """A folder whose tokenizer's code leaves a file named `ran`."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))

    def save(config, **files):
        folder = save_config(tmp_path / "model", config | {"auto_map": {"AutoConfig": "tokenization_own.Config"}})
        settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "tokenization_own.py").write_text(CODE.format(marker=str(tmp_path / "ran")))
        for name, content in files.items():
            (folder / name.replace("_", ".")).write_bytes(content)
        return plan(folder).model

    return save


def test_a_sentencepiece_file_is_read_with_chatglms_two_start_tokens(remote, tmp_path):
    tokenizer = load_tokenizer(
        remote({"model_type": "chatglm"}, tokenizer_model=sentencepiece_model()), trust_remote_code=False
    )
    ids = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model()).encode("The tide")
    assert (tokenizer.encode("The tide"), tokenizer.decode([501, *ids])) == (ids, "The tide")
    assert (tokenizer.start, tokenizer.separator, (tmp_path / "ran").exists()) == ([501, 503], 2, False)


@pytest.mark.parametrize(
    ("config", "file", "twelve", "start"),
    [
        ({"model_type": "qwen"}, "qwen_tiktoken", [49, 50], []),  # Qwen takes digits one by one
        ({"model_type": "chatglm", "padded_vocab_size": 151552}, "tokenizer_model", [257], [260, 262]),
    ],
)
def test_a_tiktoken_file_is_read_with_its_familys_splitting(config, file, twelve, start, remote):
    tokens = [bytes([n]) for n in range(256)] + [b"ab", b"12"]
    content = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    tokenizer = load_tokenizer(remote(config, **{file: content}), trust_remote_code=False)
    assert (tokenizer.encode("ab12"), tokenizer.start, tokenizer.separator) == ([256, *twelve], start, 258)
    assert tokenizer.decode([256, 258, *twelve]) == "ab12"


def test_a_tokenizer_json_needs_no_code(remote, tmp_path):
    plain = tiny_tokenizer()
    model = remote({"model_type": "xverse"}, tokenizer_json=plain.backend_tokenizer.to_str().encode())
    tokenizer, ids = load_tokenizer(model, trust_remote_code=False), plain("The tide").input_ids
    assert (tokenizer.encode("The tide"), tokenizer.decode([*ids, len(plain)])) == (ids, "The tide")
    assert not (tmp_path / "ran").exists()


def test_code_runs_only_on_request(remote, tmp_path):
    model = remote({"model_type": "xverse"}, vocab_txt=b"")
    with pytest.raises(weightsmith.Refused, match="--trust-remote-code"):
        load_tokenizer(model, trust_remote_code=False)
    assert not (tmp_path / "ran").exists()
    assert load_tokenizer(model, trust_remote_code=True).encode("ab") == [97, 98]
    assert (tmp_path / "ran").exists()


def test_decoding_neither_warns_nor_tidies_spaces_whatever_the_config_says(own_llama, monkeypatch):
    """Granite's tokenizer_config.json has this setting."""
    tiny_tokenizer(clean_up_tokenization_spaces=True).save_pretrained(own_llama)
    tokenizer, said = load_tokenizer(plan(own_llama).model, trust_remote_code=False), []
    monkeypatch.setattr("transformers.tokenization_utils_tokenizers.logger.warning_once", said.append)
    assert (tokenizer.decode(tokenizer.encode("a , b .")), said) == ("a , b .", [])
    AutoTokenizer.from_pretrained(own_llama).decode([5])
    assert "clean_up_tokenization_spaces" in said[0]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize("space", [" ", ""])
def test_a_long_text_gives_the_same_tokens_in_pieces_as_whole(kind, space, monkeypatch):
    monkeypatch.setattr("weightsmith.data.tokenizer._PIECE_LETTERS", 1000)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    encode = pieces.encode if kind == "sentencepiece" else tiny_tokenizer().encode
    text = "\n".join(document.text for document in builtin_documents("verification")).replace(" ", space)
    found = list(Tokenizer(encode, str, [], None).encode_in_pieces(text))
    assert len(found) > 10
    assert [token for ids in found for token in ids] == encode(text)
