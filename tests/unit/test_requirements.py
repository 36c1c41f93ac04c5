"""The versions that pyproject.toml accepts."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.files import REPOSITORY, pins

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
ACCEPTED = {requirement.name: requirement.specifier for requirement in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize("name", ["bitsandbytes", "peft", "torch", "torchvision", "transformers", "trl"])
def test_a_library_whose_private_names_we_use_is_capped_at_the_tested_minor_version(name):
    tested = Version(pins("requirements.txt")[name])
    assert f"{tested.major}.{tested.minor}.99" in ACCEPTED[name]
    assert f"{tested.major}.{tested.minor + 1}.0" not in ACCEPTED[name]


def test_deepspeed_is_held_at_the_version_that_restores_every_checkpoint():
    assert pins("requirements.txt")["deepspeed"] in ACCEPTED["deepspeed"] and "0.20.4" not in ACCEPTED["deepspeed"]


def test_the_oldest_versions():
    assert "17.0.1" not in ACCEPTED["av"] and "17.1.0" in ACCEPTED["av"]  # earlier ones crash on .mpg files
    assert "2.11.0" in ACCEPTED["torch"] and "0.26.0" in ACCEPTED["torchvision"]
