"""Decides what each step runs: first come, first served, with decoding ahead of prefill."""

from collections import OrderedDict
from dataclasses import dataclass

from dsa_jax.engine.pages import Pool
from dsa_jax.engine.request import Piece, Request


@dataclass(frozen=True)
class Limits:
    """The sizes of one DP rank, without the spare page and slot. A request of `context` tokens fits the pool."""

    page_size: int
    pages: int
    slots: int
    chunk: int
    context: int

    @property
    def step_tokens(self) -> int:
        """Room for every request to decode, however small the chunk."""
        return max(self.chunk, self.slots)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Scheduler:
    """Plans a step from launched work, not finished work, so it can run ahead of the device.

    Pages can be reused at once: the device runs steps in order, so their new owner writes after their old one.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pages, self.slots = Pool(limits.pages), Pool(limits.slots)
        self.running: list[Request] = []  # Oldest first.
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.preemptions = 0

    @property
    def open(self) -> int:
        return len(self.running) + len(self.waiting)

    def cost(self, request: Request) -> tuple[bool, int]:
        """Whether `request` would wait for pages here, and the tokens to run. Each open request counts as a page."""
        pages = sum(self.limits.pages_for(other.length) for other in (*self.waiting, request))
        tokens = sum(other.remaining for other in (*self.running, *self.waiting, request))
        return pages > self.pages.free, tokens + self.open * self.limits.page_size

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        if request.slot:
            self._release(request)
        else:
            del self.waiting[request]

    def schedule(self) -> list[Piece]:
        self._grow()
        pieces = [self._advance(request, 1) for request in self.running if request.remaining == 1]
        decoding = {piece.request for piece in pieces}
        prefilling = (request for request in self.running.copy() if request.remaining and request not in decoding)
        budget = min(self.limits.chunk, self.limits.step_tokens - len(pieces))
        while budget and (request := next(prefilling, None) or self._admit()):
            count = min(request.remaining, budget, request.max_chunk or budget)
            pieces.append(self._advance(request, count))
            budget -= count
        return pieces

    def _advance(self, request: Request, count: int) -> Piece:
        start = request.computed
        request.computed += count
        samples = request.computed == request.length and not request.probe
        request.unread += samples
        return Piece(request, start, request.computed, samples)

    def _grow(self) -> None:
        """Give a page to each request that has filled its last, pre-empting the youngest when none is free."""
        for request in self.running.copy():
            while request.slot and request.remaining and len(request.pages) < self.limits.pages_for(request.length):
                if self.pages.free:
                    request.pages.extend(self.pages.take(1))
                else:
                    self._preempt(self.running[-1])

    def _admit(self) -> Request | None:
        """Start the first in line if all its present tokens fit. What it may yet generate is not reserved."""
        request = next(iter(self.waiting), None)
        # One that was just pre-empted cannot be recomputed until the host has read its last token.
        if request is None or request.unread or not self.slots.free:
            return None
        pages = self.limits.pages_for(request.length)
        if pages > self.pages.free:
            return None
        del self.waiting[request]
        request.pages.extend(self.pages.take(pages))
        (request.slot,) = self.slots.take(1)
        self.running.append(request)
        return request

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        self.preemptions += 1

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.give_back(request.pages)
        self.slots.give_back([request.slot])
        del request.pages[:]
        request.slot = request.computed = 0
