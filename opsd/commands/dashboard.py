"""`opsd dashboard`: the run's panels as a saved view of a W&B project."""

import os
from collections.abc import Iterator
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from opsd.errors import UserError, first_line
from opsd.reporting import LOCAL_MODES, SAMPLES_TABLE, SECTIONS, project_name


def build_workspace(entity: str, project: str, name: str) -> Any:
    def section(title: str, contents: list[Any], columns: int = 3) -> Any:
        layout = workspaces.SectionLayoutSettings(columns=columns, rows=-(-len(contents) // columns))
        return workspaces.Section(name=title, panels=contents, is_open=True, layout_settings=layout)

    sections = []
    for title, plots in SECTIONS.items():
        sections.append(section(title, [panels.LinePlot(title=plot.title, y=list(plot.lines)) for plot in plots]))
        if title == "Samples":  # a table needs the page's whole width
            sections.append(section("Sample table", [panels.WeavePanelSummaryTable(table_name=SAMPLES_TABLE)], 1))
    return workspaces.Workspace(entity=entity, project=project, name=name, sections=sections)


def describe(workspace: Any) -> Iterator[str]:
    yield f'View "{workspace.name}" of {workspace.entity}/{workspace.project}'
    for section in workspace.sections:
        yield f"\n{section.name}"
        for panel in section.panels:
            is_plot = isinstance(panel, panels.LinePlot)
            yield f"  {panel.title}: {', '.join(panel.y)}" if is_plot else f"  Table: {panel.table_name}"


def dashboard(entity: str | None, project: str | None, name: str, dry_run: bool) -> None:
    entity, project = entity or os.environ.get("WANDB_ENTITY"), project_name(project)
    try:
        if dry_run:
            print(*describe(build_workspace(entity or "YOUR-DEFAULT-ENTITY", project, name)), sep="\n")
            return
        if os.environ.get("WANDB_MODE") in LOCAL_MODES:
            raise UserError(f"WANDB_MODE is {os.environ['WANDB_MODE']}. Unset it to save the view, or add --dry-run.")
        if not wandb.login(prompt=False, verify=False):
            raise UserError("W&B is not logged in. Run `wandb login`, or add --dry-run.")
        if not (entity := entity or wandb.Api().default_entity):
            raise UserError("Your W&B account has no default entity. Name one with --entity.")
        print(build_workspace(entity, project, name).save().url)
    except UserError:
        raise
    except Exception as error:  # the two libraries pass on their transport's errors as they are
        raise UserError(f"The view was not saved to the project {project}: {first_line(error)}") from None
