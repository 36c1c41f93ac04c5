"""Plans for episodes that take long to trace."""

import torch

from opsd.config import StudentSettings
from opsd.holders import open_student
from opsd.models import encode
from opsd.planning.profile import Profile
from opsd.types import Message, View
from tests.support import checkpoints
from tests.support.checks.models.episode_checks import observed_picture
from tests.support.parts import make_config


def test_a_tower_that_trains_has_room_for_an_observed_image(tmp_path):
    model = checkpoints.qwen3_vl(tmp_path / "model", layers=1)
    pretrained = open_student(make_config({"student.model": model}))
    observation = observed_picture(pretrained.family)
    text = encode(pretrained.family, View((Message("user", ("Play.",)),), ()))
    trains = StudentSettings(model=model, freeze=())
    with_image = Profile(pretrained, torch.bfloat16, observation, 100, trains).cost(False)
    in_episodes = Profile(pretrained, torch.bfloat16, text, 100, trains, has_episodes=True).cost(False)
    tokens = len(observation)
    assert with_image.token.kept * tokens < with_image.prompt.kept <= in_episodes.token.kept * tokens
