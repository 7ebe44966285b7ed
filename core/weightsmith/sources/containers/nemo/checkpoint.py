"""NeMo checkpoints: where the settings, the weights and the tokenizer lie, in an archive or unpacked."""

import re
from collections.abc import Mapping
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from ....errors import Refused
from ....files import FINISH_COPYING
from ...pickle.index import parsing
from ...pickle.unpickling import Call, entries
from ...repository import Repository
from ...source import Source
from ..arrays import SAME_MODEL, pickled_arrays, read_index
from ..place import Place
from ..placing import EMBEDDING, Slot, as_source, own_tokenizer, unpadded
from ..settings import Settings, read_settings, settings_from
from ..vocabularies import TokenizerFiles, found_in, from_folder, from_merges, from_sentencepiece
from .distributed import distributed_arrays
from .settings import Decoder
from .tensors import Stage, has_linear_biases, is_weight, sort_tensors

CONFIG_FILE = "model_config.yaml"
_RANK_FOLDER = re.compile(r"(?:mp|tp)_rank_(\d{1,4})(?:_pp_rank_(\d{1,4}))?")
_PICKLES = ("model_weights.ckpt", "*last.ckpt")
_TOKENIZER_FOLDER = "nemo_tokenizer"
_ADDED_TOKENS = ("special_tokens", "additional_special_tokens")


def is_nemo(place: Place) -> bool:
    first_rank = next(filter(_RANK_FOLDER.fullmatch, place.folders), None)
    return CONFIG_FILE in place.files or _is_nemo2(place) or bool(first_rank and _pickles(place.inside(first_rank)))


def _is_nemo2(place: Place) -> bool:
    return {"context", "weights"} <= {*place.folders}


def _pickles(place: Place) -> list[str]:
    return next(filter(None, map(place.matching, _PICKLES)), [])


def open_nemo(
    repository: Repository, place: Place, pickle: str | None = None, files: Mapping[str, int] | None = None
) -> Source:
    """Opens a NeMo checkpoint.

    `pickle` is a rank's file that the user named, and `files` the archive that `place` is in.
    """
    while not (pickle or is_nemo(place) or _pickles(place)) and len(place.folders) == 1:
        place = place.inside(place.folders[0])  # packed along with its folder
    if _is_nemo2(place):
        home = place.inside("context")
        outer = read_settings(home, "model.yaml")
        decoder = Decoder.of(outer.part("config"))
        kind, stages = _distributed(place.inside("weights"))
    else:
        home, is_distributed = place, "model_weights" in place.folders and not pickle
        ranks = [] if is_distributed else _rank_files(place, pickle)
        outer = (
            read_settings(place, CONFIG_FILE) if is_distributed or CONFIG_FILE in place.files else _saved(*ranks[0][0])
        )
        decoder = Decoder.of(Settings({**outer.values, **outer.section("mcore_customization_config")}, outer.origin))
        kind, stages = _distributed(place.inside("model_weights")) if is_distributed else _by_rank(ranks, decoder)

    decoder = decoder.with_stored_biases(has_linear_biases(stages))
    tensors = sort_tensors(stages, decoder)
    rows = tensors.needed(EMBEDDING, place.name()).expect(None, decoder.width).shape[0]
    if tensors.layers != decoder.layers:
        cause = f"{outer.origin} has {decoder.layers} layers, and the weights have {tensors.layers}."
        raise Refused(cause, SAME_MODEL)
    tokenizer = own_tokenizer(lambda: _tokenizer(home, outer, repository.name, tensors.notes), repository.name, tensors)
    has_added = any(outer.section("tokenizer").get(key) for key in _ADDED_TOKENS)
    stated = decoder.settings.count("override_vocab_size vocab_size", 0)
    vocabulary = min(rows, stated or (rows if has_added else unpadded(rows, tokenizer)))
    tensors.cut_vocabulary(vocabulary)
    table = tensors.slots.get(Slot(None, "position_embedding"))
    config = decoder.config(vocabulary, table.expect(None, decoder.width).shape[0] if table else None)
    config |= {"bos_token_id": None, "eos_token_id": None, **tokenizer.token_ids}
    tensors.warnings += decoder.warnings
    if has_added and "tokenizer.model" in tokenizer.files:
        tensors.warnings.append(
            "The special tokens that the config adds are not in the tokenizer's files; see --tokenizer."
        )
    container = f"NeMo{' 2' if _is_nemo2(place) else ''} ({kind})"
    return as_source(repository, container, config, tensors, tokenizer, files or place.required)


def _distributed(place: Place) -> tuple[str, list[Stage]]:
    backend, arrays = distributed_arrays(place, is_weight)
    return backend, [[arrays]]


def _rank_files(place: Place, pickle: str | None) -> list[list[tuple[Place, str]]]:
    """Lists the weight files by pipeline stage, and within each stage by rank."""
    numbered = {(int(m[2] or 0), int(m[1])): m[0] for m in filter(None, map(_RANK_FOLDER.fullmatch, place.folders))}
    if pickle or not numbered:
        return [[(place, pickle or _pickle_in(place))]]
    stages, ranks = (1 + max(numbers) for numbers in zip(*numbered, strict=True))
    if len(numbered) != stages * ranks:
        cause = f"{place.name()} has only {len(numbered)} of the folders of {ranks} x {stages} ranks."
        raise Refused(cause, FINISH_COPYING)
    grid = ([place.inside(numbered[stage, rank]) for rank in range(ranks)] for stage in range(stages))
    return [[(folder, _pickle_in(folder)) for folder in stage] for stage in grid]


def _pickle_in(place: Place) -> str:
    if not (files := _pickles(place)):
        raise Refused(
            f"{place.name()} has no model_weights.ckpt.",
            "Give a whole NeMo checkpoint. An archive of any other kind has to be unpacked first.",
        )
    return place.only(files)


def _by_rank(ranks: list[list[tuple[Place, str]]], decoder: Decoder) -> tuple[str, list[Stage]]:
    settings, tp, pp = decoder.settings, len(ranks[0]), len(ranks)
    if pp > 1 and settings.count("virtual_pipeline_model_parallel_size", 1) > 1:
        raise settings.unsupported("virtual_pipeline_model_parallel_size", "interleaved stages are not read by rank")
    # A missing last rank would otherwise show only as odd shapes.
    if tp < (stated := settings.count("tensor_model_parallel_size", 1)):
        cause = f"{settings.origin} has tensor_model_parallel_size = {stated}, and the weights are those of {tp}."
        raise Refused(cause, "Give the folder that holds every rank.")
    stages: list[Stage] = [[pickled_arrays(*rank) for rank in stage] for stage in ranks]
    return f"{tp} x {pp} ranks" if tp * pp > 1 else "one rank", stages


def _saved(place: Place, file: str) -> Settings:
    """Reads the settings that are saved inside a trainer's checkpoint."""
    content = read_index(place, file).content
    with parsing(place.name(file), "NeMo checkpoint"):
        saved = _unwrapped(entries(content).get("hyper_parameters"))
        if not (values := _plain(_unwrapped(saved.get("cfg", saved)) if isinstance(saved, dict) else None)):
            raise Refused(f"{place.name(file)} has no {CONFIG_FILE} with it.", "Give the whole NeMo checkpoint.")
    return settings_from(values, place.name(file))


def _unwrapped(node: Any) -> Any:
    """Takes a value out of the object that OmegaConf wraps it in."""
    state = entries(node.state) if isinstance(node, Call) else {}
    return state.get("_content", state.get("_val", node.items if isinstance(node, Call) else node))


def _plain(node: Any, widths: tuple[int, ...] = (1000, 50, 2)) -> Any:
    """Turns pickled settings into plain values, keeping at most `widths` items at each level.

    The limit is needed because a pickle may repeat one part any number of times.
    """
    value, width = _unwrapped(node), widths[0] if widths else 0
    if isinstance(value, dict):
        return {key: _plain(inner, widths[1:]) for key, inner in islice(value.items(), width) if isinstance(key, str)}
    if isinstance(value, list | tuple):
        return [_plain(inner, widths[1:]) for inner in value[:width]]
    if isinstance(value, int | float):
        return value if abs(value) < 2**63 else None
    return value[:200] if isinstance(value, str) else None


def _tokenizer(place: Place, settings: Settings, name: str, notes: list[str]) -> TokenizerFiles | None:
    stated = Settings({**settings.values, **settings.section("tokenizer")}, settings.origin)

    def member(*keys: str) -> str | None:
        """Finds the file that a setting names. Packing a .nemo puts a hash before each file's name.

        Only a name that the checkpoint lists is ever opened.
        """
        values = (stated.values.get(key) for key in keys)
        wanted = next((PurePosixPath(v.removeprefix("nemo:")).name for v in values if isinstance(v, str)), "")
        names = (*place.matching("*"), *place.folders) if wanted else ()
        return wanted if wanted in names else next((n for n in names if n.endswith(f"_{wanted}")), None)

    if (model := member("model", "model_path", "tokenizer_model")) and model in place.files:
        return from_sentencepiece(place, model, name)
    if (vocabulary := member("vocab_file")) and (merges := member("merge_file", "merges_file")):
        return from_merges(place, vocabulary, merges, name)
    if (folder := member("pretrained_model_name", "type") or _TOKENIZER_FOLDER) in place.folders:
        return from_folder(place.inside(folder), name)
    found, unnamed = found_in(place, name), [place.matching(pattern) for pattern in ("*vocab*.json", "*merge*.txt")]
    if not found and all(len(files) == 1 for files in unnamed):
        return from_merges(place, unnamed[0][0], unnamed[1][0], name)
    if not found:
        known = (stated.values.get(key) for key in ("pretrained_model_name", "type", "library"))
        label = next((f" ({value})" for value in known if isinstance(value, str)), "")
        notes.append(f"The checkpoint has no files of its tokenizer{label} that can be read; --tokenizer gives one.")
    return found
