"""OpenAI's completions format: what a request may say, and how a reply is written."""

import json
import reprlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from dsa_jax.engine.checks import check_flag, refuse
from dsa_jax.engine.outputs import Delta, wants_logprobs
from dsa_jax.engine.prompts import as_batch
from dsa_jax.engine.sampling_params import SamplingParams
from dsa_jax.text.tokenizer import Tokenizer

MAX_PROMPTS = 2048
SAMPLING = [field.name for field in fields(SamplingParams)]
NEUTRAL = {"n": 1, "best_of": 1, "echo": False, "suffix": "", "logit_bias": {}}  # Not implemented beyond these.
KNOWN = {"model", "user", "prompt", "stream", "stream_options", "return_token_ids", *SAMPLING, *NEUTRAL}


@dataclass(frozen=True)
class CompletionRequest:
    prompts: list[Any]  # The engine checks them.
    params: SamplingParams
    stream: bool
    include_usage: bool
    continuous_usage_stats: bool
    return_token_ids: bool


def parse(body: bytes) -> CompletionRequest:
    try:
        raw = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    given = _fields("the body", raw, KNOWN)
    for name, neutral in NEUTRAL.items():
        if name in given and (given[name] != neutral or type(given[name]) is not type(neutral)):
            refuse(name, given[name], f"{json.dumps(neutral)}, since other values are not supported yet")
    for name in "model", "user":
        if not isinstance(given.get(name, ""), str):
            refuse(name, given[name], "a string")
    if "prompt" not in given:
        raise ValueError("prompt is required")
    prompts = as_batch(given["prompt"])
    if not prompts:
        raise ValueError("the prompt is empty")
    if len(prompts) > MAX_PROMPTS:
        raise ValueError(f"prompt has {len(prompts)} prompts; send at most {MAX_PROMPTS} in one request")

    usage_flags = "include_usage", "continuous_usage_stats"
    given |= _fields("stream_options", given.get("stream_options", {}), set(usage_flags))
    flags = {name: given.get(name, False) for name in ("stream", "return_token_ids", *usage_flags)}
    for name, value in flags.items():
        check_flag(name, value)
    return CompletionRequest(prompts, SamplingParams(**{k: given[k] for k in SAMPLING if k in given}), **flags)


def _fields(name: str, raw: Any, known: set[str]) -> dict[str, Any]:
    """A null field counts as absent."""
    if not isinstance(raw, dict):
        raise ValueError(f"{name} must be a JSON object")
    given = {key: value for key, value in raw.items() if value is not None}
    if unknown := sorted(given.keys() - known):
        raise ValueError(f"{name} has a field that is not supported: {reprlib.repr(unknown[0])}")
    return given


class Reply:
    """Writes the reply to one request, whole or as chunks."""

    def __init__(self, request: CompletionRequest, model: str, tokenizer: Tokenizer | None, prompt_tokens: int) -> None:
        self.request, self.prompt_tokens, self.completion_tokens = request, prompt_tokens, 0
        self.label = tokenizer.label if tokenizer else "token_id:{}".format
        identity = f"cmpl-{secrets.token_hex(12)}"
        self.head = {"id": identity, "object": "text_completion", "created": int(time.time()), "model": model}

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        self.completion_tokens = len(deltas)
        by_prompt: list[list[Delta]] = [[] for _ in self.request.prompts]
        for delta in deltas:
            by_prompt[delta.prompt].append(delta)
        return self.head | {"choices": list(map(self._choice, by_prompt)), "usage": self._usage()}

    def chunk(self, delta: Delta) -> dict[str, Any]:
        self.completion_tokens += 1
        usage = self._usage() if self.request.continuous_usage_stats else None
        return self.head | {"choices": [self._choice([delta])], "usage": usage}

    def usage_chunk(self) -> dict[str, Any]:
        return self.head | {"choices": [], "usage": self._usage()}

    def _choice(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        choice = {
            "index": deltas[0].prompt,
            "text": "".join(delta.text for delta in deltas),
            "logprobs": self._logprobs(deltas) if wants_logprobs(self.request.params) else None,
            "finish_reason": deltas[-1].finish_reason,
        }
        return choice | ({"token_ids": [d.sample.token for d in deltas]} if self.request.return_token_ids else {})

    def _logprobs(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        samples = [delta.sample for delta in deltas]
        tops = [sample.top_logprobs | {sample.token: sample.logprob} for sample in samples]
        return {
            "tokens": [self.label(sample.token) for sample in samples],
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [{self.label(token): logprob for token, logprob in top.items()} for top in tops],
            "text_offset": [delta.offset for delta in deltas],
        }

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": 0},
        }
