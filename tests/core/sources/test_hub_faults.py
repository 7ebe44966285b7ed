"""Each way in which the Hub says no, or fails, has its own message or is tried again. See lemonade-sdk/lemonade#58."""

import errno
import os
import shutil
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

import weightsmith
from support.checkpoints import convert, recipe_for, weight_bytes
from support.hub import COMMIT, Fault
from weightsmith import Failed, HubAccess, Refused, load_recipe
from weightsmith.sources.hub import access

NAME = "owner/tiny"
WEIGHTS = r"GET .*model\.safetensors"
TOKEN = "hf_" + "madeUp" * 6


@pytest.fixture
def pauses(monkeypatch):
    """What would have been slept, by us or by the Hub's client."""
    seconds = []
    for module in (access, _http, file_download):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": seconds.append}))
    return seconds


@pytest.fixture
def served(hub, own_llama, tmp_path, monkeypatch, pauses):
    hub.repositories[NAME] = own_llama
    with hub.for_this_process(monkeypatch, tmp_path / "cache"):
        yield hub


def fetch_and_convert(output, **settings):
    return weightsmith.convert(recipe_for(NAME, format="full_prec"), output, access=HubAccess(**settings))


def refusal(name=NAME, revision=None, **settings):
    with pytest.raises(Refused) as raised:
        weightsmith.inspect(name, revision=revision, access=HubAccess(**settings))
    return str(raised.value)


@pytest.mark.parametrize("where", ["/api/", "config.json", WEIGHTS])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"status": 401, "headers": {"X_Error_Message": "Invalid credentials in Authorization header"}}, "expired"),
        ({"status": 401, "headers": {"X_Error_Code": "GatedRepo"}}, "gated, and you are not logged in"),
        ({"status": 403, "headers": {"X_Error_Code": "GatedRepo"}}, "your account has not been given access"),
        ({"status": 403, "headers": {"X_Error_Message": "Access to this resource is disabled."}}, "has disabled"),
        ({"status": 403}, "status 403. Use a token with read access"),
        ({"status": 404, "headers": {"X_Error_Code": "RepoNotFound"}}, "the Hub does not have it"),
        ({"status": 429, "headers": {"RateLimit": '"api";r=0;t=240'}}, "limiting your requests.* in 240 seconds"),
        ({"status": 503}, "answered 503"),
        ({"cut": 0}, "was cut|Could not reach"),
        ({"status": 200, "body": b"<html>Welcome to the hotel's wifi</html>"}, "login page|web page|Hugging Face Hub"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_lasting_fault_is_named_wherever_it_strikes(fault, message, where, served):
    served.faults.append(Fault(where, **fault))
    with pytest.raises(Refused, match=message):
        weightsmith.inspect(NAME)


def test_a_missing_model_or_revision_is_not_asked_for_twice(served, pauses):
    assert "does not have it" in refusal("owner/other")
    assert "no revision 'v9'" in refusal(revision="v9")
    assert (len(served.requests), pauses) == (2, [])


@pytest.mark.parametrize(
    "where", ["GET /api/models/[^/]+/[^/]+$", "/tree/", "GET .*config.json", f"{WEIGHTS} ", f"{WEIGHTS}$"]
)
@pytest.mark.parametrize("fault", [{"status": 429}, {"status": 502}, {"cut": 0}, {"cut": 0.5}], ids=str)
def test_a_passing_fault_is_outlasted(fault, where, served, tmp_path):
    served.faults.append(passing := Fault(where, times=2, **fault))
    repository = weightsmith.plan(recipe_for(NAME)).model.repository
    assert repository.fetch("model.safetensors").read_bytes() == weight_bytes(tmp_path / "source")["model.safetensors"]
    assert passing.times == 0


def test_the_hubs_own_pause_is_kept_unless_it_is_long(served, pauses):
    served.faults.append(Fault(times=1, status=429, headers={"Retry_After": 7}))
    assert (weightsmith.inspect(NAME).revision, pauses) == (COMMIT, [7])
    served.faults.append(Fault(status=429, headers={"Retry_After": 300}))
    assert "in 300 seconds" in refusal("owner/other")
    assert pauses == [7]


def test_a_silent_hub_is_not_waited_for(served, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    served.faults.append(Fault(is_silent=True))
    assert "Could not reach the Hub for owner/tiny (timed out)" in refusal()


def test_a_cut_download_goes_on_from_where_it_stopped(served, llama, out, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**16)
    served.faults.append(Fault(f"{WEIGHTS}$", times=1, cut=0.5))
    fetch_and_convert(out)
    convert(llama, "local", format="full_prec")
    assert weight_bytes(out) == weight_bytes("local")
    resumed_at = int([line for line in served.requests if line.endswith("-")][-1].split("=")[1][:-1])
    assert resumed_at > 0.4 * (llama / "model.safetensors").stat().st_size


def test_a_lost_download_fails_the_job_and_the_same_call_finishes_it(served, out):
    served.faults.append(Fault(f"{WEIGHTS}$", status=500))
    with pytest.raises(Failed, match=r"answered 500.*run the same command again"):
        fetch_and_convert(out)
    assert not out.exists()
    served.faults.clear()
    assert fetch_and_convert(out).revision == COMMIT


def test_a_full_cache_is_not_blamed_on_the_network(served, monkeypatch):
    def no_room(*arguments, **settings):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(file_download, "http_get", no_room)
    assert "No space left on device. Free some space there, or move the cache" in refusal()


def test_offline_uses_a_warm_cache_and_explains_a_cold_one(served, tmp_path):
    cache = {"cache_dir": str(tmp_path / "my [own] caché")}
    assert "not in the cache" in refusal(offline=True, **cache)
    weightsmith.inspect(NAME, access=HubAccess(**cache))
    with pytest.raises(Refused, match="go online for one run"):
        fetch_and_convert("first", offline=True, **cache)
    fetch_and_convert("first", **cache)

    served.requests.clear()
    assert "cached copy" in " ".join(fetch_and_convert("offline", offline=True, **cache).notes)
    assert not served.requests
    served.status = 503
    assert "cached copy" in " ".join(fetch_and_convert("hub is down", **cache).notes)
    assert weight_bytes("first") == weight_bytes("offline") == weight_bytes("hub is down")
    assert load_recipe("offline").revision == COMMIT


def test_a_token_is_taken_as_pasted_and_never_repeated(served):
    served.tokens[NAME] = TOKEN
    assert weightsmith.inspect(NAME, access=HubAccess(token=f" {TOKEN}\r\n")).has_weights
    for odd in ("secret\nsecret", "secret-é"):
        assert refusal(token=odd) == "The Hub token holds characters that no token has. Copy it again."
    assert "madeUp" not in refusal(TOKEN) + refusal(revision=TOKEN) + repr(HubAccess(token=TOKEN))


def test_a_file_that_was_uploaded_cut_off_is_refused_before_any_download(served, own_llama):
    os.truncate(own_llama / "model.safetensors", (own_llama / "model.safetensors").stat().st_size - 1)
    assert "model.safetensors of owner/tiny is not a whole safetensors file" in refusal()
    assert served.downloads == ["config.json"]


def test_an_oversized_config_is_not_downloaded(served, own_llama):
    os.truncate(own_llama / "config.json", 2**25)
    assert "config.json of owner/tiny is larger than 16.0 MiB" in refusal()
    assert not served.downloads


def test_a_listed_name_cannot_reach_outside_the_output(served, tmp_path):
    served.extra_entries.append(
        {"type": "file", "path": (name := "../escaped.model"), "rfilename": name, "size": 1, "oid": "0" * 40}
    )
    shutil.copy(tmp_path / "source/config.json", tmp_path / "escaped.model")
    assert not [name for name in fetch_and_convert("deep/out").files if "escaped" in name]
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["out"]


def test_a_mirror_that_ignores_ranges_still_gives_a_plan(served):
    served.serves_ranges = False
    assert weightsmith.inspect(NAME).has_weights
