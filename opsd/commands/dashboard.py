"""`opsd dashboard`: the run's panels as a saved view of a W&B project."""

import math
import os
from collections.abc import Iterator
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from opsd.errors import UserError, first_line
from opsd.reporting import PANEL_SECTIONS, SAMPLES_TABLE, WANDB_LOCAL_MODES, wandb_project_name


def build_workspace(entity: str, project: str, name: str) -> Any:
    """Build a W&B workspace with opsd's plots and its table of samples. Nothing is sent to W&B."""
    sections = []
    for title, plots in PANEL_SECTIONS.items():
        line_plots = [panels.LinePlot(title=plot.title, y=list(plot.lines)) for plot in plots]
        sections.append(_section(title, line_plots, columns=3))
        if title == "Samples":
            table = panels.WeavePanelSummaryTable(table_name=SAMPLES_TABLE)
            sections.append(_section("Sample table", [table], columns=1))  # a table needs the page's whole width
    return workspaces.Workspace(entity=entity, project=project, name=name, sections=sections)


def _section(title: str, contents: list[Any], columns: int) -> Any:
    """Build an open workspace section, with enough rows to show all of its panels."""
    layout = workspaces.SectionLayoutSettings(columns=columns, rows=math.ceil(len(contents) / columns))
    return workspaces.Section(name=title, panels=contents, is_open=True, layout_settings=layout)


def describe(workspace: Any) -> Iterator[str]:
    """Yield lines of text that list a W&B workspace's sections and panels, for `--dry-run`."""
    yield f'View "{workspace.name}" of {workspace.entity}/{workspace.project}'
    for section in workspace.sections:
        yield f"\n{section.name}"
        for panel in section.panels:
            if isinstance(panel, panels.LinePlot):
                yield f"  {panel.title}: {', '.join(panel.y)}"
            else:
                yield f"  Table: {panel.table_name}"


def dashboard(entity: str | None, project: str | None, name: str, dry_run: bool) -> None:
    """Save opsd's panels as a view of a W&B project, and print its address. With `dry_run`, only list the panels."""
    entity = entity or os.environ.get("WANDB_ENTITY")
    project = wandb_project_name(project)
    try:
        if dry_run:
            workspace = build_workspace(entity or "YOUR-DEFAULT-ENTITY", project, name)
            print("\n".join(describe(workspace)))
            return
        if os.environ.get("WANDB_MODE") in WANDB_LOCAL_MODES:
            raise UserError(f"WANDB_MODE is {os.environ['WANDB_MODE']}. Unset it to save the view, or add --dry-run.")
        if not wandb.login(prompt=False, verify=False):
            raise UserError("W&B is not logged in. Run `wandb login`, or add --dry-run.")
        entity = entity or wandb.Api().default_entity
        if not entity:
            raise UserError("Your W&B account has no default entity. Name one with --entity.")
        saved_view = build_workspace(entity, project, name).save()
        print(saved_view.url)
    except UserError:
        raise
    except Exception as error:  # the two libraries pass on their transport's errors as they are
        raise UserError(f"The view was not saved to the project {project}: {first_line(error)}") from None
