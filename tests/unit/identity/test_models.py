import json
from pathlib import Path

from safetensors.torch import load_file, save_file

from opsd.holders import open_model
from opsd.identity import changed_parts, model_parts
from tests.support.files import copy_checkpoint, edited_weights, key_ending


def parts_of(folder):
    return model_parts(open_model("student", str(folder), {}))


def changes(original, folder):
    recorded = {part.key: part.digest for part in parts_of(original)}
    return [part.change for part in changed_parts(recorded, parts_of(folder))]


def test_the_last_bit_of_one_weight_makes_another_model(tmp_path, student):
    folder = copy_checkpoint(student, tmp_path / "model")
    with edited_weights(folder) as weights:
        embedding = weights[key_ending(weights, "embed_tokens.weight")]
        embedding[0, 1] = embedding[0, 1].nextafter(embedding[0, 1] + 1)
    assert changes(student, folder) == ["student.model has other weights than the run began with"]


def test_a_changed_config_is_named(tmp_path, student):
    config = Path(copy_checkpoint(student, tmp_path / "model"), "config.json")
    settings = json.loads(config.read_text())
    settings["text_config"]["rms_norm_eps"] = 0.1
    config.write_text(json.dumps(settings))
    assert changes(student, config.parent) == ["student.model has another config.json than the run began with"]


def test_the_same_weights_in_other_files_are_the_same_model(tmp_path, student):
    folder = Path(copy_checkpoint(student, tmp_path / "model"))
    weights = load_file(Path(student, "model.safetensors"))
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    assert changes(student, folder) == []
