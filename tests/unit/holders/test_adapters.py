"""PEFT adapters as students and teachers, against PEFT's own forward."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PromptTuningConfig
from transformers import AutoTokenizer

from opsd.commands.export import export
from opsd.distributed import OffloadedStore, WeightStore
from opsd.errors import UserError
from opsd.holders import open_model, open_student, open_teacher, ready_to_train
from opsd.reporting import restore_logging_on_exit
from opsd.setup import load_for_inference, load_models
from tests.support import checkpoints
from tests.support.adapters import load_adapted, write_adapter
from tests.support.files import edited_json
from tests.support.oracle import load_plain
from tests.support.parts import CPU, make_config

IDS = torch.tensor([[5, 60, 7, 80, 9]])
ATTENTION = ["q_proj", "v_proj"]
KINDS = {
    "plain": (lambda: LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.5), True),
    "pattern": (lambda: LoraConfig(r=2, target_modules=r".*\.1\..*_proj"), True),
    "rsLoRA": (lambda: LoraConfig(r=4, target_modules=ATTENTION, use_rslora=True, rank_pattern={"v_proj": 2}), True),
    "DoRA": (lambda: LoraConfig(r=2, target_modules=ATTENTION, use_dora=True), False),
    "PiSSA": (lambda: LoraConfig(r=2, target_modules=ATTENTION, init_lora_weights="pissa"), False),
    "on the head": (lambda: LoraConfig(r=2, target_modules=["q_proj", "lm_head"]), False),
    "on the embeddings": (lambda: LoraConfig(r=2, target_modules=["embed_tokens"]), False),
    "a trained head": (lambda: LoraConfig(r=2, target_modules=ATTENTION, modules_to_save=["lm_head"]), False),
    "trained tokens": (lambda: LoraConfig(r=2, target_modules=ATTENTION, trainable_token_indices=[5, 7]), False),
    "IA3": (lambda: IA3Config(target_modules=["v_proj"], feedforward_modules=[]), False),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return checkpoints.text_model(tmp_path_factory.mktemp("whole"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def adapter(whole, tmp_path_factory):
    return write_adapter(whole, tmp_path_factory.mktemp("adapter"))


def load_run(settings, teachers_store=None):
    config = make_config(settings)
    student = ready_to_train(open_student(config), config.student)
    roles = ["teacher", *(f"teachers.{name}" for name in config.teachers)]
    teachers = {role: open_teacher(role, student, config) for role in roles}
    stores = {"student": WeightStore(CPU)} | dict.fromkeys(roles, teachers_store or WeightStore(CPU))
    return load_models(config, student, teachers, stores)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_gives_pefts_logits(tmp_path, whole, kind):
    make_settings, stays_apart = KINDS[kind]
    folder = write_adapter(whole, tmp_path, make_settings())
    expected = load_adapted(whole, folder)(IDS).logits
    pretrained = open_model("teacher", folder, {})
    assert (pretrained.adapter is not None) == stays_apart
    for variant in (pretrained, pretrained.with_adapter_merged()):
        model = load_for_inference(variant, torch.float32, CPU)
        torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    base = load_for_inference(open_model("teacher", whole, {}), torch.float32, CPU)
    assert not torch.allclose(base(IDS).logits, expected, atol=1e-2)


def test_an_adapter_on_experts_gives_pefts_logits(tmp_path):
    mixture = checkpoints.text_model(tmp_path / "whole", model_type="qwen3_moe")
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    folder = write_adapter(mixture, tmp_path / "adapter", LoraConfig(r=2, target_modules=[], target_parameters=experts))
    expected = load_adapted(mixture, folder)(IDS).logits
    pretrained = open_model("teacher", folder, {})
    assert len(pretrained.adapter.layers) == 4
    for variant in (pretrained, pretrained.with_adapter_merged()):
        model = load_for_inference(variant, torch.float32, CPU)
        torch.testing.assert_close(model(IDS).logits, expected, rtol=1e-4, atol=1e-4)


def addresses(module, store=None):
    store = store or WeightStore(CPU)
    return {name: store.part(weight).data_ptr() for name, weight in module.named_parameters()}


def test_adapters_over_one_base_share_its_memory_and_keep_their_own_values(tmp_path, whole, adapter):
    other = write_adapter(whole, tmp_path, seed=1)
    teachers = {"initial": {"model": "self"}, "bare": {"model": whole}, "moving": {"model": "ema"}}
    models = load_run({"student.model": adapter, "teacher.model": other, "teachers": teachers})
    students = addresses(models.student.network)
    base = {address for name, address in students.items() if "lora_" not in name}
    for teacher in models.teachers.values():
        found = addresses(teacher.backbone)
        assert {address for name, address in found.items() if "lora_" not in name} == base
        assert not {address for name, address in found.items() if "lora_" in name} & set(students.values())

    def factors(module):
        return torch.cat([weight.flatten() for name, weight in module.named_parameters() if "lora_" in name])

    assert torch.equal(factors(models.student.network), factors(load_adapted(whole, adapter)))
    assert torch.equal(factors(models.teachers["teachers.initial"].backbone), factors(models.student.network))
    assert torch.equal(factors(models.teachers["teacher"].backbone), factors(load_adapted(whole, other)))


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_teachers_share_a_base_that_is_not_the_students(tmp_path, whole, adapter, is_offloaded):
    student = checkpoints.text_model(tmp_path / "student", seed=3)
    other = write_adapter(whole, tmp_path / "other", seed=1)
    store = OffloadedStore(CPU, [CPU]) if is_offloaded else WeightStore(CPU)
    models = load_run({"student.model": student, "teacher.model": adapter, "teachers.other.model": other}, store)
    first, second = (addresses(teacher.backbone, store) for teacher in models.teachers.values())
    assert {name for name in first if first[name] != second[name]} == {name for name in first if "lora_" in name}


@pytest.mark.parametrize(
    ("lora", "goes_on"),
    [
        (None, True),
        ({"r": 2, "alpha": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]}, True),
        ({"r": 2, "alpha": 4}, False),
        ({"r": 3, "alpha": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]}, False),
    ],
)
def test_an_adapter_goes_on_training_unless_the_settings_describe_another(whole, adapter, lora, goes_on):
    models = load_run({"student.model": adapter, "student.lora": lora})
    trained = {name: weight for name, weight in models.exported.named_parameters() if weight.requires_grad}
    assert all("lora_" in name for name in trained)
    assert all(bool(weight.any()) == goes_on for name, weight in trained.items() if "lora_B" in name)
    expected = load_adapted(whole, adapter)(IDS).logits
    models.exported.config._attn_implementation = "sdpa"
    torch.testing.assert_close(models.exported(IDS).logits, expected, rtol=1e-4, atol=1e-4)


def test_the_adapters_of_a_frozen_tower_stay_as_they_are(tmp_path, student):
    folder = write_adapter(student, tmp_path / "both", LoraConfig(r=2, target_modules=ATTENTION))
    exported = load_run({"student.model": folder}).exported
    trains = {name: weight.requires_grad for name, weight in exported.named_parameters() if "lora_" in name}
    assert {("vision_tower" in name, is_trained) for name, is_trained in trains.items()} == {
        (True, False),
        (False, True),
    }
    folder = write_adapter(student, tmp_path / "tower", LoraConfig(r=2, target_modules=r".*vision_tower.*q_proj"))
    with pytest.raises(UserError, match=r"student\.freeze holds every layer"):
        load_run({"student.model": folder})


def test_an_adapter_brings_its_own_template_and_stop_ids(tmp_path, whole, adapter):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(whole)
    tokenizer.chat_template = f"Hello. {tokenizer.chat_template}"
    tokenizer.save_pretrained(folder)
    shutil.copy(f"{whole}/config.json", folder)  # as some trainers do
    (folder / "generation_config.json").write_text('{"eos_token_id": 33}')
    pretrained = open_model("student", str(folder), {})
    assert pretrained.name == whole and pretrained.tokenizer.chat_template.startswith("Hello.")
    assert 33 in pretrained.eos_ids(pretrained.skeleton(torch.float32))
    (folder / "tokenizer.json").unlink()  # what is left is no tokenizer, so the base's serves
    assert open_model("student", str(folder), {}).tokenizer.get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("shape", "problem"),
    [
        ({"hidden": 16}, "weights are missing or of another shape, such as model.layers.0"),
        ({"layers": 3}, "weights are missing or of another shape, such as model.layers.2"),
        ({"layers": 1}, "weights have no place there, such as model.layers.1"),
    ],
)
def test_an_adapter_for_another_base_is_refused_before_any_weights_load(tmp_path, adapter, shape, problem):
    other = checkpoints.text_model(tmp_path / "other", **shape)
    (tmp_path / "other/model.safetensors").unlink()
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    with edited_json(folder / "adapter_config.json") as settings:
        settings["base_model_name_or_path"] = other
    with pytest.raises(UserError, match=f"teacher.model: .*does not fit its base, {other}: .*{problem}"):
        open_model("teacher", str(folder), {})


@pytest.mark.parametrize(
    ("base", "problem"),
    [(None, "names no base"), ("/no/such/base", "trained over /no/such/base.*no such folder"), ("ITSELF", "own base")],
)
def test_an_adapter_without_a_base_is_refused(tmp_path, adapter, base, problem):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    with edited_json(folder / "adapter_config.json") as settings:
        settings["base_model_name_or_path"] = str(folder) if base == "ITSELF" else base
    with pytest.raises(UserError, match=problem):
        open_model("student", str(folder), {})


@pytest.mark.parametrize(
    ("file", "content", "problem"),
    [
        ("adapter_model.safetensors", None, "but no adapter_model.safetensors"),
        ("adapter_model.safetensors", "cut off", "Cannot read .*adapter_model.safetensors"),
        ("adapter_config.json", "{", "adapter_config.json is not valid"),
    ],
)
def test_a_damaged_adapter_is_refused(tmp_path, adapter, file, content, problem):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(UserError, match=problem):
        open_model("student", str(folder), {})


def test_adapters_that_cannot_train_or_merge_are_refused_by_name(tmp_path, whole):
    dora = write_adapter(whole, tmp_path / "dora", KINDS["DoRA"][0]())
    with pytest.raises(UserError, match=r"not plain LoRA.*Set student\.lora"):
        load_run({"student.model": dora})
    assert load_run({"student.model": dora, "student.lora": {}}).exported.active_peft_config.use_dora is False
    prompts = write_adapter(
        whole, tmp_path / "prompts", PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(UserError, match="PROMPT_TUNING adapter"):
        open_model("teacher", prompts, {})


def test_a_run_without_weights_says_so(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    (tmp_path / "checkpoints/step-000001.partial").mkdir(parents=True)
    with pytest.raises(UserError, match="that run has no weights yet"):
        open_model("student", str(tmp_path), {})


def test_a_quantized_student_trains_an_adapter_or_is_refused(whole, adapter):
    pytest.importorskip("bitsandbytes")
    with pytest.raises(UserError, match=r"student\.quantization is nf4.*Set student\.lora"):
        load_run({"student.model": whole, "student.quantization": "nf4"})
    exported = load_run({"student.model": adapter, "student.quantization": "nf4"}).exported
    trained = [name for name, weight in exported.named_parameters() if weight.requires_grad]
    assert len(trained) == 12 and all("lora_" in name for name in trained)


@pytest.mark.parametrize("kind", ["plain", "DoRA", "a trained head"])
def test_another_trainers_adapter_exports_as_whole_weights(tmp_path, whole, kind):
    folder = write_adapter(whole, tmp_path / "adapter", KINDS[kind][0]())
    with restore_logging_on_exit():
        export(Path(folder), tmp_path / "merged", best=False, merge_lora=True, base_model=None)
    found = load_plain(tmp_path / "merged", torch.float32)(IDS).logits
    torch.testing.assert_close(found, load_adapted(whole, folder)(IDS).logits, rtol=1e-4, atol=1e-4)
