"""A grammar's masks at the positions of drafts."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy

from dsa_jax.text.constraints import GrammarConstraint


class LookaheadConstraint(GrammarConstraint):
    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        masks, ahead = [self.mask()], copy(self)
        ahead._shared = True  # So it advances a matcher of its own.
        with suppress(ValueError):  # The request itself fails there, if that draft is accepted.
            for token in drafts:
                if not masks[-1][token // 8] >> token % 8 & 1 or ahead.advance(token):
                    break
                masks.append(ahead.mask())
        return masks
