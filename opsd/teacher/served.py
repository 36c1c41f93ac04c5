"""A served teacher, which runs on vLLM servers. It provides the logprobs of a few ids at each token, and no logits."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, islice
from multiprocessing.pool import ThreadPool
from typing import Any

import torch
from torch import Tensor

from opsd.alignment import SAME_IDS, Bridge
from opsd.config import LossSettings
from opsd.errors import UserError, blame
from opsd.models import Family
from opsd.teacher.aligned_spans import ScoredSpans
from opsd.teacher.logprob_requests import Query, TokenLogprobs, request_logprobs, request_total_probability
from opsd.teacher.scoring import TeacherInput
from opsd.types import REPORTED_TOP_K, Alignment, Completion, Prompt, TopK, Transcript
from opsd.vllm import RequestInputs, Server, request_inputs, transcript_inputs

_CONCURRENT_REQUESTS = 64  # for each rank


@dataclass(frozen=True)
class ServedTeacher:
    """A teacher that scores completions through vLLM servers. It has the same scoring methods as `Teacher`.

    Requests and their results use the teacher's token ids. `join_scores` and `score_aligned_spans` convert the results
    to the student's.

    Attributes:
        servers: The servers, which all have the same model.
        family: The teacher's model family, with its tokenizer.
        width: How many ids the loss uses, which is the size of the narrowest LM head. With another vocabulary, it is
            the number of rows of the teacher's head that stand for tokens.
        loss: The loss's settings, which decide the ids to ask for.
        unshared_ids: The teacher's ids outside `shared_ids`, if they have enough probability that the other logprobs
            must be renormalized without them.
        bridge: The mapping from the student's token ids to this teacher's.
        stop_ids: The teacher's ids that the loss counts as one stop token.
    """

    servers: Sequence[Server]
    family: Family
    width: int
    loss: LossSettings
    unshared_ids: Sequence[int] = ()
    bridge: Bridge = SAME_IDS
    stop_ids: tuple[int, ...] = ()

    @property
    def shared_ids(self) -> Sequence[int]:
        """The teacher's ids that the loss uses. If it has the student's tokens, entry `i` is the student's id `i`."""
        renumbering = self.bridge.renumbering
        return renumbering.teacher_ids[: self.width] if renumbering else range(self.width)

    @property
    def unavailable_metrics(self) -> tuple[str, ...]:
        """The loss's metrics that cannot be computed, or even bounded, from this teacher's few logprobs."""
        if self.bridge.translation:
            return ("entropy/teacher", "kl/forward", "kl/reverse", "agreement/top1")
        return ("entropy/teacher",)

    @property
    def context_length(self) -> int:
        """The most tokens that the model and all of its servers can score."""
        # A request also needs room for the one token that it must generate.
        limits = [server.max_length - 1 for server in self.servers if server.max_length]
        return min([self.family.context_length, *limits])

    def loss_width(self, student_width: int) -> int:
        """Return how many of the student's `student_width` logits have a target under this teacher."""
        return self.bridge.width(student_width, self.width)

    def score(self, inputs: Sequence[TeacherInput]) -> TopK:
        """Return the logprobs for every token of the inputs' completions, concatenated, in the teacher's ids."""
        (scores,) = self.score_batches([inputs])
        assert scores is not None
        return scores

    def score_batches(self, batches: Sequence[Sequence[TeacherInput]]) -> Generator[TopK | None, None, None]:
        """Yield the result of `score` for each batch of inputs, or None for an empty batch.

        The requests of all batches are queued at once, so the servers keep scoring while the caller trains.
        """
        # `ThreadPool` has daemon threads, so neither an error nor a request to stop waits for the other requests.
        with ThreadPool(_CONCURRENT_REQUESTS) as pool:
            results = pool.imap(lambda assignment: self.score_query(*assignment), self._assign_queries(batches))
            for inputs in batches:
                completion_count = sum(len(teacher_input.completions) for teacher_input in inputs)
                if completion_count:
                    yield _concatenate(list(islice(results, completion_count)))
                else:
                    yield None

    def join_scores(self, parts: Sequence[Any], transcripts: Sequence[Transcript]) -> TopK:
        """Concatenate several completions' logprobs for the loss, and convert their ids to the student's.

        This is only for a teacher that has the student's tokens. For another vocabulary, use `score_aligned_spans`.

        Args:
            parts: A `TopK` over the loss ids of each completion.
            transcripts: Unused. It keeps the signature the same as that of `Teacher.join_scores`.
        """
        assert not self.bridge.translation
        scores = _concatenate(parts)
        to_student_id = self._student_id_table
        return TopK(
            ids=to_student_id[scores.ids],
            logprobs=scores.logprobs,
            support=to_student_id[scores.support],
            stop_class=tuple(to_student_id[list(self.stop_ids)].tolist()),
            is_renumbered=bool(self.bridge.renumbering),
        )

    def score_aligned_spans(self, parts: Sequence[Any], transcripts: Sequence[Transcript]) -> ScoredSpans:
        """Sum several completions' logprobs over their aligned spans, for a teacher that has another vocabulary.

        An aligned span is the shortest stretch of text that both tokenizers split off whole.

        Args:
            parts: A `TopK` over the loss ids of each completion.
            transcripts: This teacher's transcript of each completion.
        """
        scores = _concatenate(parts)
        logprobs = scores.logprobs[:, 0]  # [teacher tokens], of the completion's tokens
        if self.stop_ids:
            # A stop token gets the probability of stopping with any stop id. Those are in the remaining columns.
            is_stop = torch.isin(scores.ids[:, 0], torch.tensor(self.stop_ids))
            stop_logprobs = scores.logprobs[:, 1:].logsumexp(-1)
            logprobs = stop_logprobs.where(is_stop, logprobs)
        alignments = [transcript.alignment for transcript in transcripts if transcript.alignment is not None]
        return ScoredSpans.of(Alignment.joined(alignments), logprobs, self.bridge.stop_class)

    def can_score(self, transcript: Transcript) -> bool:
        """Return whether a request to vLLM can express all of a transcript's observations, so that it can be scored."""
        return transcript_inputs(self.family, transcript) is not None

    def make_query(
        self, prompt: Prompt, completion: Completion | Transcript = (), student_top_k: Tensor | None = None
    ) -> Query:
        """Build the query that scores one completion. `student_top_k` is [tokens, k], in the student's ids."""
        return self._build_query(prompt, self._prompt_inputs(prompt), Transcript.of(completion), student_top_k)

    def score_query(self, server: Server, query: Query) -> TopK:
        """Ask a server for all the logprobs that the loss and the report need for one completion.

        The columns of the result are the completion's token, the stop ids, the teacher's likeliest other ids, and the
        student's top-k ids if the query has them. All ids are the teacher's.
        """
        token_ids = torch.tensor(query.completion)[:, None]  # [tokens, 1]
        stop_ids = torch.tensor(self.stop_ids, dtype=torch.long).expand(len(token_ids), -1)  # [tokens, stop ids]
        student_top_k = token_ids[:, :0] if query.student_top_k is None else query.student_top_k  # [tokens, k or 0]
        listed_ids = torch.cat([stop_ids, student_top_k], dim=1)

        with blame(query.prompt.origin):
            rows, likeliest_ids, listed_logprobs = self._request_likeliest(server, query, listed_ids)
            unshared_probability = request_total_probability(server, query, self.unshared_ids)  # [tokens]

        stop_logprobs, student_top_logprobs = listed_logprobs.split([len(self.stop_ids), student_top_k.shape[1]], dim=1)
        logprobs = torch.cat(
            [_look_up(rows, token_ids), stop_logprobs, _look_up(rows, likeliest_ids), student_top_logprobs], dim=1
        )
        log_shared_probability = unshared_probability.neg().log1p()

        support = student_top_k
        if self._teacher_top_k:
            support = torch.cat([likeliest_ids[:, : self._teacher_top_k], stop_ids], dim=1)
        return TopK(
            ids=torch.cat([token_ids, stop_ids, likeliest_ids, student_top_k], dim=1),
            logprobs=logprobs - log_shared_probability[:, None],  # renormalized over `shared_ids`
            support=support,
        )

    def _request_likeliest(
        self, server: Server, query: Query, listed_ids: Tensor
    ) -> tuple[list[TokenLogprobs], Tensor, Tensor]:
        """Request the teacher's likeliest ids, asking for more until every token has enough that the loss can use.

        Returns:
            Each token's logprobs by id; the usable likeliest ids as [tokens, `_likeliest_count`]; and the logprobs of
            `listed_ids`, in the same shape as those ids.
        """
        needed_count = self._likeliest_count
        # Stop ids are scored separately, since the loss redistributes their probability. Any that are among the
        # likeliest ids therefore do not count.
        requested_count = needed_count + len(self.stop_ids) if needed_count else 0
        listed_or_none = listed_ids if listed_ids.numel() else None
        rows, listed_logprobs = request_logprobs(server, query, requested_count, listed_or_none)

        # Ids beyond the narrowest LM head do not count either, and then more have to be requested.
        while True:
            usable_ids = [self._usable_ids(row, requested_count) for row in rows]
            shortfall = needed_count - min(len(ids) for ids in usable_ids)
            if shortfall <= 0:
                break
            requested_count += shortfall
            rows, _ = request_logprobs(server, query, requested_count)

        likeliest_ids = torch.tensor([ids[:needed_count] for ids in usable_ids], dtype=torch.long)
        return rows, likeliest_ids, listed_logprobs

    def _usable_ids(self, row: TokenLogprobs, count: int) -> list[int]:
        """Return those of a token's `count` likeliest ids that every LM head has, in order and without stop ids."""
        # The row also has the completion's token, however unlikely, so it must be cut to `count`.
        likeliest_ids = sorted(row, key=row.__getitem__, reverse=True)[:count]
        return [token for token in likeliest_ids if token in self._non_stop_ids]

    def _assign_queries(self, batches: Sequence[Sequence[TeacherInput]]) -> Iterator[tuple[Server, Query]]:
        """Yield a query for each completion, with the server to send it to.

        Prompts go to the servers in turn. All completions of a prompt go to one server, which then computes it once.
        """
        cached_prompt_inputs = cache(self._prompt_inputs)
        for input_index, teacher_input in enumerate(chain.from_iterable(batches)):
            server = self.servers[input_index % len(self.servers)]
            prompt = teacher_input.prompt
            for index, completion in enumerate(teacher_input.completions):
                student_top_k = teacher_input.student_top_k[index] if teacher_input.student_top_k else None
                query = self._build_query(
                    prompt, cached_prompt_inputs(prompt), Transcript.of(completion), student_top_k
                )
                yield server, query

    def _prompt_inputs(self, prompt: Prompt) -> RequestInputs:
        """Convert a prompt to a request's inputs, or raise a `UserError` if vLLM would encode its media differently."""
        inputs = request_inputs(self.family, prompt)
        if inputs is None:
            raise UserError(f"{prompt.origin}: {unservable_row_message(self.servers[0].role)}")
        return inputs

    def _build_query(
        self, prompt: Prompt, prompt_inputs: RequestInputs, transcript: Transcript, student_top_k: Tensor | None
    ) -> Query:
        """Build a completion's query from its prompt's request inputs, converting `student_top_k` to teacher ids.

        Raises:
            UserError: If vLLM would process the images of one of the transcript's observations differently.
        """
        completion_inputs = transcript_inputs(self.family, transcript)
        if completion_inputs is None:
            role = self.servers[0].role
            raise UserError(
                f"{prompt.origin}: {role}.url cannot score this episode, since vLLM would process the several images "
                f"or the image budget of one of its observations otherwise. Set {role}.placement to sharded instead"
            )
        # The student's top-k ids mean nothing in another vocabulary. They were then computed for another teacher.
        top_k = None
        if student_top_k is not None and not self.bridge.translation:
            top_k = self._teacher_id_table[student_top_k]
        return Query(prompt, prompt_inputs + completion_inputs, transcript.ids, top_k)

    @property
    def _teacher_top_k(self) -> int:
        """The k of `loss.top_k` if the loss takes its top-k ids from this teacher, and otherwise 0."""
        if self.bridge.translation or self.loss.top_k_by != "teacher":
            return 0
        return min(self.loss.top_k or 0, len(self._non_stop_ids))

    @property
    def _likeliest_count(self) -> int:
        """How many of the teacher's likeliest ids the loss and the report need. It is 0 for another vocabulary."""
        return 0 if self.bridge.translation else max(REPORTED_TOP_K, self._teacher_top_k)

    @cached_property
    def _non_stop_ids(self) -> frozenset[int]:
        """The `shared_ids` that are not stop ids."""
        return frozenset(self.shared_ids).difference(self.stop_ids)

    @cached_property
    def _teacher_id_table(self) -> Tensor:
        """[width], the teacher's id for each of the student's."""
        return torch.tensor(self.shared_ids)

    @cached_property
    def _student_id_table(self) -> Tensor:
        """The student's id for each of the teacher's. The entries of ids outside `shared_ids` are never used."""
        student_ids = torch.zeros(max(self.shared_ids) + 1, dtype=torch.long)
        student_ids[self._teacher_id_table] = torch.arange(self.width)
        return student_ids


def unservable_row_message(role: str) -> str:
    """Return the error message for a row whose media the server of this teacher would process differently."""
    return (
        f"{role}.url cannot score this row, since vLLM would process its video, its several images or its image "
        f"budget otherwise. Set {role}.placement to sharded instead"
    )


def _concatenate(parts: Sequence[TopK]) -> TopK:
    """Concatenate the ids, logprobs and support of several completions along the token axis."""
    return TopK(
        ids=torch.cat([part.ids for part in parts]),
        logprobs=torch.cat([part.logprobs for part in parts]),
        support=torch.cat([part.support for part in parts]),
    )


def _look_up(rows: Sequence[TokenLogprobs], ids: Tensor) -> Tensor:
    """Return the logprob of each of [tokens, n] `ids` from its token's row, as a tensor of the same shape."""
    logprobs = []
    for row, row_ids in zip(rows, ids.tolist(), strict=True):
        logprobs.append([row[token] for token in row_ids])
    return torch.tensor(logprobs)
