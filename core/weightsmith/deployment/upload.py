"""Uploads an output to the Hub. Only the files that its report lists are sent."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from logging import CRITICAL
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ..errors import Failed, Refused, WeightsmithError, first_line
from ..events import Listener, Progress, ignore
from ..files import absolute
from ..recipe import Recipe
from ..recipe_file import RECIPE_FILE
from ..report import BROKEN_KL, REPORT_FILE, Report
from ..sources.hub.access import DEFAULT_ACCESS, HubAccess
from ..wording import listed
from .records import read_output

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_OF_A_NEW_REPOSITORY = {".gitattributes", "README.md"}
_OF_WEIGHTS = (".safetensors", ".safetensors.index.json", "hf_quant_config.json")
_RESUME = "Run the same command again: what has arrived is not sent twice."


@dataclass(frozen=True)
class Upload:
    """What would be sent where."""

    folder: Path
    repository: str
    public: bool
    files: dict[str, int]  # sizes in bytes
    left_out: list[str]  # the folder's other entries

    def as_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("repository", "public", "files", "left_out")}


def plan_upload(folder: str | Path, repository: str, *, public: bool = False) -> Upload:
    """Lists what `push` would send, or refuses. It does not contact the Hub."""
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(repository)
    except HFValidationError:
        raise Refused(f"'{repository}' cannot be the name of a repository.", "Give one such as owner/name.") from None
    path = absolute(folder)
    recipe, report = read_output(path)
    _require_publishable(path, recipe, report)
    names = [name for name in (*report.files, RECIPE_FILE, REPORT_FILE) if (path / name).is_file()]
    if foreign := [name for name in names if not _is_plainly_inside(path, name)]:
        cause = f"{path} would send {listed(foreign, 'and', most=3)}, which is hidden or lies outside it."
        raise Refused(cause, "Put the files themselves in place of any links, or convert the model again.")
    sent = {name.partition("/")[0] for name in names}
    left_out = sorted(entry.name for entry in path.iterdir() if entry.name not in sent)
    return Upload(path, repository, public, {name: (path / name).stat().st_size for name in sorted(names)}, left_out)


def _require_publishable(folder: Path, recipe: Recipe, report: Report) -> None:
    if not report.digests:
        cause = f"An earlier weightsmith wrote {folder}, and put local paths and all of the source's files into it."
        raise Refused(cause, "Make it again with 'weightsmith run' on that folder, and push the new one.")
    limit = BROKEN_KL if recipe.max_kl is None else min(recipe.max_kl, BROKEN_KL)
    if report.quality and not report.quality.kl <= limit:
        cause = f"{folder} failed its verification: its KL is {report.quality.kl:.3g}, and the limit is {limit:g}."
        raise Refused(cause, "Convert the model again, to a format that loses less.")


def _is_plainly_inside(folder: Path, name: str) -> bool:
    is_hidden = any(part.startswith((".", "/")) for part in PurePosixPath(name).parts)
    return not is_hidden and (folder / name).resolve() == folder / name


def push(
    folder: str | Path,
    repository: str,
    *,
    public: bool = False,
    access: HubAccess = DEFAULT_ACCESS,
    on_event: Listener = ignore,
) -> str:
    """Uploads an output in one commit, and returns the repository's address. The same call again resumes."""
    from huggingface_hub import HfApi, get_token

    upload = plan_upload(folder, repository, public=public)
    if access.is_offline:
        raise Refused("Offline mode is on, so nothing can be uploaded.", "Unset HF_HUB_OFFLINE.")
    if not (token := access.token or get_token()):
        raise Refused("Uploading needs a Hub token that may write.", "Log in with 'hf auth login', or set HF_TOKEN.")
    if not (token.isascii() and token.isprintable()):
        raise Refused("The Hub token holds characters that no token has.", "Copy it again.")
    hub = HfApi(token=token)
    with _quiet():
        with _explained(repository, token, Refused):
            address = hub.create_repo(repository, private=not public, exist_ok=True)
            found = hub.model_info(address.repo_id)
        present = {file.rfilename for file in found.siblings or ()}
        if found.private is False and not public:
            fix = "Add --public to upload to it anyway, or choose another name."
            raise Refused(f"{address.repo_id} exists and is public.", fix)
        if REPORT_FILE not in present and (others := sorted(present - _OF_A_NEW_REPOSITORY)):
            cause = f"{address.repo_id} holds {listed(others, 'and', most=3)}, which weightsmith did not upload."
            raise Refused(cause, "Choose a new or empty repository.")
        # An earlier output's weights would be loaded along with the new ones.
        stale = sorted(name for name in present - upload.files.keys() if name.endswith(_OF_WEIGHTS))
        _send(hub, address.repo_id, upload, stale, token, on_event)
        if public and found.private:
            with _explained(repository, token, Failed):
                hub.update_repo_settings(address.repo_id, private=False)
    return str(address)


def _send(hub: "HfApi", name: str, upload: Upload, stale: list[str], token: str, listen: Listener) -> None:
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete

    done, total, additions = 0, sum(upload.files.values()), []
    for file, size in sorted(upload.files.items(), key=lambda item: -item[1]):
        listen(Progress("upload", done, total, file))
        with _explained(name, token, Failed):
            additions.append(CommitOperationAdd(file, upload.folder / file))
            hub.preupload_lfs_files(name, additions[-1:], free_memory=False)
        done += size
    with _explained(name, token, Failed):
        changes: list[CommitOperationAdd | CommitOperationDelete] = [*additions, *map(CommitOperationDelete, stale)]
        hub.create_commit(name, changes, commit_message="Upload a checkpoint made with weightsmith")
    listen(Progress("upload", total, total))


@contextmanager
def _explained(name: str, token: str, kind: type[WeightsmithError]) -> Iterator[None]:
    """Raises `kind` for whatever goes wrong. The error that caused it is dropped, since it may quote the token."""
    from huggingface_hub.errors import HfHubHTTPError

    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            cause = f"The Hub does not let your token write to {name} (status {status})."
            raise kind(cause, "Use a token with write access, and check the owner's name.") from None
        said = f": {error.server_message}" if error.server_message else ""
        raise kind(f"The Hub answered {status} for {name}{said.replace(token, '***')}.", _RESUME) from None
    except Exception as error:  # the uploaders raise errors of many kinds
        raise kind(f"The upload to {name} stopped: {first_line(error).replace(token, '***')}.", _RESUME) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the Hub's client, since the core never prints."""
    from huggingface_hub import logging
    from huggingface_hub.utils.tqdm import disable_progress_bars

    verbosity = logging.get_verbosity()
    logging.set_verbosity(CRITICAL)
    try:
        with disable_progress_bars(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
