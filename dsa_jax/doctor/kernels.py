"""Each op against its reference at published models' widths, and its time beside the device's floor."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from checkpoints_convert.quantisation import declared
from dsa_jax import models
from dsa_jax.config.options import Options
from dsa_jax.config.parser import parse_config
from dsa_jax.doctor.report import Outcome, Report, judge
from dsa_jax.doctor.timing import kernel_times
from dsa_jax.model_loader.checkpoint import quantise_as_published
from dsa_jax.model_loader.loader import choose_precision
from dsa_jax.presets import PRESETS
from dsa_jax.worker.kernel_cases import NamedCase, Scale, kernel_cases
from dsa_jax.worker.kernel_check import one_line
from pallas_kernels import dispatch
from pallas_kernels.checks.case import normal

RUNS = 5
ON_ACCELERATOR = Scale(requests=64, chunk=2048, context=16384, experts=16, outputs=2**15, uneven=False)
ON_CPU = Scale(requests=2, chunk=8, context=512, experts=2, outputs=128, uneven=True)
# Every op of the first, and those ops of the others that have other kernels or row formats.
MODELS: dict[str, tuple[str, ...] | None] = {
    "DeepSeek-V4-Flash": None,
    "DeepSeek-V3.2": ("topk", "indexer", "sparse_attention", "grouped_matmul", "routing", "routed_matmul"),
    "GLM-5": ("sparse_attention", "grouped_matmul", "expert_sort", "routed_matmul"),
    "GLM-5.2-NVFP4": ("grouped_matmul",),
    "GLM-5.3-Flash": ("kda_step", "kda_chunks"),
}


class Limits(NamedTuple):
    bytes_per_second: float
    bf16_flops: float
    fp8_flops: float


def published_cases(backend: dispatch.Backend, scale: Scale) -> Iterator[NamedCase]:
    for name, ops in MODELS.items():
        raw = PRESETS[name]
        quantisation = declared(raw)
        precision = choose_precision(Options(kernel_backend=backend), raw, bool(quantisation))
        model = models.build(parse_config(raw, {"num_hidden_layers": min(4, raw["num_hidden_layers"])}), precision)
        if quantisation:
            quantise_as_published(model, quantisation)
        for named in kernel_cases(model, scale):
            if ops is None or named.op in ops:
                yield named._replace(about=f"{name}, {named.about}")


def check_kernels(report: Report, backend: dispatch.Backend) -> None:
    on_cpu = jax.default_backend() == "cpu"
    scale = ON_CPU if on_cpu else ON_ACCELERATOR
    report.begin("kernels", f"{scale.requests} requests in decode, and {scale.chunk:,} tokens in prefill")
    measured = report.run("limits", partial(_measure_limits, 512 if on_cpu else 8192))
    limits = Limits(**measured.values) if measured.status == "passed" else None
    for named in published_cases(backend, scale):
        report.run(f"{named.op} ({named.about})", partial(_check, named, backend, limits))


def _microseconds(call: Callable[[], Any]) -> float:
    return sum(us for _, us in kernel_times(call, RUNS))


def _measure_limits(side: int) -> Outcome:
    """Speed never fails a check, and neither does a machine that forbids profiling."""
    words = jnp.zeros(max(2 * side**2, 2**24), jnp.int32)
    matrix = normal(0, (side, side), jnp.bfloat16)
    copy = partial(jax.jit(jnp.invert), words)
    multiply = partial(jax.jit(jnp.matmul), matrix, matrix)
    jax.block_until_ready((copy(), multiply()))
    try:
        bandwidth = 2e6 * words.nbytes / _microseconds(copy)
        flops = 2e6 * side**3 / _microseconds(multiply)
    except Exception as error:
        return Outcome("skipped", f"nothing will be timed: {one_line(error)}")
    in_fp8 = dispatch.gpu_targets() and dispatch.gpu().has_fp8
    limits = Limits(bandwidth, flops, 2 * flops if in_fp8 else flops)
    return judge(
        True,
        f"a copy moves {bandwidth / 1e9:,.0f} GB/s, and a matmul does {flops / 1e12:.3g} TFLOP/s",
        **limits._asdict(),
    )


def _check(named: NamedCase, backend: dispatch.Backend, limits: Limits | None) -> Outcome:
    case = named.build()
    traced, choices = case.trace(backend)
    own = [choice for choice in choices if choice.op == named.op]
    if case.reference is None and all(choice.backend == "xla" for choice in own):
        return Outcome("skipped", own[0].reason if own else "its kernel is not used")
    call = case.compile(traced)
    error = case.error(call())
    kernels = sorted({choice.op for choice in choices if choice.backend != "xla"})
    path = f"Pallas {' and '.join(kernels)}" if kernels else "XLA"
    values: dict[str, Any] = {"op": named.op, "choices": choices, "error": error, "tolerance": case.tolerance}
    if not error <= case.tolerance:
        return judge(
            False, f"{path} differs from the reference by {error:.2g}; {case.tolerance:g} is allowed", **values
        )
    detail = f"{path}, error {error:.1e}"
    if limits:
        values |= {"us": _microseconds(call), "floor_us": 1e6 * case.floor_seconds(*limits)}
        detail += f", {values['us']:,.1f} us, floor {values['floor_us']:,.1f} us"
    return judge(True, detail, **values)
