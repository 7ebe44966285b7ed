"""The steps, with keys alone."""

import json
import re
import shlex

import pytest

from support.checkpoints import read_json
from support.models import edit_config
from support.pilot import LARGE, drive
from support.published import llama_shaped
from support.simulated import GIB, install_gpus
from weightsmith import Calibration, HubAccess, Recipe, Refused, convert, load_recipe, plan
from weightsmith.planning.runtimes import support
from weightsmith_app.cli.commands import cli
from weightsmith_app.wizard.screens import options
from weightsmith_app.wizard.state import WizardState

pytestmark = pytest.mark.usefixtures("bare_machine")


def test_enter_alone_leads_to_a_verified_fp8_checkpoint(llama, tmp_path):
    async def script(user):
        await user.sees("2 layers, 4 attention heads")
        await user.enters_until("Ready to convert")
        await user.pilot.press("enter")
        await user.sees("Safe to close")
        await user.sees("The converted model is ready", seconds=600)
        report = read_json(tmp_path / f"{llama.name}-fp8" / "weightsmith-report.json")
        assert (report["format"], report["runtime"]) == ("fp8", "vllm")
        await user.sees(f"KL {report['quality']['kl']:.4f}")

    assert drive(str(llama), script).job.state == "done"


def test_eight_gpus_get_a_layout_and_a_format_that_fit_and_the_recipe_is_saved(tmp_path, monkeypatch):
    install_gpus(monkeypatch)[0] = 70 * GIB

    async def script(user):
        await user.enters_until("Which kind of GPU")
        assert "> H100 79.6 GiB Hopper (sm90) 8 in this machine" in user.text
        await user.enters_until("Over how many GPUs")
        assert re.search(r">\* 8 TP 8 x PP 1 ■+·* [\d.]+ GiB fits with 8-bit weights", user.text)
        assert "x 3 TP 3 x PP 1 128 attention heads do not divide among 3 GPUs" in user.text
        await user.points_at("TP 4 x PP 2")
        await user.sees("GPU 0-3", "layers 1-63", "GPU 4-7", "layers 64-126")
        await user.presses("enter")
        await user.sees("none too big", "Recommended: FP8", seconds=1)
        await user.enters_until("Ready to convert")
        assert "Convert on GPU 1 H100" in user.text
        assert "> Save the recipe only" in user.text  # since a config alone cannot be converted
        await user.presses("enter", "enter")
        await user.sees("Saved")

    saved = load_recipe(drive(str(llama_shaped(tmp_path, "405B")), script, LARGE).saved)
    assert (saved.gpu, saved.tp, saved.pp, saved.format) == ("H100", 4, 2, "fp8")


def test_the_recommendation_follows_the_gpu_and_the_load_but_never_replaces_an_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "find_spec", lambda name: name == "vllm")

    async def script(user):
        await user.enters_until("Which program")
        assert ">* vLLM most servers installed here" in user.text
        await user.presses("enter")
        await user.chooses("A100 80GB")
        await user.chooses("A busy service")
        await user.presses("enter")
        await user.sees(">* 4 TP 4 x PP 1", "With the weights in INT8 SmoothQuant")
        await user.presses("enter")
        await user.sees("vLLM has no fast FP8 on A100 80GB")
        await user.presses("enter", "escape", "escape", "escape", "escape")
        assert "> A busy service" in user.text
        await user.presses("escape")
        await user.chooses("B200")
        await user.enters_until("How should the weights")
        await user.sees(">x INT8 SmoothQuant unavailable", "vLLM has no kernel")
        await user.presses("enter")
        assert "How should the weights" in user.text
        assert (user.recipe.format, user.recipe.tp, user.recipe.concurrency) == ("int8_sq", 4, 32)

    drive(str(llama_shaped(tmp_path, "70B")), script)


@pytest.mark.parametrize(("installed", "row"), [(None, ">* vLLM"), ("sglang", ">* SGLang")])
def test_an_installed_runtime_is_preselected_or_else_vllm(installed, row, llama, monkeypatch):
    monkeypatch.setattr(support, "find_spec", lambda name: name == installed)

    async def script(user):
        await user.enters_until("Which program")
        assert row in user.text

    drive(str(llama), script)


def test_a_row_that_is_chosen_twice_skips_no_step(llama):
    async def script(user):
        await user.enters_until("Which program")
        for _ in range(2):
            user.app.screen.list.action_select()
        await user.settles()
        assert "Which kind of GPU" in user.text

    drive(str(llama), script)


def test_an_unknown_gpu_warns_and_typed_numbers_are_checked(llama):
    async def script(user):
        await user.enters_until("Which kind of GPU")
        assert "Quit" not in user.text  # the terminal is too small, so it has to scroll
        await user.presses("end", "right", "right")
        await user.sees("Quit")
        await user.presses("left", "left")
        await user.sees("> Another GPU")
        await user.pilot.resize_terminal(80, 24)
        await user.presses("enter")
        await user.answers("[b]Z9000")
        await user.sees("The GPU '[b]Z9000' is unknown")
        await user.presses("enter")
        await user.chooses("Other numbers")
        await user.answers("0")
        await user.sees("concurrency cannot be '0'")
        await user.presses("backspace")
        await user.answers("3")
        await user.answers("1,000")
        await user.sees("> Your numbers 3 1,000", "more than the model's 64 positions")

    drive(str(llama), script, (50, 17))


def test_an_unavailable_runtime_says_why_and_another_offers_the_native_form(gpt2, own_llama):
    async def lacking(user):
        await user.enters_until("Which program")
        assert ">* vLLM" in user.text
        await user.presses("down", "down", "enter")
        await user.sees("TensorRT-LLM has no GPT-2 architecture", "Which program")

    async def native(user):
        await user.enters_until("Which program")
        assert ">* vLLM most servers written as Llama" in user.text
        await user.presses("enter")
        assert user.recipe.native

    drive(str(gpt2), lacking)
    drive(str(edit_config(own_llama, model_type="xverse", architectures=None)), native)


def test_ones_own_text_is_completed_checked_and_previewed(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my [é] chats.jsonl").write_text((json.dumps({"text": "[/red] Dear \x1b[2J diary"}) + "\n") * 99)

    async def script(user):
        await user.chooses("Calibration")
        await user.chooses("Your own text")
        await user.answers("absent.txt")
        await user.sees("There is no file or folder")
        await user.presses("ctrl+u", *"~/m", "tab", "enter")
        await user.sees(r"[/red] Dear \x1b[2J diary")
        await user.chooses("Quick")
        await user.sees("Calibration ./my [é] chats.jsonl, 8 x 64 tokens")
        assert user.recipe.calibration.sha256 is None

    drive(Recipe(model=str(llama), calibration={"sha256": "of other text"}), _at_review(script))


def _at_review(script):
    async def arrives(user):
        await user.sees("Ready to convert", "Save the recipe only")
        await script(user)

    return arrives


def test_a_recipe_is_edited_from_its_review_and_shown_with_its_command(llama, tmp_path):
    out = tmp_path / "it's [taken]"
    convert(Recipe(model=str(llama), format="full_prec", verify=False), out)

    async def script(user):
        await user.sees("already exists", "the Output row")
        await user.presses("enter")
        assert user.app.job is None
        await user.chooses("Output")
        await user.answers("x" * 300)
        await user.sees("too long")
        await user.presses("escape", "enter", "enter")
        await user.chooses("Replace it")
        await user.sees("replacing what is there")
        await user.chooses("Format")
        await user.chooses("FP8, dynamic")
        assert "Calibration the built-in" not in user.text
        await user.presses("o", "enter")
        await user.chooses("fp8")
        await user.chooses("--no-verify")
        await user.presses("escape", "r")
        await user.sees("kv_cache: fp8", "verify: false")
        words = shlex.split(user.app.screen_stack[-2].detail.plain.splitlines()[-1])
        assert words[3:] == [
            "-o",
            f"./{out.name}",
            "--format",
            "fp8_dynamic",
            "--kv-cache",
            "fp8",
            "--no-verify",
            "--overwrite",
        ]

    drive(Recipe(model=str(llama), output=str(out)), _at_review(script), LARGE)
    assert (out / "model.safetensors").exists()


def test_a_machine_that_is_too_small_asks_before_it_starts(llama, monkeypatch):
    install_gpus(monkeypatch, count=2, mebibytes=512)

    async def script(user):
        await user.sees("GPU too big")
        await user.presses("enter")
        await user.sees("This machine looks too small")
        await user.presses("enter")
        await user.chooses("Convert on")
        await user.chooses("The CPU")
        assert (user.app.job, user.recipe.device) == (None, "cpu")

    drive(Recipe(model=str(llama)), _at_review(script))


def test_one_of_our_outputs_keeps_its_format_and_is_split_anew(llama, out, capsys):
    convert(Recipe(model=str(llama), format="int8_wo", runtime="vllm", verify=False), out)

    async def script(user):
        await user.sees("already in INT8 weights")
        await user.enters_until("Which program")
        assert ">* vLLM" in user.text
        await user.enters_until("Over how many GPUs")
        await user.chooses("TP 2 x PP 1")
        await user.sees(">* A INT8 weights", "x FP8 unavailable")
        await user.presses("enter")
        await user.sees("> Convert", "codes and scales are kept")

    drive(str(out), script)
    cli.main(["plan", str(out), "--tp", "2", "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["serving"]["chosen"]["problems"] == []


def test_keys_that_come_before_the_rows_are_kept(llama):
    async def script(user):
        await user.enters_until("Which program")
        rows = user.app.screen.list
        rows.fill([])
        await user.pilot.press("down", "enter")
        user.app.screen.reload()
        await user.sees("Which kind of GPU")
        assert user.recipe.runtime == "sglang"

    drive(str(llama), script)


def test_every_key_of_a_recipe_is_reachable():
    asked_by_steps = {"model", "runtime", "gpu", "context_length", "concurrency", "tp", "pp", "format", "output"}
    written_by_a_run = {"version", "made_with", "calibration", "sha256", "layer_formats", "smaller_batches"}
    written_by_a_run.add("checksums")
    keys = {setting.key for setting in options.settings_of(WizardState(None, HubAccess()))}
    assert {*Recipe.model_fields, *Calibration.model_fields} - keys <= asked_by_steps | written_by_a_run


@pytest.mark.parametrize(("before", "after"), [("/models/x-fp8", "/models/x-nvfp4"), ("/models/mine", "/models/mine")])
def test_a_folder_is_not_left_with_the_name_of_another_format(before, after):
    state = WizardState(Recipe(model="a/x", output=before), HubAccess(), overwrite=True)
    state.choose_format("nvfp4")
    assert (state.recipe.output, state.overwrite) == (after, before == after)


def test_an_option_can_be_set_and_cleared_again():
    state = WizardState(None, HubAccess())
    start, settings = state.recipe, {setting.flag: setting for setting in options.settings_of(state)}
    typed = {"--exclude": "down_proj, layers.0", "--max-memory": "2GiB", "--seed": "7", "--cache-dir": "/models"}
    for flag, text in typed.items():
        settings[flag].set(text)
    assert (state.recipe.exclude, state.recipe.max_memory) == (("down_proj", "layers.0"), 2 * GIB)
    assert (state.recipe.calibration.seed, state.access.cache_dir) == (7, "/models")
    for flag in typed:
        settings[flag].set("")
    assert (state.recipe, state.access) == (start, HubAccess())


def test_another_model_gets_neither_the_scales_nor_the_leave_to_overwrite():
    state = WizardState(Recipe(model="a/x", scales="x.npz", output="x"), HubAccess(), overwrite=True)
    state.name_model("a/x")
    assert (state.recipe.scales, state.overwrite) == ("x.npz", True)
    state.name_model("a/y")
    assert (state.recipe.scales, state.overwrite) == (None, False)


def test_started_inside_the_model_the_output_goes_beside_it(own_llama, monkeypatch):
    monkeypatch.chdir(own_llama)
    drive(Recipe(model="."), lambda user: user.sees("The job outlives this terminal"), LARGE)


def test_a_stored_kv_cache_is_not_kept_against_the_users_word(llama, out, tmp_path, capsys):
    convert(Recipe(model=str(llama), kv_cache="fp8", calibration={"samples": 1}, verify=False), out)
    again = ["convert", str(out), "--kv-cache", "none", "-o", str(tmp_path / "again")]
    assert cli.main(again, standalone_mode=False) == 2
    assert "no other --kv-cache" in " ".join(capsys.readouterr().err.split())
    state = WizardState(str(out), HubAccess())
    state.change(kv_cache=None)  # as the options' "default" does
    assert plan(state.recipe).recipe.kv_cache == "fp8"


def test_a_plan_that_is_refused_at_once_has_the_same_keys(capsys):
    with pytest.raises(Refused):
        cli.main(["plan", "./absent", "--json"], standalone_mode=False)
    printed = json.loads(capsys.readouterr().out)
    assert (printed["ok"], printed["serving"], printed["converting"]) == (False, None, None)


@pytest.mark.parametrize(("gpu", "doubts"), [("sm107", True), ("sm90", False)])
def test_the_advice_says_where_no_kernel_is_known(gpu, doubts, llama, capsys):
    cli.main(["plan", str(llama), "--runtime", "vllm", "--gpu", gpu, "--json"], standalone_mode=False)
    reason = json.loads(capsys.readouterr().out)["serving"]["recommended_format"]["reason"]
    assert ("no fast kernel" in reason) == doubts
    assert "Name the GPU" not in reason
