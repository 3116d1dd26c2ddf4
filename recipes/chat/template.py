"""A conversation as tokens, through the tokenizer's own chat template, and which of those tokens are answers."""

import contextlib
import json
import re
from typing import Any

import numpy as np

from trainkit.errors import TrainkitError, one_line
from trainkit.recipes.chat.records import BadLine, Conversation, Message

IGNORED = -100
_MARK = "\U0010fffd"  # stands in for a message's text, to see where the template puts it


class Template:
    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        if not self.tokenizer.chat_template:
            raise TrainkitError(
                f"model.name={name}: its tokenizer has no chat template. Choose an instruction-tuned model, or save "
                "this one to a folder with a tokenizer whose chat_template is set. For plain text, use recipe=lora."
            )
        if not self.tokenizer.is_fast:
            raise TrainkitError(
                f"model.name={name}: its tokenizer cannot say where each token is in the text, so the answers cannot "
                "be found. Use a copy of the model that has a tokenizer.json."
            )
        try:
            exchange = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}], {})
        except BadLine as error:
            raise TrainkitError(f"model.name={name}: given one question and its answer, {error}. Repair it.") from None
        added = [token for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._controls = [token.content for token in added if token.special and token.content in exchange]
        self._closing = exchange.rpartition(_MARK)[2]  # what the template writes after an answer
        following = [token.content for token in added if token.content in self._closing]
        self._end_of_turn = min(following, key=lambda each: (self._closing.index(each), -len(each)), default=None)
        self._added = sorted((token.content for token in added), key=len, reverse=True)
        self._implied = "" if self._closing else self._token_of_next_question()

    def _token_of_next_question(self) -> str:
        """Where nothing closes an answer, the model ends it by beginning the user's turn."""
        question = {"role": "user", "content": "?"}
        with contextlib.suppress(BadLine):
            text = self._render([question, {"role": "assistant", "content": _MARK}, question], {})
            return self._token_at_start(text.rpartition(_MARK)[2])
        return ""

    def _token_at_start(self, text: str) -> str:
        return next(filter(text.startswith, self._added), "")

    @property
    def stops(self) -> list[int]:
        """The tokens that end a reply."""
        tokens = dict.fromkeys(filter(None, (self._end_of_turn, self._implied, self.tokenizer.eos_token)))
        return self.tokenizer.convert_tokens_to_ids(list(tokens))

    def prompt(self, conversation: Conversation) -> np.ndarray:
        """The tokens that a reply follows. If the conversation ends in an answer, the reply takes its place."""
        messages = conversation.messages
        messages = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        if not messages:
            raise BadLine("it has no question")
        text = self._checked(messages, conversation.options, add_generation_prompt=True)
        return np.array(self._encode(text)["input_ids"], np.int32)

    def example(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The tokens up to the end of the last answer, and labels that are IGNORED outside the answers."""
        if not (answers := conversation.answers):
            raise BadLine("the conversation has no answer from the assistant")
        if key := conversation.stray_answer:
            raise BadLine(f"its last question has no answer among the messages; move {key} there")
        messages = conversation.messages[: answers[-1] + 1]
        text = self._checked(messages, conversation.options)
        encoded = self._encode(text + self._implied)
        tokens = np.array(encoded["input_ids"], np.int32)
        starts, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        is_answer = np.zeros(len(tokens), bool)
        for index in answers:
            start, end = self._span(text, messages, conversation.options, index)
            end += len(self._token_at_start((text + self._implied)[end:])) if self._implied else 0
            is_answer |= (ends > start) & (starts < end)
        _require_whole(messages[-1], text[start:])
        is_answer[:1] = False  # nothing predicts the first token
        if not is_answer.any():
            raise BadLine("the template leaves out the answer")
        length = np.flatnonzero(is_answer)[-1] + 1
        return tokens[:length], np.where(is_answer, tokens, IGNORED)[:length]

    def _span(self, text: str, messages: list[Message], options: dict[str, Any], index: int) -> tuple[int, int]:
        """Where an answer is in the text: from the end of its prompt to the end of its end-of-turn token."""
        if not messages[index]["content"].strip() and "tool_calls" not in messages[index]:
            raise BadLine("an answer is empty")
        start = self._length_of_start(text, messages[:index], options | {"add_generation_prompt": True})
        end = len(text) if index + 1 == len(messages) else self._length_of_start(text, messages[: index + 1], options)
        if start is None or end is None or start >= end:
            start, end = self._marked_span(text, messages, options, index, start)
        if self._end_of_turn and (last := text.rfind(self._end_of_turn, start, end)) >= 0:
            end = last + len(self._end_of_turn)
        return start, end

    def _length_of_start(self, text: str, messages: list[Message], options: dict[str, Any]) -> int | None:
        """The length of these first messages in the text. None if the template writes them otherwise when alone."""
        with contextlib.suppress(BadLine):
            if text.startswith(alone := self._render(messages, options)):
                return len(alone)
        return None

    def _marked_span(
        self, text: str, messages: list[Message], options: dict[str, Any], index: int, start: int | None
    ) -> tuple[int, int]:
        """Find an answer by what changes without it, for a template that rewrites earlier turns as more follow."""
        marked = self._render(_replaced(messages, index, {"role": "assistant", "content": _MARK}), options)
        before, found, after = marked.partition(_MARK)
        if not found or not text.endswith(after):
            raise BadLine(f"the template gives message {index + 1} no place of its own in the text")
        closing = len(self._token_at_start(after)) if self._closing else 0  # an earlier answer may end in another token
        closing = max(closing, _shared(after, self._closing))
        if self._end_of_turn and (last := after.find(self._end_of_turn, 0, closing)) >= 0:
            closing = last + len(self._end_of_turn)
        content = _shared(text, before)
        return content if start is None else min(start, content), len(text) - len(after) + closing

    def _checked(self, messages: list[Message], options: dict[str, Any], **more: Any) -> str:
        """Render, and refuse a conversation that the template would change in meaning."""
        text, options = self._render(messages, options | more), options | more
        for index, message in enumerate(messages):
            what = f"the {message['role']} message {index + 1}"
            whole = json.dumps(message, ensure_ascii=False)
            if control := next((each for each in self._controls if each in whole), None):
                raise BadLine(f"{what} contains {control}, which the model would read as a part of the template")
            content = message["content"].strip()
            if content and text.count(content) < sum(each["content"].count(content) for each in messages):
                # It may only have been escaped or tidied.
                marked = _replaced(messages, index, message | {"content": _MARK})
                emptied = _replaced(messages, index, message | {"content": ""})
                if self._render(marked, options) == self._render(emptied, options):
                    raise BadLine(f"the template leaves out {what}")
            if "tool_calls" in message and "tool_calls" not in str(self.tokenizer.chat_template):
                raise BadLine(f"the template cannot write the tool calls of {what}")
            if len(calls := message.get("tool_calls", ())) > 1:
                fewer = _replaced(messages, index, message | {"tool_calls": calls[:-1]})
                if self._render(fewer, options) == text:
                    raise BadLine(f"the template leaves out the last tool call of {what}")
        if "tools" in options and "tools" not in str(self.tokenizer.chat_template):
            raise BadLine("the template has no place for tools")
        return text

    def _render(self, messages: list[Message], options: dict[str, Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadLine(f"the template fails ({one_line(error)})") from None

    def _encode(self, text: str) -> Any:
        if re.search("[\ud800-\udfff]", text):
            raise BadLine("it has half of a character: an escape from \\ud800 to \\udfff without its pair")
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)


def _require_whole(answer: Message, written: str) -> None:
    """Templates drop the reasoning of earlier answers on purpose. That of the last one is there to be learnt."""
    for key in ("content", "reasoning_content", "reasoning", "thinking"):
        words = re.findall(r"\w+", re.sub(r"</?\w+>", " ", str(answer.get(key, ""))))
        if missing := next((word for word in words if word not in written), None):
            raise BadLine(f"the template leaves out a part of the last answer's {key}, from {missing!r} on")


def _shared(one: str, other: str) -> int:
    """The length of their common start."""
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _replaced(messages: list[Message], index: int, message: Message) -> list[Message]:
    return [*messages[:index], message, *messages[index + 1 :]]
