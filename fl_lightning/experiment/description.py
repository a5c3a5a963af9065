"""The classes that an experiment is described by, as in LightningCLI, and the short names of their arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fl_common.errors import UserError
from fl_lightning.data.built_in import Images, Tables
from fl_lightning.data.datamodules import is_datamodule_class
from fl_lightning.experiment.classes import argument_names, checked, class_at, class_path_of, reference_to
from fl_lightning.experiment.layers import IMAGES, is_null, overlaid, under
from fl_lightning.experiment.links import check_nothing_is_linked
from fl_lightning.experiment.plugins import imported
from fl_lightning.experiment.settings import OF_IMAGES, OF_OUR_MODELS, Settings
from fl_lightning.experiment.trainer_keys import kept_keys

# By section: the package whose classes need only their names, and the argument that the run supplies.
OPTIMISATION = {"optimizer": ("torch.optim", "params"), "lr_scheduler": ("torch.optim.lr_scheduler", "optimizer")}


def is_reference(name: object) -> bool:
    """Whether it has the form `module:Class`, as a path on Windows has not."""
    return ":" in str(name) and str(name).rpartition(":")[2].isidentifier()


def references_in(flat: Mapping[str, Any]) -> tuple[str, str | None]:
    """The model, and the DataModule if there is one."""
    model = reference_to(flat.get("model.class_path") or "") or str(flat.get("model", Settings.model))
    data = reference_to(flat.get("data.class_path") or "") or flat.get("dataset")
    for section, reference in (("model", model), ("data", data)):
        if f"{section}.class_path" in flat and not is_reference(reference):
            raise UserError(f"{section}.class_path must name a class with its module, as package.module.Class.")
    return model, str(data) if is_reference(data) else None


@dataclass(frozen=True)
class Description:
    """A class is None where settings such as --lr and --image-size describe that part."""

    model: type | None
    data: type | None
    optimizer: type | None

    @classmethod
    def of(cls, flat: Mapping[str, Any]) -> "Description":
        model, data = references_in(flat)
        has_sites = bool(under("sites", flat))
        data_class = class_at(data) if data and (class_path_of(data) != IMAGES or has_sites) else None
        if data_class and not is_datamodule_class(data_class):
            raise UserError(f"{data} is refused: it is not a subclass of LightningDataModule.")
        if not data and (has_sites or under("data", flat)):
            raise UserError("`data` has no class. Give data.class_path, or --dataset module:Class.")
        if ":" not in model and under("model", flat):
            raise UserError("`model` has no class. Give model.class_path, or --model module:Class.")
        found = imported(model) if ":" in model and (data_class or under("model", flat)) else None
        is_module = isinstance(found, type) and any(kind.__name__ == "LightningModule" for kind in found.__mro__)
        if is_module and not data and is_null(flat.get("dataset")) and is_null(flat.get("data")):
            raise UserError(
                f"{model} has no data. Give a LightningDataModule as data.class_path or as --dataset module:Class, "
                "or images as --dataset NAME. A train_dataloader on the module is not used."
            )
        optimizer = flat.get("optimizer.class_path") or flat.get("optimizer")
        optimizer_class = None if is_null(optimizer) else class_at(str(optimizer), "torch.optim")
        if optimizer_class and not is_module:
            raise UserError("`optimizer` needs a LightningModule under model.class_path.")
        return cls(found if is_module else None, data_class, optimizer_class)

    @property
    def replaced(self) -> tuple[str, ...]:
        """The settings whose place the classes' own arguments take."""
        return (*(OF_OUR_MODELS if self.model else ()), *(OF_IMAGES if self.data else ()))

    def full_names(self, key: str, is_a_setting: bool) -> list[str]:
        """What a key of any layer stands for."""
        section, _, name = key.partition(".")
        is_argument = name.startswith("init_args.")
        if section == "model_args" and self.model:
            return [f"model.init_args.{name}"]
        if section == "model" and is_argument and not self.model:
            return [f"model_args.{name.removeprefix('init_args.')}"]
        if section == "data" and is_argument and not self.data:
            return [name.removeprefix("init_args.")]
        if key in OPTIMISATION:
            return [f"{key}.class_path"]
        if name or (is_a_setting and key not in self.replaced):
            return [key]
        if self.optimizer and key in ("lr", "momentum", "weight_decay"):
            return [f"optimizer.init_args.{key}"]
        owners = {"data": self.data} if key == "data" else {"model": self.model, "data": self.data}
        taken = [
            f"{section}.init_args.{name}"
            for section, kind in owners.items()
            for name in (key, *(["learning_rate"] if key == "lr" else []))
            if kind and name in argument_names(kind)
        ]
        if key in self.replaced and not taken:
            classes = " or ".join(kind.__name__ for kind in owners.values() if kind)
            raise UserError(f"{key} would have no effect, since it is not an argument of {classes}.")
        return taken or [key]

    def sections(self, flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        """The arguments of each class, checked against its signature."""
        model, data = references_in(flat)
        found: dict[str, dict[str, Any]] = {"trainer": kept_keys(under("trainer", flat))}
        if self.model:
            spec = {"class_path": class_path_of(model)} | under("model", flat)
            offers = getattr(self.data or Images, "offers", ())
            check_nothing_is_linked("model", self.model, [*under("init_args", spec), *offers])
            supplied = [name for name in (*Images.offers, *Tables.offers) if f"init_args.{name}" not in spec]
            found["model"] = checked("model", self.model, spec, supplied)
        if self.data:
            found |= self._data_sections({"class_path": class_path_of(str(data))} | under("data", flat), flat)
        for section, (package, supplied_name) in OPTIMISATION.items():
            spec = under(section, flat)
            if any(not is_null(value) for value in spec.values()):
                kind = class_at(spec.get("class_path", ""), package)
                found[section] = checked(section, kind, spec, [supplied_name])
        if "lr_scheduler" in found and "optimizer" not in found:
            raise UserError("`lr_scheduler` would have no effect without `optimizer`. Give both.")
        return {section: own for section, own in found.items() if own}

    def _data_sections(self, spec: dict[str, Any], flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
        assert self.data
        sites, read = under("sites", flat), dict[str, Any]()
        for name, own in (site_specs(spec, sites) or {"": spec}).items():
            kind = class_at(own["class_path"])
            if not is_datamodule_class(kind):
                raise UserError(f"{own['class_path']} is refused: it is not a subclass of LightningDataModule.")
            check_nothing_is_linked("data", kind, under("init_args", own))
            typed = checked(f"sites.{name}" if name else "data", kind, own)
            read |= {key: typed[key] for key in spec if own.get(key) is spec[key] and key in typed}
            sites |= {key: typed.get(f"init_args.{rest}", value) for key, rest, value in _of_site(name, sites)}
        return {"data": spec | read, "sites": sites}


def _of_site(name: str, sites: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    return [(f"{name}.{key}", key, value) for key, value in under(name, sites).items()]


def site_specs(data: Mapping[str, Any], sites: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each site: the `data` section with the site's own arguments on top."""
    specs = {}
    for name in dict.fromkeys(key.partition(".")[0] for key in sites):
        if sites.get(name, "{}") != "{}":
            raise UserError(f"sites.{name} must hold the DataModule's arguments by name, as {{root: {sites[name]}}}.")
        own = {key if key == "class_path" else f"init_args.{key}": value for key, value in under(name, sites).items()}
        specs[name] = overlaid(_as_data(data), _as_data(own))
    return {name: under("data", spec) for name, spec in specs.items()}


def check_reaches_a_site(settings: Settings, keys: Iterable[str]) -> None:
    """A flag or a tuned value beats a file, but a site's own argument beats the `data` section."""
    specs = site_specs({}, settings.arguments.get("sites", {})).values()
    for key in under("data", dict.fromkeys(settings.stands_for.get(key, key) for key in keys)):
        if specs and all(key in spec for spec in specs):
            raise UserError(f"data.{key} would have no effect, since every site overrides it. Give sites.NAME.KEY.")


def _as_data(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {f"data.{key}": value for key, value in spec.items()}
