"""No engine builds the image here. These keep its files in step with the project."""

import re
import tomllib

from packaging.requirements import Requirement

from tests.support.files import REPOSITORY, pins


def test_the_image_pins_every_dependency_at_the_tested_version():
    image, tested = pins("requirements-docker.txt"), pins("requirements.txt")
    for needed in map(
        Requirement, tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    ):
        assert image[needed.name] == tested[needed.name] and image[needed.name] in needed.specifier


def test_the_image_has_what_nccl_loads_for_infiniband():
    (packages,) = re.findall(r"apt-get install ([^&]+)", (REPOSITORY / "Dockerfile").read_text())
    assert {"libibverbs1", "ibverbs-providers"} <= set(packages.split())


def test_all_that_the_image_copies_exists_and_reaches_the_build():
    sources = re.findall(r"^COPY (.+) \S+$", (REPOSITORY / "Dockerfile").read_text(), re.MULTILINE)
    copied = set(" ".join(sources).split())
    assert copied == set(re.findall(r"^!(.+)$", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE))
    assert all((REPOSITORY / name).exists() for name in copied)
