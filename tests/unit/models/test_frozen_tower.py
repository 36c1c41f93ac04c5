import logging

import pytest
import torch
from safetensors.torch import save

from opsd.batching.packing import pack
from opsd.config.methods import RolloutSettings
from opsd.models.backbones.frozen_tower import FrozenTower
from opsd.types import EncodedImage
from tests.support.files import copy_checkpoint, edited_json, edited_weights, key_ending
from tests.support.parts import count_calls, make_groups, make_models, teacher_inputs


class Tower(torch.nn.Linear):
    def forward(self, tiles, images=()):
        return super().forward(tiles)


def image(value):
    return EncodedImage(torch.full((1, 3, 2, 2), float(value)), (2, 2), 1)


@pytest.mark.parametrize(("images_held", "passes"), [(0, [3, 1, 1, 1, 1]), (2, [3, 0, 1, 0, 1]), (3, [3, 0, 0, 0, 0])])
def test_the_cache_is_bounded_and_drops_the_least_recently_used(images_held, passes):
    module = Tower(2, 2)
    tower, calls, counted = FrozenTower(module, images_held * 48), count_calls(module), []
    for step in ([0, 1, 2, 0, 1], [1], [0], [1], [2]):
        calls.clear()
        outputs = [tower(image(value)) for value in step]
        counted.append(len(calls))
        tower.release()
        assert all(torch.equal(output, module(image(value).tiles)) for output, value in zip(outputs, step, strict=True))
        assert tower.store.stored_bytes <= images_held * 48
    assert counted == passes


def test_sampling_scoring_and_training_share_one_tower_pass(student, rows):
    models = make_models(student, {"train.vision_cache_mb": 0})
    groups, calls = make_groups(models, rows), count_calls(models.student.network.frozen_tower.module)
    models.rollout_engine.sample([group.student for group in groups], [[0]] * 7, RolloutSettings(max_new_tokens=2))
    models.teachers["teacher"].score(teacher_inputs(groups))
    models.student.network(packed=pack([(group.student, group.completions) for group in groups]))
    # Tiled: 0.png, 3.png and the teacher's 1.png. As one tile among several images: all six.
    assert len(calls) == 9


@pytest.mark.parametrize("difference", [None, "weights", "layer", "trained"])
def test_the_tower_is_shared_only_when_it_is_the_same(tmp_path, student, difference):
    twin = copy_checkpoint(student, tmp_path / "twin")
    with edited_weights(twin) as weights, edited_json(f"{twin}/config.json") as config:
        weights[key_ending(weights, "patch_embedding.bias")][0] += 1e-3 * (difference == "weights")
        config["vision_feature_layer"] = -2 if difference == "layer" else -1
    models = make_models(student, {"teacher.model": twin} | ({"student.freeze": []} if difference == "trained" else {}))
    assert (models.student.network.frozen_tower is models.teachers["teacher"].backbone.frozen_tower) == (
        difference is None
    )


def test_a_folder_serves_the_next_run_of_the_same_tower_only(tmp_path, student, teacher, rows):
    def scores_and_passes(model, folder=str(tmp_path)):
        models = make_models(model, {"train.vision_cache_dir": folder})
        calls = count_calls(models.teachers["teacher"].backbone.frozen_tower.module)
        return models.teachers["teacher"].score(teacher_inputs(make_groups(models, rows))).tolist(), len(calls)

    expected, passes = scores_and_passes(student, None)
    assert [scores_and_passes(student) for _ in range(2)] == [(expected, passes), (expected, 0)]
    next(tmp_path.glob("*/*")).write_bytes(b"cut")
    assert scores_and_passes(student) == (expected, 1)
    assert scores_and_passes(teacher) == scores_and_passes(teacher, None)


def test_a_folder_knows_a_tower_by_the_last_bit_of_each_weight(tmp_path, student):
    tuned = copy_checkpoint(student, tmp_path / "tuned")
    with edited_weights(tuned) as weights:
        patches = weights[key_ending(weights, "patch_embedding.weight")].view(-1)
        patches[1] = patches[1].nextafter(patches[1] + 1)
    settings = {"train.vision_cache_dir": str(tmp_path / "cache")}
    towers = [make_models(model, settings).student.network.frozen_tower for model in (student, student, tuned)]
    assert towers[0]._folder == towers[1]._folder != towers[2]._folder


def test_any_changed_byte_in_the_folder_is_noticed_once_and_mended(tmp_path, monkeypatch):
    module, warnings = Tower(2, 2), []
    monkeypatch.setattr(
        logging.getLogger("opsd.models.backbones.frozen_tower"), "warning", lambda text, **_: warnings.append(text)
    )
    tower, calls = FrozenTower(module, 0, tmp_path), count_calls(module)
    expected, other = tower(image(1)), tower(image(2))
    path, others = (tmp_path / f"{image(value).digest.hex()}.safetensors" for value in (1, 2))
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(len(whole))]
    without_checksum = save({"features": other})
    for entry in (whole, *flipped, others.read_bytes(), without_checksum, b""):
        tower.release()
        calls.clear()
        path.write_bytes(entry)
        assert torch.equal(tower(image(1)), expected)
        assert len(calls) == (entry != whole) and path.read_bytes() == whole
    (warning,) = warnings
    assert "train.vision_cache_dir" in warning and str(path) in warning
