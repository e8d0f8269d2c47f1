"""Trains the demo model on generated text, and writes it as a Hugging Face folder. It needs one large GPU.

python scripts/train_demo.py dsa_jax/demo
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from demo import folder, text
from demo.meter import Meter
from demo.step import Trainer

STARTED = time.monotonic()
WARMUP = 40  # Steps.
JUDGED = 20  # A stage is passed on the recall of this many of its latest batches.


class Stage(NamedTuple):
    name: str
    long_facts: tuple[int, ...]  # If there are any, two batches in three have long rows.
    short_facts: tuple[int, ...]
    alike: float
    least: int
    most: int
    target: float


FEW, MANY = (0, 0, 1, 1, 1, 2, 2, 3, 3, *range(4, 31)), (*range(30, 200, 2), *range(200, 300), *[400] * 60)
STAGES = [
    Stage("5-facts", (), (4, 5, 6), 0, 100, 1500, 0.9),
    Stage("20-facts", (), (*FEW, *[20] * 20), 0.1, 150, 800, 0.93),
    Stage("100-facts", tuple(range(40, 130)), FEW, 0.1, 100, 600, 0.93),
    Stage("full", MANY, FEW, 0.3, 150, 400, 0.95),
    Stage("sparse", MANY, FEW, 0.3, 3000, 3000, 0),  # The rate falls to zero over its last 70%.
]


def log(message: str) -> None:
    print(f"{time.monotonic() - STARTED:6.1f}s {message}", flush=True)


def batches(pool: Executor, stage: Stage, args: argparse.Namespace) -> Iterator[text.Batch]:
    def job(step: int) -> Future:
        long = stage.long_facts and step % 3 != 2
        shape, facts = (args.long, stage.long_facts) if long else (args.short, stage.short_facts)
        return pool.submit(text.batch, f"{args.seed}/{stage.name}/{step}", *shape, facts, stage.alike)

    jobs = map(job, count())
    ahead = deque(islice(jobs, 2 * args.workers))
    for future in jobs:
        ahead.append(future)
        yield ahead.popleft().result()


def compiled(threads: Executor, name: str, function: Any, *arguments: Any, **options: Any) -> Future:
    lowered = jax.jit(function, **options).lower(*arguments)
    log(f"traced {name}")

    def finish() -> Any:
        program = lowered.compile()
        log(f"compiled {name}: {program.memory_analysis().temp_size_in_bytes / 2**30:.1f} GiB of scratch")
        return program

    return threads.submit(finish)


def train(args: argparse.Namespace, pool: Executor, threads: Executor) -> None:
    config = folder.CONFIG | args.config
    config, weights = folder.read(args.resume) if args.resume else (config, folder.start(config, args.seed))
    trainer = Trainer(config, weights)
    log(f"{sum(w.size for w in weights.values()):,} parameters on {jax.devices()[0].device_kind}")
    for _ in range(args.workers):
        pool.submit(text.encode, "")  # Workers start while XLA compiles.
    params = jax.device_put(trainer.pack(weights))
    programs = {}
    for shape in dict.fromkeys([tuple(args.short), tuple(args.long)]):
        example = text.batch("", *shape, (5,), 0)
        programs[shape] = compiled(threads, f"{shape}", trainer.gradients, params, example, np.False_)
    moments = jax.jit(trainer.optimiser.init)(params)
    update = compiled(threads, "Muon", trainer.update, params, moments, params, np.float32(0), donate_argnums=(0, 1))

    steps, skipped, meter = 0, 0, Meter()
    for stage in STAGES[[stage.name for stage in STAGES].index(args.stage) :]:
        sparse, most = stage is STAGES[-1], max(round(stage.most * args.steps), 1)
        recalls: deque[float] = deque(maxlen=JUDGED)
        running: deque[tuple[text.Batch, Any]] = deque()
        began = reported = time.monotonic()
        reported_steps, deadline, recall = steps, STARTED + args.max_seconds, 0.0
        for step, batch in enumerate(batches(pool, stage, args), 1):
            grads, out = programs[batch.tokens.shape].result()(params, batch, np.bool_(sparse))
            steps, now = steps + 1, time.monotonic()
            done = max(step / most, (now - began) / max(deadline - began, 1e-3))
            rate = args.rate * min(steps / WARMUP, 1, max(1 - done, 0) / 0.7 if sparse else 1)
            params, moments, finite = update.result()(params, moments, grads, np.float32(rate))
            running.append((batch, jax.copy_to_host_async((out, finite))))
            if len(running) > 2:  # Reading an older step keeps the device busy.
                batch, results = running.popleft()
                out, finite = jax.device_get(results)
                skipped += not finite
                share = meter.add(batch, out)
                if not stage.long_facts or batch.tokens.shape == tuple(args.long):
                    recalls.append(share)
                    recall = float(np.mean(recalls))
            ended = done >= 1 or (step >= stage.least * args.steps and recall >= stage.target and not sparse)
            if ended or now - reported > 3:
                pace = 1000 * (now - reported) / (steps - reported_steps)
                log(f"{stage.name} {step} ({pace:.0f} ms, rate {rate:.1e}, {skipped} skipped) {meter.report()}")
                reported, reported_steps = now, steps
            if skipped > 20:
                sys.exit("Gradients are not finite; resume from the last stage with a lower --rate")
            if ended:
                break
        folder.write(args.folder, config, trainer.unpack(jax.device_get(params)))
        log(f"wrote {args.folder} after {stage.name}, {steps} steps in all, at a recall of {recall:.3f}")
        if not sparse and (time.monotonic() > deadline or recall < args.give_up):
            sys.exit(f"Stopped early; go on with --resume {args.folder} --stage {stage.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="written after each stage")
    add("--seed", type=int, default=0)
    add("--rate", type=float, default=6e-3, help="the peak learning rate")
    add("--max-seconds", type=float, default=570, help="the last stage is shortened to end by then")
    add("--resume", type=Path, metavar="FOLDER", help="start from these weights")
    add("--stage", choices=[stage.name for stage in STAGES], default=STAGES[0].name, help="start at this stage")
    add("--steps", type=float, default=1.0, help="multiplies every stage's number of steps")
    add("--give-up", type=float, default=0.4, help="stop if a stage ends with less recall")
    add("--short", type=int, nargs=2, default=[64, 512], metavar=("ROWS", "TOKENS"))
    add("--long", type=int, nargs=2, default=[8, 5120], metavar=("ROWS", "TOKENS"))
    add("--config", type=json.loads, default={}, help="JSON laid over the model's config")
    add("--workers", type=int, default=max(min((os.cpu_count() or 1) - 2, 12), 1), help="processes that write text")
    args = parser.parse_args()
    if args.short[1] % 4 or args.long[1] % 4:
        parser.error("--short and --long need a multiple of 4 tokens")
    with (
        ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool,
        ThreadPoolExecutor() as threads,
    ):
        train(args, pool, threads)


if __name__ == "__main__":
    main()
