"""A teacher behind vLLM servers. It gives the log-probabilities of a few ids for each token, and no logits."""

import base64
import io
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain, islice
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opsd.alignment import SAME_IDS, Bridge
from opsd.config import LossSettings
from opsd.errors import UserError, blame
from opsd.models import Family
from opsd.teacher.aligned_spans import ScoredSpans
from opsd.teacher.scoring import TeacherInput
from opsd.types import REPORTED_TOP_K, Alignment, Completion, Prompt, TopK, Transcript
from opsd.vllm import GENERATE, RequestInputs, Server, TryAgain, request_inputs, require_same_ids, transcript_inputs

_AT_ONCE = 64  # requests of one rank
_IDS_A_REQUEST = 20  # what a server allows by default
_UNTOUCHED = "default"  # vLLM's label for the weights that it started with


@dataclass(frozen=True)
class Query:
    prompt: Prompt
    inputs: RequestInputs  # of the prompt and the completion
    completion: Completion  # with any observations, as the teacher reads them
    named: Tensor | None = None  # [tokens, k]: the student's likeliest ids, as the teacher numbers them


@dataclass(frozen=True)
class ServedTeacher:
    """Requests and answers are in the teacher's ids. `scores_of` and `spans_of` lead from those to the student's."""

    servers: Sequence[Server]
    family: Family
    width: int  # of the narrowest head. With another vocabulary, of the teacher's own head as far as it has tokens.
    loss: LossSettings
    excess: Sequence[int] = ()  # its ids outside `shared_ids`, if they hold enough of its probability to be taken out
    bridge: Bridge = SAME_IDS
    stop_ids: tuple[int, ...] = ()  # its ids that the loss counts as one

    @property
    def shared_ids(self) -> Sequence[int]:
        """Its ids that take part in the loss. With the student's vocabulary, they are in the student's order."""
        renumbering = self.bridge.renumbering
        return renumbering.teacher_ids[: self.width] if renumbering else range(self.width)

    @property
    def unknown_metrics(self) -> tuple[str, ...]:
        """The loss's metrics that its few log-probabilities do not give, not even as a bound."""
        if self.bridge.translation:
            return ("entropy/teacher", "kl/forward", "kl/reverse", "agreement/top1")
        return ("entropy/teacher",)

    @property
    def context_length(self) -> int:
        """The most tokens that every server scores. A request also needs room for the one token that it samples."""
        limits = [server.max_length - 1 for server in self.servers if server.max_length]
        return min([self.family.context_length, *limits])

    def score(self, inputs: Sequence[TeacherInput]) -> TopK:
        (scores,) = self.score_each([inputs])
        assert scores is not None
        return scores

    def score_each(self, batches: Sequence[Sequence[TeacherInput]]) -> Generator[TopK | None, None, None]:
        """Yield each batch's log-probabilities, or None for an empty one.

        All requests start at once, so the server reads on while the caller trains.
        """
        # Daemon threads, so that neither an error nor a request to stop waits for the other requests.
        with ThreadPool(_AT_ONCE) as pool:
            answers = pool.imap(lambda each: self.ask(*each), self._queries(batches))
            for inputs in batches:
                count = sum(len(teacher_input.completions) for teacher_input in inputs)
                yield self.joined(list(islice(answers, count))) if count else None

    def scores_of(self, parts: Sequence[Any], transcripts: Sequence[Transcript]) -> TopK:
        """Join some completions' log-probabilities into what the loss reads. Each part has its transcript's loss ids.

        This is for a teacher of the student's vocabulary.
        """
        assert not self.bridge.translation
        scores = self.joined(parts)
        student_ids = self._student_ids
        return TopK(
            ids=student_ids[scores.ids],
            logprobs=scores.logprobs,
            support=student_ids[scores.support],
            stop_class=tuple(student_ids[list(self.stop_ids)].tolist()),
            is_renumbered=bool(self.bridge.renumbering),
        )

    def spans_of(self, parts: Sequence[Any], transcripts: Sequence[Transcript]) -> ScoredSpans:
        """Add up some completions' log-probabilities over their spans, for a teacher of another vocabulary."""
        scores = self.joined(parts)
        logprobs = scores.logprobs[:, 0]
        if self.stop_ids:
            is_stop = torch.isin(scores.ids[:, 0], torch.tensor(self.stop_ids))
            logprobs = scores.logprobs[:, 1:].logsumexp(-1).where(is_stop, logprobs)
        alignments = [transcript.alignment for transcript in transcripts if transcript.alignment is not None]
        return ScoredSpans.of(Alignment.joined(alignments), logprobs, self.bridge.stop_class)

    def loss_width(self, student_width: int) -> int:
        """Return how many rows of the student's head get a target from this teacher."""
        return self.bridge.width(student_width, self.width)

    def joined(self, parts: Sequence[Any]) -> TopK:
        return TopK(
            ids=torch.cat([part.ids for part in parts]),
            logprobs=torch.cat([part.logprobs for part in parts]),
            support=torch.cat([part.support for part in parts]),
        )

    def ask(self, server: Server, query: Query) -> TopK:
        """Score one completion: its own ids, the stop ids, the teacher's likeliest, and any that the query names."""
        own_ids = torch.tensor(query.completion)[:, None]
        stop_ids = torch.tensor(self.stop_ids, dtype=torch.long).expand(len(own_ids), -1)
        student_top_k = own_ids[:, :0] if query.named is None else query.named
        named = torch.cat([stop_ids, student_top_k], dim=1)
        count = self._likeliest_count
        # The stop ids may be among its likeliest, and need not be once the loss has shared their probability out.
        asked = count + len(self.stop_ids) if count else 0
        with blame(query.prompt.origin):
            rows, named_logprobs = self._request(server, query, asked, named if named.numel() else None)
            # Some of its likeliest ids may be past the narrowest head, and then more are needed.
            while (lacking := count - min(len(self._usable_ids(row, asked)) for row in rows)) > 0:
                asked += lacking
                rows, _ = self._request(server, query, asked)
            excess_probability = self.probability_of(self.excess, server, query)
        likeliest = torch.tensor([self._usable_ids(row, asked)[:count] for row in rows], dtype=torch.long)
        stop_logprobs, student_top_logprobs = named_logprobs.split([len(self.stop_ids), student_top_k.shape[1]], dim=1)
        logprobs = [_look_up(rows, own_ids), stop_logprobs, _look_up(rows, likeliest), student_top_logprobs]
        support = student_top_k
        if self._own_top_k:
            support = torch.cat([likeliest[:, : self._own_top_k], stop_ids], dim=1)
        return TopK(
            ids=torch.cat([own_ids, stop_ids, likeliest, student_top_k], dim=1),
            logprobs=torch.cat(logprobs, dim=1) - excess_probability.neg().log1p()[:, None],
            support=support,
        )

    def _usable_ids(self, row: dict[int, float], count: int) -> list[int]:
        """Of a token's likeliest `count` ids, list those that every head has, but for the stop ids."""
        return [token for token in _ranked(row, count) if token in self._ordinary_ids]

    @cached_property
    def _ordinary_ids(self) -> frozenset[int]:
        return frozenset(self.shared_ids).difference(self.stop_ids)

    @cached_property
    def _teacher_ids(self) -> Tensor:
        return torch.tensor(self.shared_ids)

    @cached_property
    def _student_ids(self) -> Tensor:
        """The student's id for each of the teacher's. The entries of those outside `shared_ids` are never read."""
        student_ids = torch.zeros(max(self.shared_ids) + 1, dtype=torch.long)
        student_ids[self._teacher_ids] = torch.arange(self.width)
        return student_ids

    def probability_of(self, ids: Sequence[int], server: Server, query: Query) -> Tensor:
        """[tokens], of all of `ids` together."""
        total = torch.zeros(len(query.completion))
        for start in range(0, len(ids), _IDS_A_REQUEST):
            named = torch.tensor(ids[start : start + _IDS_A_REQUEST]).expand(len(total), -1)
            total += self._request(server, query, 0, named)[1].exp().sum(1)
        return total

    def query(self, prompt: Prompt, completion: Completion | Transcript = (), named: Tensor | None = None) -> Query:
        return self._query(prompt, self._prompt_inputs(prompt), Transcript.of(completion), named)

    def can_read(self, transcript: Transcript) -> bool:
        """Return whether a request can express all of an episode's observations."""
        return transcript_inputs(self.family, transcript) is not None

    def _prompt_inputs(self, prompt: Prompt) -> RequestInputs:
        inputs = request_inputs(self.family, prompt)
        if inputs is None:
            raise UserError(f"{prompt.origin}: {cannot_be_served(self.servers[0].role)}")
        return inputs

    def _query(
        self, prompt: Prompt, prompt_inputs: RequestInputs, transcript: Transcript, named: Tensor | None
    ) -> Query:
        inputs = transcript_inputs(self.family, transcript)
        if inputs is None:
            role = self.servers[0].role
            raise UserError(
                f"{prompt.origin}: {role}.url cannot score this episode, since vLLM would process the several images "
                f"or the image budget of one of its observations otherwise. Set {role}.placement to sharded instead"
            )
        # The student's likeliest ids mean nothing in another vocabulary. They are then meant for another teacher.
        teacher_ids = None if named is None or self.bridge.translation else self._teacher_ids[named]
        return Query(prompt, prompt_inputs + inputs, transcript.ids, teacher_ids)

    @property
    def _own_top_k(self) -> int:
        if self.bridge.translation or self.loss.top_k_by != "teacher":
            return 0
        return min(self.loss.top_k or 0, len(self._ordinary_ids))

    @property
    def _likeliest_count(self) -> int:
        """How many of its likeliest ids the loss and the report read. Those of another vocabulary are of no use."""
        return 0 if self.bridge.translation else max(REPORTED_TOP_K, self._own_top_k)

    def _queries(self, batches: Sequence[Sequence[TeacherInput]]) -> Iterator[tuple[Server, Query]]:
        """Yield a query for each completion. Those of one prompt go to one server, which then reads it once."""
        request_inputs_of = cache(self._prompt_inputs)
        for number, teacher_input in enumerate(chain.from_iterable(batches)):
            server = self.servers[number % len(self.servers)]
            prompt = teacher_input.prompt
            for index, completion in enumerate(teacher_input.completions):
                named_ids = teacher_input.student_top_k[index] if teacher_input.student_top_k else None
                yield server, self._query(prompt, request_inputs_of(prompt), Transcript.of(completion), named_ids)

    def _request(
        self, server: Server, query: Query, count: int, named: Tensor | None = None
    ) -> tuple[list[dict[int, float]], Tensor]:
        """For each token, the log-probabilities of itself and of the likeliest `count` ids; and those of `named`."""
        parameters = {
            "max_tokens": 1,
            "temperature": 0,
            "detokenize": False,
            "prompt_logprobs": count,
            "prompt_logprob_start": len(query.prompt) - 1,
            "prompt_logprob_token_ids": None if named is None else named.tolist(),
            "skip_reading_prefix_cache": False,
        }
        body = query.inputs.body(server, parameters)
        return server.with_retries(partial(_scores, server, body, query, named))


def cannot_be_served(role: str) -> str:
    return (
        f"{role}.url cannot score this row, since vLLM would process its video, its several images or its image "
        f"budget otherwise. Set {role}.placement to sharded instead"
    )


def _look_up(rows: Sequence[dict[int, float]], ids: Tensor) -> Tensor:
    return torch.tensor([[row[token] for token in row_ids] for row, row_ids in zip(rows, ids.tolist(), strict=True)])


def _scores(
    server: Server, body: dict[str, Any], query: Query, named: Tensor | None
) -> tuple[list[dict[int, float]], Tensor]:
    answer, count = server.call_once(GENERATE, body), body["sampling_params"]["prompt_logprobs"]
    require_same_ids(server, answer, query.inputs)
    _require_initial_weights(server, answer)
    try:
        given = answer["prompt_logprobs"][len(query.prompt) :]
        rows = [{int(token): float(each["logprob"]) for token, each in row.items()} for row in given]
        stored = b"" if named is None else base64.b64decode(answer["prompt_token_id_logprobs"])
        of_named = torch.tensor(np.load(io.BytesIO(stored)) if stored else [[]] * len(rows)).float()
        is_whole = all(token in row and len(row) >= count for row, token in zip(rows, query.completion, strict=True))
    except (AttributeError, KeyError, TypeError, ValueError):
        is_whole = False
    if not is_whole or (named is not None and of_named.shape != named.shape):
        raise TryAgain("did not give a score for every token")
    if not (np.isfinite([each for row in rows for each in row.values()]).all() and (of_named < 1).all()):
        raise TryAgain("gave scores that are not finite")
    return rows, of_named


def _require_initial_weights(server: Server, answer: dict[str, Any]) -> None:
    """Refuse a server that a run has sampled from. It still has the model's name, but that run's weights."""
    for choice in answer.get("choices", ()):
        if any(span["version"] != _UNTOUCHED for span in choice.get("weight_versions") or ()):
            raise server.error("has had its weights replaced, as by a run that names it in rollout.url. Restart it")


def _ranked(row: dict[int, float], count: int) -> list[int]:
    """A row also has the sampled id, however unlikely."""
    return sorted(row, key=row.__getitem__, reverse=True)[:count]
