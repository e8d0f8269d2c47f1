"""Streams a completion for each JSON body on standard input, all at once, and prints the seconds that they took.

It is a process of its own, as real clients are, and it does not import JAX.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection


def stream(body: str) -> None:
    connection = HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=120)
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    *_, usage, _ = (line for line in connection.getresponse().read().splitlines() if line.startswith(b"data: "))
    if json.loads(usage[6:])["usage"]["completion_tokens"] != json.loads(body)["max_tokens"]:
        raise RuntimeError(f"a stream ended early: {usage!r}")


if __name__ == "__main__":
    bodies, began = sys.stdin.readlines(), time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as threads:
        list(threads.map(stream, bodies))
    print(time.perf_counter() - began)
