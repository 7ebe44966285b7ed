"""Checkpoints that are not in the Hugging Face layout, and files that are named instead of their folder."""

from ...errors import Refused
from ..contents import read_config, tokenizer_files
from ..pickle.index import ENDINGS
from ..repository import Folder, Repository, read_document
from ..source import Source
from .archive import open_archive
from .arrays import pickled_arrays, read_index
from .gemma.keras import WEIGHTS, open_keras
from .gemma.orbax import is_orbax, open_orbax
from .gemma.pytorch import EMBEDDING_NAME, open_gemma_torch
from .nemo.checkpoint import CONFIG_FILE, is_nemo, open_nemo
from .nemo.tensors import is_megatron
from .place import Place
from .vocabularies import from_sentencepiece

_PICKLE_INDEX = "pytorch_model.bin.index.json"
_MOST_SUBFOLDERS = 16  # a folder with more is not one model's


def open_container(repository: Repository, file: str | None) -> Source | None:
    """Opens a NeMo or Gemma checkpoint, or returns None for one in the Hugging Face layout.

    `file` is the file that the user named, if they did not name the folder.
    """
    place = _place(repository)
    if file == "model.safetensors":  # which is the one that its folder stands for
        return None
    if file is None or file in ("config.json", CONFIG_FILE) or file.endswith(".index.json"):
        return _open_folder(repository, place)
    return _open_file(repository, place, file)


def _open_folder(repository: Repository, place: Place) -> Source | None:
    has_config = "config.json" in place.files
    if _PICKLE_INDEX in place.files and not place.matching("*.safetensors"):
        return _open_shards(repository, place)
    if has_config and place.matching("*.safetensors", "pytorch_model*.bin", "model.safetensors.index.json"):
        return None
    if is_nemo(place):
        return open_nemo(repository, place)
    if is_orbax(place):
        around = [_place(Folder(repository.path.parent))] if isinstance(repository, Folder) else []
        return open_orbax(repository, [place, *around])
    if archives := place.matching("*.nemo"):
        return _open_file(repository, place, place.only(archives))
    if place.matching(WEIGHTS):
        return open_keras(repository, place, None)
    if (pickles := place.matching("*.ckpt")) and (source := _open_pickle(repository, place, pickles[0])):
        place.only(pickles)
        return source
    return None if has_config else _open_subfolder(repository, place)


def _open_subfolder(repository: Repository, place: Place) -> Source | None:
    names = [name for name in place.folders if not name.startswith(".")]
    inner = {name: place.inside(name) for name in names} if len(names) <= _MOST_SUBFOLDERS else {}
    if not (found := [name for name, folder in inner.items() if is_orbax(folder) or is_nemo(folder)]):
        return None
    folder = inner[place.only(found)]
    return open_orbax(repository, [folder, place]) if is_orbax(folder) else open_nemo(repository, folder)


def _open_file(repository: Repository, place: Place, file: str) -> Source | None:
    name = file.lower()
    if name.endswith((".h5", ".weights.json")):
        return open_keras(repository, place, file)
    if name.endswith((".nemo", ".tar", ".tar.gz", ".tgz", ".nemo.gz")):
        place.refuse_impostor(file)
        archive = open_archive(repository, file, place.name(file))
        return open_nemo(repository, archive, files={file: place.size(file)})
    if (
        name.endswith(ENDINGS)
        and not _is_shard(repository, place, file)
        and (source := _open_pickle(repository, place, file))
    ):
        return source
    if not file.endswith((*ENDINGS, ".safetensors")):
        fix = "Give the model's folder, or a .nemo, .h5, .ckpt, .pt, .bin or .safetensors file."
        raise Refused(f"{place.name(file)} is not a checkpoint of any kind that weightsmith reads.", fix)
    if _is_shard(repository, place, file):
        return _open_folder(repository, place)  # one shard stands for them all
    if "config.json" not in place.files and "adapter_config.json" not in place.files:
        raise Refused(f"{place.name(file)} has no config.json beside it.", "Put the model's config.json there.")
    return Source(repository, read_config(repository), repository.headers(file))


def _open_pickle(repository: Repository, place: Place, file: str) -> Source | None:
    """Opens a pickle as a Gemma or NeMo checkpoint, or returns None if it has Hugging Face's tensor names."""
    index = read_index(place, file)
    if EMBEDDING_NAME in index.tensors:
        return open_gemma_torch(repository, place, pickled_arrays(place, file, index))
    if "config.json" not in place.files and any(map(is_megatron, index.tensors)):
        return open_nemo(repository, place, pickle=file)
    return None


def _open_shards(repository: Repository, place: Place) -> Source | None:
    if EMBEDDING_NAME not in (files := _weight_map(repository, _PICKLE_INDEX)):
        return None
    shards = (pickled_arrays(place, file) for file in sorted(set(files.values())))
    return open_gemma_torch(repository, place, {name: array for shard in shards for name, array in shard.items()})


def _is_shard(repository: Repository, place: Place, file: str) -> bool:
    return any(file in _weight_map(repository, index).values() for index in place.matching("*.index.json"))


def _weight_map(repository: Repository, index: str) -> dict[str, str]:
    files = read_document(repository, index).get("weight_map")
    return {name: str(file) for name, file in files.items()} if isinstance(files, dict) else {}


def tokenizer_in(repository: Repository, file: str | None) -> Repository:
    """The files of a tokenizer that `--tokenizer` names. A SentencePiece file alone gets those that go with it."""
    place, files = _place(repository), tokenizer_files(repository)
    if file and file in files and not file.endswith(".model"):
        return repository
    bare = file or (files[0] if len(files) == 1 and files[0].endswith(".model") else None)
    if bare is None:
        return repository
    try:
        return from_sentencepiece(place, bare, repository.name)
    except Refused as error:
        if file is None:  # a tiktoken file has the same name, and some families read that
            return repository
        raise Refused(error.problems[0].cause, "Give a SentencePiece file, or the tokenizer's folder.") from error


def _place(repository: Repository) -> Place:
    """The repository as a `Place`. A local folder goes by its path, since its name may be that of one of its files."""
    return Place(repository, str(repository.path) if isinstance(repository, Folder) else repository.name)
