"""How to reach the Hub, and what each of its refusals means."""

import errno
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from json import JSONDecodeError
from typing import TYPE_CHECKING, TypeVar

from ...errors import Refused, WeightsmithError, first_line
from ...files import absolute

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

PAUSES = (1, 2, 4)  # seconds before each further try
_LONGEST_PAUSE = 30
_LOG_IN = "log in with 'hf auth login' or set HF_TOKEN"
_CHECK_CONNECTION = "Check the connection and any proxy settings, or use a local copy."
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class HubAccess:
    """The settings for reaching the Hub, which are kept out of recipes.

    What is left unset follows huggingface_hub's own login and environment variables.
    """

    token: str | None = field(default=None, repr=False)
    cache_dir: str | None = None
    offline: bool = False
    trust_remote_code: bool = False  # for a tokenizer; a model's own code is never run

    def __post_init__(self) -> None:
        # A pasted token often ends in a newline, for which the HTTP library would quote it in an error.
        object.__setattr__(self, "token", (self.token or "").strip() or None)
        object.__setattr__(self, "cache_dir", self.cache_dir and str(absolute(self.cache_dir)))

    @property
    def is_offline(self) -> bool:
        from huggingface_hub import is_offline_mode

        return self.offline or is_offline_mode()


DEFAULT_ACCESS = HubAccess()


class Unreachable(Refused):
    """No usable answer came from the Hub."""


class _Passing(Unreachable):
    """A temporary failure, after which another try may work."""

    pause = 0  # the seconds that the Hub asked for


def retried(name: str, revision: str | None, request: Callable[[], _Result]) -> _Result:
    """Makes a request about the repository `name`, and retries it while the Hub is busy or the connection drops."""
    for pause in PAUSES:
        try:
            with explained(name, revision):
                return request()
        except _Passing as error:
            if error.pause > _LONGEST_PAUSE:
                raise
            time.sleep(max(pause, error.pause))
    with explained(name, revision):
        return request()


@contextmanager
def explained(name: str, revision: str | None) -> Iterator[None]:
    """Turns what the Hub's client raises about the repository `name` into weightsmith's errors."""
    import httpx2
    from huggingface_hub import errors

    try:
        yield
    except WeightsmithError:
        raise
    except errors.HFValidationError as error:
        raise Refused(f"'{name}' is neither on this machine nor a Hub id.", "Give a path, or owner/name.") from error
    except errors.HfHubHTTPError as error:
        raise _answered(name, revision, error) from error
    except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError) as error:
        if not isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _not_reached(name, error.__cause__ or error) from error
        found = _answered(name, revision, error.__cause__)  # the client has tried again already
        raise (Unreachable if isinstance(found, Unreachable) else Refused).because(found.problems) from error
    except (httpx2.LocalProtocolError, UnicodeEncodeError):  # these quote the token
        raise Refused("The Hub token holds characters that no token has.", "Copy it again.") from None
    except (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError) as error:
        raise _Passing(f"The connection to the Hub was cut while reading {name}.", _CHECK_CONNECTION) from error
    except (httpx2.HTTPError, httpx2.InvalidURL, ConnectionError, errors.XetDownloadError) as error:
        raise _not_reached(name, error) from error


@contextmanager
def explained_download(name: str, file: str) -> Iterator[None]:
    """Turns a download's disk and network failures into weightsmith's errors. The Hub's answers are not among them."""
    try:
        yield
    except JSONDecodeError as error:
        cause = f"What answered for {name} is not the Hub, but perhaps a login page."
        raise Unreachable(cause, "Check the connection, any proxy settings, and HF_ENDPOINT.") from error
    except (OSError, RuntimeError) as error:  # Xet's downloader raises the latter
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR):
            cause = f"Cannot put {file} of {name} into the cache: {getattr(error, 'strerror', '')}."
            raise Refused(cause, "Free some space there, or move the cache with --cache-dir.") from error
        raise Unreachable(f"Could not get {file} of {name} ({first_line(error)}).", _CHECK_CONNECTION) from error


def _not_reached(name: str, error: BaseException) -> Unreachable:
    return Unreachable(f"Could not reach the Hub for {name} ({first_line(error)}).", _CHECK_CONNECTION)


def _answered(name: str, revision: str | None, error: "HfHubHTTPError") -> Refused:
    from huggingface_hub import errors

    status = error.response.status_code
    is_anonymous = status == HTTPStatus.UNAUTHORIZED
    if isinstance(error, errors.GatedRepoError):
        if is_anonymous:
            return Refused(
                f"{name} is gated, and you are not logged in.", f"Accept its terms on the Hub, then {_LOG_IN}."
            )
        fix = "Accept its terms on its Hub page with that account, and wait for its owner's approval."
        return Refused(f"{name} is gated, and your account has not been given access.", fix)
    if isinstance(error, errors.DisabledRepoError):
        return Refused(f"The Hub has disabled {name}.", "Choose another model, or give a local copy.")
    if isinstance(error, errors.RevisionNotFoundError):
        return Refused(f"{name} has no revision '{revision}'.", "Give a branch, tag or commit that it has.")
    if isinstance(error, errors.RepositoryNotFoundError):
        fix = f"Check the spelling; if it is private, {_LOG_IN}."
        return Refused(f"{name} is not on this machine, and the Hub does not have it.", fix)
    if is_anonymous:
        return Refused(f"The Hub does not accept your token for {name}.", f"It may have expired: {_LOG_IN} anew.")
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.REQUEST_TIMEOUT) or status >= 500:
        return _busy(name, error)
    if status == HTTPStatus.FORBIDDEN:
        fix = (
            "Use a token with read access. For a fine-grained token, turn on access to gated repositories at "
            "huggingface.co/settings/tokens."
        )
        return Refused(f"The Hub refused {name} with status 403.", fix)
    return Refused(f"The Hub refused {name} with status {status}.", "Check the name, and HF_ENDPOINT if it is set.")


def _busy(name: str, error: "HfHubHTTPError") -> _Passing:
    status, headers = error.response.status_code, error.response.headers
    if status != HTTPStatus.TOO_MANY_REQUESTS:
        return _Passing(f"The Hub answered {status} for {name}, which is a fault on its side.", "Try again later.")
    asked = re.fullmatch(r"(\d{1,6})", headers.get("Retry-After", ""))
    asked = asked or re.search(r";\s*t=(\d{1,6})", headers.get("RateLimit", ""))
    when = f"in {asked[1]} seconds" if asked else "in a few minutes"
    refusal = _Passing(f"The Hub is limiting your requests for {name}.", f"Try again {when}; a login raises the limit.")
    refusal.pause = int(asked[1]) if asked else 0
    return refusal
