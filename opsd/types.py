"""The values that flow through a step, in the order in which it makes them.

Example (a row) -> EncodedExample (each model's prompt) -> Trajectory (a sample) -> Rollout (a row's graded samples)
-> Group (what is trained on) -> PackedSequence (what a model reads)
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property
from itertools import accumulate, chain, compress, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from opsd.plugins import STUDENT, TEACHER, Sample

if TYPE_CHECKING:  # reading data needs no torch, which takes seconds to import
    from numpy import ndarray
    from torch import Tensor

Size = tuple[int, int]  # height, width
Box = tuple[float, float, float, float]  # left, top, right, bottom
Completion = tuple[int, ...]  # the ids that follow a prompt, with the EOS if one was sampled
Rows = TypeVar("Rows", "Tensor", "TopK")  # a row for each id

FOR_EACH_TOKEN = re.compile("(cross_)?attention_mask|.*token_type_ids")  # of a processor's outputs


class VideoShape(NamedTuple):
    frames: int
    height: int
    width: int
    fps: float


@dataclass(frozen=True)
class ImageSlot:
    """The place in a message where the next image goes."""

    kind: ClassVar[str] = "image"


@dataclass(frozen=True)
class VideoSlot:
    kind: ClassVar[str] = "video"


Slot = ImageSlot | VideoSlot


@dataclass(frozen=True)
class Call:
    """A call of a tool."""

    name: str
    arguments: str  # a JSON object, as text so that a message can be hashed
    id: str = ""
    # Why a sampled call cannot be read. It is no part of the repr, by which rows are told apart.
    problem: str = field(default="", repr=False)

    @property
    def function(self) -> dict[str, Any]:
        """The call as transformers' templates read it."""
        return {"name": self.name, "arguments": json.loads(self.arguments)}


@dataclass(frozen=True)
class Message:
    """A turn of a chat, in the one form that every layout is read into. A reply is its thought, text and calls."""

    role: str
    parts: tuple[str | Slot, ...]
    thought: str | None = None  # an empty one says that the reply was written with thinking off
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of the call that a tool's turn answers
    tool_name: str = ""  # of the tool that speaks

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(part for part in self.parts if not isinstance(part, str))


@dataclass(frozen=True)
class ImageSource:
    """An image file, by its path or its bytes, or a region of one."""

    path: Path | bytes
    crop: Box | None = None
    crop_scale: float | None = None  # the coordinate of the far edges; None for pixels


@dataclass(frozen=True)
class VideoSource:
    content: Path | bytes | tuple[Path | bytes, ...]  # a video file, a folder of frames, or the frames' files
    fps: float
    max_frames: int


@dataclass(frozen=True)
class View:
    """What one model is shown. The messages hold one slot for each image and video."""

    messages: tuple[Message, ...]
    images: tuple[ImageSource, ...]
    videos: tuple[VideoSource, ...] = ()
    image_budget: int | None = None  # images are scaled down until none takes more tokens
    tools: str = ""  # their schemas, as JSON
    prefill: str = ""  # the start of the reply, which the model continues
    # These two are set only for episodes. They are no part of the repr, by which rows are told apart.
    runs_calls: bool = field(default=False, repr=False)  # so the model must be told how to write them
    opening_texts: tuple[str, ...] = field(default=(), repr=False)  # what `reset` added, in which no tag counts

    @property
    def media(self) -> tuple[ImageSource | VideoSource, ...]:
        return self.images + self.videos


class ColumnRole(StrEnum):
    """What a row's column was taken for. The roles of media have the names of their fields."""

    UNREAD = auto()
    OTHER = auto()  # read, in a way that no later stage asks about
    PROMPT = auto()
    SYSTEM = auto()
    TEMPLATE = auto()  # read by `data.prompt_template`
    OPTIONS = auto()
    REJECTION = auto()  # says that the row's reply is wrong
    IMAGES = auto()
    VIDEOS = auto()
    TEACHER_IMAGES = auto()
    TEACHER_VIDEOS = auto()
    NUMBERED_IMAGES = auto()
    IMAGE_ID = auto()
    BOX_BY_SIZE = auto()


@dataclass(frozen=True)
class Example:
    id: str | int
    origin: str  # the file and line, for error messages
    student: View
    teacher: View  # of the row's own teacher; the student's, if nothing reads that one
    answers: tuple[str, ...]  # any of them is right
    fields: Mapping[str, Any]  # every column and the native fields, for templates and rewards
    source: str = ""  # the name of its file or dataset
    options: tuple[str, ...] = ()  # of a multiple-choice question, from A on. Its first answer is then the letter.
    demonstration: Message | None = None  # the row's own reply, which `sft` trains on
    roles: Mapping[str, ColumnRole] = field(default_factory=dict, compare=False)  # by column
    teacher_role: str | None = TEACHER  # which teacher is the row's own
    others: Mapping[str, View] = field(default_factory=dict)  # of further teachers, by role
    scenario: str = ""  # what tells an environment's rows apart beside their prompts, which may all be the same
    # The row's columns as its file has them, for an environment's `reset`. It is empty in other runs.
    written: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def views(self) -> dict[str, View]:
        """By role, the student's first."""
        own = {self.teacher_role: self.teacher} if self.teacher_role else {}
        return {STUDENT: self.student, **own, **self.others}

    def role_for(self, read: str) -> str | None:
        """The teacher that a plug-in means by `read`, in which TEACHER stands for the row's own."""
        return self.teacher_role if read == TEACHER else read

    def with_views(self, change: Callable[[str, View], View]) -> Example:
        views = {role: change(role, view) for role, view in self.views.items()}
        others = {role: views[role] for role in self.others}
        return replace(self, student=views[STUDENT], teacher=views[self.teacher_role or STUDENT], others=others)


@dataclass(frozen=True, eq=False)
class EncodedImage:
    """A video is one of these too, with its frames for tiles."""

    tiles: Tensor  # what the tower reads; its output has one entry for each
    size: Size  # before tiling
    tokens: int  # how many features the model makes of it
    grid: tuple[int, ...] = ()  # how the tiles lie, where the tower reads several together; frames first
    is_video: bool = False

    @cached_property
    def digest(self) -> bytes:
        """Equal for equal tower inputs, whichever file or processor they came from."""
        return hashlib.sha256(self.tiles.contiguous().numpy().data).digest() + repr(self.grid).encode()

    def cut(self, count: int) -> list[EncodedImage]:
        """Splits the tiles into `count` parts that a tower can read separately. Some may be empty."""
        units = self.grid[0] if self.grid else len(self.tiles)
        shares = self.tiles.unflatten(0, (units, -1)).tensor_split(count)
        return [
            replace(self, tiles=share.flatten(0, 1), grid=self.grid and (len(share), *self.grid[1:]))
            for share in shares
        ]


class ImagePrefix(NamedTuple):
    """A prompt up to the end of its last image. Questions about one image have equal prefixes."""

    length: int
    digest: bytes


@dataclass(frozen=True, eq=False)
class Prompt:
    """Unpadded ids and the images that fill their placeholders."""

    ids: Tensor  # [tokens], on the CPU
    images: tuple[EncodedImage, ...]  # videos last
    placeholder_ids: tuple[int, ...]  # the images' first
    grid_positions: Tensor | None = None  # [axes, tokens], for a model whose positions have several axes
    inputs: Mapping[str, Tensor] = field(default_factory=dict)  # the processor's other outputs, on the plain path
    origin: str = "a prompt"  # its row, for error messages
    view: View | None = None  # what it was made from, for a server that runs the processor itself
    text: str = ""  # as the chat template wrote it, with one marker for each image

    def __post_init__(self) -> None:
        features = sum(image.tokens for image in self.images)
        if len(self.image_positions) != features:
            raise ValueError(f"the prompt has {len(self.image_positions)} image placeholders for {features} features")

    def __len__(self) -> int:
        return len(self.ids)

    def followed_by(self, completion: Sequence[int] | Transcript) -> Prompt:
        """Return a longer prompt, which goes on with a completion or the start of one."""
        import torch

        transcript = Transcript.of(completion)
        pieces = [piece for _, piece in transcript.illustrated]
        images = chain(self.images, *(piece.images for piece in pieces))
        grid = self.grid_positions
        if grid is not None:
            grid = torch.cat([grid, transcript.positions_after(self)], dim=1)
        return replace(
            self,
            ids=torch.cat([self.ids, self.ids.new_tensor(transcript.ids)]),
            images=tuple(sorted(images, key=lambda image: image.is_video)),
            grid_positions=grid,
            inputs=joined_inputs(self, transcript),
        )

    @cached_property
    def id_array(self) -> ndarray:
        return self.ids.numpy()

    @cached_property
    def image_positions(self) -> Tensor:
        """In the order of `images`, whatever the order in the text."""
        return (self.ids == self.ids.new_tensor(self.placeholder_ids)[:, None]).nonzero()[:, 1]

    @cached_property
    def next_position(self) -> int:
        """The position of a completion's first token."""
        return len(self) if self.grid_positions is None else int(self.grid_positions.max()) + 1

    @cached_property
    def image_prefix(self) -> ImagePrefix:
        length = int(self.image_positions.max()) + 1 if len(self.image_positions) else 0
        numbered = [each[..., :length].tolist() for each in (self.ids, self.grid_positions) if each is not None]
        shown = [(image.digest, image.size, image.is_video) for image in self.images]
        return ImagePrefix(length, hashlib.sha256(repr((numbered, shown)).encode()).digest())


@dataclass(frozen=True, eq=False)
class Transcript:
    """All that one model reads after its prompt: the sampled ids, and any observations as that model encodes them."""

    ids: Completion
    loss_mask: tuple[bool, ...]
    # The observations that hold images, each with the index of its first id. Others need no more than their ids.
    illustrated: tuple[tuple[int, Prompt], ...] = ()

    @classmethod
    def of(cls, completion: Sequence[int] | Transcript) -> Transcript:
        """Take bare ids for a transcript in which all were sampled."""
        if isinstance(completion, Transcript):
            return completion
        return cls(tuple(completion), (True,) * len(completion))

    def __len__(self) -> int:
        return len(self.ids)

    def with_turn(self, ids: Completion) -> Transcript:
        return Transcript(self.ids + ids, self.loss_mask + (True,) * len(ids), self.illustrated)

    def with_observation(self, observation: Prompt) -> Transcript:
        illustrated = self.illustrated
        if observation.images:
            illustrated += ((len(self.ids), observation),)
        ids = self.ids + tuple(observation.ids.tolist())
        return Transcript(ids, self.loss_mask + (False,) * len(observation), illustrated)

    @property
    def loss_positions(self) -> list[int]:
        """The index in `ids` of each id that was sampled."""
        return list(compress(range(len(self.ids)), self.loss_mask))

    def at_loss_ids(self, rows: Rows) -> Rows:
        """Pick the sampled ids' rows. Sending their positions makes the host wait, so only a mask that cuts does."""
        return rows if all(self.loss_mask) else rows[self.loss_positions]

    def positions_after(self, prompt: Prompt) -> Tensor:
        """Number the ids behind a prompt, as [ids], or as [axes, ids] if its positions have several axes."""
        import torch

        positions = prompt.next_position + torch.arange(len(self.ids))
        if prompt.grid_positions is None:
            return positions
        positions = positions.repeat(len(prompt.grid_positions), 1)
        for start, observation in self.illustrated:
            assert observation.grid_positions is not None
            end = start + len(observation)
            positions[:, start:end] = positions[0, start] + observation.grid_positions
            # An image takes fewer positions than it has tokens.
            positions[:, end:] -= len(observation) - observation.next_position
        return positions


def joined_inputs(prompt: Prompt, transcript: Transcript) -> dict[str, Tensor]:
    """Join the processor's outputs for a prompt and for the observations that follow it, for the plain path.

    Media are stacked and padded with zeros, as a processor does for a batch. A model takes them in that order.
    """
    import torch

    pieces = [(0, prompt), *((len(prompt) + start, piece) for start, piece in transcript.illustrated)]
    joined = {}
    for name in dict.fromkeys(name for _, piece in pieces for name in piece.inputs):
        given = [(start, piece.inputs[name]) for start, piece in pieces if name in piece.inputs]
        tensors = [tensor for _, tensor in given]
        if FOR_EACH_TOKEN.fullmatch(name):
            # Prompts and observations end in text, so all other text is marked as the last token is.
            marks = tensors[0][:, [-1] * (len(prompt) + len(transcript))]
            for start, tensor in given:
                marks[:, start : start + tensor.shape[1]] = tensor
            joined[name] = marks
        elif len(tensors) == 1:
            joined[name] = tensors[0]
        else:
            joined[name] = torch.cat([_padded_like(tensor, tensors) for tensor in tensors])
    return joined


def _padded_like(tensor: Tensor, others: Sequence[Tensor]) -> Tensor:
    """Pad all axes but the first to the largest size that any of the others has."""
    sizes = [max(other.shape[axis] for other in others) for axis in range(1, tensor.ndim)]
    padded = tensor.new_zeros(len(tensor), *sizes)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


@dataclass(frozen=True)
class EncodedExample:
    """An example, and the prompt that each model reads for it."""

    example: Example
    prompts: Mapping[str, Prompt]  # by role

    @property
    def student(self) -> Prompt:
        return self.prompts[STUDENT]

    @property
    def prompt_tokens(self) -> int:
        """The length of the longest prompt, since every model must fit the token budget."""
        return max(len(prompt) for prompt in self.prompts.values())


class FinishReason(StrEnum):
    STOP_ID = auto()
    STOP_STRING = auto()
    LENGTH = auto()
    TURNS = auto()  # an episode has had `rollout.max_turns`
    ENVIRONMENT = auto()  # its `step` has ended the episode

    @classmethod
    def of(cls, ids: Completion, stop_ids: Collection[int], max_new_tokens: int) -> FinishReason:
        """Tell why a finished completion ended. Every engine asks here, so that they agree on a stop at the cap."""
        if ids[-1] in stop_ids:
            return cls.STOP_ID
        if len(ids) >= max_new_tokens:
            return cls.LENGTH
        return cls.STOP_STRING


@dataclass(frozen=True)
class Observation:
    """What tools or an environment give a model to read. The messages hold one slot for each image."""

    messages: tuple[Message, ...]  # the results of a turn's calls, in their order, or one turn of the user
    images: tuple[ImageSource, ...] = ()

    @property
    def text(self) -> str:
        return "\n".join(message.text for message in self.messages)


@dataclass(frozen=True)
class Exchange:
    """One turn of an episode, and what answered it."""

    ids: Completion  # as they were sampled
    finish_reason: FinishReason  # of the turn
    text: str  # as graders and `step` read it
    reply: Message  # the same, parsed into its thought, words and calls
    results: tuple[bool, ...] = ()  # whether each call succeeded. It is empty if they were not run.
    observation: Observation | None = None  # None if the model did not go on to read one


@dataclass(frozen=True)
class EpisodeRecord:
    """An episode in a form that belongs to no model, so that each can write the observations in its own way."""

    opening: Observation | None  # what `reset` added to the prompt
    exchanges: tuple[Exchange, ...]
    reward: float | None = None  # from `get_reward`
    dropped_observation: bool = False  # whether it ended because its last turn's observation would have passed the cap


@dataclass(frozen=True)
class Trajectory:
    """One completion as an engine returns it, or a whole episode.

    Models read all of `ids`. Graders, plug-ins, the loss and the metrics are given only `loss_ids`, so none of them can
    count a token that the mask leaves out.
    """

    ids: Completion
    loss_mask: tuple[bool, ...]  # for each id
    finish_reason: FinishReason
    # Of each of `loss_ids`, at a temperature of 1. None where the sampler ran on the student's own weights. Where that
    # took over an episode from a server, there are only those of the server's turns, which come first.
    sampler_logprobs: tuple[float, ...] | None = None
    episode: EpisodeRecord | None = None

    def __post_init__(self) -> None:
        if len(self.loss_mask) != len(self.ids):
            raise ValueError(f"the loss mask has {len(self.loss_mask)} entries for {len(self.ids)} ids")
        if not any(self.loss_mask):
            raise ValueError("the loss mask leaves out every id")
        if self.sampler_logprobs is not None and len(self.sampler_logprobs) > sum(self.loss_mask):
            raise ValueError(f"there are {len(self.sampler_logprobs)} log-probabilities for {sum(self.loss_mask)} ids")

    @classmethod
    def unmasked(
        cls, ids: Completion, finish_reason: FinishReason, sampler_logprobs: tuple[float, ...] | None = None
    ) -> Trajectory:
        """Make a trajectory in which every id carries loss."""
        return cls(ids, (True,) * len(ids), finish_reason, sampler_logprobs)

    @property
    def opening(self) -> Observation | None:
        return self.episode.opening if self.episode else None

    @property
    def loss_ids(self) -> Completion:
        return tuple(compress(self.ids, self.loss_mask))

    @property
    def loss_positions(self) -> list[int]:
        """The index in `ids` of each of `loss_ids`."""
        return list(compress(range(len(self.ids)), self.loss_mask))


@dataclass(frozen=True)
class Replies:
    """What a model answered to one prompt."""

    texts: Sequence[str]  # as the model's users would read them
    ids: Sequence[Completion]
    image_size: Size | None = None  # of the first image, as it was resized for the model
    episodes: Sequence[EpisodeRecord] = ()  # for each reply, whose text is then that of its last turn
    environments: Sequence[Any] = ()  # the instance that each episode was played in


@dataclass(frozen=True)
class Grades:
    """For each of one prompt's replies. A list that was not asked for is empty."""

    correct: list[bool]
    rewards: dict[str, list[float | None]]  # by function
    totals: list[float]  # their weighted sums
    scores: list[float] = field(default_factory=list)  # `correct` as 0 or 1, or a benchmark's partial credit
    feedback: list[str] = field(default_factory=list)  # what the functions said, if any of them did


@dataclass(frozen=True)
class Routed:
    """The objectives, with their weights, that train on one prompt's samples and on its demonstration."""

    samples: Sequence[Mapping[str, float]]
    demonstration: Mapping[str, float]
    outcomes: list[str]  # of each sample; empty where routing does not depend on them
    advantages: list[float]  # of each sample; empty without rewards


@dataclass(frozen=True)
class Rollout:
    """One example's graded samples. It has no pixels, so it is small enough to send to every rank."""

    id: str | int
    source: str
    prompt_tokens: int
    teacher_tokens: int
    trajectories: tuple[Trajectory, ...]  # the samples; none where only the demonstration is trained
    demonstration: Trajectory | None  # the row's own reply, if it is trained
    texts: list[str]
    cites_hint: list[bool]
    grades: Grades
    routed: Routed

    def verdict(self, sample: int) -> dict[str, Any]:
        """A sample's grades under their names in the logs. Only those that routing needed are known."""
        known: dict[str, Sequence[Any]] = {
            "correct": self.grades.correct,
            "reward": self.grades.totals,
            "route": self.routed.outcomes,
            "feedback": self.grades.feedback,
        }
        return {name: values[sample] for name, values in known.items() if values}


@dataclass(frozen=True, eq=False)
class Target:
    """How one completion is trained."""

    trajectory: Trajectory
    sample: Sample  # as plug-ins see it. Its ids are the trajectory's `loss_ids`.
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # by objective: [loss ids], their shares of the loss
    old_logprobs: Tensor | None = None  # [loss ids], only where a step has several updates
    student_top_k: Tensor | None = None  # [all ids, k], for a served teacher to score


LIKELIEST = 5  # of a teacher's ids for each token, which the report shows


@dataclass(frozen=True, eq=False)
class TopK:
    """All that is known of a served teacher's distributions. Each tensor has a row for each token."""

    ids: Tensor  # the sampled one, then its `LIKELIEST` in order, then any others. An id may recur.
    logprobs: Tensor  # of those
    support: Tensor  # the ids that `loss.top_k` takes; none without it

    def __getitem__(self, tokens: slice | list[int]) -> TopK:
        return TopK(self.ids[tokens], self.logprobs[tokens], self.support[tokens])

    def split(self, lengths: Sequence[int]) -> list[TopK]:
        return [self[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


@dataclass(frozen=True)
class Group:
    """An example's completions that are trained, and the prompt that each model reads before them.

    Episodes that an environment opened differently have different prompts, and so lie in different groups.
    """

    example: Example
    # By role, and then by `Sample.index`, since a context can give each sample a prompt of its own, or none.
    prompts: Mapping[str, Mapping[int, Prompt]]
    targets: tuple[Target, ...]
    prompt_tokens: int  # what the prompt costs of the token budget
    transcripts: Mapping[str, Mapping[int, Transcript]] = field(default_factory=dict)  # of episodes, like `prompts`

    @property
    def student(self) -> Prompt:
        """The student's prompt, which all completions share."""
        return next(iter(self.prompts[STUDENT].values()))

    @property
    def completions(self) -> tuple[Transcript, ...]:
        """What the student reads after its prompt, for each target."""
        return tuple(self.transcript(STUDENT, target) for target in self.targets)

    @property
    def completion_tokens(self) -> int:
        return sum(map(self.tokens_of, self.targets))

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def transcript(self, role: str, target: Target) -> Transcript:
        """Return what a model reads of a target."""
        trajectory = target.trajectory
        if trajectory.episode:
            return self.transcripts[role][target.sample.index]
        return Transcript(trajectory.ids, trajectory.loss_mask)

    def tokens_of(self, target: Target) -> int:
        """Count what a target costs of the token budget. A teacher may make more tokens of an observation."""
        index = target.sample.index
        lengths = [len(by_index[index]) for by_index in self.transcripts.values() if index in by_index]
        return max([len(target.trajectory.ids), *lengths])

    def teachers_of(self, target: Target) -> tuple[str, ...]:
        """List the roles of the teachers that have a prompt for this completion."""
        roles = (role for role, prompts in self.prompts.items() if target.sample.index in prompts)
        return tuple(role for role in roles if role != STUDENT)

    def with_targets(self, targets: Sequence[Target]) -> Group:
        return replace(self, targets=tuple(targets))

    def part(self, indices: Sequence[int]) -> Group:
        return self.with_targets([self.targets[index] for index in indices])


MicroBatch = list[Group]  # an empty one runs a dummy token
KeysAndValues = tuple["Tensor", "Tensor"]  # each [1, heads, tokens, dim]
KVStates = dict[int, KeysAndValues]  # by layer, of all prompts' tokens
RecurrentState = tuple["Tensor", ...]  # all that a recurrent layer remembers; each is [sequences, ...]
RecurrentStates = dict[int, list[dict[int, RecurrentState]]]  # by layer, for each prompt, by the tokens read so far


@dataclass(frozen=True, eq=False)
class PrefixCache:
    """Prompts that a model has already read. A packed sequence can start from the states of its layers."""

    prompts: tuple[Prompt, ...]
    rows: tuple[ndarray, ...]  # where each prompt's tokens lie in `states`. Prompts that begin alike share those.
    states: KVStates
    recurrent: RecurrentStates


@dataclass(frozen=True, eq=False)
class Prefill(PrefixCache):
    """A pass over whole prompts, from which sampling starts. Taken with gradients on, it also serves training."""

    hidden: Tensor  # [prompts, hidden], at the end of each


@dataclass(frozen=True)
class Segment:
    """One prompt's stretch of a packed sequence: the prompt, then the tokens fed for each completion."""

    prompt: int  # the tokens that are fed, so without the shared prefix
    completions: tuple[int, ...]
    prefix_length: int = 0  # the prompt's first tokens, whose keys and values another prompt has computed
    prefix_owner: int = 0  # that prompt's index, counting the prefix cache's prompts and then the sequence's
    image_prefix_length: int = 0  # where another prompt may branch off from this one


@dataclass(frozen=True, eq=False)
class PackedSequence:
    """Several prompts and their completions, end to end without padding. Its own tensors are on the CPU."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] or [axes, tokens]
    segments: tuple[Segment, ...]
    images: tuple[EncodedImage, ...]
    image_positions: Tensor  # where the images' features go, in order
    logits_indices: Tensor  # the positions whose hidden states are wanted
    samples: tuple[tuple[Prompt, Transcript], ...]  # the same work, unpacked, in the order of `logits_indices`
    prefix_cache: PrefixCache | None = None


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Inputs are [batch, heads, tokens, dim]. The result is [batch, tokens, heads, dim]."""


class Scan(Protocol):
    def __call__(self, inputs: Tensor, state: RecurrentState | None) -> tuple[Tensor, RecurrentState]:
        """A recurrent layer over [sequences, tokens, channels], from `state` or from the start."""


class Recurrence(Protocol):
    def __call__(self, layer: int, scan: Scan, inputs: Tensor) -> Tensor:
        """Scans each stretch of [1, tokens, channels] from the state that precedes it."""
