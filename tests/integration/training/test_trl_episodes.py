"""With the same forced turns, opsd's episodes and loss are those of TRL's DistillationTrainer."""

import json
from itertools import pairwise

import pytest

import opsd
from tests.support import checkpoints
from tests.support.files import read_rows, write_rows
from tests.support.forced_turns import forcing_opsd, qwen3_tokenizer
from tests.support.trl_baseline import train_with_trl

MAX_TURNS = 3
MAX_NEW_TOKENS = 240


def repeat(text: str, times: int) -> str:
    """Repeats a text.

    Args:
        text: What to repeat.
        times: How often.
    """
    if times < 0:
        raise ValueError(f"can't repeat {times} times")
    return text * times


class Account:
    def reset(self, balance, **row):
        self.balance = balance
        return f" You have {balance} coins." if balance else None

    def withdraw(self, coins: int) -> dict:
        """Takes coins out.

        Args:
            coins: How many.
        """
        self.balance -= coins
        return {"balance": self.balance}

    def deposit(self, coins: int) -> int:
        """Puts coins in.

        Args:
            coins: How many.

        Returns:
            The new balance.
        """
        self.balance += coins
        return self.balance

    def get_reward(self):
        return float(self.balance)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def repeated(times):
    return call("repeat", text="a", times=times)


# A call of `repeat` with three digits takes 65 tokens, and the template puts 24 around its result.
ROOM_FOR_A_RESULT = MAX_NEW_TOKENS - 65 - 24

# Each case has its turns, and how many of them are taken.
TOOL_CASES = {
    "no call": (["Nothing to do."], 1),
    "one call": (["<think>\nHm.\n</think>\n\nLet me see.\n" + call("repeat", text="é\n", times=2), "Done."], 2),
    "untidy JSON": (['<tool_call>{"arguments":{"times":1,"text":"b"},  "name":"repeat"}</tool_call>', "Done."], 2),
    "two calls": ([repeated(1) + "\n" + repeated(2), "Done."], 2),
    "an empty result": ([repeated(0), "Done."], 2),
    "a tool that raises": ([repeated(-1), "Sorry."], 2),
    "a missing argument": ([call("repeat", text="a"), "Sorry."], 2),
    "an unknown tool": ([call("shout"), "Sorry."], 2),
    "the cap on turns": ([repeated(1), repeated(2), repeated(3), "Never said."], 3),
    "a result past the cap": ([repeated(ROOM_FOR_A_RESULT + 1), "Never said."], 1),
    "a result up to the cap": ([repeated(ROOM_FOR_A_RESULT), "Never said."], 1),
    "a turn past the cap": ([repeated(ROOM_FOR_A_RESULT - 3), "Cut short."], 2),
}
ENVIRONMENT_CASES = {
    "nothing from reset": ([call("deposit", coins=3), call("withdraw", coins=1), "Two."], 3),
    "text from reset": ([call("withdraw", coins=4) + "\n" + call("deposit", coins=2), "Done."], 2),
    "a tool beside it": ([repeated(2), call("deposit", coins=1), "Done."], 3),
}


@pytest.mark.parametrize(("cases", "environment"), [(TOOL_CASES, None), (ENVIRONMENT_CASES, Account)])
def test_episodes_and_their_loss_equal_trls(tmp_path, cases, environment):
    tokenizer = qwen3_tokenizer()
    student = checkpoints.text_model(tmp_path / "student", model_type="qwen3")
    teacher = checkpoints.text_model(tmp_path / "teacher", model_type="qwen3", seed=1)
    tokenizer.save_pretrained(student)
    tokenizer.save_pretrained(teacher)
    rows = [{"id": name, "prompt": f"[{name}]", "balance": 10 * number} for number, name in enumerate(cases)]
    path = write_rows(tmp_path / "rows.jsonl", rows)

    def case_of(prompt):
        return next(name for name in cases if f"[{name}]" in prompt)

    def script(prompt, sample):
        return cases[case_of(prompt)][0]

    (expected,) = train_with_trl(
        tmp_path / "trl",
        student,
        teacher,
        path,
        prompts_per_step=len(rows),
        tools=[repeat],
        environment_factory=environment,
        script=script,
        max_tool_calling_iterations=MAX_TURNS - 1,
        max_completion_length=MAX_NEW_TOKENS,
        beta=0.3,
        use_cpu=True,
    )
    with forcing_opsd(script) as steps:
        result = opsd.train(
            {"output_dir": tmp_path / "run", "student": {"model": student}, "teacher": {"model": teacher}},
            data={"train": path},
            rollout={
                "tools": [repeat],
                "environment": environment,
                "samples_per_prompt": 1,
                "max_turns": MAX_TURNS,
                "max_new_tokens": MAX_NEW_TOKENS,
            },
            loss={"beta": 0.3},
            train={"steps": 1, "prompts_per_step": len(rows)},
            logging={"wandb": "disabled", "rollouts_every": 1},
        )

    (played,) = steps
    logged = {line["id"]: line for line in read_rows(result.output_dir / "rollouts.jsonl")}
    assert len(played) == len(cases)
    for episode, trl_episode in zip(played, expected["episodes"], strict=True):
        name = case_of(tokenizer.decode(episode.prompt_ids))
        line = logged[name]
        # Texts come first, since their differences can be read.
        assert tokenizer.decode(episode.prompt_ids) == tokenizer.decode(trl_episode.prompt_ids), name
        assert tokenizer.decode(episode.completion_ids) == tokenizer.decode(trl_episode.completion_ids), name
        assert episode == trl_episode, name
        assert tuple(line["completion_ids"]) == trl_episode.completion_ids, name
        assert tuple(line.get("loss_mask", [1] * len(line["completion_ids"]))) == trl_episode.loss_mask, name
        turns_taken = sum(before < after for before, after in pairwise([False, *episode.loss_mask]))
        assert turns_taken == cases[name][1], name
    (step,) = [line for line in result.metrics if "loss" in line]
    assert step["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert step["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-4)
