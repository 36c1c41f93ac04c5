"""Thoughts, calls and tools in rows: what the random chats of tests/unit/models do not reach."""

import json
import re
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from opsd.data import as_native_json, read_reply_file, unread_columns
from opsd.errors import UserError
from opsd.types import Call, Message
from tests.support.files import write_rows
from tests.support.parts import make_config, read_examples
from tests.support.random_rows import (
    CHATS_IN_SHORT_SUITE,
    assert_each_gives_examples_or_a_message,
    files_of_one_odd_chat,
)

QUESTION = {"role": "user", "content": "Q"}
FUNCTION = {"name": "tide", "arguments": {"port": "Cork"}}
CALL = Call("tide", '{"port": "Cork"}')
CALLING_REPLY = Message("assistant", ("",), calls=(CALL,))


@pytest.fixture
def read(tmp_path):
    def read_one(row, **settings):
        (example,) = read_examples(write_rows(tmp_path / "rows.jsonl", [row]), **settings)
        return example

    return read_one


def assistant(content="", **keys):
    return {"role": "assistant", "content": content, **keys}


@pytest.mark.parametrize(
    "calls",
    [
        FUNCTION,
        [json.dumps(FUNCTION)],
        {"name": "tide", "parameters": {"port": "Cork"}},
        {"function": {"name": "tide", "arguments": json.dumps('{"port": "Cork"}')}},
        "{'name': 'tide', 'arguments': {'port': 'Cork'}}",
        f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>",
        "[tide(port='Cork')]",
        {"function": {"name": "tide"}, "arguments": {"port": "Cork"}},
    ],
    ids=str,
)
def test_a_call_reads_alike_in_any_spelling(read, calls):
    assert read({"messages": [QUESTION, assistant(tool_calls=calls)]}).demonstration == CALLING_REPLY


@pytest.mark.parametrize(
    "columns",
    [
        {"answers": json.dumps([FUNCTION])},
        {"answer": FUNCTION},
        {"output": [{"type": "tool_use", "name": "tide", "input": {"port": "Cork"}}]},
        {"chosen": [QUESTION, assistant(tool_calls=[FUNCTION])]},
    ],
    ids=str,
)
def test_a_column_of_calls_is_a_reply(read, columns):
    example = read({"query": "Q"} | columns)
    assert example.demonstration == CALLING_REPLY
    assert json.loads(example.answers[0]) == [FUNCTION]
    assert len(example.student.messages) == 1


def test_a_reply_without_words_has_its_calls_as_its_answer(read):
    example = read({"messages": [QUESTION, assistant("<think>a</think>", tool_calls=[FUNCTION])]})
    assert json.loads(example.answers[0]) == [FUNCTION]


def test_an_answer_that_is_json_text_stays_text(read):
    text = json.dumps(FUNCTION)
    assert read({"prompt": "Q", "answer": text, "tools": [{"name": "tide"}]}).demonstration == Message(
        "assistant", (text,)
    )


def test_xlams_parameters_become_a_json_schema(read):
    parameters = {"port": {"type": "str"}, "day": {"type": "int, optional"}}
    example = read({"query": "Q", "tools": json.dumps([{"name": "tide", "parameters": parameters}])})
    schema = {"type": "object", "properties": parameters, "required": ["port"]}
    assert json.loads(example.student.tools) == [
        {"type": "function", "function": {"name": "tide", "parameters": schema}}
    ]


def test_a_reply_with_a_thought_is_trained_on_though_another_column_is_the_answer(read):
    row = {"messages": [QUESTION, assistant("It is 42.", reasoning="Six sevens.")], "solution": "42"}
    example = read(row)
    assert example.answers == ("42",)
    assert example.demonstration == Message("assistant", ("It is 42.",), thought="Six sevens.")
    assert example.fields["response"] == "<think>Six sevens.</think>It is 42."
    assert read(json.loads(as_native_json(example))).demonstration == example.demonstration
    assert read(row, columns={"answer": "solution"}).demonstration == Message("assistant", ("42",))


def test_a_converted_row_keeps_the_target_that_a_mapping_chose(read):
    example = read(
        {"prompt": "Q", "completion": [assistant("b", thinking="a")], "gold": "7"}, columns={"answer": "gold"}
    )
    assert read(json.loads(as_native_json(example))).demonstration == Message("assistant", ("7",))


@pytest.mark.parametrize(
    "columns",
    [
        {"messages": [QUESTION, assistant(None, thinking="a")], "answer": "b"},
        {"prompt": "Q", "completion": [{"type": "thinking", "text": "a"}, {"type": "text", "text": "b"}]},
    ],
    ids=str,
)
def test_a_thought_is_followed_by_the_answer(read, columns):
    example = read(columns)
    assert example.demonstration == Message("assistant", ("b",), thought="a")
    assert example.answers == ("b",)


def test_a_completion_that_repeats_its_prompt_adds_no_turn_twice(read):
    prompt = [QUESTION, assistant(tool_calls=[FUNCTION]), {"role": "tool", "content": "2 m"}]
    example = read({"prompt": prompt, "chosen": [*prompt, assistant("Two metres.")]})
    assert [message.role for message in example.student.messages] == ["user", "assistant", "tool"]


@pytest.mark.parametrize("placeholder", [{"name": "", "arguments": None}, "None", "[]"], ids=str)
def test_an_empty_placeholder_is_no_call(read, placeholder):
    example = read({"messages": [QUESTION, assistant("A", function_call=placeholder)], "output": [{"user": "Ann"}]})
    assert example.demonstration == Message("assistant", ("A",))


@pytest.mark.parametrize("keys", [{"result": "07:25"}, {"time": "07:25"}], ids=str)
def test_a_result_is_kept_under_any_key(read, keys):
    as_turn = [assistant(tool_calls=[FUNCTION]), {"role": "tool", **keys}]
    within_turn = [assistant(tool_calls=[FUNCTION], tool_responses=[keys])]
    for turns in (as_turn, within_turn):
        assert "07:25" in read({"messages": [QUESTION, *turns]}).student.messages[-1].text


@pytest.mark.parametrize("parameters", [{"port": "string"}, [{"name": "port", "type": "string"}]], ids=str)
def test_parameters_that_are_only_listed_become_properties(read, parameters):
    (tool,) = json.loads(read({"query": "Q", "tools": [{"name": "tide", "parameters": parameters}]}).student.tools)
    assert tool["function"]["parameters"]["properties"] == {"port": {"type": "string"}}


def test_a_rejected_reply_is_not_trained_on(read):
    assert read({"prompt": "Q", "completion": [assistant(tool_calls=[FUNCTION])], "label": False}).demonstration is None


def test_a_completion_does_not_lengthen_the_prompt_of_a_row_that_has_an_answer(read):
    completion = [assistant(tool_calls=[FUNCTION]), {"role": "tool", "content": "2 m"}, assistant("Two metres.")]
    example = read({"prompt": "Q", "completion": completion, "answer": "2"})
    assert len(example.student.messages) == 1
    assert list(unread_columns(example.roles)) == ["completion"]


@pytest.mark.parametrize(
    ("content", "thought", "text"),
    [
        ("<think>a</think> b", "a", " b"),
        ("a\n</think>\n\nb", "a\n", "\n\nb"),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|return|>", "a", "b"),
        ("<|channel>thought\na<channel|>b", "\na", "b"),
        ("I see. </think> b", "I see. ", " b"),
        ("The </think> tag ends it.", None, "The </think> tag ends it."),
        ("text.split('a</think>')", None, "text.split('a</think>')"),
        ("End it with </think>.", None, "End it with </think>."),
        ("Write <think>a</think> first.", None, "Write <think>a</think> first."),
    ],
)
def test_a_thought_that_opens_a_text_is_taken_out_of_it(read, content, thought, text):
    for row in ({"messages": [QUESTION, assistant(content)]}, {"prompt": "Q", "answer": content}):
        assert read(row).demonstration == Message("assistant", (text,), thought=thought)


@pytest.mark.parametrize(
    "reply",
    [
        assistant("b", reasoning_content="\n<think>a</think>\n"),
        assistant("<think>a</think>b", reasoning_content="a"),
        assistant([{"type": "text", "text": "<think>a</think>b"}]),
    ],
    ids=str,
)
def test_a_thought_is_read_once_and_without_its_tags(read, reply):
    assert read({"messages": [QUESTION, reply]}).demonstration == Message("assistant", ("b",), thought="a")


def test_the_thought_of_a_begun_reply_stays(read):
    assert read({"prompt": [QUESTION, assistant(thinking="So")]}).student.prefill == "<think>\nSo"
    closed = read({"prompt": [QUESTION, assistant("It", thinking="So")]})
    assert closed.student.prefill == "<think>\nSo\n</think>\n\nIt"


@pytest.mark.parametrize("result", [{"height": 2}, [{"type": "neap", "text": "low"}], [], 2.5, False])
def test_a_result_that_is_no_text_is_written_as_json(read, result):
    example = read({"messages": [QUESTION, assistant(tool_calls=[FUNCTION]), {"role": "tool", "content": result}]})
    assert example.student.messages[-1].text == json.dumps(result)


def test_parquets_nulls_are_no_arguments(tmp_path):
    functions = [FUNCTION, {"name": "wind", "arguments": {"town": "Cadiz"}}]
    rows = [{"prompt": "Q", "completion": [assistant(tool_calls=[{"function": call}])]} for call in functions]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    examples = read_examples(tmp_path / "rows.parquet")
    assert [example.demonstration.calls[0].function for example in examples] == functions

    chats = [{"messages": [QUESTION, *row["completion"]]} for row in rows]
    chats[0]["messages"][0] = QUESTION | {"tool_calls": None}
    exported = write_rows(tmp_path / "exported.jsonl", pa.Table.from_pylist(chats).to_pylist())
    assert [example.demonstration.calls[0].function for example in read_examples(exported)] == functions


def test_a_key_of_a_turn_that_nothing_reads_is_named(read):
    example = read({"messages": [QUESTION, assistant("A", scratchpad="So", weight=0, audio=None)]})
    assert list(unread_columns(example.roles)) == ["messages.scratchpad", "messages.weight"]


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        (assistant(tool_calls=[{"name": "tide", "arguments": '{"port": '}]), "should be a JSON object"),
        (assistant(tool_calls=[{"name": "tide", "kwargs": {"port": "Cork"}}]), "has `kwargs` and no `arguments`"),
        (assistant(tool_calls=[FUNCTION | {"result": "2 m"}]), "has `result`"),
        (assistant(function_calls="tide(ports={(1, 2): 3})"), "should be a JSON object"),
        (assistant(function_call={"arguments": "{}"}), "should have a `name`"),
        (assistant([{"type": "redacted_thinking", "data": "x"}]), "an encrypted one"),
        ({"type": "reasoning", "summary": [], "encrypted_content": "x"}, "an encrypted one"),
        (QUESTION | {"tool_calls": [FUNCTION]}, "a user turn of `messages` has a tool call"),
        (QUESTION | {"thinking": "So"}, "a user turn of `messages` has a thought"),
    ],
    ids=str,
)
def test_what_the_normal_form_cannot_hold_is_a_bad_row(read, turn, cause):
    with pytest.raises(UserError, match=rf"line 1.*{re.escape(cause)}"):
        read({"messages": [QUESTION, turn]})


def test_a_chat_with_one_odd_value_gives_examples_or_a_message(tmp_path):
    files = islice(files_of_one_odd_chat(), CHATS_IN_SHORT_SUITE)
    assert_each_gives_examples_or_a_message(files, tmp_path, turns="all")


@pytest.mark.parametrize(
    "text",
    [
        "<|start|>assistant<|channel|>analysis<|message|>9<|end|><|start|>assistant<|channel|>final<|message|>7",
        "<|channel>thought9<channel|>7",
        "[THINK]9[/THINK]7",
        "<seed:think>9</seed:think>7",
    ],
)
def test_a_file_of_replies_gives_each_thought_in_think_tags(tmp_path, text):
    file = write_rows(tmp_path / "replies.jsonl", [{"text": text, "answer": 7}])
    ((_, replies),) = read_reply_file(str(file), make_config({}))
    assert replies.texts == ["<think>9</think>7"]


def test_a_file_of_replies_may_list_calls_as_its_answer(tmp_path):
    file = write_rows(tmp_path / "replies.jsonl", [{"text": "So.", "answer": [FUNCTION]}])
    ((example, _),) = read_reply_file(str(file), make_config({}))
    assert json.loads(example.answers[0]) == [FUNCTION]


@pytest.mark.parametrize("column", ["options", "choices", "candidates"])
@pytest.mark.parametrize("cell", [[""], "[]"])
def test_a_row_whose_options_are_empty_is_converted_as_an_open_question(read, column, cell):
    example = read({"question": "Q", column: cell})
    converted = read(json.loads(as_native_json(example)))
    assert not converted.options and converted.student == example.student
