"""What the command line tells the app. It imports no HTTP package, since the planner reads the same flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

MAX_QUEUED_REQUESTS = 4096


@dataclass(frozen=True)
class Role:
    """A server's part when prefill and decode are apart. `ip` is the address that it listens on."""

    mode: Literal["null", "prefill", "decode"] = "null"
    prefill_urls: Sequence[str] = ()
    timeout: float = 30
    ip: str = "127.0.0.1"


ALONE = Role()
