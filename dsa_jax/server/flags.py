"""The server's command line."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from dsa_jax.engine.options import Options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def parse_flags(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Options]:
    # No abbreviations: each would break when a flag with the same beginning is added.
    parser = _Parser(prog="python -m dsa_jax.serve", description="Serve a model with OpenAI's API.", allow_abbrev=False)
    parser.add_argument("--model", help="Hugging Face folder or hub id (default: a tiny V4 with random weights)")
    parser.add_argument("--served-model-name", metavar="NAME", help="the name in replies (default: --model)")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=30000, help="0 picks a free one (default: %(default)s)")
    for option in fields(Options):
        kind = option.metadata["kind"]
        how: dict[str, Any] = {"type": kind, "choices": option.metadata.get("choices")}
        if kind is int:
            how["metavar"] = "N"
        elif kind is dict:
            how = {"type": _json, "metavar": "JSON"}
        elif kind is bool:
            how = {"action": argparse.BooleanOptionalAction if option.default is None else "store_true"}
        flag = "--" + option.name.replace("_", "-")
        parser.add_argument(flag, default=option.default, help=option.metadata["about"], **how)
    parser.set_defaults(warmup=True)
    flags = parser.parse_args(argv)
    return flags, Options(**{option.name: getattr(flags, option.name) for option in fields(Options)})


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
