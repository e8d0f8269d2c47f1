"""The scheduler and the packing of its steps, against a NumPy stand-in for the device."""

import zlib

import numpy as np
import pytest

from dsa_jax.engine.packing import ON_DEVICE, TrunkInput
from dsa_jax.engine.request import Request
from dsa_jax.engine.scheduler import Limits, Scheduler


def next_token(history):
    """A model for which every earlier token matters."""
    return zlib.crc32(np.asarray(history, np.int32).tobytes()) % 1000


def alone(prompt, limit):
    tokens = list(prompt)
    while len(tokens) < limit:
        tokens.append(next_token(tokens))
    return tokens


class Simulation:
    """Runs one step ahead, as the driver does. A token's history is read back through its page table."""

    def __init__(self, **limits):
        self.limits = Limits(**limits)
        self.scheduler, self.open, self.launched = Scheduler(self.limits), [], []
        self.pool = np.full((self.limits.pages + 1, self.limits.page_size), -7)
        self.newest = np.full(self.limits.slots + 1, -7)

    def add(self, prompt, limit):
        self.open.append(Request(list(prompt), limit))
        self.scheduler.add(self.open[-1])
        return self.open[-1]

    def remove(self, request):
        self.open.remove(request)
        self.scheduler.remove(request)

    def step(self):
        pieces = self.scheduler.schedule()
        held = [page for request in self.scheduler.running for page in request.pages]
        assert len(set(held) - {0}) == len(held) == self.limits.pages - self.scheduler.pages.free
        assert sum(p.end - p.start for p in pieces if p.end - p.start > 1) <= self.limits.chunk
        previous, self.launched = self.launched, self.execute(pieces)
        for request, token in previous:
            if request in self.open:
                request.append(token)
                if len(request.tokens) == request.limit:
                    self.remove(request)
        return pieces

    def execute(self, pieces):
        layout, size = TrunkInput(self.limits.step_tokens, False, self.limits), self.limits.page_size
        batch = layout.split(layout.pack(pieces))
        for token, position, row in zip(batch["tokens"], batch["positions"], batch["requests"], strict=True):
            if position >= 0:
                assert batch["starts"][row] <= position < batch["lengths"][row]
                token = self.newest[batch["slots"][row]] if token == ON_DEVICE else token
                self.pool[batch["page_table"][row, position // size], position % size] = token
        sampled = []
        for piece, pick in zip([piece for piece in pieces if piece.samples], batch["picks"], strict=False):
            row = batch["requests"][pick]
            token = next_token(self.pool[batch["page_table"][row]].ravel()[: batch["positions"][pick] + 1])
            self.newest[batch["slots"][row]] = token
            sampled.append((piece.request, token))
        return sampled

    def drain(self):
        for _ in range(20_000):
            if not self.open:
                assert (self.scheduler.pages.free, self.scheduler.slots.free) == (self.limits.pages, self.limits.slots)
                return
            self.step()
        pytest.fail("requests never finished")


def test_any_arrivals_aborts_and_preemptions_give_the_solo_answers():
    preemptions = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        pages, slots, chunk = (int(rng.integers(1, most)) for most in (12, 7, 20))
        simulation = Simulation(page_size=4, pages=pages, slots=slots, chunk=chunk, context=4 * pages)
        expected = {}
        for _ in range(60):
            if rng.random() < 0.3:
                limit = int(rng.integers(2, 4 * pages + 1))
                prompt = rng.integers(0, 1000, rng.integers(1, limit)).tolist()
                expected[simulation.add(prompt, limit)] = alone(prompt, limit)
            if rng.random() < 0.05 and simulation.open:
                aborted = simulation.open[rng.integers(len(simulation.open))]
                simulation.remove(aborted)
                del expected[aborted]
            simulation.step()
        simulation.drain()
        assert [request.tokens for request in expected] == list(expected.values()), seed
        preemptions += simulation.scheduler.preemptions
    assert preemptions > 100


def test_decoding_goes_on_in_every_step_of_a_long_prefill():
    simulation = Simulation(page_size=4, pages=50, slots=2, chunk=8, context=200)
    decoding = simulation.add([1], 100)
    simulation.step()
    long = simulation.add(range(70), 71)
    for start in range(0, 70, 7):
        pieces = simulation.step()
        assert [(p.request, p.end - p.start) for p in pieces] == [(decoding, 1), (long, 7)]
        assert pieces[1].start == start


def test_a_huge_limit_reserves_nothing():
    simulation = Simulation(page_size=4, pages=4, slots=4, chunk=16, context=16)
    requests = [simulation.add([i], 16) for i in range(4)]
    assert [piece.request for piece in simulation.step()] == requests


def test_the_youngest_is_preempted_and_comes_back_before_later_arrivals():
    simulation = Simulation(page_size=4, pages=2, slots=3, chunk=16, context=8)
    old, young, late = (simulation.add([i] * 4, 8) for i in range(3))
    simulation.step()
    assert [piece.request for piece in simulation.step()] == [old]
    assert list(simulation.scheduler.waiting) == [young, late]


def test_prompts_of_six_chunks_finish_in_a_pool_that_holds_one():
    simulation = Simulation(page_size=4, pages=13, slots=4, chunk=8, context=52)
    requests = [simulation.add([i] * 48, 52) for i in range(5)]
    simulation.drain()
    assert [request.tokens for request in requests] == [alone([i] * 48, 52) for i in range(5)]
