"""Choosing how the numbers are stored: the KV cache, the format with its plot, the method, and the refinements."""

import re

import pytest

from support.pilot import drive
from support.published import llama_shaped
from weightsmith import Recipe, plan
from weightsmith.formats.catalogue import FORMATS
from weightsmith.planning.advice import Adviser, tradeoffs
from weightsmith.planning.estimates.workload import estimate_workload
from weightsmith.wording import size
from weightsmith_app.drawing import roughly
from weightsmith_app.scoreboard import Point, loss_plot

pytestmark = pytest.mark.usefixtures("bare_machine")


def test_the_kv_cache_is_a_step_that_shows_its_size_in_each_format(tmp_path):
    async def script(user):
        await user.enters_until("How should the KV cache")
        # 4 requests x 8,192 tokens x 32 layers x 8 heads x 128 x (keys and values) x 2 bytes
        await user.sees("> 16 bits 4.0 GiB", "8 bits (FP8) 2.0 GiB", "x 8 bits (INT8) vLLM does not load")
        await user.chooses("FP8")
        await user.sees("2.0 GiB for KV cache")
        await user.enters_until("Ready to convert")
        await user.sees("KV cache 8 bits (FP8)")

    assert drive(str(llama_shaped(tmp_path, "8B")), script).state.recipe.kv_cache == "fp8"


def test_every_format_is_offered_and_those_that_work_are_in_the_plot(tmp_path):
    async def script(user):
        await user.enters_until("Ready to convert")
        await user.chooses("Format")
        rows = user.app.screen.list.choices
        assert {row.value.recipe.format for row in rows} == {*FORMATS, "auto"}
        assert {"fp8_block", "mxfp4", "nvfp4_wo"} <= {row.value.recipe.format for row in rows if not row.problems}
        letters = {row.value.recipe.format: row.cells[0].plain[0] for row in rows}
        places = {
            letter: (x, y)
            for y, row in enumerate(user.rows[3:13])
            for x, letter in enumerate(row[62:])
            if letter.isupper()
        }
        assert places.keys() == set(letters.values()) - {" "}
        (x4, y4), (x8, y8), (x16, y16) = (places[letters[name]] for name in ("int4_awq", "fp8", "full_prec"))
        assert (x4 < x8 < x16, y4 < y8 < y16) == (True, True)

    drive(Recipe(model=str(llama_shaped(tmp_path, "8B")), runtime="vllm", gpu="B200"), script)


def test_points_on_one_spot_all_stay_inside_the_plot():
    drawn = loss_plot([Point(1, 0.5, "large"), *[Point(9, 0.1, "small")] * 4], 23, 5).plain
    assert sorted(filter(str.isupper, "".join(drawn.splitlines()[:5]))) == list("ABCDE")
    assert max(map(len, drawn.splitlines())) <= 23


def test_the_words_for_loss_rise_with_the_plotted_figures():
    words = ["none", "tiny", "small", "medium", "large"]
    measured = sorted((row for row in tradeoffs().values() if row.kl is not None), key=lambda row: row.kl)
    ranks = [words.index(row.loss) for row in measured]
    assert ranks == sorted(ranks)


def test_the_recommendation_gives_the_saving_of_this_model(llama):
    whole, planned = (plan(Recipe(model=str(llama), format=name)) for name in ("full_prec", "fp8"))
    reason = Adviser(Recipe(model=str(llama)), planned.model).recommended_format().reason
    said = int(re.search(r"(\d+)% smaller", reason)[1])
    assert said == pytest.approx(100 * (1 - planned.weight_bytes / whole.weight_bytes), abs=1.5)


def test_a_4_bit_format_asks_for_the_method_and_shows_the_time_of_each(tmp_path):
    source = str(llama_shaped(tmp_path, "8B"))

    async def script(user):
        await user.enters_until("Ready to convert")
        await user.chooses("Format")
        await user.chooses("INT4 AWQ")
        await user.sees("Which method", f">* {FORMATS['int4_awq'].methods[0]}")
        for method in FORMATS["int4_awq"].methods:
            planned = plan(Recipe(model=source, format="int4_awq", method=method))
            assert (
                f"{method} {roughly(estimate_workload(planned.recipe, planned.model, on_gpu=False).seconds)}"
                in user.text
            )
        await user.chooses("gptq")
        await user.sees("Ready to convert", "Method gptq")
        await user.chooses("Format")
        await user.chooses("INT8 weights")
        await user.sees("Ready to convert")
        assert user.recipe.method is None

    drive(Recipe(model=source), script)


def test_zero_points_and_rules_are_set_and_a_wrong_rule_is_never_stored(llama):
    rule = "re:layers\\.[0]{1,2}\\.mlp=fp8_dynamic"

    async def script(user):
        await user.enters_until("How should the weights")
        await user.presses("r")
        await user.sees("x Zero points not available for FP8")
        await user.presses("escape")
        await user.points_at("INT4 AWQ")
        await user.presses("r", "enter")
        await user.sees("[x] on")
        await user.chooses("Add a rule")
        for text, error in {
            "down_proj": "Write PATTERN=FORMAT",
            "down_proj=int9_wo": "Did you mean int8_wo?",
            "[/dwn]=int8_wo": "matches no linear",
            "q_proj=int8_wo": "which the runtimes fuse",
        }.items():
            await user.presses("end", "ctrl+u")
            await user.answers(text)
            await user.sees(text, error)
            assert not user.recipe.layer_format
        await user.presses("end", "ctrl+u")
        await user.answers("down_proj=W8A16")
        await user.presses("enter")
        await user.answers(rule)
        await user.sees("Rule 1 down_proj=int8_wo", f"Rule 2 {rule}")
        assert (user.recipe.zero_point, user.recipe.layer_format) == (True, ("down_proj=int8_wo", rule))
        await user.chooses("Rule 2")
        await user.presses("end", "ctrl+u", "enter", "escape")
        await user.enters_until("Ready to convert")
        await user.points_at("Refinements")
        await user.sees("zero points, down_proj=int8_wo", f"-> {size(plan(user.recipe).weight_bytes)}")

    drive(str(llama), script)


def test_a_low_plot_puts_no_format_on_the_line_of_another_loss():
    losses = [(0.002, "tiny"), (0.03, "small"), (0.13, "medium"), (0.2, "large"), (0.35, "large")]
    drawn = loss_plot([Point(size, *loss) for size, loss in enumerate(losses)], 23, 4).plain.splitlines()[:4]
    rows = [(label.strip(), letters.split()) for label, letters in (line.split("│") for line in drawn)]
    assert rows == [("large", ["D", "E"]), ("medium", ["C"]), ("small", ["B"]), ("tiny", ["A"])]
