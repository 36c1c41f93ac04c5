import pytest

from opsd.config.loading import RECIPES, load_config
from scripts.compare_methods import METHODS, table_row
from tests.support.files import REPOSITORY, write_rows


@pytest.mark.parametrize("recipe", sorted(path.name for path in RECIPES.glob("*.yaml")))
def test_every_recipe_loads_by_name_and_leaves_the_stage_to_the_launcher(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(recipe)
    assert config.output_dir == f"runs/{recipe.removesuffix('.yaml')}"
    assert "zero_stage" not in config.train.model_fields_set
    assert any(recipe in (REPOSITORY / f"docs/{page}.md").read_text() for page in ("training", "papers"))


@pytest.mark.parametrize("stage", [2, 3])
def test_the_accelerate_configs_load(stage):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(RECIPES / f"accelerate/zero{stage}.yaml")).deepspeed_config == {
        "zero_stage": stage
    }


def test_the_comparison_reads_accuracy_and_time_from_its_runs(tmp_path):
    for seed, after in enumerate((0.5, 0.7)):
        (tmp_path / str(seed)).mkdir()
        lines = [{"step": 0, "eval/accuracy": 0.2}, {"step": 1, "time/step": 90}, {"step": 1, "eval/accuracy": after}]
        write_rows(tmp_path / f"{seed}/metrics.jsonl", lines)
    row = table_row("A", [tmp_path / "0", tmp_path / "1"], questions=50)
    assert row == "| A | 20.0% | 60.0% (50.2% to 69.1%) | 50.0%, 70.0% | 90.0 |"
    assert all(load_config("opsd.yaml", arguments) for _, arguments in METHODS.values())
