"""python -m dsa_jax.plan"""

import argparse
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields

import jax

from dsa_jax.config.chips import CHIPS
from dsa_jax.config.options import Options
from dsa_jax.plan.chips import Topology
from dsa_jax.plan.planner import Plan, plan
from dsa_jax.server.args import one_line_errors, read_flags
from dsa_jax.worker.device_memory import user_fraction


def describe(result: Plan) -> Iterator[str]:
    def row(label: str, value: object) -> str:
        return f"{label:<22}{value}"

    def gib(count: int) -> str:
        return f"{count / 2**30:.2f} GiB"

    where = result.topology
    if result.devices < (devices := Topology.parse(where).devices):
        where = f"the {result.devices} of {where}'s {devices} devices that the mesh flags ask for"
    yield f"It fits {where}." if result.fits else f"It does not fit {where}: {result.reason}."
    if result.smallest_topology:
        yield f"The smallest that would is {result.smallest_topology}, with {result.smallest_flags}"
    elif not result.fits:
        yield "No usual topology of these chips would hold it with these flags."
    yield ""
    yield row("Server flags", result.flags)
    offered = gib(result.available_bytes)
    fraction = user_fraction()
    if fraction and not Topology.parse(result.topology).tpu:
        offered += f", at {fraction.name}={fraction.value}"
    yield row("Devices", result.devices)
    if result.devices > 1:
        yield row("Sets of experts", result.ep_size)
        yield row("Prefill", "context-parallel" if result.context_parallel else "not context-parallel")
    least = "" if result.fits else ", with the smallest pool that the flags allow"
    yield row("On each device", f"{gib(result.bytes_per_device)} of {offered}{least}")
    yield row("  weights", gib(result.weight_bytes))
    yield row("  cache", gib(result.cache_bytes))
    yield row("  scratch", f"{gib(result.scratch_bytes)}, {'as compiled' if result.steps else 'estimated'}")
    if result.host_bytes:
        yield row("On each host", f"{gib(result.host_bytes)} of Engram tables")
    yield row("Back ends", ", ".join(f"{op}: {backend}" for op, backend in result.backends.items()))
    yield from (row("  on XLA", fallback) for fallback in result.fallbacks)
    if not result.fits:
        return
    each = f" in each of {result.ranks} ranks" if result.ranks > 1 else ""
    yield row("Tokens in the cache", f"{result.max_total_tokens:,}{each}")
    yield row("Context length", f"{result.context_length:,}")
    decode, prefill = (1e3 * result.least_step_seconds[name] for name in ("decode", "prefill"))
    yield row("Decode step", f"at least {decode:.3g} ms for one request")
    yield row("Prefill step", f"at least {prefill:.3g} ms for {result.chunked_prefill_size:,} tokens a rank")
    for name, step in result.steps.items():
        cache = "updated in place" if step.cache_in_place else "COPIED"
        yield row(f"Compiled {name}", f"{step.layers} layers, {sum(step.kernels.values())} kernel calls, cache {cache}")


@one_line_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m dsa_jax.plan",
        description="Say whether a model fits some chips, from its config alone.",
        epilog="It takes the server's flags too (python -m dsa_jax.serve --help). With none that sizes the mesh, "
        "it chooses a layout of all the chips.",
        usage="%(prog)s --model DIR_OR_ID --topology CHIP:SHAPE [options] [server flags]",
        allow_abbrev=False,
    )
    parser.add_argument("--topology", required=True, help=f"such as v6e:4x4 or h100:8; chips are {', '.join(CHIPS)}")
    parser.add_argument("--device-memory", type=float, metavar="GIB", help="each device's, if not the chip's usual")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--compile-layers", type=int, metavar="N", help="for a TPU: the first N, or 0 (default: all)")
    own, rest = parser.parse_known_args(argv)
    flags = read_flags(rest)
    if flags.model is None:
        parser.error("--model is required: a folder with config.json, or a hub id")
    given = {option.name: value for option in fields(Options) if (value := getattr(flags, option.name)) is not None}
    transfers = flags.disaggregation_mode != "null"
    result = plan(
        flags.model,
        own.topology,
        device_memory=own.device_memory,
        compile_layers=own.compile_layers,
        transfers=transfers,
        **given,
    )
    print(json.dumps(asdict(result), indent=2) if own.json else "\n".join(describe(result)))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # An accelerator here is left to whoever uses it.
    logging.getLogger("dsa_jax").addHandler(logging.StreamHandler())
    logging.getLogger("dsa_jax").propagate = False
    logging.getLogger("dsa_jax.plan").setLevel(logging.INFO)
    main()
