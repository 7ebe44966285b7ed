"""Each form of conversation gives the tokens that transformers' chat template gives for the whole row."""

import csv
import json

import datasets
import pytest

from support.checkpoints import plan
from support.models import tiny_tokenizer
from weightsmith import HubAccess, Refused
from weightsmith.data.samples import Packer
from weightsmith.pipeline.sampling import calibration_samples

TEMPLATE = """{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% if enable_thinking is false %}<quick>{% endif %}
{% for m in messages %}<{{ m.role }} {{ m.name }} {{ m.tool_call_id }}>
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{% if 'tool_calls' in m %}{% for call in m.tool_calls %}<call {{ call.id }} {{ call.function.name }}
{% for key, value in call.function.arguments | items %}{{ key }}={{ value }}{% endfor %}>{% endfor %}{% endif %}
{% endfor %}"""
PLAIN_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}},
    {"type": "function", "function": {"name": "moon", "parameters": {"properties": {"day": {"type": "integer"}}}}},
]
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "When is high tide?"}
ANSWER = {"role": "assistant", "content": "At noon."}
RESULT = {"role": "tool", "tool_call_id": "c1", "name": "tide", "content": "12:00"}
ROWS = 40


def calling(arguments, **fields):
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]} | fields


def agent_chat(arguments, **fields):
    return [USER | {"name": "Ann"}, calling(arguments, **fields), RESULT, ANSWER]


AGENT_ROW = {
    "messages": agent_chat('{"port": "Brest"}', content=None, reasoning_content="Look it up."),
    "tools": TOOLS,
    "chat_template_kwargs": {"enable_thinking": False},
}
AGENT = (agent_chat({"port": "Brest"}, reasoning_content="Look it up."), {"tools": TOOLS, "enable_thinking": False})


@pytest.fixture
def drawn(own_llama, tmp_path):
    """Draws every window of some rows, as a job does. Returns their tokens, the plan, and the job's warnings."""

    def draw(row, template=TEMPLATE, path=None, **settings):
        tiny_tokenizer(chat_template=template).save_pretrained(own_llama)
        if path is None:
            (path := tmp_path / "rows.jsonl").write_text((json.dumps(row) + "\n") * ROWS)
        planned, events = plan(own_llama, format="fp8", calibration={"data": str(path), "samples": 999} | settings), []
        if planned.problems:
            raise Refused.because(planned.problems)
        work, access = planned.require_work(), HubAccess()
        samples, _ = calibration_samples(Packer(work.model, access), work.task.data, access, events.append)
        warnings = [event.text for event in events if event.warning and "gives only" not in event.text]
        return [token for window in samples.windows for token in window], planned, warnings

    return draw


def whole_windows(tokens):
    return tokens[: len(tokens) // 64 * 64]


def templated(messages, options, template=TEMPLATE):
    tokenizer = tiny_tokenizer(chat_template=template)
    return whole_windows(tokenizer.apply_chat_template(messages, return_dict=False, **options) * ROWS)


def as_documents(text):
    return whole_windows(tiny_tokenizer().encode("</s>".join([text] * ROWS)))


CASES = {
    "tools": (AGENT_ROW, *AGENT),
    "columns of JSON": ({name: json.dumps(cell) for name, cell in AGENT_ROW.items()}, *AGENT),
    "batch": ({"custom_id": "1", "url": "/v1/chat/completions", "body": {"model": "m"} | AGENT_ROW}, *AGENT),
    "thinking": ({"messages": [USER, ANSWER | {"thinking": "Hm."}]}, [USER, ANSWER | {"reasoning_content": "Hm."}], {}),
    "parts": (
        {"messages": [USER | {"content": [{"type": "image"}, {"type": "text", "text": USER["content"]}]}]},
        [USER],
        {},
    ),
    "sharegpt": (
        {
            "conversations": [
                {"from": "human", "value": USER["content"]},
                {"from": "function_call", "value": '{"id": "c1", "name": "tide", "arguments": {"port": "Brest"}}'},
                {"from": "observation", "value": "12:00"},
                {"from": "gpt", "value": "At noon."},
            ],
            "system": "Be brief.",
            "tools": json.dumps(TOOLS),
        },
        [SYSTEM, USER, calling({"port": "Brest"}), {"role": "tool", "content": "12:00"}, ANSWER],
        {"tools": TOOLS},
    ),
    "completion": ({"prompt": [USER], "completion": [ANSWER], "tools": TOOLS}, [USER, ANSWER], {"tools": TOOLS}),
    "preference": ({"prompt": USER["content"], "chosen": [USER, ANSWER], "rejected": [USER]}, [USER, ANSWER], {}),
    "alpaca": ({"instruction": USER["content"], "input": "", "output": "At noon."}, [USER, ANSWER], {}),
    "alpaca with all": (
        {
            "instruction": "Add.",
            "input": "2 3",
            "output": "5",
            "system": "Be brief.",
            "history": [[USER["content"], "At noon."]],
        },
        [SYSTEM, USER, ANSWER, USER | {"content": "Add.\n2 3"}, ANSWER | {"content": "5"}],
        {},
    ),
    "question": ({"id": 1, "Question": USER["content"], "Answer": 12}, [USER, ANSWER | {"content": "12"}], {}),
    "response": (
        {"prompt": USER["content"], "reasoning": "Hm.", "response": "At noon."},
        [USER, ANSWER | {"reasoning_content": "Hm."}],
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_whole_row_reaches_the_chat_template(name, drawn):
    row, messages, options = CASES[name]
    tokens, _, warnings = drawn(row)
    assert (tokens, warnings) == (templated(messages, options), [])


@pytest.mark.parametrize("form", ["parquet", "saved", "csv"])
def test_tables_and_datasets_give_the_same_chats_without_the_nulls_of_arrow(form, drawn, tmp_path):
    rows, path = datasets.Dataset.from_list([AGENT_ROW] * ROWS), tmp_path / f"rows.{form}"
    if form == "csv":
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows([AGENT_ROW, *[list(map(json.dumps, AGENT_ROW.values()))] * ROWS])
    else:
        (rows.to_parquet if form == "parquet" else rows.save_to_disk)(str(path))
    tokens, planned, _ = drawn(None, path=path)
    assert tokens == templated(*AGENT)
    if form != "saved":  # whose columns only the job finds
        assert f"{path} is read from the columns 'messages', 'tools' and 'chat_template_kwargs'." in planned.notes[-1]


def test_a_template_that_wants_arguments_as_a_string_gets_one(drawn):
    template = "{% for m in messages %}{% for c in m.tool_calls %}{{ 'call ' + c.function.arguments }}{% endfor %}"
    template += "{% endfor %}"
    tokens, _, _ = drawn({"messages": agent_chat({"port": "Brest"})}, template)
    assert tokens == templated(agent_chat('{"port": "Brest"}'), {}, template)


def test_what_a_template_leaves_out_is_a_warning(drawn):
    tokens, _, (warning,) = drawn(AGENT_ROW, PLAIN_TEMPLATE)
    assert tokens == templated(*AGENT, PLAIN_TEMPLATE)
    assert "leaves out the tools, tool calls and reasoning of" in warning


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_a_prompt_and_its_completion_are_one_text(template, drawn):
    tokens, planned, warnings = drawn({"prompt": "The tide is", "completion": " high at noon."}, template)
    assert (tokens, warnings) == (as_documents("The tide is high at noon."), [])
    assert "the columns 'prompt' and 'completion'" in planned.notes[-1]


def test_a_named_column_is_read_alone(drawn):
    tokens, _, _ = drawn({"prompt": "When is high tide?", "completion": "At noon."}, column="prompt")
    assert tokens == as_documents("When is high tide?")


def test_without_a_template_a_pair_is_plain_text_and_a_chat_is_refused(drawn):
    tokens, _, (warning,) = drawn({"instruction": "Add these.", "input": "2 3", "output": "5"}, None)
    assert tokens == as_documents("Add these.\n2 3\n\n5")
    assert "no chat template, so each question and answer" in warning
    with pytest.raises(Refused, match="holds chats, and the tokenizer has no chat template"):
        drawn({"messages": [USER]}, None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [USER | {"content": [{"type": "tool_use", "name": "tide"}]}]}, "part of the type 'tool_use'"),
        ({"messages": [USER], "tools": "tide"}, "Write the tools of each row as a JSON list"),
        ({"messages": [ANSWER | {"tool_calls": [5]}]}, "tool call that is not a JSON object"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "not a list of pairs"),
        ({"question": "a", "answer": {"value": "b"}}, "no text in its column 'answer'"),
    ],
)
def test_a_part_that_cannot_be_used_is_refused_and_not_dropped(row, message, drawn):
    with pytest.raises(Refused, match=message):
        drawn(row)
