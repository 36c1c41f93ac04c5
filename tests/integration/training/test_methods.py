"""The methods that recipes need, over several steps: each against a naive trainer, and after a kill."""

import signal
from functools import partial

import pytest
import torch

from tests.support.files import read_rows, write_rows
from tests.support.interruptions import train_until
from tests.support.naive import LAYOUTS, LINEAR_STEPS, Naive, chosen, kl
from tests.support.objectives import dense_divergence
from tests.support.oracle import load_plain
from tests.support.ranks import train
from tests.support.runs import assert_identical, undocumented

LUCKY = {"data.answer_match": "tests.support.rewards:lucky"}


@pytest.fixture(scope="module")
def check(tmp_path_factory, base, student):
    def check(settings, method, steps=2):
        """The last checkpoint before the kill is that of the last step but one."""
        fixed = {"data.shuffle": False, "train.steps": steps, "rollout.max_new_tokens": 6, "train.save_every": 0}
        settings, naive = base | LINEAR_STEPS | fixed | settings, None
        for ranks, stage, budget in LAYOUTS:
            settings |= {"train.zero_stage": stage, "train.max_tokens_per_micro_batch": budget}
            result = train(tmp_path_factory.mktemp("method"), settings, ranks).succeeded()
            naive = naive or Naive(student, settings["data.train"], result.rollouts).train(method, steps)
            naive.assert_matches(result)
        folder, settings = tmp_path_factory.mktemp("killed"), settings | {"train.save_every": steps - 1}
        train_until(steps, folder, settings, ranks, signal.SIGKILL)
        resumed = train(folder, settings, ranks).succeeded()
        assert f"Resuming after step {steps - 1}" in resumed.output and "has changed" not in resumed.output
        assert_identical(resumed, result)
        return result

    return check


@pytest.fixture(scope="module")
def large(teacher):
    return load_plain(teacher).requires_grad_(False)


def advantages(group):
    rewards = torch.tensor([each.reward for each in group], dtype=torch.float64)
    return dict(zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True))


def divergences(naive, teacher, replies, **settings):
    pairs = ((naive.read(naive.student, each), naive.read_privileged(teacher, each), each.ids) for each in replies)
    return [dense_divergence(*pair, **settings) for pair in pairs]


def test_ppo_over_mini_batches_and_epochs(check):
    def method(naive, step):
        groups, before = naive.groups(step), naive.snapshot()
        for part in (groups[:3], groups[3:]) * 2:
            terms = []
            for reply, advantage in (item for group in part for item in advantages(group).items()):
                now, then = (chosen(naive.read(model, reply), reply, 0.8) for model in (naive.student, before))
                ratio = (now - then).exp()
                terms.append(-torch.min(ratio * advantage, ratio.clamp(0.9, 1.15) * advantage))
            yield torch.cat(terms).mean()

    settings = {"loss.routing": "grpo", "loss.ratio_clip": [0.1, 0.15], "rollout.temperature": 0.8}
    result = check(LUCKY | settings | {"train.mini_batches": 2, "train.ppo_epochs": 2}, method)
    assert all(0.05 < step["ratio/clipped"] < 0.95 for step in result.steps)
    assert undocumented(name for name in result.steps[0] if "tests.support" not in name) == []


def test_sdpo_with_siblings_feedback_a_capped_ratio_and_an_ema(check):
    kinds, average = set(), None

    def told(reply, group):
        right = [each for each in group if each.reward >= 0.5 and each is not reply]
        kinds.add("sibling" if right else "feedback" if reply.feedback else "nothing")
        if right:
            return f"This solution is correct:\n{right[0].text.strip()}"
        return reply.feedback and f"An attempt failed, with this feedback:\n{reply.feedback}"

    def method(naive, step):
        nonlocal average
        groups, before, average = naive.groups(step), naive.snapshot(), average or naive.snapshot()
        for part in (groups[:2], groups[2:4], groups[4:]):
            losses = []
            for reply, context in ((each, told(each, group)) for group in part for each in group):
                s = naive.read(naive.student, reply)
                t = naive.read(
                    average, reply, f"{reply.row['prompt']}\n\n{context}\n\nNow solve the question yourself."
                )
                ratio = (chosen(s, reply) - chosen(naive.read(before, reply), reply)).exp().detach().clamp(max=1.01)
                losses.append((ratio * dense_divergence(s, t, reply.ids, top_k=20)).mean() * bool(context))
            yield torch.stack(losses).mean()
        with torch.no_grad():
            for theirs, ours in zip(average.parameters(), naive.student.parameters(), strict=True):
                theirs.lerp_(ours, 0.3)

    settings = {"teacher.model": "ema", "teacher.ema_rate": 0.3, "teacher.context": "sibling", "train.mini_batches": 3}
    settings |= {"loss.top_k": 20, "loss.ratio_cap": 1.01, "loss.reduction": "sample_mean"}
    result = check(settings | {"reward.functions": "tests.support.rewards:lucky_with_feedback"}, method)
    assert kinds == {"sibling", "feedback", "nothing"} and 0 < result.steps[0]["context/teacher"] < 1
    assert result.steps[0]["ratio/clipped"] > 0
    assert "Now solve the question yourself" in (result.folder / "samples/step-000001.json").read_text()


def test_a_teacher_that_is_replaced_every_second_step(check):
    teacher = None

    def method(naive, step):
        nonlocal teacher
        teacher = naive.snapshot() if step in (1, 3) else teacher
        yield torch.cat(divergences(naive, teacher, naive.samples(step))).mean()

    check({"teacher.model": "live", "teacher.update_every": 2, "rollout.samples_per_prompt": 1}, method, steps=4)


def test_sft_first_and_then_a_share_on_the_datas_own_replies(check, large):
    def method(naive, step):
        if step == 1:
            replies = list(map(naive.reference, naive.rows))
            yield -torch.cat([chosen(naive.read(naive.student, each), each) for each in replies]).mean()
        else:
            unsampled = [row for row, group in zip(naive.rows, naive.groups(step), strict=True) if not group]
            assert len(unsampled) == {2: 4, 3: 3}[step]  # half of 14
            replies = naive.samples(step) + list(map(naive.reference, unsampled))
            yield torch.cat(divergences(naive, large, replies)).mean()

    first, second, _ = check({"train.sft_steps": 1, "loss.off_policy_share": 0.5}, method, steps=3).steps
    assert "kl/forward" not in first and first["loss/sft"] == first["loss"] and second["loss/distil"] == second["loss"]


@pytest.mark.parametrize(
    "loss",
    [
        {"top_k": 10, "top_k_by": "teacher"},
        {"top_k": 10, "top_k_tail": False, "beta": 1},
        {"sampled_token": True, "sampled_token_clamp": 0.5},
    ],
    ids=["the teacher's top k and a tail", "the student's top k renormalised", "a clamped sampled token"],
)
def test_a_variant_of_the_divergence(check, large, loss):
    def method(naive, step):
        yield torch.cat(divergences(naive, large, naive.samples(step), **loss)).mean()

    check({"loss": loss, "rollout.samples_per_prompt": 2}, method)


def test_a_kl_penalty_to_the_initial_student(check):
    """The rows' teacher prompts must not reach it."""

    def method(naive, step):
        terms = []
        for reply, advantage in (item for group in naive.groups(step) for item in advantages(group).items()):
            s = naive.read(naive.student, reply)
            terms.append(-advantage * chosen(s, reply) + 3 * kl(s, naive.read(naive.initial, reply)))
        yield torch.cat(terms).mean()

    first, second = check(LUCKY | {"loss.routing": {"grpo": 1, "kl": 3}}, method).steps
    assert abs(first["loss/kl"]) < 1e-6 and second["loss/kl"] > 1e-3


def test_a_column_chooses_each_rows_teacher(check, large, teacher, rows):
    names = ["org/large-v1.5", "hinted", "teacher", "hinted", "org/large-v1.5", "teacher", "hinted"]
    chosen_rows = [row | {"expert": name} for row, name in zip(read_rows(rows), names, strict=True)]
    average = None

    def method(naive, step):
        nonlocal average
        average, terms = average or naive.snapshot(), []
        for reply in naive.samples(step):
            read = {
                "teacher": partial(naive.read_privileged, naive.initial, reply),
                "org/large-v1.5": partial(naive.read_privileged, large, reply),
                "hinted": partial(naive.read, average, reply, f"It is a. {reply.row['prompt']}"),
            }
            loss = dense_divergence(naive.read(naive.student, reply), read[reply.row["expert"]](), reply.ids)
            terms.append(loss * 0.5 ** torch.arange(len(loss)))
        yield torch.cat(terms).mean()
        with torch.no_grad():
            for theirs, ours in zip(average.parameters(), naive.student.parameters(), strict=True):
                theirs.lerp_(ours, 0.5)

    hinted = {"model": "ema", "ema_rate": 0.5, "prompt_template": "It is {{ answer }}. {{ prompt }}"}
    settings = {"teacher.model": "self", "teachers": {"org/large-v1.5": {"model": teacher}, "hinted": hinted}}
    settings |= {"data.train": write_rows(rows.replace("rows.jsonl", "experts.jsonl"), chosen_rows)}
    settings |= {"loss.token_weights": {"name": "position_decay", "arguments": {"rate": 0.5}}}
    check(settings | {"data.teacher_column": "expert", "rollout.samples_per_prompt": 2}, method)
