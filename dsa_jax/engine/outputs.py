"""Turns a request's results into what its caller gets, and decides when it is over."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dsa_jax.engine.packing import Sample
from dsa_jax.engine.request import Request
from dsa_jax.engine.runner import Rows
from dsa_jax.engine.sampling_params import SamplingParams
from dsa_jax.text.stops import StopStrings
from dsa_jax.text.tokenizer import Tokenizer

type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Completion:
    """`token_ids` has every generated token. `text` leaves out special tokens, and ends before any stop."""

    token_ids: list[int]
    text: str
    finish_reason: FinishReason
    cached_tokens: int = 0
    logprobs: list[float] | None = None  # Of the model's own distribution, before penalties and temperature.
    top_logprobs: list[dict[int, float]] | None = None  # Token id to log-probability, best first.


class Delta(NamedTuple):
    """One generated token, and the text that it makes final."""

    prompt: int  # Which of those submitted together.
    sample: Sample
    text: str
    offset: int  # Where the token begins in the whole text.
    finish_reason: FinishReason | None


type Emit = Callable[[Delta | Exception], None]


def wants_logprobs(params: SamplingParams) -> bool:
    return params.logprobs is not None and params.logprobs is not False


def join(deltas: Sequence[Delta], params: SamplingParams) -> Completion:
    reason, wanted = deltas[-1].finish_reason, wants_logprobs(params)
    assert reason
    return Completion(
        token_ids=[delta.sample.token for delta in deltas],
        text="".join(delta.text for delta in deltas),
        finish_reason=reason,
        logprobs=[delta.sample.logprob for delta in deltas] if wanted else None,
        top_logprobs=[delta.sample.top_logprobs for delta in deltas] if wanted else None,
    )


class Generation:
    """Emits a `Delta` for each token of a request."""

    def __init__(
        self, index: int, request: Request, stop_ids: set[int], tokenizer: Tokenizer | None, emit: Emit
    ) -> None:
        self.index, self.request, self.emit = index, request, emit
        self.stop_ids = stop_ids
        self.decoder = tokenizer.decoder() if tokenizer else None
        self.stops = StopStrings(request.params.stop or ())
        self.decoded = 0

    def receive(self, result: Sample) -> bool:
        if not math.isfinite(result.logprob):
            self.fail(RuntimeError("the model's logits are not finite; check its weights"))
            return True
        stopped = result.token in self.stop_ids
        last = stopped or len(self.request.tokens) == self.request.limit
        text, offset = "", self.decoded
        if self.decoder:
            text = "" if stopped else self.decoder.push(result.token)
            text += self.decoder.flush() if last else ""
            self.decoded += len(text)
            text = self.stops.push(text, last)
        reason: FinishReason | None = "stop" if stopped or self.stops.found else "length" if last else None
        self.emit(Delta(self.index, result, text, offset, reason))
        return reason is not None

    def fail(self, error: Exception) -> None:
        self.emit(error)


class Probing:
    """Emits a probe's rows, then None. Rows can come again after a pre-emption."""

    def __init__(self, request: Request, emit: Callable[[Rows | Exception | None], None]) -> None:
        self.length, self.emit = request.prompt_length, emit

    def receive(self, result: Rows) -> bool:
        self.emit(result)
        over = result.end == self.length
        if over:
            self.emit(None)
        return over

    def fail(self, error: Exception) -> None:
        self.emit(error)
