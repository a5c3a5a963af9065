"""Which settings come from a stored run, and whether the code that they name may be imported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_common.errors import UserError
from fl_lightning.experiment.description import references_in
from fl_lightning.experiment.plugins import admit, check_reference, method_names
from fl_lightning.experiment.settings import OF_IMAGES, OF_OUR_MODELS, TYPES
from fl_lightning.experiment.stored_arguments import admit_arguments
from fl_lightning.experiment.yaml_files import SECTIONS
from fl_lightning.run.folder import CHECKPOINT

RESULTS = ("metrics.csv", CHECKPOINT)


def stored_run_of(file: Path, content: Mapping[str, Any]) -> Path | None:
    """The folder of the stored run whose file this is, even if that is not whole. None for a file of the user's."""
    is_beside_results = file.name == "config.yaml" and any((file.parent / name).exists() for name in RESULTS)
    was_written_by_a_run = "format_version" in content and not file.parent.samefile(".")
    return file.parent if file.with_name("model.json").exists() or is_beside_results or was_written_by_a_run else None


def naming_code(flat: Mapping[str, Any]) -> list[str]:
    return list(flat) if has_classes(flat) else [key for key in ("model", "method") if ":" in str(flat.get(key))]


def has_classes(flat: Mapping[str, Any]) -> bool:
    """Whether jsonargparse is to read any of it."""
    in_sections = [key for key in flat if key.partition(".")[0] in SECTIONS and key not in ("model", "data")]
    return bool(in_sections or references_in(flat)[1])


def admit_code(flat: Mapping[str, Any], authors: Mapping[str, Path | None], trust_code: bool) -> None:
    model, datamodule = references_in(flat)
    named = [
        (model, authors.get("model.class_path" if "model.class_path" in flat else "model")),
        (datamodule or "", authors.get("data.class_path" if "data.class_path" in flat else "dataset")),
        *((name, authors.get("method")) for name in method_names(str(flat.get("method", "")))),
    ]
    for reference, run in named:
        if ":" in reference:
            check_reference(reference)
            admit(reference, run, trust_code)
    if not has_classes(flat):
        return
    for key, value in flat.items():
        is_argument = key not in TYPES or key in (*OF_IMAGES, *OF_OUR_MODELS)
        is_admitted = key in ("model.class_path", "data.class_path")
        if is_argument and not is_admitted and (run := authors.get(key)):
            if "${" in str(value):  # a run stores values, and their parts could add up to any name
                raise UserError(f"The run in {run} is damaged: {key} refers to another setting.")
            admit_arguments(value, run, trust_code)
