"""Checks of the prefill servers' URLs, before the slow part of start-up."""

import socket
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from dsa_jax.engine.checks import refuse


def split_url(url: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and url.rstrip("/") == f"http://{parts.netloc}" and not {"@", " "} & set(url):
            return parts.hostname, parts.port or 80
    refuse("--prefill-url", url, "http://HOST:PORT, such as http://127.0.0.1:30001")


def check_reach(ip: str, url: str) -> None:
    """A transfer connects from the address that it listens on, and loopback reaches no other machine."""
    with suppress(OSError):  # The name may not exist yet.
        found = [ip_address(address[0]) for *_, address in socket.getaddrinfo(*split_url(url))]
        if ip_address(ip).is_loopback and not any(one.is_loopback for one in found):
            refuse("--host", ip, f"an address of this machine from which {url} can be reached, or 0.0.0.0")
