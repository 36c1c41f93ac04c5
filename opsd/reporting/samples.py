"""Describes a step's first examples: what each side saw, and each token's divergence. All sizes are capped."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from PIL import Image
from tokenizers.decoders import DecodeStream

from opsd.data import as_plain_message, load_image, load_video
from opsd.errors import blame
from opsd.reporting.sample_files import SampleRecord
from opsd.reporting.token_details import TokenDetail, TokenDetails
from opsd.types import Completion, Example, ImageSource, Rollout, VideoSource, View

MOST_COMPLETIONS = 2  # of a prompt's samples
MOST_TOKENS = 512  # of a completion
MOST_CHARACTERS = 4000  # of a prompt or an answer
MOST_PICTURES = 4  # of a side
PICTURE_SIDE = 448
HEAVIEST = 100  # ids


def describe_step(
    step: int,
    examples: Sequence[Example],
    rollouts: Sequence[Rollout],
    details: TokenDetails,
    tokenizer: Any,
) -> SampleRecord:
    describer = _Describer(details, tokenizer)
    described = [describer.example(example, rollout) for example, rollout in zip(examples, rollouts, strict=False)]
    return {
        "step": step,
        "examples": described,
        "pictures": describer.pictures,
        "loss": float(details.loss.sum()),
        "heaviest": [
            {"id": token, "text": tokenizer.decode([token]), "loss": loss, "count": count}
            for token, loss, count in details.heaviest(HEAVIEST)
        ],
    }


@dataclass
class _Describer:
    details: TokenDetails
    tokenizer: Any
    pictures: list[str] = field(default_factory=list)  # JPEG files in base 64. Both sides often see the same.
    _numbers: dict[ImageSource | VideoSource, list[int]] = field(default_factory=dict)

    def example(self, example: Example, rollout: Rollout) -> dict[str, Any]:
        def completion(ids: Completion, **facts: Any) -> dict[str, Any]:
            tokens = self._tokens(ids, self.details.of_completion(example, ids, MOST_TOKENS))
            return {"tokens": list(islice(tokens, MOST_TOKENS)), "length": len(ids), **facts}

        samples = [trajectory.loss_ids for trajectory in rollout.trajectories]
        distinct = [samples.index(ids) for ids in dict.fromkeys(samples)]
        completions = [completion(samples[index], **rollout.verdict(index)) for index in distinct[:MOST_COMPLETIONS]]
        if rollout.demonstration:
            completions.append(completion(rollout.demonstration.loss_ids, reference=True))
        with blame(example.origin):
            return {
                "id": shortened(str(example.id)),
                "answer": shortened(" | ".join(example.answers)),
                "student": self._side(example.student, rollout.prompt_tokens),
                "teacher": self._side(example.teacher, rollout.teacher_tokens) if example.teacher_role else None,
                "completions": completions,
            }

    def _side(self, view: View, tokens: int) -> dict[str, Any]:
        turns = [
            (message.role, "".join(part if isinstance(part, str) else f"[{part.kind}]\n" for part in message.parts))
            for message in map(as_plain_message, view.messages)
        ]
        turns = [("tools", view.tools)] * bool(view.tools) + turns + [("assistant", view.prefill)] * bool(view.prefill)
        prompt = turns[0][1] if len(turns) == 1 else "\n\n".join(f"{role}: {text}" for role, text in turns)
        pictures = islice((number for source in view.media for number in self._pictures_of(source)), MOST_PICTURES)
        return {"prompt": shortened(prompt), "tokens": tokens, "pictures": list(pictures), "media": len(view.media)}

    def _pictures_of(self, source: ImageSource | VideoSource) -> list[int]:
        """A video is shown by frames from its whole length."""
        if source not in self._numbers:
            frames = [load_image(source)] if isinstance(source, ImageSource) else load_video(source).frames
            chosen = frames[:: -(-len(frames) // MOST_PICTURES)]
            self._numbers[source] = [len(self.pictures) + number for number in range(len(chosen))]
            self.pictures += map(thumbnail, chosen)
        return self._numbers[source]

    def _tokens(self, ids: Completion, details: Mapping[int, TokenDetail]) -> Iterator[dict[str, Any]]:
        for position, text in enumerate(token_texts(self.tokenizer, ids)):
            token: dict[str, Any] = {"text": text}
            if detail := details.get(position):
                token["student"] = _brief(detail.student)
                if detail.teacher is not None and detail.divergence is not None:
                    token |= {"teacher": _brief(detail.teacher), "divergence": _brief(detail.divergence)}
                    token["preferred"] = [
                        [self.tokenizer.decode([each]), _brief(share)] for each, share in detail.preferred
                    ]
            yield token


def token_texts(tokenizer: Any, ids: Completion) -> list[str]:
    """A character that takes several tokens is written with the last of them."""
    stream = DecodeStream(skip_special_tokens=False)
    texts = [stream.step(tokenizer.backend_tokenizer, each) or "" for each in ids[:-1]]
    # The stream would hold back a character that the completion ends in the middle of.
    return [*texts, tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)[sum(map(len, texts)) :]]


def _brief(number: float) -> float:
    return float(f"{number:.4g}")


def shortened(text: str) -> str:
    """From the middle, since the question is often last."""
    half, excess = MOST_CHARACTERS // 2, len(text) - MOST_CHARACTERS
    return text if excess <= 0 else f"{text[:half]}\n[… {excess:,} characters …]\n{text[-half:]}"


def thumbnail(picture: Image.Image) -> str:
    small = picture.copy()
    small.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    small.save(file := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
