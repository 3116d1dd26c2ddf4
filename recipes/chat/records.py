"""The ways in which people write a conversation on a line of JSON, each turned into one list of messages."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainkit.data.readers.tabular.text import TextFile, plain_newlines
from trainkit.errors import TrainkitError, listing

Message = dict[str, Any]

_LISTS = "messages", "conversations", "conversation"
_QUESTIONS = "prompt", "instruction", "question", "query"
_CONTEXTS = "input", "context"
_ANSWERS = "completion", "response", "output", "answer"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    "tool": "tool",
}
_FORMS = (
    'write {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}, or use the keys '
    "conversations, prompt and completion, instruction and output, or question and answer"
)


class BadLine(Exception):
    """What is wrong with one line, worded to follow its file and number."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    options: dict[str, Any]  # for the template, such as tools
    record: dict[str, Any]  # the line as it was written

    @property
    def answers(self) -> list[int]:
        """The indices of the messages to learn."""
        return [i for i, each in enumerate(self.messages) if each["role"] == "assistant" and each.get("weight", 1)]

    @property
    def stray_answer(self) -> str | None:
        """The key of an answer that stands beside a list of messages which ends in a question."""
        is_open = self.messages[-1]["role"] != "assistant" and any(key in self.record for key in _LISTS)
        return next((key for key in _ANSWERS if is_open and self.record.get(key)), None)


def lines_of(path: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers from 1."""
    blocks = TextFile(path, fix="Save the conversations as JSON Lines in UTF-8.").blocks()
    lines = (line for block in blocks for line in plain_newlines(block).split("\n")[:-1])
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    if first := next(filled, None):
        if _starts_a_document(first[1]):
            raise TrainkitError(
                f"{path} is one JSON document, and the chat recipe reads a conversation from each line. Convert it: "
                'pandas.read_json(path, dtype=False).to_json("chats.jsonl", orient="records", lines=True).'
            )
        yield first
        yield from filled


def _starts_a_document(line: str) -> bool:
    """Whether a first line opens indented JSON, or is an array of conversations and not of messages."""
    if not line.lstrip().startswith("["):
        return line.strip() == "{"
    try:
        return not any(isinstance(each, dict) and {"role", "from"} & each.keys() for each in json.loads(line))
    except (ValueError, RecursionError):
        return True


def parse(line: str) -> Conversation:
    record = _decoded(line, "the line")
    record = {"messages": record} if isinstance(record, list) else record
    if not isinstance(record, dict):
        raise BadLine(f"it is no JSON object; {_FORMS}")
    given = {key: value for key, value in record.items() if value is not None}
    messages = [_message(each, number) for number, each in enumerate(_turns(given), 1)]
    if not messages:
        raise BadLine("the list of messages is empty")
    system = given.get("system") or given.get("system_prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system, "system")})
    options = given.get("chat_template_kwargs", {})
    if not isinstance(options, dict):
        raise BadLine("chat_template_kwargs is no JSON object")
    if tools := given.get("tools"):
        options = options | {"tools": _decoded(tools, "tools") if isinstance(tools, str) else tools}
    return Conversation(messages, options, record)


def _decoded(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadLine(f"{what} is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})") from None
    except (ValueError, RecursionError):
        raise BadLine(f"{what} is nested too deeply, or has too long a number") from None


def _turns(record: dict[str, Any]) -> list[Any]:
    if key := next((each for each in _LISTS if each in record), None):
        if not isinstance(record[key], list):
            raise BadLine(f"{key} is not a list; {_FORMS}")
        return record[key]
    questions = [key for key in _QUESTIONS if key in record]
    if others := [key for key in questions[1:] if not _is_within(record[key], record[questions[0]])]:
        raise BadLine(f"it has {questions[0]} and {others[0]}, which differ; keep one, or name the second input")
    asked = questions[:1] + [key for key in _CONTEXTS if record.get(key)]
    answered = [key for key in _ANSWERS if key in record]
    if not asked:
        raise BadLine(f"its keys ({listing(record, 6)}) make no conversation; {_FORMS}")
    if len(answered) > 1:
        raise BadLine(f"it has {' and '.join(answered)}, and either could be the answer; keep one")
    if record.get("history"):
        raise BadLine("it has earlier turns under history; list all turns under messages")
    if isinstance(prompt := record[asked[0]], list):  # its assistant messages are context, not answers
        if asked[1:]:
            raise BadLine(f"{asked[0]} is a list of messages, so {asked[1]} has no place; move it into one of them")
        turns = [each | {"weight": 0} if isinstance(each, dict) else each for each in prompt]
    else:
        turns = [{"role": "user", "content": "\n\n".join(_text(record[key], key) for key in asked)}]
    for answer in (record[key] for key in answered):
        turns += answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
    return turns


def _is_within(part: Any, whole: Any) -> bool:
    return json.dumps(part).strip('"') in json.dumps(whole)


def _message(turn: Any, number: int) -> Message:
    what = f"message {number}"
    if not isinstance(turn, dict):
        raise BadLine(f"{what} is no JSON object; {_FORMS}")
    message = {key: value for key, value in turn.items() if value is not None}
    role = message.pop("from", None) or message.get("role")
    if str(role).lower() not in _ROLES:
        raise BadLine(f"{what} has the role {role!r}; use system, user, assistant or tool")
    if message.get("weight", 1) not in (0, 1):
        raise BadLine(f"{what} has the weight {message['weight']!r}; use 1 to learn it, or 0 not to")
    if message.get("function_call"):
        raise BadLine(f"{what} has a function_call, which templates do not write; list it under tool_calls")
    content = message.pop("value", message.get("content", "" if message.get("tool_calls") else None))
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _tool_calls(calls, what)
    return message | {"role": _ROLES[str(role).lower()], "content": _text(content, f"the content of {what}")}


def _tool_calls(calls: Any, what: str) -> list[dict[str, Any]]:
    """Templates take a call's arguments as a mapping, and OpenAI's files hold them as JSON text."""
    if not isinstance(calls, list) or not all(isinstance(each, dict) for each in calls):
        raise BadLine(f"the tool_calls of {what} are no list of JSON objects")
    for function in (each.get("function", each) for each in calls):
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            function["arguments"] = _decoded(function["arguments"], f"an argument of the tool call in {what}")
    return calls


def _text(content: Any, what: str) -> str:
    """A string, or a list of parts that are all text."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(each, dict) and "text" in each for each in content):
        return "".join(_text(each["text"], what) for each in content)
    raise BadLine(f"{what} is {'missing' if content is None else 'not text'}")
