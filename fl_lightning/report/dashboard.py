"""`fl-lightning dashboard`: a W&B workspace in which seeds average and methods overlay."""

from functools import partial
from typing import Any

from fl_common.errors import UserError
from fl_lightning.experiment.wandb_runs import TUNING
from fl_lightning.methods import built_in
from fl_lightning.run.tracking import has_wandb_key

CURVES = {
    "Accuracy and loss": {
        "Test accuracy": ["test/accuracy"],
        "Best test accuracy": ["test/best_accuracy"],
        "Test loss": ["test/loss"],
        "Training loss": ["train/loss"],
    },
    "Clients": {
        "Client drift": ["clients/drift"],
        "Spread of accuracy over clients": ["clients/accuracy_std"],
        "Accuracy at the 10th percentile of clients": ["clients/accuracy_p10"],
    },
    "Traffic and time": {
        "Bytes up": ["comm/bytes_up"],
        "Bytes down": ["comm/bytes_down"],
        "Bytes so far": ["comm/total_bytes"],
        "Seconds a round": ["time/round_seconds"],
    },
}
# Columns whose names the user's module chooses. Each also gets a panel of its own, which W&B generates.
PATTERNS = {
    "What the module logs": {
        "Training": r"^train/(?!loss$|lr$)",
        "Validation": r"^val/",
        "Test": r"^test/(?!loss$|accuracy$|best_accuracy$)",
    },
    "Clients on their own data": {
        f"{kind}: {title}": f"^clients/{split}/{ending}"
        for split, kind in (("val", "Validation"), ("test", "Test"))
        for title, ending in (
            ("mean over clients", r"(?!.*_(weighted|min|p10|max)$)"),
            ("weighted by size", r".*_weighted$"),
            ("lowest, 10th percentile and highest", r".*_(min|p10|max)$"),
        )
    },
}
PLOTS = ("landscape", "landscape_path", "partition", "clients")


def workspace(entity: str, project: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    line_plot = partial(panels.LinePlot, x="round", groupby_aggfunc="mean", groupby_rangefunc="stddev")
    methods = built_in().values()
    curves = CURVES | {
        kind.display.name or kind.__name__: kind.display.panels for kind in methods if kind.display.panels
    }
    plots = [*PLOTS, *(name for kind in methods for name in kind.display.plots)]
    sections: dict[str, list[Any]] = {
        name: [line_plot(title=title, y=list(keys)) for title, keys in own.items()] for name, own in curves.items()
    }
    for name, patterns in PATTERNS.items():
        sections[name] = [line_plot(title=title, metric_regex=pattern) for title, pattern in patterns.items()]
    sections["Figures"] = [
        panels.BarPlot(title="Sharpness", metrics=["landscape/sharpness"]),
        *(panels.MediaBrowser(title=name, media_keys=[f"figures/{name}"]) for name in plots),
        panels.WeavePanelSummaryTable(table_name="clients/table"),
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="fl_lightning comparison",
        auto_generate_panels=True,
        sections=[workspaces.Section(name=name, panels=own, is_open=True) for name, own in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis="round", max_runs=30),
        runset_settings=workspaces.RunsetSettings(
            groupby=[workspaces.Metric("Group")], filters=[workspaces.Metric("JobType") != TUNING]
        ),
    )


def publish(entity: str | None, project: str, only_print: bool) -> None:
    if only_print:
        print(
            workspace(entity or "", project)  # noqa: SLF001
            ._to_model()
            .spec.model_dump_json(by_alias=True, exclude_none=True, indent=1)
        )
        return
    if not has_wandb_key():
        raise UserError(
            "The dashboard lives in your W&B account: run `wandb login` first. `fl-lightning compare` needs no account."
        )
    import wandb

    try:
        print(workspace(entity or str(wandb.Api().default_entity), project).save().url)
    except Exception as error:  # the client raises types from three libraries
        raise UserError(
            f"W&B did not take the workspace: {error}. Check the network, --entity and --project."
        ) from error
