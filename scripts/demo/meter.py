"""Accuracy and losses since the last report. Every batch is new text, so all of it is held out."""

from collections import defaultdict

import numpy as np

from demo import text

KINDS = {"words": text.WORD, "letters": text.LETTER, "absent": text.ABSENT, "choice": text.CHOICE}
FACTS = 8, 32, 128, 224, 400


class Meter:
    def __init__(self) -> None:
        self.sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(()))
        self.counts: dict[str, int] = defaultdict(int)

    def add(self, batch: text.Batch, out: dict[str, np.ndarray]) -> float:
        """Returns the share of newly asked codes that had all four digits right."""
        kinds, right = batch.kinds[:, 1:], out["right"][:, :-1]
        rows, starts = np.nonzero(kinds[:, :-3] == text.CODE)
        recalled = right[rows[:, None], starts[:, None] + np.arange(4)].all(1)
        bins = np.searchsorted(FACTS, batch.facts[rows])
        for i, most in enumerate(FACTS):
            self.count(f"recall<={most}", recalled[bins == i])
        for name, kind in KINDS.items():
            self.count(name, right[kinds == kind])
        self.count("drafts", out["draft_right"][:, :-2][(kinds[:, :-1] > 0) & (kinds[:, 1:] > 0)])
        for name in "answer", "draft", "guide", "index", "on_fact":
            self.count(name, out[name][None])
        return float(recalled.mean()) if len(recalled) else 0.0

    def count(self, name: str, values: np.ndarray) -> None:
        self.sums[name] = self.sums[name] + values.sum(0)
        self.counts[name] += len(values)

    def report(self) -> str:
        means = {name: np.ravel(total / self.counts[name]) for name, total in self.sums.items() if self.counts[name]}
        self.sums.clear()
        self.counts.clear()
        return " ".join(f"{name}={'/'.join(f'{value:.3f}' for value in mean)}" for name, mean in means.items())
