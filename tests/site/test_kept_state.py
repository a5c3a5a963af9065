"""`local_state`: a kept fit equals one stock Trainer.fit, and a fresh one is refused where it visibly does harm."""

import random

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EarlyStopping,
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import zoo
from fl_lightning import ClientData, UserError
from fl_lightning.methods import DP, Ditto, FedEGG, Method, Scaffold
from oracle import stock_trainer
from support import Net, blobs, federation, fit, flat, rows, summary, train

pytestmark = pytest.mark.filterwarnings("ignore")


def with_seeded_steps(kind):
    """Each round has its own random numbers, and one long fit has a single stream."""

    class Seeded(kind):
        def training_step(self, batch, batch_idx):
            torch.manual_seed(self.global_step)
            return super().training_step(batch, batch_idx)

    return Seeded


def assert_equals_one_fit(kind, train=None, val=None, rounds=3, local_epochs=None, local_steps=None, **options):
    train = train or DataLoader(blobs(37), 8)
    limit = {"max_steps": rounds * local_steps} if local_steps else {"max_epochs": rounds * (local_epochs or 1)}
    stock = with_seeded_steps(kind)()
    stock_trainer(stock, num_sanity_val_steps=0, **limit, **options).fit(stock, train, val)
    work = {"rounds": rounds, "local_epochs": local_epochs, "local_steps": local_steps}
    fit(kept := with_seeded_steps(kind)(), [ClientData(train, val)], local_state="keep", **work, **options)
    torch.testing.assert_close(flat(kept), flat(stock), atol=2e-5, rtol=1e-4)
    assert not torch.equal(flat(kept), flat(kind()))


@pytest.mark.parametrize("work", [{"local_epochs": 1}, {"local_steps": 4}], ids=str)
@pytest.mark.parametrize("kind", [kind for kind in zoo.ZOO if kind is not zoo.Compiled], ids=lambda kind: kind.__name__)
def test_the_zoo_with_one_client_is_one_stock_fit(kind, work):
    if "local_steps" in work and kind in (zoo.AveragesItsWeights, zoo.BringsACallback):
        pytest.skip("these callbacks count the fit in epochs")
    assert_equals_one_fit(kind, **work)


@pytest.mark.parametrize("seed", range(24))
def test_random_mixes_with_one_client_are_one_stock_fit(seed):
    kind, options = zoo.random_mix(random.Random(seed))
    assert_equals_one_fit(kind, **options)


class WarmsUp(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.LambdaLR(optimizer, lambda epoch: min(1, epoch / 4))]


class Counts(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return super().training_step(batch, batch_idx) * self.steps / 10


class Scale(nn.Module):
    scale = 1.0

    def forward(self, x):
        self.scale *= 0.97 if self.training else 1
        return self.scale * x

    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


class HasExtraState(Net):
    def __init__(self):
        super().__init__()
        self.body.append(Scale())


class SavesItsOwn(Net):
    """No file can hold the attribute, so only the hooks carry it."""

    def training_step(self, batch, batch_idx):
        self.weight = complex(0.9 * getattr(self, "weight", 1).real)
        return self.weight.real * super().training_step(batch, batch_idx)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["weight"] = self.weight.real

    def on_load_checkpoint(self, checkpoint):
        self.weight = complex(checkpoint["weight"])


class ResetsAtTheStart(zoo.MeanTeacher):
    def on_train_start(self):
        self.teacher.load_state_dict(self.head.state_dict())
        self.seen = []

    def training_step(self, batch, batch_idx):
        self.seen.append(batch_idx)
        return super().training_step(batch, batch_idx) / len(self.seen)


class Damping(Callback):
    calls = 0

    def on_after_backward(self, trainer, pl_module):
        self.calls += 1
        pl_module.head.weight.grad /= self.calls


class Thawing(BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.body)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.body, optimizer, initial_denom_lr=2)


class WithCallbacks(Net):
    def configure_callbacks(self):
        return [Damping(), Thawing()]

    def configure_optimizers(self):
        return torch.optim.Adam([parameter for parameter in self.parameters() if parameter.requires_grad], 0.01)


@pytest.mark.parametrize("work", [{"local_epochs": 2}, {"local_steps": 3}], ids=str)
@pytest.mark.parametrize("kind", [WarmsUp, Counts, HasExtraState, SavesItsOwn, ResetsAtTheStart, WithCallbacks])
def test_each_kind_of_state_is_carried(kind, work):
    assert_equals_one_fit(kind, rounds=4, **work)


class Validated(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))


class OnPlateau(Validated):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.3)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class StopsEarly(Validated):
    def configure_callbacks(self):
        return EarlyStopping("val_loss", min_delta=0.3, patience=2)


@pytest.mark.parametrize("kind", [OnPlateau, StopsEarly])
def test_what_validation_steers_goes_on_too(kind):
    assert_equals_one_fit(kind, val=DataLoader(blobs(20, 5), 8), rounds=7)


def test_several_loaders_go_on_within_an_epoch():
    class Paired(Net):
        def training_step(self, batch, batch_idx):
            return sum(super(Paired, self).training_step(own, batch_idx) for own in batch.values())

    assert_equals_one_fit(Paired, {"a": DataLoader(blobs(40), 8), "b": DataLoader(blobs(9, 1), 3)}, local_steps=4)


@pytest.mark.parametrize("as_client", [lambda data: data, lambda data: DataLoader(data, 8, shuffle=True)])
def test_steps_go_through_each_epoch_once_whatever_the_rounds(as_client):
    seen = []

    class Watching(Net):
        def training_step(self, batch, batch_idx):
            seen.append((self.current_epoch, batch_idx, batch[0][:, 0].tolist()))
            return super().training_step(batch, batch_idx)

    fit(Watching(), [as_client(data := blobs(40))], rounds=5, local_steps=2, local_state="keep")
    assert [step[:2] for step in seen] == [(epoch, index) for epoch in range(2) for index in range(5)]
    first, second = ([x for epoch, _, batch in seen if epoch == own for x in batch] for own in range(2))
    assert sorted(first) == sorted(second) == sorted(data.tensors[0][:, 0].tolist()) and first != second


def test_many_clients_are_fedavg_around_their_own_optimisers():
    class WithAdam(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.02)
            return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.7)]

    clients = federation((20, 33, 7))
    models, mean = [WithAdam() for _ in clients], flat(WithAdam())
    kept = [model.configure_optimizers() for model in models]
    for _ in range(4):
        for model, data, ([optimizer], [scheduler]) in zip(models, clients, kept, strict=True):
            nn.utils.vector_to_parameters(mean.clone(), model.parameters())
            for batch in DataLoader(data, 8):
                optimizer.zero_grad()
                model.training_step(batch, 0).backward()
                optimizer.step()
            scheduler.step()
        mean = sum(len(data) * flat(model) for model, data in zip(models, clients, strict=True)) / 60
    trainer = fit(module := WithAdam(), [DataLoader(data, 8) for data in clients], rounds=4, local_state="keep")
    torch.testing.assert_close(flat(module), mean)
    assert [row["train/lr"] for row in trainer.history] == pytest.approx([0.02 * 0.7**n for n in range(4)])


@pytest.mark.parametrize("work", [{"local_epochs": 1}, {"local_steps": 3}], ids=str)
def test_kept_fits_give_the_same_bits_on_two_workers_and_after_a_resume(work):
    class Everything(Counts, WarmsUp):
        pass

    options = {"local_state": "keep", "clients_per_round": 3, "methods": [Scaffold()], "resume": True} | work
    fit(Everything(), rounds=6, out="whole", **options)
    fit(Everything(), rounds=2, out="parts", devices=2, **options)
    fit(Everything(), rounds=6, out="parts", devices=2, **options)
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert rows("parts", timed=False) == rows("whole", timed=False)


def test_a_clients_own_model_has_its_own_counter():
    trainer = fit(module := Counts(), federation((8, 20)), local_state="keep")
    assert [int(model.steps) for model in (module, trainer.client_model(0), trainer.client_model(1))] == [0, 3, 9]


def test_the_mean_gradient_is_right_under_kept_momentum():
    found = []

    class Reads(Method):
        def prepare(self, client):
            client.track_gradients()

        def adjust_gradients(self, client):
            found.append(torch.cat([parameter.grad.flatten() for parameter in client.model.parameters()]))

        def reply(self, client):
            if client.round > 1:  # in the first, it is read off the update
                torch.testing.assert_close(client.mean_gradient(), torch.stack(found[-3:]).mean(0))

    fit(Net(momentum=0.9), [blobs(24)], local_state="keep", methods=[Reads()])
    assert len(found) == 9


class Accounts(Net):
    def __init__(self):
        from opacus import PrivacyEngine

        super().__init__()
        self.engine = PrivacyEngine(accountant="rdp")

    def configure_optimizers(self):
        self.trainer.fit_loop.setup_data()
        private = {"noise_multiplier": 1.0, "max_grad_norm": 1.0, "poisson_sampling": False}
        optimizer, loader = super().configure_optimizers(), self.trainer.train_dataloader
        return self.engine.make_private(module=self, optimizer=optimizer, data_loader=loader, **private)[1]

    def on_train_epoch_end(self):
        self.log("epsilon", self.engine.get_epsilon(1e-5))


def test_a_kept_accountant_counts_all_rounds():
    trainer, stock = fit(Accounts(), [blobs(48)], local_state="keep"), Accounts()
    stock_trainer(stock, max_epochs=3).fit(stock, DataLoader(blobs(48), 8))
    assert trainer.history[-1]["train/epsilon"] == pytest.approx(stock.engine.get_epsilon(1e-5))


@pytest.mark.parametrize(
    ("kind", "work", "cause"),
    [
        (WarmsUp, {}, "warming up"),
        (WarmsUp, {"local_steps": 1}, "warming up"),
        (zoo.WarmsUpByHand, {}, "warming up"),
        (Counts, {}, "integer buffer steps"),
        (HasExtraState, {}, "extra state of body.4"),
        (Accounts, {}, "privacy accountant"),
    ],
)
def test_a_fresh_fit_that_would_defeat_the_module_is_asked_about(kind, work, cause):
    with pytest.raises(UserError, match=f'{cause}.*local_state="keep".*local_state="reset"'):
        fit(kind(), out="run", **work)
    assert len(fit(kind(), out="run", resume=True, local_state="reset", **work).history) == 3


def test_a_warm_up_that_ends_within_a_round_needs_no_answer():
    trainer = fit(WarmsUp(), [blobs(8)], local_epochs=5)
    assert trainer.history[-1]["train/lr"] == pytest.approx(0.1 * (0 + 1 + 2 + 3 + 4) / 4 / 5)


def test_the_server_guides_at_the_rate_in_use():
    rates = []

    class Reads(FedEGG):
        def refine(self, server):
            rates.append(server.lr)

    fit(WarmsUp(), local_state="keep", methods=[Reads(blobs(9), tau=1)], lr_schedule=lambda _: 0.5)
    assert rates == pytest.approx([0, 0.0125, 0.025])


def test_what_cannot_be_kept_is_refused_by_name():
    class Unsaved(Net):
        def on_train_epoch_end(self):
            self.note = object()

    with pytest.raises(UserError, match="cannot store the module's note"):
        fit(Unsaved(), local_state="keep")
    with pytest.raises(UserError, match="remember nothing"):
        fit(Net(), local_state="keep", clients_per_round=2, methods=[DP(noise_multiplier=1)])
    with pytest.raises(UserError, match="in a separate fit"):
        fit(WarmsUp(), local_state="keep", methods=[Ditto()])
    with pytest.raises(UserError, match="local_state"):
        fit(Net(), local_state="continue")


def test_the_flag_keeps_momentum():
    for state in ("keep", "reset"):
        train("--momentum", 0.9, "--local-state", state, "--out", state)
    assert summary("keep")["weights_sha256"] != summary("reset")["weights_sha256"]


def test_the_server_can_still_freeze_a_layer_of_kept_fits():
    class Freezing(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            if pl_module.body[0].weight.requires_grad:
                self.body = flat(pl_module.body.requires_grad_(False))

    fit(module := Net(), local_state="keep", callbacks=[freezing := Freezing()])
    assert torch.equal(flat(module.body), freezing.body)


@pytest.mark.parametrize("rounds", [1, 3])
def test_the_epoch_that_weight_averaging_adds_for_batchnorm_runs_in_the_last_round(rounds):
    class Averaged(Net):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, inputs):
            return self.norm(super().forward(inputs))

        def configure_callbacks(self):
            return StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2, device="cpu")

    assert_equals_one_fit(Averaged, DataLoader(blobs(32), 8), rounds=rounds, local_epochs=6 // rounds)


def test_a_modules_own_validation_hook_may_steer_its_fit():
    class Halves(Net):
        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_epoch_end(self):
            if self.trainer.state.fn == "fit":
                self.halve()

        def halve(self):
            self.optimizers().param_groups[0]["lr"] /= 2

    assert_equals_one_fit(Halves, val=DataLoader(blobs(8, 3), 8))


def test_validation_steers_a_module_that_has_no_training_hook():
    class HoldsItsScheduler(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return optimizer

        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_epoch_end(self):
            self.plateau.step(1.0)

    client = ClientData(DataLoader(blobs(8), 8), val=blobs(8, 3))
    trainer = fit(HoldsItsScheduler(), [client], rounds=1, local_epochs=4)
    assert trainer.history[-1]["train/lr"] == pytest.approx((0.1 + 0.1 + 0.05 + 0.025) / 4)


def test_a_module_may_note_its_device():
    class NotesItsDevice(Net):
        def on_train_epoch_start(self):
            self.place = self.head.weight.device

    assert_equals_one_fit(NotesItsDevice)


def test_a_training_hook_finds_what_validation_logged():
    class Halves(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1.0)

        def on_train_epoch_end(self):
            if self.trainer.callback_metrics.get("val_loss"):
                self.optimizers().param_groups[0]["lr"] /= 2

    assert_equals_one_fit(Halves, val=DataLoader(blobs(8, 3), 8))


def test_a_wrapped_optimiser_keeps_its_momentum_and_its_schedule():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.inner = torch.optim.SGD(self.param_groups, 0.1, momentum=0.9)
            self.param_groups = self.inner.param_groups

        def step(self, closure):
            closure()
            self.inner.step()

    class Wrapped(Net):
        def configure_optimizers(self):
            return [optimizer := Wrapper(self.parameters())], [lr_scheduler.StepLR(optimizer, 1, 0.5)]

    assert_equals_one_fit(Wrapped, local_epochs=2)


def test_accumulation_that_a_callback_set_goes_on_within_an_epoch():
    class Accumulates(Net):
        def configure_callbacks(self):
            return GradientAccumulationScheduler({0: 2})

    assert_equals_one_fit(Accumulates, local_steps=4, rounds=5)


@pytest.mark.parametrize("work", [{"local_epochs": 1}, {"local_steps": 2}], ids=str)
def test_the_warm_up_of_a_timm_scheduler_is_noticed(work):
    from timm.scheduler import CosineLRScheduler

    class Timm(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05)
            return [optimizer], [{"scheduler": CosineLRScheduler(optimizer, 20, warmup_t=5, warmup_lr_init=1e-5)}]

        def lr_scheduler_step(self, scheduler, metric):
            scheduler.step(epoch=self.current_epoch)

    with pytest.raises(UserError, match="still warming up"):
        fit(Timm(), **work)


def test_a_scheduler_that_never_acts_in_a_fresh_fit_is_pointed_out(caplog):
    class Decays(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    fit(Decays(), local_epochs=2)
    fit(Decays(), local_state="reset")
    assert "starts anew in each round" not in caplog.text
    fit(Decays())
    assert "starts anew in each round" in caplog.text


class Averaged(Net):
    def configure_callbacks(self):
        return WeightAveraging()


def test_a_callbacks_weight_average_lasts_through_a_kept_fit():
    loader = DataLoader(blobs(24), 8)
    stock_trainer(stock := Averaged(), max_epochs=3).fit(stock, loader)
    fit(kept := Averaged(), [loader], rounds=3, local_state="keep")
    torch.testing.assert_close(flat(kept), flat(stock))


def test_a_checkpoint_hook_does_not_replace_the_global_weights():
    class Reloads(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["weights"] = self.state_dict()

        def on_load_checkpoint(self, checkpoint):
            self.load_state_dict(checkpoint["weights"])

    options = {"clients": [DataLoader(blobs(24, seed), 8) for seed in (1, 2)], "local_state": "keep"}
    fit(reloading := Reloads(), **options)
    fit(plain := Net(), **options)
    torch.testing.assert_close(flat(reloading), flat(plain))
