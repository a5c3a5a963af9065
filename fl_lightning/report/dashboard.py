"""`fl-lightning dashboard`: a W&B workspace in which seeds average and methods overlay."""

from typing import Any

from fl_callbacks._helpers.errors import UserError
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
    "FedEGG": {"Loss ratio against its threshold": ["fedegg/loss_ratio", "fedegg/tau"], "Guided": ["fedegg/guided"]},
    "Refit": {"Accuracy before and after": ["refit/accuracy_before", "refit/accuracy_after"]},
    "FedCL": {
        "Phase": ["fedcl/phase"],
        "Frozen clients": ["fedcl/frozen"],
        "Difficulty against its threshold": ["fedcl/difficulty_median", "fedcl/threshold"],
    },
}
FIGURES = ("landscape", "landscape_path", "partition", "fedegg_gate", "fedcl_difficulty", "fedcl_frozen")


def workspace(entity: str, project: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as workspaces

    sections: dict[str, list[Any]] = {
        name: [
            panels.LinePlot(title=title, x="round", y=list(keys), groupby_aggfunc="mean", groupby_rangefunc="stddev")
            for title, keys in plots.items()
        ]
        for name, plots in CURVES.items()
    }
    sections["Figures"] = [
        panels.BarPlot(title="Sharpness", metrics=["landscape/sharpness"]),
        *(panels.MediaBrowser(title=name, media_keys=[f"figures/{name}"]) for name in FIGURES),
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="fl_lightning comparison",
        sections=[workspaces.Section(name=name, panels=own, is_open=True) for name, own in sections.items()],
        settings=workspaces.WorkspaceSettings(x_axis="round", max_runs=30),
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Metric("Group")]),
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
