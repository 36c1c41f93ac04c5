import pytest
import wandb
import wandb_workspaces.workspaces as workspaces

from opsd.commands.dashboard import dashboard
from opsd.errors import UserError


def test_saving_goes_to_the_named_project_and_a_failure_is_one_message(monkeypatch):
    def save(workspace):
        raise ConnectionError(f"no route for {workspace.entity}/{workspace.project}/{workspace.name}\nadvice")

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(workspaces.Workspace, "save", save)
    with pytest.raises(UserError, match=r"not saved to the project p: no route for team/p/view$"):
        dashboard("team", "p", "view", dry_run=False)
