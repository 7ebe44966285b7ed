"""Finding a model: on the Hub, in the cache and in folders, and the next step when it cannot be opened."""

import shutil

import pytest
from huggingface_hub import snapshot_download

from support.companions import save_draft
from support.hub import Fault
from support.models import edit_config, save_config
from support.pilot import drive
from weightsmith import HubAccess, Recipe

pytestmark = pytest.mark.usefixtures("bare_machine")
TOKEN = "hf_aSecretThatMustNotShow"


def test_the_hub_is_searched_and_a_gated_model_opens_with_a_token(searchable_hub, llama):
    hub = searchable_hub
    hub.offer("acme/tiny-open", 900, 1_400_000)
    hub.offer("acme/tiny-gated", 2_500_000, 8_030_000_000, gated=True)
    hub.offer("acme/tiny-[/b]\x1b[2J", 10, 5)
    hub.offer("acme/tiny-pictures", 10**9, 5, task="image-classification")
    hub.repositories["acme/tiny-gated"], hub.tokens["acme/tiny-gated"] = llama, TOKEN

    async def script(user):
        await user.types("tiny")
        await user.sees("> acme/tiny-gated 8.0B 2.5M gated acme/tiny-open 1.4M 900", r"acme/tiny-[/b]\x1b[2J")
        assert "pictures" not in user.text
        await user.presses("enter")
        await user.sees("is gated", "Ctrl+T")
        await user.presses("ctrl+t")
        await user.types(TOKEN)
        assert TOKEN not in user.app.export_screenshot()
        await user.presses("enter")
        await user.sees("2 layers, 4 attention heads", "to download")
        await user.enters_until("Ready to convert")
        await user.sees("Download fits", "after a download of")
        assert TOKEN not in user.app.export_screenshot()

    assert drive(None, script).state.recipe.model == "acme/tiny-gated"
    assert "model.safetensors" not in hub.downloads


def test_keys_work_while_the_hub_is_silent(searchable_hub, llama):
    searchable_hub.faults.append(Fault(is_silent=True))

    async def script(user):
        await user.pilot.press(*"ab")
        await user.waits(lambda: "GET /api/models" in searchable_hub.requests)
        await user.pilot.press("f1")
        await user.sees("On this screen")
        await user.pilot.press("escape", "ctrl+u")
        await user.answers(str(llama))
        await user.sees("Which program")

    drive(None, script)


def test_offline_the_cached_language_models_are_offered(searchable_hub, llama, own_llama):
    edit_config(own_llama, model_type="bert", architectures=["BertModel"])
    searchable_hub.repositories |= {"acme/kept": llama, "acme/kept-encoder": own_llama}
    for name in searchable_hub.repositories:
        snapshot_download(name)
    searchable_hub.requests.clear()

    async def script(user):
        await user.sees("offline mode is on", "acme/kept")
        await user.types("kep")
        await user.sees("> acme/kept", "downloaded", "offline: type a whole id", "already on this machine")
        assert "encoder" not in user.text

    drive(None, script, access=HubAccess(offline=True))
    assert not searchable_hub.requests


def test_a_hub_without_search_still_takes_a_whole_id(searchable_hub, llama):
    searchable_hub.faults.append(Fault("/api/models$", status=403))
    searchable_hub.repositories["acme/tiny"] = llama

    async def script(user):
        await user.types("olmo")
        await user.sees("> allenai/Olmo-3-7B-Instruct on the Hub")
        await user.presses("ctrl+u")
        await user.answers("acme/tin")
        await user.sees("search does not answer", "the Hub does not have it", "Next:")
        await user.presses("y", "enter")
        await user.sees("Which program")
        await user.presses("escape")
        await user.sees("> acme/tiny", "2 layers")

    drive(None, script)


def test_paths_are_completed_whatever_their_letters(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(llama, tmp_path / "my [b] modèls" / "tiny one")

    async def script(user):
        await user.presses(*"~/M", "enter", "down", "tab")
        await user.sees("> ~/my [b] modèls/tiny one/ model", "2 layers")
        await user.presses("enter")
        await user.sees("Which program")

    drive(None, script)


def test_a_recipe_whose_model_is_missing_stops_at_the_first_step_and_then_goes_to_review(llama):
    async def script(user):
        await user.sees("There is no folder /[/absent]")
        await user.answers(str(llama))
        await user.sees("Ready to convert", "INT8 weights")

    drive(Recipe(model="/[/absent]", format="int8_wo"), script)


def test_a_refusal_that_names_an_option_leads_to_it(own_llama):
    edit_config(own_llama, model_type="chatglm", architectures=None)

    async def script(user):
        await user.sees("no variant v1_7b", "Ctrl+O to change --variant")
        await user.presses("ctrl+o")
        await user.sees("> --variant v1_7b")

    drive(Recipe(model=str(own_llama), variant="v1_7b"), script)


def test_a_name_that_was_given_keeps_the_cursor_and_a_whole_short_name_comes_first(searchable_hub):
    searchable_hub.offer("acme/distilled-tiny", 900, 5)
    searchable_hub.offer("acme/tiny", 1, 5)

    async def script(user):
        await user.sees("> tiny as typed acme/distilled-tiny")
        await user.types("Tiny")
        await user.sees("> acme/tiny")

    drive("tiny", script)


def test_a_draft_is_led_to_its_base_model_and_medusa_heads_to_theirs(deep_llama, tmp_path):
    async def script(user):
        await user.sees("on the next screen, o opens the options")
        await user.presses("ctrl+u")
        await user.answers(str(save_draft(tmp_path / "draft")))
        await user.sees("Ctrl+O to change --base-model")
        await user.presses("ctrl+o", "enter")
        await user.answers(str(deep_llama))
        await user.presses("escape")
        await user.sees("EAGLE-3 draft architecture: 951k parameters, 1 layer,")
        await user.enters_until("Ready to convert")
        await user.sees("Runtime vLLM", "The memory is the draft's alone")

    drive(str(save_config(tmp_path / "heads", {"medusa_num_heads": 2})), script)
