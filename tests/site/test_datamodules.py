"""A site gets what `Trainer.fit(module, datamodule)` gives. The reference is FedAvg around a stock Trainer."""

import math
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Sampler, TensorDataset

from fl_lightning import ClientData, UserError
from fl_lightning.methods import AFL, DP, MOON, Centralised, FedPer, Median, Refit, Scaffold
from oracle import stock_trainer
from support import Net, blobs, fit, flat

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = (20, 36, 12)


class Hospital(LightningDataModule):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def setup(self, stage):
        self.data = blobs(SIZES[self.number], self.number, classes=(0, 1, 2, *[self.number] * 4))
        self.held_out = blobs(10, 7 + self.number)

    def train_dataloader(self):
        return DataLoader(self.data, 8)

    def val_dataloader(self):
        return DataLoader(self.held_out, 4)


class Scored(Net):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.loss(batch))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)


def stock_fit(kind, state, site, **options):
    """The global values go in once the module is set up, but for what the site fills in."""

    class Loading(kind):
        def on_fit_start(self):
            self.load_state_dict({name: state[name] for name in state if "own" not in name}, strict=False)
            super().on_fit_start()

    trainer = stock_trainer(module := Loading(), num_sanity_val_steps=0, **options)
    trainer.fit(module, site)
    return trainer, module


def assert_as_stock(kind, site_kind=Hospital, sizes=SIZES, validates=False, epochs=2):
    """The model, and each client's validation loss, on one worker and on two."""
    sites = [site_kind(number) for number in range(3)]
    fit(first := kind(), sites, rounds=0)
    state = first.state_dict()
    for _ in range(2):
        limits = {"max_epochs": epochs, "limit_val_batches": float(validates)}
        ends = [stock_fit(kind, state, site, **limits)[1].state_dict() for site in sites]
        mean = {name: sum(n * end[name] for n, end in zip(sizes, ends, strict=True)) / sum(sizes) for name in state}
        state = {
            name: value if value.is_floating_point() and state[name].is_floating_point() else state[name]
            for name, value in mean.items()
        }
    modules = kind(), kind()
    runs = [fit(module, sites, rounds=2, local_epochs=epochs, devices=n) for n, module in enumerate(modules, 1)]
    torch.testing.assert_close(modules[0].state_dict(), state, atol=2e-5, rtol=1e-4)
    assert runs[0].summary["weights_sha256"] == runs[1].summary["weights_sha256"]
    assert runs[0].client_metrics == runs[1].client_metrics
    for number, site in enumerate(sites):
        trainer, module = stock_fit(kind, state, site, max_epochs=1, limit_train_batches=0)
        vars(module)["setup"] = vars(module)["configure_model"] = lambda *_, **__: None
        scores = {name: value for own in trainer.validate(module, site, verbose=False) for name, value in own.items()}
        found = runs[0].client_metrics[str(number)]
        assert {name: found[f"val/{name}"] for name in scores} == pytest.approx(scores, abs=1e-4) and scores
    return runs[0]


def class_weights(module):
    counts = module.trainer.datamodule.data.tensors[1].bincount(minlength=3) + 1
    return counts.sum() / counts / 3


class LossFromSetup(Scored):
    def setup(self, stage):
        self.own_loss = nn.CrossEntropyLoss(class_weights(self))

    def loss(self, batch):
        return self.own_loss(self(batch[0]), batch[1])


class LayersFromSetup(LossFromSetup):
    def setup(self, stage):
        super().setup(stage)
        torch.manual_seed(0)
        width = self.trainer.datamodule.data.tensors[0].shape[1]
        self.body = nn.Sequential(nn.Linear(width, 8), nn.BatchNorm1d(8), nn.Tanh())
        body = self.body
        self.encode = lambda x: body(x)

    def forward(self, x):
        return self.head(self.encode(x))


class BufferFilledInSetup(Scored):
    def __init__(self):
        super().__init__()
        self.register_buffer("own_mean", torch.zeros(6))

    def setup(self, stage):
        self.own_mean += self.trainer.datamodule.data.tensors[0].mean(0)

    def forward(self, x):
        return super().forward(x - self.own_mean)


class AttributeFromSetup(Scored):
    def setup(self, stage):
        self.weights = class_weights(self)

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], self.weights)


class AttributeFromTheFitsStart(AttributeFromSetup):
    def setup(self, stage):
        pass

    def on_fit_start(self):
        self.weights = class_weights(self)


class AsksInEachStep(Scored):
    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], class_weights(self))


class Lazy(Scored):
    def __init__(self):
        super().__init__()
        self.body[0], self.body[1] = nn.LazyLinear(8), nn.LazyBatchNorm1d()


@pytest.mark.parametrize(
    "kind",
    [
        Scored,
        LossFromSetup,
        LayersFromSetup,
        BufferFilledInSetup,
        AttributeFromSetup,
        AttributeFromTheFitsStart,
        AsksInEachStep,
        Lazy,
    ],
)
def test_each_site_sets_the_module_up_for_itself(kind):
    assert_as_stock(kind)


def test_a_clients_model_has_what_its_setup_gave_it():
    trainer = fit(
        BufferFilledInSetup(), sites := [Hospital(number) for number in range(3)], methods=[Scaffold(), MOON()]
    )
    for number, site in enumerate(sites):
        torch.testing.assert_close(trainer.client_model(number).own_mean, site.data.tensors[0].mean(0))


def test_a_setup_that_cannot_be_served_is_refused():
    class SizedBySite(Scored):
        def setup(self, stage):
            self.head = nn.Linear(8, 3 + self.trainer.datamodule.number)

    sites = [Hospital(number) for number in range(3)]
    with pytest.raises(UserError, match=r"setup builds different models.*head\.weight"):
        fit(SizedBySite(), sites)
    with pytest.raises(UserError, match="LightningDataModule of public data"):
        fit(BufferFilledInSetup(), sites, methods=[DP(noise_multiplier=1)])
    with pytest.raises(UserError, match="setup fills own_mean from each client's data"):
        fit(BufferFilledInSetup(), sites, val=Hospital(0), methods=[DP(noise_multiplier=1)])


class Normalising(Hospital):
    """As TorchGeo's DataModules do, it augments only in training."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        shift = 0.3 if self.trainer.training else 0
        return [batch[0] / (1 + self.number) + shift, batch[1]]


class CountsItsSteps(Hospital):
    def setup(self, stage):
        super().setup(stage)
        self.size = 4 * (self.trainer.max_epochs or 1) * self.trainer.accumulate_grad_batches

    def train_dataloader(self):
        return DataLoader(self.data, self.size)


class TwoValidationSets(Hospital):
    def val_dataloader(self):
        return [DataLoader(self.held_out, 4), DataLoader(blobs(7, 3), 4)]


@pytest.mark.parametrize("site_kind", [Normalising, CountsItsSteps, TwoValidationSets])
def test_the_datamodules_own_parts_run(site_kind):
    assert_as_stock(Scored, site_kind)


@pytest.mark.parametrize("method", [AFL, Refit])
def test_features_are_taken_after_each_sites_hooks(method):
    sites = [Normalising(number) for number in range(3)]
    fit(hooked := Net(), sites, rounds=0, methods=[method()])
    scaled = [TensorDataset(site.data.tensors[0] / (1 + site.number), site.data.tensors[1]) for site in sites]
    fit(plain := Net(), scaled, rounds=0, methods=[method()])
    torch.testing.assert_close(flat(hooked), flat(plain), atol=1e-3, rtol=1e-3)


def test_features_are_taken_by_each_sites_own_module():
    sites = [Hospital(number) for number in range(3)]
    fit(centring := BufferFilledInSetup(), sites, rounds=0, methods=[AFL()])
    centred = [TensorDataset(x - x.mean(0), y) for x, y in (site.data.tensors for site in sites)]
    fit(plain := Net(), centred, rounds=0, methods=[AFL()])
    torch.testing.assert_close(flat(centring), flat(plain), atol=1e-3, rtol=1e-3)


def test_the_server_takes_a_datamodule_and_several_sets():
    sets = {"seen": blobs(9, 1), "unseen": DataLoader(blobs(11, 2), 4)}
    row = fit(module := Net(), None, sets, Normalising(1), rounds=1).history[-1]
    for index, data in enumerate((blobs(9, 1), blobs(11, 2))):
        expected = F.cross_entropy(module(data.tensors[0]), data.tensors[1])
        assert row[f"test/loss/dataloader_idx_{index}"] == pytest.approx(expected.item())
    inputs, labels = blobs(10, 8).tensors
    assert row["val/loss"] == pytest.approx(F.cross_entropy(module(inputs / 2), labels).item())


@pytest.mark.parametrize("mode", [None, "min_size", "max_size"])
def test_several_training_loaders(mode):
    class TwoStreams(Hospital):
        def train_dataloader(self):
            loaders = {"labelled": DataLoader(self.data, 8), "unlabelled": DataLoader(blobs(6, 5), 3)}
            return CombinedLoader(loaders, mode) if mode else loaders

    class SemiSupervised(Scored):
        def training_step(self, batch, batch_idx):
            unlabelled = 0 if batch["unlabelled"] is None else self(batch["unlabelled"][0]).square().mean()
            return self.loss(batch["labelled"]) + 0.1 * unlabelled

    assert_as_stock(SemiSupervised, TwoStreams, [size + 6 for size in SIZES])


def test_the_shorter_loader_shuffles_anew_in_each_pass():
    seen = []

    class Watching(Net):
        def training_step(self, batch, batch_idx):
            seen.append(tuple(batch[1][0][:, 0].tolist()))
            return super().training_step(batch[0], batch_idx)

    loaders = [DataLoader(blobs(32), 8), DataLoader(blobs(9, 1), 9, shuffle=True)]
    fit(Watching(), [ClientData(loaders)], rounds=1, local_epochs=2)
    assert len(set(seen)) == 8 and len({frozenset(batch) for batch in seen}) == 1


class OnPlateau(Scored):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = ReduceLROnPlateau(optimizer, patience=0, threshold=0.1)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class StopsEarly(Scored):
    def configure_callbacks(self):
        return EarlyStopping("val_loss", min_delta=0.1, patience=1)


@pytest.mark.parametrize("kind", [OnPlateau, StopsEarly])
def test_a_site_validates_as_it_trains_where_something_monitors_that(kind):
    assert "train/val_loss" not in assert_as_stock(kind, validates=True, epochs=5).history[-1]
    with pytest.raises(UserError, match=r"val_loss.*a client needs validation data"):
        fit(kind(), test=blobs(9))


def test_a_sampler_that_draws_other_samples_in_each_epoch_counts_by_its_length():
    class Some(Sampler):
        def __len__(self):
            return 16

        def __iter__(self):
            return iter(np.random.permutation(400)[:16].tolist())

    clients = [DataLoader(blobs(400), 8, sampler=Some()), blobs(48, 1)]
    weighted = [ClientData(clients[0], weight=1), ClientData(clients[1], weight=3)]
    modules = Net(), Net()
    for module, given in zip(modules, (clients, weighted), strict=True):
        fit(module, given)
    assert torch.equal(*map(flat, modules))
    with pytest.raises(UserError, match="cannot pool"):
        fit(Net(), clients, methods=[Centralised()])


def test_a_weight_takes_the_place_of_the_size():
    data, alone = [DataLoader(blobs(size, size), 8) for size in (8, 30)], []
    for own in data:
        fit(module := Net(), [own], rounds=1)
        alone.append(flat(module))
    weighted = [ClientData(data[0], weight=0.9), ClientData(data[1], weight=0.1)]
    fit(module := Net(), weighted, rounds=1)
    torch.testing.assert_close(flat(module), 0.9 * alone[0] + 0.1 * alone[1])
    for clients, options, cause in (
        (weighted, {"weighting": "uniform"}, "no effect"),
        (weighted, {"methods": [Median()]}, "no effect, since Median"),
        ([weighted[0], data[1]], {}, "Only some clients"),
        ([ClientData(data[0], weight=math.nan)], {}, "weight"),
    ):
        with pytest.raises(UserError, match=cause):
            fit(Net(), clients, **options)


class Segmenter(Net):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv1d(1, 8, 3, padding=1), nn.Conv1d(8, 3, 6)
        self.gate = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid())

    def forward(self, x):
        maps = self.body(x[:, None])
        return self.head(maps * self.gate(maps.mean(2))[..., None])[..., 0]


class Regressor(Net):
    def forward(self, x):
        return super().forward(x).flatten()

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[0][:, :3].flatten())


def test_a_personal_head_is_named_or_seen_to_give_the_output():
    with pytest.raises(UserError, match="cannot tell which layer is the head"):
        fit(Segmenter(), methods=[FedPer()])
    for module, options in ((Segmenter(), {"head": "head"}), (Regressor(), {})):
        trainer = fit(module, methods=[FedPer()], **options)
        first, second = (trainer.client_model(client).state_dict() for client in (0, 1))
        assert [name for name in first if not torch.equal(first[name], second[name])] == ["head.weight", "head.bias"]
    with pytest.raises(UserError, match="head='head' is not a Linear layer"):
        fit(Segmenter(), methods=[MOON()], head="head")


def test_a_term_on_features_without_gradients_is_refused():
    class Saving(Net):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.head, self.body(x), use_reentrant=True)

    with pytest.raises(UserError, match=r"MOON adds a loss term.*use_reentrant=False"):
        fit(Saving(), methods=[MOON()])


def test_lightnings_warnings_get_through_once(caplog):
    class Skips(Net):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == self.current_epoch else super().training_step(batch, batch_idx)

    (module := Skips(dropout=0.5)).body.eval()
    with warnings.catch_warnings(action="default"):
        fit(module, devices=2)
    assert caplog.text.count("in eval mode as training starts, such as body") == 1
    assert caplog.text.count("Lightning warns: `training_step` returned `None`") == 1


def test_the_logger_has_a_folder_at_a_client_and_on_a_server_without_loggers(caplog):
    class Writes(Scored):
        def on_validation_epoch_end(self):
            Path(self.logger.log_dir, "note.txt").touch()
            self.logger.experiment.add_text("note", "text")

    fit(Writes(), [Hospital(0)], val=blobs(9))
    assert "without logger=, anything written to self.logger.experiment" in caplog.text
    assert "On clients, anything written to self.logger.log_dir" in caplog.text


class Imbalanced(Hospital):
    def __init__(self, number):
        super().__init__(number)
        self.weight = torch.tensor([1.0, 2.0, 3.0 + 4 * number])


def takes_class_weights(hook, how):
    def take(self, stage=None):
        weight = self.trainer.datamodule.weight
        if how == "buffer":
            self.criterion.weight = weight
        else:
            self.criterion.weight.data = weight

    class Weighted(Net):
        def __init__(self):
            super().__init__()
            self.criterion = nn.CrossEntropyLoss(torch.ones(3))

        def training_step(self, batch, batch_idx):
            self.log(f"weight{self.trainer.datamodule.number}", self.criterion.weight[2])
            return self.criterion(self(batch[0]), batch[1])

    setattr(Weighted, hook, take)
    return Weighted()


@pytest.mark.parametrize("how", ["buffer", "data"])
@pytest.mark.parametrize("hook", ["setup", "on_fit_start"])
def test_the_global_values_are_never_written_into_a_datamodules_tensor(hook, how):
    hospitals = [Imbalanced(number) for number in range(3)]
    trainer = fit(takes_class_weights(hook, how), hospitals, rounds=3)
    assert [[row[f"train/weight{n}"] for n in range(3)] for row in trainer.history[-3:]] == [[3, 7, 11]] * 3
    assert [hospital.weight[2] for hospital in hospitals] == [3, 7, 11]


class SplitsAtRandom(LightningDataModule):
    def setup(self, stage):
        self.parts = torch.utils.data.random_split(blobs(60), [40, 10, 10])

    def train_dataloader(self):
        return DataLoader(self.parts[0], 8)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 8)

    def test_dataloader(self):
        return DataLoader(self.parts[2], 8)


def test_a_datamodule_that_is_a_client_and_the_servers_splits_once():
    site = SplitsAtRandom()
    row = fit(Scored(), [site], site, site, rounds=1).history[-1]
    assert (row["val/loss"], row["test/loss"]) == pytest.approx((row["clients/val/loss"], row["clients/test/loss"]))


def test_a_servers_datamodule_that_splits_otherwise_is_refused():
    with pytest.raises(UserError, match="The val DataModule holds samples that clients train on"):
        fit(Scored(), [SplitsAtRandom()], val=SplitsAtRandom(), rounds=1)
