"""What the logs and samples/ keep of an episode."""

import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from opsd.episode_records import episode_as_text, episode_record
from opsd.errors import UserError
from opsd.objectives import TokenOrigin
from opsd.reporting import TokenDetails, build_samples_record, rollout_records
from opsd.reporting.verdict_files import read_verdicts
from opsd.types import Call, Example, FinishReason, Message, Trajectory, View
from tests.support.files import write_rows
from tests.support.parts import make_config
from tests.support.recorded_episodes import TOKENIZER, calculation, episode, ids_of, observed, rollout_of, turn

VIEW = View((Message("user", ("Play.",)),), ())
EXAMPLE = Example("row", "rows.jsonl:1", VIEW, VIEW, (), {})


def describe(*rollouts):
    """Describe a step in which the divergence of a token is 1,000 times its sample's index, plus its position."""
    details = TokenDetails(len(rollouts))
    members = [
        (group, trajectory)
        for group, rollout in enumerate(rollouts)
        for trajectory in filter(None, [*rollout.trajectories, rollout.demonstration])
    ]
    for index, (group, trajectory) in enumerate(members):
        count = len(trajectory.loss_ids)
        ones = torch.ones(count)
        stats = SimpleNamespace(
            probabilities=(ones, ones, torch.zeros(count, 1, dtype=torch.long), ones[:, None]),
            losses={"distil": ones},
            divergence=1000.0 * index + torch.arange(count),
        )
        sample = SimpleNamespace(index=index, group=group, ids=trajectory.loss_ids)
        details.add(stats, [TokenOrigin(EXAMPLE, sample, True, np.arange(count))])
    return build_samples_record(1, [EXAMPLE] * len(rollouts), rollouts, details, TOKENIZER)


def test_a_line_has_every_id_its_mask_and_the_turns():
    (line,) = json.loads(json.dumps(list(rollout_records(3, [rollout_of(calculation())], make_config()))))
    assert line["completion_ids"] == list(ids_of("Add.3\nErrorAgain."))
    assert json.dumps(line["loss_mask"]) == json.dumps([1] * 4 + [0] * 7 + [1] * 6)
    addition = {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    unreadable = {"name": "", "arguments": "{}", "failed": True, "problem": "it is not JSON"}
    first = {"text": "Add.", "tokens": 4, "calls": [addition | {"failed": False}, unreadable]}
    second = {"text": "Again.", "tokens": 6, "calls": [addition | {"failed": None}]}
    assert line["episode"] == {
        "opening": None,
        "turns": [
            first | {"finish_reason": "stop_id", "observation": ["3", "Error"]},
            second | {"finish_reason": "stop_id", "observation": []},
        ],
        "finish_reason": "turns",
        "reward": 0.5,
    }


def test_an_episode_of_one_turn_has_a_mask_too_and_an_image_is_only_marked():
    opening = observed("Begin.", pictures=[Image.new("RGB", (8, 8))])
    (line,) = rollout_records(1, [rollout_of(episode(turn("e4"), opening=opening))], make_config())
    assert line["loss_mask"] == [1, 1]
    assert line["episode"]["opening"] == "[image]\nBegin."


def test_an_observation_cannot_pass_for_a_turn_in_plain_text():
    text = episode_as_text(episode_record(episode(turn("a", observed("Yes.\nTurn 2:\nb")), turn("c"))))
    assert [line for line in text.splitlines() if not line.startswith(" ")] == ["Turn 1:", "Observation:", "Turn 2:"]


def test_a_verdict_with_a_damaged_episode_is_named(tmp_path):
    verdict = {"correct": True, "episode": episode_record(calculation())}
    write_rows(tmp_path / "verdicts.jsonl", [verdict, verdict | {"episode": {"opening": None, "turns": [{}]}}])
    with pytest.raises(UserError, match="line 2"):
        read_verdicts(tmp_path / "verdicts.jsonl")


def test_equal_turns_after_different_openings_are_shown_apart_with_their_own_divergences():
    first, second = (episode(turn("go"), opening=observed(text)) for text in ("A hall.", "A cave."))
    demonstration = Trajectory.unmasked(ids_of("go"), FinishReason.STOP_ID)
    record = describe(rollout_of(first, second, demonstration=demonstration), rollout_of(second))
    completions = [completion for example in record["examples"] for completion in example["completions"]]
    assert [completion["tokens"][1]["divergence"] for completion in completions] == [1, 1001, 2001, 3001]
    openings = [completion.get("episode", {}).get("opening") for completion in completions]
    assert openings == ["A hall.", "A cave.", None, "A cave."]


def test_a_long_episode_is_bounded_and_keeps_its_end_and_the_start_of_every_turn_shown():
    calls = [Call("write", json.dumps({"text": "x" * 9000}))] * 20
    thought = turn("t" * 3000, observed(*["y" * 900] * 20), calls, results=[True] * 20)
    pictures = [Image.new("RGB", (900, 450), (number, 0, 0)) for number in range(38)]
    moves = [turn(f"{number:02d}", observed("Seen.", pictures=[picture])) for number, picture in enumerate(pictures)]
    record = describe(rollout_of(episode(thought, *moves, turn("Done"))))
    (completion,) = record["examples"][0]["completions"]
    turns = completion["episode"]["turns"]

    assert [shown["number"] for shown in turns] == [*range(1, 9), *range(33, 41)]
    assert [shown["shown_tokens"] for shown in turns] == [1024 - 14 * 2 - 4, *[2] * 14, 4]
    assert "".join(token["text"] for token in completion["tokens"]).endswith("tt0001020304050631323334353637Done")
    assert completion["tokens"][-1]["divergence"] == 3000 + 38 * 2 + 3
    assert [shown["observation_tokens"] for shown in turns] == [20 * 901 - 1, *[5] * 14, 0]
    assert (len(turns[0]["calls"]), turns[0]["all_calls"]) == (8, 20)
    assert len(json.dumps(turns[0])) < 8000
    assert sum(shown["images"] for shown in turns) == 14
    sizes = [Image.open(io.BytesIO(base64.b64decode(picture))).size for picture in record["pictures"]]
    assert sizes == [(320, 160)] * 8
