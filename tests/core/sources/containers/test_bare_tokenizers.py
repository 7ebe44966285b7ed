import gc
from pathlib import Path

import pytest
import sentencepiece
from transformers import AutoTokenizer

from support.checkpoints import convert, plan
from support.containers import sentencepiece_model
from support.models import save_config, save_tiny
from weightsmith import Refused, load_recipe
from weightsmith.data.documents import builtin_documents
from weightsmith.data.tokenizer import load_tokenizer

AS_IT_IS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
KINDS = {
    "llama": AS_IT_IS | {"split_digits": True, "allow_whitespace_only_pieces": True},
    "gemma": AS_IT_IS
    | {"add_dummy_prefix": False, "user_defined_symbols": ("\n", "\n\n", "▁▁", "<start_of_turn>")}
    | {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"},
    "nemo": {"user_defined_symbols": ("<extra_id_0>", "(*)"), "byte_fallback": False},
    "unigram without a start": {"model_type": "unigram", "bos_id": -1},
}
TEXTS = [document.text[:2000] for document in builtin_documents("verification")]
TEXTS += ["", " ", "  two  spaces ", "a<extra_id_0> b(*)<start_of_turn>\n\n\nc", "ﬁne ½ 🦀\tend"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("wide"), tokenizer=False, vocab_size=500, num_hidden_layers=1)


@pytest.mark.parametrize("kind", KINDS)
def test_calibration_and_the_output_give_sentencepieces_own_tokens(kind, wide, out):
    Path("my.spm").write_bytes(sentencepiece_model(**KINDS[kind]))
    pieces = sentencepiece.SentencePieceProcessor(model_file="my.spm")
    start = [pieces.bos_id()] if pieces.bos_id() >= 0 else []
    ours = load_tokenizer(plan(wide, tokenizer="my.spm").model, trust_remote_code=False)
    convert(wide, out, format="full_prec", tokenizer="my.spm")
    written = AutoTokenizer.from_pretrained(out)
    assert (ours.start, ours.separator) == (start, pieces.eos_id())
    for text in TEXTS:
        assert ours.encode(text) == pieces.encode(text)
        assert written(text).input_ids == start + pieces.encode(text)
    assert written.decode(written("The tide, 12.").input_ids, skip_special_tokens=True) == "The tide, 12."
    assert load_recipe(out).tokenizer == str(Path("my.spm").absolute())


@pytest.mark.parametrize("model_type", ["gemma", "gpt2", "mistral", "nemotron", "stablelm", "starcoder2"])
def test_the_written_files_load_the_same_beside_any_familys_config(model_type, wide, out):
    Path("folder").mkdir()
    Path("folder/tokenizer.model").write_bytes(sentencepiece_model())
    convert(wide, out, format="full_prec", tokenizer="folder")
    expected = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model()).encode(TEXTS[0], add_bos=True)
    assert AutoTokenizer.from_pretrained(save_config(out, {"model_type": model_type}))(TEXTS[0]).input_ids == expected


def test_a_family_keeps_its_own_start_tokens(tmp_path):
    Path("my.model").write_bytes(sentencepiece_model())
    model = plan(save_config(tmp_path / "model", {"model_type": "chatglm"}), tokenizer="my.model").model
    assert load_tokenizer(model, trust_remote_code=False).start == [501, 503]


def test_the_temporary_files_go_with_the_model(wide):
    Path("my.model").write_bytes(sentencepiece_model())
    path = plan(wide, tokenizer="my.model").model.tokenizer_repository.fetch("tokenizer.json")
    gc.collect()
    assert not path.parent.exists()


@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n"])
def test_another_kind_of_file_is_refused(content, wide):
    Path("my.model").write_bytes(content)
    with pytest.raises(Refused, match=r"my\.model is not a whole SentencePiece model.*tokenizer's folder"):
        plan(wide, tokenizer="my.model")
