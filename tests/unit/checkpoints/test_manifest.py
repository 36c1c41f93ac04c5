import random

import pytest

from opsd.checkpoints.manifest import read_manifest
from opsd.errors import UserError
from tests.support.files import FIXTURES


def test_any_changed_byte_of_a_manifest_is_noticed(tmp_path):
    manifest = read_manifest(FIXTURES / "format-1/lora/checkpoints/step-000002").sealed()
    content, rng = manifest.model_dump_json().encode(), random.Random(0)
    (tmp_path / "checkpoint.json").write_bytes(content)
    assert read_manifest(tmp_path) == manifest
    for at in [*range(40), *range(len(content) - 30, len(content)), *rng.sample(range(len(content)), 300)]:
        changed = bytearray(content)
        changed[at] ^= 1 << rng.randrange(4)
        (tmp_path / "checkpoint.json").write_bytes(changed)
        with pytest.raises(UserError, match=r"damaged|has format"):
            read_manifest(tmp_path)
