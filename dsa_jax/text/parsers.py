"""Splits a reply into reasoning, content and tool calls as it arrives.

Each syntax is a generator that reads like a plain parser, and yields when it needs more text. A call is reported once
it closes, so one that is cut off leaves no trace, streamed or not.
"""

import re
import secrets
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from dsa_jax.text import markup as m
from dsa_jax.text import schemas
from dsa_jax.text.chat import Tools
from dsa_jax.text.json_values import dumps, loads
from dsa_jax.text.stops import partial_match

type Reading[T] = Generator[None, None, T]

_ANY_TAG = f"\n\n<{m.DSML}", f"<{m.DSML}", f"</{m.DSML}"
_INVOKE = re.compile(r'invoke\s+name="([^"]*)"\s*(/?)')
_PARAMETER = re.compile(r'\s+name="([^"]*)(?:"\s+string="(true|false))?')


@dataclass
class Parsed:
    """What one piece of text made certain. Calls are in OpenAI's form."""

    reasoning: str = ""
    content: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)


class ReplyParser:
    def __init__(self, tools: Tools, reasoning: bool, constrained: bool = False) -> None:
        """`reasoning` is whether the prompt ends inside it. A constraint starts only at `</think>`."""
        self.tools, self.call_count = tools, 0
        self._text, self._at, self._last = "", 0, False
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[dict[str, Any]] = []
        self._steps = self._reply(reasoning, constrained)

    def push(self, text: str, last: bool = False) -> Parsed:
        self._text, self._at, self._last = self._text[self._at :] + text, 0, last
        next(self._steps, None)
        parsed = Parsed("".join(self._reasoning), "".join(self._content), self._calls.copy())
        for pieces in self._reasoning, self._content, self._calls:
            pieces.clear()
        return parsed

    def finish_reason[T: str | None](self, reason: T) -> T | Literal["tool_calls"]:
        return "tool_calls" if reason == "stop" and self.call_count else reason

    def _pass(self, sink: Callable[[str], None], *markers: str) -> Reading[str | None]:
        """Gives `sink` the text up to the first marker, and returns that marker, or None at the reply's end."""
        while not (found := _pattern(markers).search(self._text, self._at)):
            text = self._text[self._at :]
            cut = min((partial_match(text, marker) for marker in markers), default=len(text))
            if self._last and "｜" not in text[cut:]:  # Otherwise it is surely part of a tag.
                cut = len(text)
            sink(text[:cut])
            self._at = len(self._text) if self._last else self._at + cut
            if self._last:
                return None
            yield
        sink(self._text[self._at : found.start()])
        self._at = found.end()
        return found[0]

    def _read(self, *markers: str) -> Reading[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self._pass(pieces.append, *markers)
        return "".join(pieces), marker

    def _between_calls(self, *markers: str) -> Reading[str | None]:
        text, marker = yield from self._read(*markers)
        if text.strip():
            self._content.append(text)
        return marker

    def _reply(self, reasoning: bool, constrained: bool) -> Reading[None]:
        family = self.tools.family if self.tools.functions else None
        if reasoning:
            ends = (m.END_THINK, m.GLM_CALL) if family == "glm" and not constrained else (m.END_THINK,)
            if (yield from self._pass(self._reasoning.append, *ends)) == m.GLM_CALL:
                self._at -= len(m.GLM_CALL)
        if family is None:
            yield from self._pass(self._content.append)
        else:
            yield from {"v3.1": self._v31, "glm": self._glm}.get(family, self._dsml)()

    def _v31(self) -> Reading[None]:
        markers = m.CALLS, m.CALL, m.END_CALLS
        marker = yield from self._pass(self._content.append, *markers)
        while marker:
            if marker == m.CALL:
                body, closed = yield from self._read(m.END_CALL)
                name, _, arguments = body.partition(m.SEPARATOR)
                if closed and _is_object(arguments):
                    self._call(name.strip(), arguments.strip())
                elif closed:
                    self._content.append(m.CALL + body + m.END_CALL)
            marker = yield from self._between_calls(*markers)

    def _dsml(self) -> Reading[None]:
        marker = yield from self._pass(self._content.append, *_ANY_TAG)
        while marker:
            tag, closed = yield from self._read(">")
            if closed and "/" not in marker and (invoke := _INVOKE.match(tag)):
                arguments = "{}" if invoke[2] else (yield from self._invoke())
                if arguments:
                    self._call(invoke[1], arguments)
            marker = yield from self._between_calls(*_ANY_TAG)

    def _invoke(self) -> Reading[str | None]:
        values: dict[str, str] = {}
        while True:
            body, marker = yield from self._read(m.PARAMETER, m.END_INVOKE, m.INVOKE)
            if marker == m.END_INVOKE:
                return body.strip() if not values and _is_object(body) else _object(values)
            if marker != m.PARAMETER:
                self._at -= len(marker or "")  # The next call is still good.
                return None
            tag, _ = yield from self._read('">')
            text, _ = yield from self._read(m.END_PARAMETER)
            if parameter := _PARAMETER.match(tag):
                values[parameter[1]] = dumps(text) if parameter[2] == "true" else _json_or_string(text, set())

    def _glm(self) -> Reading[None]:
        marker = yield from self._pass(self._content.append, m.GLM_CALL)
        while marker:
            name, marker = yield from self._read(m.KEY, m.GLM_END_CALL)
            name, values = name.strip(), {}
            while marker == m.KEY:
                key, _ = yield from self._read(m.END_KEY)
                yield from self._read(m.VALUE)
                text, _ = yield from self._read(m.END_VALUE)
                values[key.strip()] = _json_or_string(text, self._types(name, key.strip()))
                _, marker = yield from self._read(m.KEY, m.GLM_END_CALL)
            if marker:
                self._call(name, _object(values))
            marker = yield from self._between_calls(m.GLM_CALL)

    def _types(self, name: str, key: str) -> set[str]:
        """Empty if the schema does not say."""
        root = self.tools.functions.get(name, {}).get("parameters") or {}
        with suppress(ValueError):
            for whole in schemas.alternatives(root, root):
                if isinstance(properties := whole.get("properties"), dict) and key in properties:
                    return {str(schema["type"]) for schema in schemas.alternatives(properties[key], root)}
        return set()

    def _call(self, name: str, arguments: str) -> None:
        if name in self.tools.functions and (self.tools.parallel or not self.call_count):
            self.call_count += 1
            function = {"name": name, "arguments": arguments}
            self._calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})


@cache
def _pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)) or "(?!)")


def _json_or_string(text: str, types: set[str]) -> str:
    """JSON keeps the model's spelling, so that no number is rounded."""
    try:
        kind = schemas.type_of(loads("a value", text))
    except ValueError:
        return dumps(text)
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return text.strip() if fits or "string" not in types else dumps(text)


def _is_object(text: str) -> bool:
    try:
        return isinstance(loads("the arguments", text), dict)
    except ValueError:
        return False


def _object(values: dict[str, str]) -> str:
    return "{" + ", ".join(f"{dumps(key)}: {value}" for key, value in values.items()) + "}"
