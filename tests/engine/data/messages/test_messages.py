import json

import pytest

from megatune_engine.data.limits import MAX_MESSAGES
from megatune_engine.data.messages import link_tool_results, read_messages, read_tools
from megatune_engine.errors import DataError
from tests.engine.data.files import TOOLS, WEATHER, assistant, call, result, system, user

OSLO = {"city": "Oslo"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({" Role": " USER ", "Content": " Hi "}, user(" Hi ")),
        ({"from": "gpt", "value": "Hi"}, assistant("Hi")),
        ({"role": "developer", "content": "Hi"}, system("Hi")),
        (user([{"type": "text", "text": "H"}, {"type": "input_text", "text": "i"}]), user("Hi")),
        (assistant(42), assistant("42")),
        (assistant("Hi", weight=1, tool_calls=None), assistant("Hi")),
        (assistant("Hi", weight=0), assistant("Hi", weight=0)),
        (assistant("Hi", weight="0"), assistant("Hi", weight=0)),
        (assistant("Hi", thinking="Hm"), assistant("Hi", reasoning_content="Hm")),
        (
            assistant([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Hi"}]),
            assistant("Hi", reasoning_content="Hm"),
        ),
        (assistant(None, refusal="No"), assistant("No")),
        ({"role": "tool", "content": [{"type": "snow"}]}, {"role": "tool", "content": '[{"type": "snow"}]'}),
    ],
)
def test_each_dialect_becomes_the_one_form(given, expected):
    assert read_messages([given]) == [expected]
    assert read_messages([expected]) == [expected]


@pytest.mark.parametrize(
    "given",
    [
        [
            {"role": "assistant", "tool_calls": [call(json.dumps(OSLO), "c00000000")]},
            result("Snow", "c00000000"),
        ],
        [
            assistant(None, tool_calls=[call(json.dumps(json.dumps(OSLO)), None)]),
            {"role": "tool", "content": "Snow"},
        ],
        [
            assistant(None, function_call={"name": "weather", "arguments": json.dumps(OSLO)}),
            {"role": "function", "name": "weather", "content": "Snow"},
        ],
        [
            {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": OSLO})},
            {"from": "observation", "value": "Snow"},
        ],
    ],
)
def test_tool_calls_have_object_arguments_and_linked_results(given):
    expected = [assistant("", tool_calls=[call(OSLO, "c00000000")]), result("Snow", "c00000000")]
    assert link_tool_results(read_messages(given)) == expected


@pytest.mark.parametrize(
    "given", [TOOLS, [WEATHER], json.dumps([WEATHER]), [{"type": "function", **WEATHER}]]
)
def test_tools_take_the_current_form_in_their_own_order(given):
    assert json.dumps(read_tools(given)) == json.dumps(TOOLS)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("Hi", "must be an object, not text"),
        ({"content": "Hi"}, "no role"),
        ({"role": "narrator", "content": "Hi"}, "'narrator' is unknown"),
        ({"role": "assistant", "contents": "Hi"}, "no content"),
        (user([{"type": "image_url", "image_url": {}}]), "'image_url', and only text"),
        (assistant("Hi", weight=0.5), "weight must be 0 or 1"),
        (assistant("", tool_calls=[call("{city: Oslo}")]), "call to 'weather' is not valid JSON"),
        (assistant("", tool_calls=[call("[1]")]), "must be an object, not a list"),
        (assistant("", tool_calls=[{"function": {}}]), "no function name"),
        ({**user("Hi"), "tool_calls": [call(OSLO)]}, "only the assistant"),
    ],
)
def test_a_faulty_message_is_named_with_its_fault(given, cause):
    with pytest.raises(DataError, match=f"message 2 of messages: .*{cause}"):
        read_messages([user("Hi"), given])


def test_a_conversation_has_a_limit():
    with pytest.raises(DataError, match="the limit is"):
        read_messages([user("Hi")] * (MAX_MESSAGES + 1))
