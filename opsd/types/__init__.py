"""The frozen values that flow through a training step.

A step makes them in this order, which is also a good order to read them in:

1. `Example` (`examples.py`): a checked row, with the messages and media that each model is shown.
2. `EncodedExample` (`prompts.py`): the example with a tokenized `Prompt` for each model.
3. `Trajectory` (`trajectories.py`): one completion or episode that the student sampled.
4. `Rollout` (`trajectories.py`): one example's samples, graded and routed to their objectives.
5. `Group` (`groups.py`): the samples to train on, with their prompts and the loss weight of each token.
6. `PackedSequence` (`sequences.py`): several groups joined into the input of one forward pass.

`alignments.py` is needed only for a teacher that has another tokenizer than the student.

A model is identified by its role, which is its place in the settings: `student`, `teacher` or `teachers.NAME`.
"""

from opsd.types.alignments import Alignment
from opsd.types.examples import (
    Box,
    Call,
    ColumnRole,
    Example,
    ImageSlot,
    ImageSource,
    Message,
    Size,
    Slot,
    VideoShape,
    VideoSlot,
    VideoSource,
    View,
)
from opsd.types.groups import REPORTED_TOP_K, Group, MicroBatch, Target, TopK, filter_targets, targets_of
from opsd.types.prompts import (
    PER_TOKEN_OUTPUTS,
    Completion,
    EncodedExample,
    EncodedImage,
    ImagePrefix,
    Prompt,
    Transcript,
)
from opsd.types.sequences import (
    Attention,
    KVStates,
    PackedSequence,
    Prefill,
    PrefixCache,
    Recurrence,
    RecurrentState,
    RecurrentStates,
    Scan,
    Segment,
)
from opsd.types.trajectories import (
    EpisodeRecord,
    Exchange,
    FinishReason,
    Grades,
    Observation,
    Replies,
    Rollout,
    Routed,
    Trajectory,
)
