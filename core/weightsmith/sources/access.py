"""How to reach the Hub, and what each of its refusals means."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..errors import Refused, WeightsmithError, first_line


@dataclass(frozen=True)
class HubAccess:
    """Kept out of recipes. What is left unset follows huggingface_hub's own login and environment variables."""

    token: str | None = field(default=None, repr=False)
    cache_dir: str | None = None
    offline: bool = False
    trust_remote_code: bool = False  # for a tokenizer; a model's own code is never run

    @property
    def is_offline(self) -> bool:
        from huggingface_hub import is_offline_mode

        return self.offline or is_offline_mode()


DEFAULT_ACCESS = HubAccess()


class Unreachable(Refused):
    """No answer came from the Hub."""


@contextmanager
def explained(name: str, revision: str | None) -> Iterator[None]:
    """Turn what the Hub's client raises about the repository `name` into our own errors."""
    from httpx2 import HTTPError
    from huggingface_hub import errors

    log_in = "log in with 'hf auth login' or set HF_TOKEN"
    try:
        yield
    except WeightsmithError:
        raise
    except errors.HFValidationError as error:
        raise Refused(f"'{name}' is neither on this machine nor a Hub id.", "Give a path, or owner/name.") from error
    except errors.GatedRepoError as error:
        fix = f"Accept its terms on its Hub page, then {log_in}."
        raise Refused(f"{name} is gated, and you have not been given access.", fix) from error
    except errors.RevisionNotFoundError as error:
        raise Refused(f"{name} has no revision '{revision}'.", "Give a branch, tag or commit that it has.") from error
    except errors.RepositoryNotFoundError as error:
        fix = f"Check the spelling; if it is private, {log_in}."
        raise Refused(f"{name} is not on this machine, and the Hub does not have it.", fix) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429 or status >= 500:
            raise Unreachable(f"The Hub answered {status} for {name}.", "Try again in a few minutes.") from error
        fix = f"Check the spelling, and {log_in} for an account that may read it."
        raise Refused(f"The Hub refused {name} with status {status}.", fix) from error
    except errors.SafetensorsParsingError as error:
        raise Refused(f"{name} has a damaged weight file ({first_line(error)}).", "Try another revision.") from error
    except (HTTPError, errors.RevisionResolutionError, errors.LocalEntryNotFoundError, ConnectionError) as error:
        fix = "Check the connection and any proxy settings, or use a local copy."
        raise Unreachable(f"Could not reach the Hub for {name} ({first_line(error)}).", fix) from error
