"""Draws docs/context.svg from the JSON of `scripts/bench.py sweeps`. Needs the `research` extra."""

import argparse
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

MODELS = {"v32": "DeepSeek-V3.2", "glm": "GLM-5", "v4": "DeepSeek-V4-Flash"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("figure", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for model, label in MODELS.items():
        cases = {
            int(match[1]): case
            for name, case in results["cases"].items()
            if (match := re.fullmatch(rf"select/context/{model}-(\d+)k", name))
        }
        (line,) = axes.loglog(list(cases), [case["us"] / 1e3 for case in cases.values()], "o-", label=label)
        axes.loglog(list(cases), [case["floor_us"] / 1e3 for case in cases.values()], ":", color=line.get_color())
        axes.set_xticks(list(cases), [f"{context}K" for context in cases])
    axes.plot([], [], ":", color="grey", label="tensor cores' limit")
    axes.set_title(f"Selecting keys for a chunk of 8,192 tokens, one layer, {results['device']}", fontsize=10)
    axes.set(xlabel="context, tokens", ylabel="ms")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.figure)


if __name__ == "__main__":
    main()
