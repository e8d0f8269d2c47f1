"""Carries one HTTP request's tokens from the driver's thread to the event loop, for as long as its client listens."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from dsa_jax.engine.engine import Engine
from dsa_jax.engine.outputs import Delta
from dsa_jax.engine.sampling_params import SamplingParams

_watchers: set[asyncio.Task] = set()  # The event loop holds its tasks only weakly.


class Job:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._loop = asyncio.get_running_loop()
        self._results: asyncio.Queue[Delta | Exception] = asyncio.Queue()

    async def start(self, prompts: Sequence[Any], params: SamplingParams, receive: Receive) -> None:
        # On another thread, so that tokenising a long prompt stalls no stream.
        self.requests = await asyncio.to_thread(self.engine.generations, prompts, [params] * len(prompts), self._emit)
        self.engine.driver.submit(self.requests)
        watcher = asyncio.create_task(self._watch(receive))
        _watchers.add(watcher)
        watcher.add_done_callback(_watchers.discard)

    async def deltas(self) -> AsyncIterator[Delta]:
        unfinished = len(self.requests)
        while unfinished:
            result = await self._results.get()
            if isinstance(result, ClientDisconnect):
                raise result
            if isinstance(result, Exception):
                raise HTTPException(503 if self.engine.driver.failure else 500, str(result))
            unfinished -= bool(result.finish_reason)
            yield result

    def _emit(self, result: Delta | Exception) -> None:
        with suppress(RuntimeError):  # The loop closes before the driver does.
            self._loop.call_soon_threadsafe(self._results.put_nowait, result)

    async def _watch(self, receive: Receive) -> None:
        """ASGI also reports a disconnect once the reply is sent, so this cleans up however the request ends."""
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            self.engine.driver.abort(self.requests)
            self._results.put_nowait(ClientDisconnect())
