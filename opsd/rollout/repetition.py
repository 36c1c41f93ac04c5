"""The repetition penalty of `rollout.repetition_penalty`.

As in transformers, it applies to every id that precedes a token, including those of the prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from opsd.config import RolloutSettings
from opsd.rollout.transfer import send
from opsd.types import Prompt


@dataclass(frozen=True, eq=False)
class SeenIds:
    """The token ids that occur in a sequence, in any order. An id that is listed twice is still penalised once."""

    ids: np.ndarray
    max_length: int  # duplicates are removed only when `ids` grows beyond this, so that few additions need a sort

    @classmethod
    def of(cls, ids: ArrayLike) -> "SeenIds":
        """Collect the distinct ids of a sequence. As many again can be added before duplicates are next removed."""
        distinct_ids = np.unique(np.asarray(ids, dtype=np.int64))
        return cls(distinct_ids, max_length=2 * len(distinct_ids))

    def with_ids(self, new_ids: ArrayLike) -> "SeenIds":
        """Return a copy that also has `new_ids`, with duplicates removed if the list has grown too long."""
        ids = np.concatenate([self.ids, np.asarray(new_ids, dtype=np.int64)])
        if len(ids) > self.max_length:
            return SeenIds.of(ids)
        return SeenIds(ids, self.max_length)


def initial_seen_ids(prompt: Prompt, settings: RolloutSettings, later_ids: Sequence[int] = ()) -> SeenIds | None:
    """Return the ids that the repetition penalty starts from: the prompt's and `later_ids`. None if it is off."""
    if settings.repetition_penalty == 1:
        return None
    return SeenIds.of([*prompt.ids.tolist(), *later_ids])


class RepetitionPenalty:
    """The repetition penalty of one batch, for its next few decode steps.

    It copies nothing from the device to the host, and touches only the logits of ids that were seen.
    """

    def __init__(
        self, penalty: float, seen_ids: Sequence[SeenIds], steps: int, width: int, device: torch.device
    ) -> None:
        """Put each row's seen ids into a table on the device, with a free column for the token of each step.

        Args:
            penalty: The factor of the penalty.
            seen_ids: Each row's ids before step 0.
            steps: The number of decode steps to make room for.
            width: The number of logits in a row.
            device: The device of the logits.
        """
        self._penalty = penalty
        self._initial_columns = max(len(row_seen.ids) for row_seen in seen_ids)
        table = np.full((len(seen_ids), self._initial_columns), width, dtype=np.int32)  # padded with `width`
        for row, row_seen in enumerate(seen_ids):
            table[row, : len(row_seen.ids)] = row_seen.ids

        ids = send(table, device)  # [rows, initial columns]
        self._ids = torch.empty(len(seen_ids), self._initial_columns + steps, dtype=torch.long, device=device)
        # Padding and ids without a logit are replaced by the row's smallest id, since a duplicate changes nothing.
        self._ids[:, : self._initial_columns] = ids.where(ids < width, ids.amin(1, keepdim=True))

    def apply(self, logits: Tensor, step: int) -> Tensor:
        """Penalise the ids seen before `step` in [rows, width] logits, which may be overwritten. Returns float32."""
        logits = logits.float()  # a quotient would lose most of its digits in bfloat16
        ids = self._ids[:, : self._initial_columns + step]  # [rows, seen]
        seen_logits = logits.gather(1, ids)
        penalised = torch.where(seen_logits < 0, seen_logits * self._penalty, seen_logits / self._penalty)
        return logits.scatter_(1, ids, penalised)

    def add(self, tokens: Tensor, step: int) -> None:
        """Mark the [rows] tokens that were drawn at `step` as seen, so that later steps penalise them."""
        # `NOT_FINITE` is negative and cannot be an index. It raises later, when the tokens reach the host.
        self._ids[:, self._initial_columns + step] = tokens.clamp(min=0)
