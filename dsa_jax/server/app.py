"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dsa_jax.engine.engine import Engine
from dsa_jax.server import completions
from dsa_jax.server.job import Job

MAX_BODY_BYTES = 32 * 2**20  # A prompt of a million tokens takes about 10 MiB.


def create_app(engine: Engine, name: str) -> FastAPI:
    app, created = FastAPI(openapi_url=None), int(time.time())

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        return JSONResponse(_error_body(error), error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def abandoned(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    def check_alive() -> None:
        if engine.driver.failure:
            raise HTTPException(503, engine.driver.failure)

    @app.get("/health")
    async def health() -> Response:
        check_alive()
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    async def models() -> Response:
        card = {"id": name, "object": "model", "created": created, "owned_by": "dsa-jax"}
        return JSONResponse({"object": "list", "data": [card | {"max_model_len": engine.limits.context}]})

    @app.post("/v1/completions")
    async def complete(http: Request) -> Response:
        check_alive()
        body, job = await _read_body(http), Job(engine)
        try:
            request = completions.parse(body)
            await job.start(request.prompts, request.params, http.receive)
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        reply = completions.Reply(request, name, engine.tokenizer, sum(r.prompt_length for r in job.requests))
        if request.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(_events(job, reply), media_type="text/event-stream", headers=headers)
        deltas = [delta async for delta in job.deltas()]
        return await asyncio.to_thread(lambda: JSONResponse(reply.whole(deltas)))

    return app


async def _read_body(http: Request) -> bytes:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB")
    return bytes(body)


async def _events(job: Job, reply: completions.Reply) -> AsyncIterator[str]:
    try:
        async for delta in job.deltas():
            yield _event(reply.chunk(delta))
        if reply.request.include_usage:
            yield _event(reply.usage_chunk())
    except ClientDisconnect:
        return
    except HTTPException as error:  # The status line has already gone.
        yield _event(_error_body(error))
    yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    # In ASCII, because some clients also split lines at U+0085 and U+2028.
    return f"data: {json.dumps(data)}\n\n"


def _error_body(error: HTTPException) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status_code < 500 else "server_error"
    return {"error": {"message": error.detail, "type": kind, "param": None, "code": None}}
