"""A served teacher beside a stand-in that scores with known logits, and fails as the real server cannot be made to."""

import base64
import io
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from opsd.alignment import Bridge
from opsd.alignment.bridges import Renumbering
from opsd.config import LossSettings, TeacherSettings
from opsd.errors import UserError
from opsd.holders import open_student
from opsd.method.loading import require_servable
from opsd.objectives import load_terms
from opsd.objectives.divergence import divergence
from opsd.objectives.logits import complete_distribution, likeliest_scored
from opsd.objectives.variants import Variant, variant_divergence
from opsd.teacher import ServedTeacher, TeacherInput
from opsd.types import Prompt, Transcript
from opsd.vllm import Server, server
from tests.support import checkpoints
from tests.support.objectives import dense_divergence
from tests.support.parts import make_config
from tests.support.scripted_episodes import observation_after, prompt_of

LOGITS = 3 * torch.randn(40, 40, generator=torch.Generator().manual_seed(0))  # by the id before


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch):
    """Each client would read the system's certificates, which is slow, and a stand-in connects to nothing."""
    monkeypatch.setattr("ssl.SSLContext.load_verify_locations", lambda *_, **__: None)


class StandIn(Server):
    def __init__(self, spoil=lambda answer: answer):
        super().__init__("http://127.0.0.1:1", "model", TeacherSettings(retries=1), "teacher")
        self.spoil, self.asked = spoil, threading.Semaphore(0)

    def call_once(self, path, body=None, method="POST"):
        ids, asked = body["token_ids"], body["sampling_params"]
        start, named = asked["prompt_logprob_start"], asked["prompt_logprob_token_ids"]
        logprobs, file = LOGITS[ids[start:-1]].log_softmax(-1), io.BytesIO()
        rows = [
            {
                str(each): {"logprob": float(row[each])}
                for each in (own, *row.topk(asked["prompt_logprobs"]).indices.tolist())
            }
            for row, own in zip(logprobs, ids[start + 1 :], strict=True)
        ]
        np.save(file, logprobs.gather(1, torch.tensor(named)).numpy() if named else [])
        self.asked.release()
        answer = {"prompt_token_ids": ids, "prompt_logprobs": [None] * (start + 1) + rows}
        return self.spoil(answer | {"prompt_token_id_logprobs": base64.b64encode(file.getvalue()).decode()})


def teacher_input(*completions):
    prompt = Prompt(torch.tensor([1, 2]), (), ())
    return TeacherInput(prompt, completions)


def test_ids_past_the_narrowest_head_are_left_out_and_the_rest_renormalised():
    teacher = ServedTeacher([StandIn()], None, 15, LossSettings(top_k=7, top_k_by="teacher"), range(15, 40))
    scores, expected = teacher.score([teacher_input((3, 4, 5), (6,))]), LOGITS[[2, 3, 4, 2], :15].log_softmax(-1)
    assert torch.equal(scores.support, expected.topk(7).indices) and scores.ids[:, 0].tolist() == [3, 4, 5, 6]
    torch.testing.assert_close(scores.logprobs, expected.gather(1, scores.ids), rtol=0, atol=1e-3)


def test_a_divergence_from_the_completed_scores_is_that_over_their_ids_and_one_bucket():
    scores = ServedTeacher([StandIn()], None, 40, LossSettings(sampled_token=True)).score([teacher_input((3, 4, 5, 4))])
    student, teacher = LOGITS[10:14] / 2, LOGITS[[2, 3, 4, 5]]
    metrics = divergence(student, complete_distribution(scores, student), beta=0).metrics
    for row, ids in enumerate(scores.ids.tolist()):
        known = [each[row].double().softmax(-1)[sorted(set(ids))] for each in (student, teacher)]
        ours, theirs = (torch.cat([each, 1 - each.sum(0, keepdim=True)]) for each in known)
        assert metrics["kl/forward"][row].item() == pytest.approx(
            (theirs * (theirs / ours).log()).sum().item(), rel=1e-4
        )
        assert metrics["kl/reverse"][row].item() == pytest.approx((ours * (ours / theirs).log()).sum().item(), rel=1e-4)


@pytest.mark.parametrize("top_k_by", ["teacher", "student"])
def test_a_renumbered_teacher_with_a_stop_class_gives_the_dense_top_k(top_k_by):
    teacher_ids = torch.randperm(40, generator=torch.Generator().manual_seed(1))[:36]
    stop_class = list(range(0, 36, 3))
    bridge = Bridge(tuple(stop_class), Renumbering(teacher_ids.tolist(), teacher_ids))
    loss = LossSettings(top_k=6, top_k_by=top_k_by)
    excess = sorted(set(range(40)) - set(teacher_ids.tolist()))
    teacher = ServedTeacher([StandIn()], None, 36, loss, excess, bridge, tuple(teacher_ids[stop_class].tolist()))

    ids = (7, 4, 5, 11, 3, 8)
    student = LOGITS[20:26, :36]
    transcript = Transcript.of(teacher_ids[list(ids)].tolist())
    named = [student.topk(6).indices] if top_k_by == "student" else None
    scores = teacher.join_scores(
        [teacher.score([TeacherInput(teacher_input().prompt, [transcript], named)])], [transcript]
    )
    completed = complete_distribution(scores, student)

    probabilities = LOGITS[[2, *transcript.ids[:-1]]][:, teacher_ids].double().softmax(-1)
    shares = student[:, stop_class].double().softmax(-1)
    probabilities[:, stop_class] = probabilities[:, stop_class].sum(-1, keepdim=True) * shares
    expected = probabilities.log()
    found = variant_divergence(student, completed, Variant.of(loss), scores.support)
    dense = dense_divergence(student, expected, ids, top_k=6, top_k_by=top_k_by)
    torch.testing.assert_close(found.double(), dense, rtol=1e-4, atol=1e-6)
    assert torch.equal(likeliest_scored(scores, completed), expected.topk(5).indices)


def test_later_batches_are_requested_before_they_are_asked_for_and_groups_take_servers_in_turn():
    servers = [StandIn(), StandIn()]
    teacher = ServedTeacher(servers, None, 40, LossSettings(sampled_token=True))
    scores = teacher.score_batches([[teacher_input((3,))], [], [teacher_input((4,), (5, 6))]])
    assert next(scores).ids[:, 0].tolist() == [3]
    assert all(servers[1].asked.acquire(timeout=30) for _ in range(2))
    assert next(scores) is None and next(scores).ids[:, 0].tolist() == [4, 5, 6]


def test_observations_go_with_one_marker_for_each_picture_or_are_refused(tmp_path):
    family = open_student(make_config({"student.model": checkpoints.llava_onevision(tmp_path)})).family
    teacher = ServedTeacher([StandIn()], family, 40, LossSettings(sampled_token=True))
    prompt = prompt_of(family, 1, "What?")
    turn = (3, checkpoints.EOS)
    observations = [observation_after(family, prompt, turn, parts) for parts in ([2, "A."], ["B."], ["C.", 3], [4, 5])]
    transcript = Transcript.of(turn)
    for observation in observations[:3]:
        transcript = transcript.with_observation(observation).with_turn(turn)

    inputs = teacher.make_query(prompt, transcript).inputs
    text = "".join(read.text + family.tokenizer.decode(turn) for read in (prompt, *observations[:3]))
    assert list(inputs.token_ids) == family.tokenizer.encode(text)
    assert list(inputs.expanded_ids) == prompt.followed_by(transcript).ids.tolist()
    assert len(set(inputs.image_urls)) == 3

    with_a_pair = transcript.with_observation(observations[3])
    assert teacher.can_score(transcript) and not teacher.can_score(with_a_pair)
    with pytest.raises(UserError, match=r"teacher\.url cannot score this episode.*placement to sharded"):
        teacher.score([TeacherInput(prompt, [with_a_pair])])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt_logprobs": None}, "did not give a score for every token. It was tried 2"),
        ({"prompt_logprobs": [None, None]}, "did not give a score"),
        ({"prompt_logprobs": [None, None, {"3": {"logprob": -1.0}}]}, "did not give a score"),
        ({"prompt_logprobs": [None, None, {str(n): {"logprob": "nan"} for n in range(6)}]}, "not finite"),
        ({"prompt_token_ids": [1, 1, 2, 3]}, "they part at id 1. Give it teacher.processor's"),
        ({"choices": [{"weight_versions": [{"version": "a run's"}]}]}, "has had its weights replaced"),
    ],
)
def test_a_bad_answer_is_never_trained_on(monkeypatch, change, words):
    monkeypatch.setattr(server, "MAX_RETRY_PAUSE", 0)
    teacher = ServedTeacher([StandIn(lambda answer: answer | change)], None, 40, LossSettings(sampled_token=True))
    with pytest.raises(UserError, match=rf"\(teacher.url\) .*{words}"):
        teacher.score([teacher_input((3,))])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "plain divergence needs the whole vocabulary. Set loss.sampled_token to true, or loss.top_k"),
        ({"loss.clip": 0.1}, "plain divergence"),
        ({"loss.top_k": 5, "loss.temperature": 2}, "loss.top_k_tail false"),
        ({"loss.routing": "rlsd", "rollout.temperature": 0.7}, "rollout.temperature"),
        ({"loss.routing": "kl", "teachers.reference.url": "127.0.0.1:2"}, "teachers.reference.url .* objective kl"),
        ({"loss.top_k": 5, "loss.routing": ["distil", "kl"]}, None),
        ({"loss.routing": "rlsd"}, None),
    ],
)
def test_a_loss_that_needs_the_whole_vocabulary_is_refused(settings, words):
    config = make_config({"teacher.url": "127.0.0.1:1", "rollout.samples_per_prompt": 2} | settings)
    arguments = load_terms(config), (), SimpleNamespace(teachers=config.all_teachers, choices=("teacher",)), config
    if words is None:
        return require_servable(*arguments)
    with pytest.raises(UserError, match=f"{words}.*placement to sharded"):
        require_servable(*arguments)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"teacher.url": "a:1", "teacher.model": "ema"}, "serves fixed weights"),
        ({"teacher.url": "a:1", "rollout.url": "http://a:1/v1", "rollout.engine": "vllm"}, "both name http://a:1"),
        ({"teacher.offload": True, "teacher.placement": "cpu"}, "teacher.offload has no effect"),
    ],
)
def test_settings_that_cannot_work(settings, words):
    with pytest.raises(UserError, match=words):
        make_config(settings)
