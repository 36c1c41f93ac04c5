"""What a run leaves behind stops at its teacher's EOS, as its samples did."""

import torch
from transformers import GenerationConfig

from opsd.commands.export import export
from opsd.holders import open_model
from tests.support import checkpoints
from tests.support.checkpoints import EOS, PAD
from tests.support.files import write_rows
from tests.support.ranks import train


def test_final_an_export_and_an_evaluation_stop_at_the_teachers_eos(tmp_path):
    student = checkpoints.text_model(tmp_path / "student", stop_ids=(PAD,))
    settings = {
        "student.model": student,
        "student.lora": {"r": 2},
        "teacher.model": checkpoints.text_model(tmp_path / "teacher", seed=1, stop_ids=(EOS, 7)),
        "data.train": write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q"}]),
        "train.steps": 1,
        "train.zero_stage": 0,
        "train.prompts_per_step": 1,
        "rollout.max_new_tokens": 3,
    }
    run = train(tmp_path, settings).succeeded().folder
    export(run, tmp_path / "merged", best=False, merge_lora=True, base_model=None)
    for folder in (run / "final", tmp_path / "merged"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [PAD, 7, EOS]
    for folder in (run / "final", run / "checkpoints/step-000001"):
        trained = open_model("student", str(folder), {})
        assert trained.eos_ids(trained.skeleton(torch.float32)) == {PAD, 7, EOS}
