"""W&B across a kill that comes before any checkpoint."""

from tests.support.checks.commands.wandb_runs import check_a_killed_run_goes_on_in_the_newest_offline_folder


def test_after_a_kill_before_any_checkpoint_the_newest_offline_folder_is_the_same_run(tmp_path, resumable):
    check_a_killed_run_goes_on_in_the_newest_offline_folder(tmp_path, resumable, killed_at=2)
