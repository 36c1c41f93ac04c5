"""After sampling, the Python that a step runs does not grow with the length of its completions."""

import json
import sys
from collections import Counter
from functools import partial

from tests.support.checks.training.runs import NO_CHECKPOINTS, write_text_task
from tests.support.files import REPOSITORY
from tests.support.parts import trajectories_of
from tests.support.ranks import train
from tests.support.steps import around_each_step

# By step. The first fills the caches. Both lengths end in the same span of positions, so the metrics are the same.
LENGTHS = {1: 17, 2: 17, 3: 63}


def count_lines_in_each_step(folder):
    from opsd.step.sampling import Sampled, Sampling
    from opsd.types import Replies

    def sample(_, batch, reuse):
        length = LENGTHS[batch.step]
        completions = [range(100, 100 + length), range(101, 102 + length)]
        trajectories = tuple(trajectories_of(completions))
        replies = Replies(["a", "b"], [trajectory.ids for trajectory in trajectories])
        return Sampled(dict.fromkeys(batch.encoded, trajectories), dict.fromkeys(batch.encoded, replies))

    def traced(_, take, step):
        lines = Counter()
        package = str(REPOSITORY / "opsd")

        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(package):
                return None
            lines[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1
            return trace

        sys.settrace(trace)
        output = take()
        sys.settrace(None)
        (folder / f"lines-{step}.json").write_text(json.dumps(lines))
        return output

    Sampling.sample = sample
    around_each_step(traced)


def test_longer_completions_run_no_line_more_often(tmp_path):
    """Each step has rewards, token weights, two updates, a plug-in, and the details for the report."""
    settings = write_text_task(tmp_path / "task") | NO_CHECKPOINTS
    settings |= {"train.steps": 3, "train.prompts_per_step": 2, "train.ppo_epochs": 2, "data.shuffle": False}
    settings |= {"rollout.samples_per_prompt": 2, "rollout.max_new_tokens": 100, "logging.rollouts_every": 1}
    settings |= {"loss.routing": ["distil", "grpo", "examples.jsd:jsd"], "loss.token_weights": "position_decay"}
    settings |= {"loss.chunk_tokens": 512, "reward.functions": "tests.support.rewards:length"}
    result = train(tmp_path, settings, prepare=partial(count_lines_in_each_step, tmp_path)).succeeded()
    assert [step["completion/tokens"] for step in result.steps] == [70, 70, 254]

    short, long = (Counter(json.loads((tmp_path / f"lines-{step}.json").read_text())) for step in (2, 3))
    assert any("chunked_loss.py" in line for line in long)
    assert dict(long - short) == {}
