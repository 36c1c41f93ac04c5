"""Byte-prefix marginalisation, which turns a teacher's distribution over its tokens into one over the student's.

A "row" is one of the teacher's tokens of the sample. For each of the student's tokens, the method starts from the
teacher's distribution at the row in which that token begins, and applies the five rules of `docs/tokenizers.md`:

1. If the token begins inside the row, keep only the teacher's tokens that continue the row's bytes so far.
2. Each of the teacher's tokens gives its probability to its counterpart: the longest student token that begins what
   remains of it.
3. If the sampled token spans several rows, it gets the probability of that path through them.
4. The probability of stopping is divided among the student's stop tokens as the student divides its own.
5. The student's tokens that got nothing keep the student's probability, and the others are scaled to fill the rest.

All branches depend on the alignment, which is on the host, so nothing waits for the GPU.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsd.alignment import UNMATCHED, LocalScores, TokenMap
from opsd.objectives.logits import LogitsMaker
from opsd.objectives.sizes import piece_tokens, slices
from opsd.objectives.stop_class import stop_ids_for
from opsd.plugins import TEACHER
from opsd.types import Alignment

# No teacher probability is below this, so a student token that gets some can be told from one that gets none.
_MIN_PROBABILITY = 1e-30
# A token keeps at least this fraction of its mass under rule 3, since in float32 the difference could round to zero.
_MIN_KEPT_FRACTION = 1e-7
# Masses are summed in columns: the first is for `UNMATCHED`, and a student id has the column `id + _COLUMN_OFFSET`.
_COLUMN_OFFSET = -UNMATCHED


class UnalignedMass(NamedTuple):
    """The probability that the marginalisation had to drop or to fill in, as [tokens]."""

    unmatched: Tensor  # the teacher's probability of its tokens that have no counterpart
    unreached: Tensor  # the student's probability of its tokens that got nothing from the teacher


def marginalise(
    scores: LocalScores, student_logits: Tensor, ids: Tensor, maker: LogitsMaker, out: Tensor
) -> UnalignedMass:
    """Convert a teacher's distributions to the student's vocabulary for one block, and write them to `out`.

    Args:
        scores: The hidden states and the alignment of a teacher that has another vocabulary.
        student_logits: [tokens, student vocab].
        ids: [tokens], the sampled ids.
        maker: Computes logits over the teacher's vocabulary.
        out: [tokens, student vocab], overwritten with the target's logprobs.

    Returns:
        How much probability could not be carried over at each token, for the metrics.
    """
    alignment = scores.alignment
    assert alignment is not None and scores.bridge.translation
    token_map = scores.bridge.translation.token_map
    token_count, student_width = out.shape
    continuation_logprobs = _continuation_logprobs(scores, alignment, token_map, maker)  # [tokens]
    hidden = scores.hidden
    unaligned = UnalignedMass(out.new_empty(token_count), out.new_empty(token_count))

    piece_size = piece_tokens(max(maker.width, student_width), out.device)
    for block in slices(0, token_count, maker.block_size):
        teacher_logits = maker.logits(TEACHER, hidden[block], scores.head)  # [block, teacher vocab]
        pieces = slices(block.start, block.stop, piece_size)
        for piece, piece_logits in zip(pieces, teacher_logits.split(piece_size), strict=True):
            piece_alignment = alignment[piece]
            piece_ids = ids[piece]
            piece_out = out[piece]

            # Rules 1 and 2.
            masses, first_row_logprobs = _sum_by_counterpart(piece_logits, piece_alignment, token_map, student_width)

            # Rule 3.
            path_logprobs = first_row_logprobs + continuation_logprobs[piece]
            multi_row_tokens, log_masses = _credit_paths(masses, path_logprobs, piece_ids, piece_alignment, token_map)

            # Rule 4.
            matched_masses = masses[:, _COLUMN_OFFSET : _COLUMN_OFFSET + student_width]
            if scores.stop_class:
                _share_stop_mass(matched_masses, student_logits[piece], stop_ids_for(out, scores.stop_class))
            unaligned.unmatched[piece] = masses[:, 0]

            # Rule 5.
            log_scale, unreached_mass = _fill_unreached(matched_masses, student_logits[piece], piece_out)
            unaligned.unreached[piece] = unreached_mass
            # A long path's probability can underflow float32, so its entry is written again from its logarithm.
            piece_out[multi_row_tokens, piece_ids[multi_row_tokens]] = log_masses + log_scale[multi_row_tokens]
    return unaligned


def _sum_by_counterpart(logits: Tensor, alignment: Alignment, token_map: TokenMap, width: int) -> tuple[Tensor, Tensor]:
    """Give each teacher token's probability to the longest student token that begins it (rules 1 and 2).

    Where the student's token begins inside one of the teacher's, the distribution is first conditioned on the bytes
    that came before, and the counterparts are those of the bytes that remain.

    Args:
        logits: [tokens, teacher vocab], at the teacher's token in which each student token begins. It is overwritten.
        alignment: Where the student's tokens lie among the teacher's.
        token_map: The counterparts of the teacher's tokens.
        width: How many of the student's logits the loss uses.

    Returns:
        The summed masses as [tokens, 1 + student vocab], whose first column has the mass without a counterpart; and
        as [tokens], the conditional logprob of the teacher's token in which each student token begins.
    """
    row_ids = alignment.teacher_ids[alignment.rows]  # [tokens]
    inside_on_host = np.flatnonzero(alignment.offsets)  # the tokens that begin inside one of the teacher's
    inside = _to_device(inside_on_host, logits)
    offsets = alignment.offsets[inside_on_host]

    if len(inside):
        is_continuation = _has_prefix(row_ids[inside_on_host], offsets, token_map, longer_only=True)
        logits[inside] = logits[inside].masked_fill_(~is_continuation, -torch.inf)
    logprobs = logits.log_softmax(-1)
    first_row_logprobs = logprobs.gather(1, _to_device(row_ids, logits)[:, None])[:, 0]
    probabilities = logprobs.clamp_(min=math.log(_MIN_PROBABILITY)).exp_()

    column_count = _COLUMN_OFFSET + max(width, token_map.student_width)
    masses = logits.new_zeros(len(logits), column_count)
    whole_token_columns = token_map.counterparts + _COLUMN_OFFSET  # [teacher vocab]
    masses.scatter_add_(1, whole_token_columns.expand_as(probabilities), probabilities)

    if len(inside):
        # These tokens' masses are replaced by sums over suffixes. A teacher token that is no continuation may be too
        # short for the offset, so it looks up entry 0 instead, and its mass goes to the unmatched column.
        entries = (token_map.suffix_starts + _to_device(offsets, logits)[:, None]).mul_(is_continuation)
        columns = token_map.suffix_counterparts.take(entries).add_(_COLUMN_OFFSET).mul_(is_continuation)
        masses[inside] = masses.new_zeros(len(inside), column_count).scatter_add_(1, columns, probabilities[inside])
    return masses, first_row_logprobs


def _continuation_logprobs(
    scores: LocalScores, alignment: Alignment, token_map: TokenMap, maker: LogitsMaker
) -> Tensor:
    """Return, for each student token, the teacher's summed logprob of its tokens that this one covers after the first.

    The result is [tokens], and 0 for a token that lies within one of the teacher's. If the student's token ends inside
    the last of the teacher's, that one counts with the probability of all tokens that begin with the covered bytes.
    """
    hidden = scores.rows  # [teacher tokens, hidden]

    # A "row" is one of the teacher's tokens. The arrays after the first have an entry for each pair of a student token
    # and a further row that it covers.
    row_counts = alignment.last_rows - alignment.rows  # [tokens]
    tokens = np.repeat(np.arange(len(alignment)), row_counts)
    last_pair_of_token = np.repeat(row_counts.cumsum() - 1, row_counts)
    rows_before_last = last_pair_of_token - np.arange(len(tokens))
    rows = alignment.last_rows[tokens] - rows_before_last
    covered_bytes = np.where(rows_before_last == 0, alignment.last_offsets[tokens], 0)  # 0 stands for the whole row
    row_ids = alignment.teacher_ids[rows]

    totals = hidden.new_zeros(len(alignment), dtype=torch.float32)
    piece_size = piece_tokens(maker.width, hidden.device)
    for block in slices(0, len(rows), maker.block_size):
        block_logits = maker.logits(TEACHER, hidden[_to_device(rows[block], hidden)], scores.head)
        pieces = slices(block.start, block.stop, piece_size)
        for piece, logits in zip(pieces, block_logits.split(piece_size), strict=True):
            logprobs = logits.log_softmax(-1)  # [piece, teacher vocab]
            row_logprobs = logprobs.gather(1, _to_device(row_ids[piece], hidden)[:, None])[:, 0]

            partial_on_host = np.flatnonzero(covered_bytes[piece])  # the rows that are covered only in part
            if len(partial_on_host):
                partial_ids = row_ids[piece][partial_on_host]
                prefix_lengths = covered_bytes[piece][partial_on_host]
                has_prefix = _has_prefix(partial_ids, prefix_lengths, token_map, longer_only=False)
                partial = _to_device(partial_on_host, hidden)
                row_logprobs[partial] = logprobs[partial].masked_fill_(~has_prefix, -torch.inf).logsumexp(-1)
            totals.index_add_(0, _to_device(tokens[piece], hidden), row_logprobs)
    return totals


def _credit_paths(
    masses: Tensor, path_logprobs: Tensor, ids: Tensor, alignment: Alignment, token_map: TokenMap
) -> tuple[Tensor, Tensor]:
    """Give each sampled token that spans several of the teacher's tokens the probability of that path (rule 3).

    The probability is taken from the student token to which the path's first teacher token had given it.

    Args:
        masses: [tokens, 1 + student vocab], from `_sum_by_counterpart`. It is changed in place.
        path_logprobs: [tokens], the teacher's logprob of all of its tokens that each sampled token covers.
        ids: [tokens], the sampled ids.
        alignment: Where the student's tokens lie among the teacher's.
        token_map: The counterparts of the teacher's tokens.

    Returns:
        The indices of the tokens that span several of the teacher's, and the logarithms of their new masses.
    """
    tokens_on_host = np.flatnonzero(alignment.last_rows > alignment.rows)
    tokens = _to_device(tokens_on_host, masses)
    first_teacher_ids = _to_device(alignment.teacher_ids[alignment.rows[tokens_on_host]], masses)
    offsets = _to_device(alignment.offsets[tokens_on_host], masses)
    path_logprobs = path_logprobs[tokens]

    suffix_entries = token_map.suffix_starts[first_teacher_ids] + offsets
    source_columns = token_map.suffix_counterparts[suffix_entries] + _COLUMN_OFFSET
    source_masses = masses[tokens, source_columns]
    remaining_masses = source_masses - path_logprobs.exp()
    masses[tokens, source_columns] = remaining_masses.maximum(source_masses * _MIN_KEPT_FRACTION)

    sampled_columns = ids[tokens] + _COLUMN_OFFSET
    log_masses = masses[tokens, sampled_columns].log().logaddexp(path_logprobs)
    masses[tokens, sampled_columns] = log_masses.exp().clamp(min=_MIN_PROBABILITY)
    return tokens, log_masses


def _share_stop_mass(masses: Tensor, student_logits: Tensor, stop_ids: Tensor) -> None:
    """Redistribute the stop ids' total mass among them in the student's proportions, in place (rule 4).

    Both `masses` and `student_logits` are [tokens, student vocab]. Where the stop ids have no mass, as in the middle of
    one of the teacher's tokens, they stay at zero.
    """
    stop_mass = masses[:, stop_ids].sum(-1, keepdim=True)
    shared_masses = stop_mass * student_logits[:, stop_ids].softmax(-1)
    masses[:, stop_ids] = shared_masses.clamp_(min=_MIN_PROBABILITY) * (stop_mass > 0)


def _fill_unreached(masses: Tensor, student_logits: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Turn the teacher's masses into a whole distribution over the student's vocabulary (rule 5).

    Ids without mass, which the teacher did not reach, keep the student's probability. The others are scaled so that
    together they have as much as the student gives them.

    Args:
        masses: [tokens, student vocab]. It is overwritten.
        student_logits: [tokens, student vocab].
        out: [tokens, student vocab], overwritten with the distribution's logprobs.

    Returns:
        The logarithm of the scale factor, and the student's probability of the unreached ids, both as [tokens].
    """
    is_reached = masses > 0
    student_logprobs = student_logits.log_softmax(-1)
    student_mass = student_logprobs.exp().mul_(is_reached).sum(-1)
    teacher_mass = masses.sum(-1)
    log_scale = student_mass.clamp(min=_MIN_PROBABILITY).log() - teacher_mass.clamp(min=_MIN_PROBABILITY).log()

    # The zeros are not used, and are clamped only because a CPU is very slow at taking their logarithm.
    masses.clamp_(min=torch.finfo(masses.dtype).tiny)
    scaled_logprobs = masses.log_().add_(log_scale[:, None])
    torch.where(is_reached, scaled_logprobs, student_logprobs, out=out)
    return log_scale, (1 - student_mass).clamp_(min=0)


def _has_prefix(teacher_ids: np.ndarray, lengths: np.ndarray, token_map: TokenMap, longer_only: bool) -> Tensor:
    """Return a boolean [prefixes, teacher vocab] mask of the teacher's tokens that begin with each prefix.

    Prefix `i` is the first `lengths[i]` bytes of the token `teacher_ids[i]`. With `longer_only`, a token that equals
    the prefix is excluded.
    """
    prefixes = zip(teacher_ids.tolist(), lengths.tolist(), strict=True)
    ranges = np.array([token_map.range_with_prefix(token_id, length, longer_only) for token_id, length in prefixes])
    positions = token_map.sort_positions  # [teacher vocab]
    bounds = _to_device(ranges, positions)  # [prefixes, 2]
    return (positions >= bounds[:, :1]) & (positions < bounds[:, 1:])


def _to_device(values: np.ndarray, like: Tensor) -> Tensor:
    """Copy an array to the device of `like`, without waiting for the copy."""
    return torch.from_numpy(values).to(like.device, non_blocking=True)
