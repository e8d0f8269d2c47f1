"""A real server on loopback, with DeepSeek's tokenizer and vocabulary on one layer of dummy weights."""

import json
import shutil
import socket
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx
import openai
import pytest
import tokenizers
import uvicorn

from dsa_jax import LLM, SamplingParams
from dsa_jax.presets import PRESETS
from dsa_jax.serve import reserve
from dsa_jax.server.app import create_app

PROMPT = "你好, world 🧑‍🚀 {0} %s"
GREEDY = SamplingParams(max_tokens=12, temperature=0)


@contextmanager
def serving(llm):
    with reserve("127.0.0.1", 0) as listener:
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(create_app(llm._engine, "tiny"), log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        port = listener.getsockname()[1]
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
            direct = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct) as client:
                yield SimpleNamespace(http=http, client=client, port=port)
        server.should_exit = True
        thread.join(60)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, deepseek_tokenizer_json):
    folder = tmp_path_factory.mktemp("model")
    changes = {"vocab_size": 129280, "eos_token_id": 1, "num_hidden_layers": 1, "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(PRESETS["tiny-v4"] | changes))
    shutil.copy(deepseek_tokenizer_json, folder)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, load_format="dummy", max_running_requests=1, chunked_prefill_size=32, warmup=False)


@pytest.fixture(scope="module")
def server(llm):
    with serving(llm) as server:
        yield server


@pytest.fixture(scope="module")
def real(deepseek_tokenizer_json):
    return tokenizers.Tokenizer.from_file(str(deepseek_tokenizer_json))


def complete(server, prompt=PROMPT, **fields):
    return server.client.completions.create(
        model="tiny", prompt=prompt, **{"max_tokens": 12, "temperature": 0} | fields
    )


def test_health_models_and_unknown_routes(server):
    assert server.http.get("/health").status_code == 200
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("tiny", 8192)]
    for path, status in ("/v1/nothing", 404), ("/v1/completions", 405):
        reply = server.http.get(path)
        assert (reply.status_code, reply.json()["error"]["type"]) == (status, "invalid_request_error")


def test_text_goes_in_and_out_through_the_real_tokenizer(server, llm, real):
    ids = real.encode(PROMPT).ids
    by_text, by_ids = llm.generate([PROMPT, ids], GREEDY)
    assert by_text == by_ids and by_text.text == real.decode(by_text.token_ids) != ""
    for prompt in PROMPT, ids:
        reply = complete(server, prompt, extra_body={"return_token_ids": True})
        (choice,), usage = reply.choices, reply.usage
        assert (choice.text, choice.token_ids, choice.finish_reason) == (by_text.text, by_text.token_ids, "length")
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(ids), 12, len(ids) + 12)
        assert (reply.object, reply.model, choice.logprobs) == ("text_completion", "tiny", None)


def test_a_batch_whole_and_streamed(server, llm):
    prompts, extra = [PROMPT, "b", "long " * 50], {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.1}
    fields = {"temperature": 1, "seed": 5, "top_p": 0.9, "frequency_penalty": 0.5}
    expected = [out.text for out in llm.generate(prompts, replace(GREEDY, **fields, **extra))]
    whole = complete(server, prompts, **fields, extra_body=extra)
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(expected))

    *chunks, last = complete(
        server, prompts, **fields, extra_body=extra, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    for index, text in enumerate(expected):
        choices = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.text for choice in choices) == text
        assert [choice.finish_reason for choice in choices] == [None] * 11 + ["length"]


def test_a_stream_shows_no_part_of_a_stop_string(server, llm, real):
    (out,) = llm.generate(PROMPT, GREEDY)
    boundary = len(real.decode(out.token_ids[:5]))
    body = {"prompt": PROMPT, "temperature": 0, "stop": out.text[boundary - 1 : boundary + 1], "stream": True}
    reply = server.http.post("/v1/completions", json=body)
    *events, done, end = reply.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "") and reply.headers["content-type"].startswith("text/event-stream")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices) == out.text[: boundary - 1]
    assert (len(choices), choices[-1]["finish_reason"]) == (6, "stop")


def test_logprobs(server, llm, real):
    (out,) = llm.generate(PROMPT, replace(GREEDY, logprobs=2))
    logprobs = complete(server, logprobs=2).choices[0].logprobs
    assert logprobs.token_logprobs == out.logprobs
    assert logprobs.tokens == [real.decode([token]) for token in out.token_ids]
    assert logprobs.text_offset == [len(real.decode(out.token_ids[:i])) for i in range(12)]
    assert [list(top.values()) for top in logprobs.top_logprobs] == [list(top.values()) for top in out.top_logprobs]
    streamed = [chunk.choices[0].logprobs.top_logprobs[0] for chunk in complete(server, logprobs=0, stream=True)]
    assert streamed == [dict([pair]) for pair in zip(logprobs.tokens, out.logprobs, strict=True)]


def test_neutral_and_null_fields_change_nothing(server):
    neutral = {"n": 1, "best_of": 1, "echo": False, "logit_bias": {}, "suffix": None, "stop": None, "user": "me"}
    assert complete(server, **neutral).choices == complete(server).choices


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[" * 200_000, "not valid JSON"),
        (b"[]", "must be a JSON object"),
        ({"prompt": None}, "prompt is required"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [[1], []], "stream": True}, "prompt 1 is empty"),
        ({"prompt": 7}, "text or a list of token ids"),
        ({"prompt": {"a": 1}}, "text or a list of token ids"),
        ({"prompt": [1, "a"]}, "integers"),
        ({"prompt": [[[1]]]}, "integers"),
        ({"prompt": [129280]}, "outside the vocabulary"),
        ({"prompt": [5] * 8192}, "context length is 8192"),
        ({"prompt": ["a"] * 2049}, "at most 2048"),
        ({"prompt": "\ud800"}, "lone surrogate"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": "\ud800"}, "max_tokens"),
        ({"stop_token_ids": [10**9]}, "stop_token_ids"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": []}, "stream_options"),
        ({"stream_options": {"include_usage": 1}}, "include_usage"),
        ({"model": 1}, "model"),
        ({"n": 2}, "n=2"),
        ({"echo": True}, "echo"),
        ({"suffix": "x"}, "suffix"),
        ({"logit_bias": {"1": 1}}, "logit_bias"),
        ({"temprature": 0}, "temprature"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_invalid_request_gets_400(server, body, message):
    content = body if isinstance(body, bytes) else json.dumps({"prompt": "a"} | body)
    reply = server.http.post("/v1/completions", content=content)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error") and message in error["message"]
    assert complete(server, max_tokens=1).usage.completion_tokens == 1


def test_a_huge_body_gets_413(server):
    assert server.http.post("/v1/completions", content=b" " * (2**25 + 1)).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_only_slot(server, llm, monkeypatch, stream):
    driver, requests, running, aborted = llm._engine.driver, [], threading.Event(), threading.Event()
    launch, abort = driver.runner.launch, driver.abort

    def hold_the_fifth_step(pieces):
        requests.append(pieces[0].request)
        if len(requests) == 5:
            running.set()
            aborted.wait(60)
        return launch(pieces)

    def notice(gone):
        abort(gone)
        if requests and requests[0] in gone:
            aborted.set()

    monkeypatch.setattr(driver.runner, "launch", hold_the_fifth_step)
    monkeypatch.setattr(driver, "abort", notice)
    body = json.dumps({"prompt": "a", "max_tokens": 10**9, "ignore_eos": True, "stream": stream})
    with closing(socket.create_connection(("127.0.0.1", server.port))) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert running.wait(300)
    assert complete(server).usage.completion_tokens == 12
    assert requests.count(requests[0]) == 5


def test_no_tokenizer_and_then_a_dead_driver(folder, tmp_path, llm, monkeypatch):
    shutil.copy(folder / "config.json", tmp_path)
    bare = LLM(tmp_path, load_format="dummy", max_running_requests=1, chunked_prefill_size=32, warmup=False)
    with serving(bare) as server:
        (choice,) = complete(server, [5], logprobs=0).choices
        expected = [f"token_id:{token}" for token in llm.generate([5], GREEDY)[0].token_ids]
        assert (choice.text, choice.logprobs.tokens) == ("", expected)
        for fields in {"prompt": "a"}, {"prompt": [5], "stop": "a"}:
            with pytest.raises(openai.BadRequestError, match="no tokenizer"):
                complete(server, **fields)

        chunks = complete(server, [5], max_tokens=8000, stream=True, extra_body={"ignore_eos": True})
        next(chunks)
        monkeypatch.setattr(bare._engine.driver.runner, "launch", lambda pieces: 1 / 0)
        with pytest.raises(openai.APIError, match="engine has stopped"):
            list(chunks)
        for reply in server.http.get("/health"), server.http.post("/v1/completions", json={"prompt": [5]}):
            assert reply.status_code == 503 and "ZeroDivisionError" in reply.json()["error"]["message"]
