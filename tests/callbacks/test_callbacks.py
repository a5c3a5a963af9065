"""The callbacks in a stock Trainer, and Lightning's own in a federated run."""

import json
import logging
import math
import random
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning import pytorch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, Timer, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import TensorDataset

from fl_callbacks import AnalyticHead, DifficultyMonitor, GuidingTask, LossLandscape, ProximalTerm
from fl_callbacks.maths import landscape
from fl_common.flat import Layout
from fl_lightning import UserError
from stock_runs import all_five, trained
from support import ROOT, Net, blobs, fit, flat, python, rows, weights_after
from zoo import OldImport

pytestmark = pytest.mark.filterwarnings("ignore")


def test_loss_landscape_leaves_everything_bit_identical(tmp_path):
    outcomes = []
    for callbacks in ([], [LossLandscape()]):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        logger = TensorBoardLogger(tmp_path, version=len(callbacks))
        _, module = trained(callbacks, Net(norm=True, dropout=0.3), logger=logger)
        outcomes.append(
            (
                module.state_dict(),
                [m.training for m in module.modules()],
                torch.rand(1),
                random.random(),
                np.random.rand(),
            )
        )
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert set(EventAccumulator(logger.log_dir).Reload().Tags()["images"]) == {
        "figures/landscape",
        "figures/landscape_path",
    }
    surface, data = json.loads(Path(logger.log_dir, "landscape/surface.json").read_text()), blobs(64)
    assert surface["loss"][5][5] == pytest.approx(module.eval().training_step(data.tensors, 0).item(), rel=1e-5)


def test_directions_are_filter_normalised_and_sharpness_is_the_rise():
    module = Net()
    layout = Layout.trainable(module)
    plane = landscape.random_plane(layout, 0)
    weight, bias = layout.views(plane.u)[:2]
    torch.testing.assert_close(weight.norm(dim=1), module.body[0].weight.norm(dim=1))
    assert not bias.any()
    module.training_step = lambda batch, index: (flat(module) - plane.origin).square().sum()
    losses = landscape.losses_on(module, plane, landscape.sharpness_points(), [None])
    assert landscape.sharpness(losses) == pytest.approx(
        0.1**2 * float(plane.u.square().sum() + plane.v.square().sum()) / 2, rel=1e-4
    )


def test_paths_that_lie_in_a_plane_are_recovered():
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(2, 50, generator=generator)
    paths = [1 + torch.randn(count, 2, generator=generator) @ basis for count in (4, 6)]
    plane, coordinates, explained = landscape.principal_plane(paths)
    torch.testing.assert_close(
        torch.stack([plane.at(*point) for point in coordinates[1].tolist()]), paths[1], atol=1e-4, rtol=0
    )
    assert sum(explained) == pytest.approx(1)


def test_a_federated_landscape_is_shared_among_workers_and_changes_nothing():
    for devices in (1, 3):
        result = weights_after(
            Net(norm=True, dropout=0.2), callbacks=[LossLandscape(5)], devices=devices, out=str(devices)
        )
        assert torch.equal(result, weights_after(Net(norm=True, dropout=0.2)))
    assert all(
        Path("1/landscape", name).read_text() == Path("3/landscape", name).read_text()
        for name in ("surface.json", "path.json")
    )


def test_the_grid_shrinks_to_fit_its_share_of_the_time():
    fit(Net(), callbacks=[LossLandscape(time_share=1e-9, path=False)], out="run")
    assert len(json.loads(Path("run/landscape/surface.json").read_text())["a"]) == 5


def test_proximal_term_equals_the_penalty_in_the_loss():
    class Penalised(Net):
        def training_step(self, batch, batch_idx):
            distance = torch.cat([parameter.flatten() for parameter in self.parameters()]) - flat(Net())
            return super().training_step(batch, batch_idx) + 0.7 / 2 * distance.square().sum()

    torch.testing.assert_close(flat(trained([ProximalTerm(0.7)])[1]), flat(trained([], Penalised())[1]))


def test_guiding_task_acts_only_while_its_gate_is_open():
    plain = flat(trained([])[1])
    (_, closed), (trainer, opened) = (trained([GuidingTask(blobs(40, 3), tau=tau)]) for tau in (-50, 50))
    assert torch.equal(flat(closed), plain) and not torch.equal(flat(opened), plain)
    assert trainer.callback_metrics["guiding/guided"] == 1
    # Guiding data equal to the training data has cosine 1, which leaves iota.
    assert float(trained([GuidingTask(blobs(64))])[0].callback_metrics["guiding/tau"]) == pytest.approx(-0.5)


def test_analytic_head_is_least_squares():
    x, y = blobs(64).tensors
    _, module = trained([AnalyticHead("after", fit_scale=False)])
    expected = torch.linalg.lstsq(module.body(x).double(), F.one_hot(y).double()).solution
    torch.testing.assert_close(module.head.weight.T.double(), expected, atol=1e-4, rtol=0)
    assert F.cross_entropy(trained([AnalyticHead()], Net(lr=0))[1](x), y) < 0.6 * math.log(3)


def test_difficulty_monitor_finds_the_mislabelled_samples():
    labels = torch.arange(90) % 3
    x = 3 * torch.eye(6)[labels] + 0.1 * blobs(90).tensors[0]
    labels[[4, 50]] = 0
    trained([monitor := DifficultyMonitor(top_k=2)], data=TensorDataset(x, labels), epochs=8)
    assert {index for index, _ in monitor.hardest} == {4, 50} and monitor.mixture[0, -1] == pytest.approx(
        2 / 90, abs=1e-3
    )


def test_all_five_resume_through_their_state():
    unbroken, first, second = all_five(), all_five(), all_five()
    expected = trained(unbroken, epochs=4, default_root_dir="unbroken")[1]
    trained(first, epochs=2, logger=CSVLogger("logs"))[0].save_checkpoint("half.ckpt")
    resumed = trained(second, Net(seed=5), epochs=4, ckpt_path="half.ckpt", logger=CSVLogger("logs"))[1]
    assert torch.equal(flat(resumed), flat(expected)) and second[3].hardest == unbroken[3].hardest
    assert len(json.loads(Path("logs/lightning_logs/version_1/landscape/path.json").read_text())["path"]) == 5


def test_all_five_under_ddp_equal_one_device(monkeypatch):
    Path("script.py").write_text(
        "import torch\nfrom stock_runs import all_five, trained\nfrom support import flat\n"
        "callbacks = all_five()\n"
        "trainer, module = trained(callbacks, batch_size=32, devices=2, strategy='ddp', default_root_dir='ddp')\n"
        "torch.save([flat(module), callbacks[3].mixture, callbacks[4].sharpness], f'{trainer.global_rank}.pt')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    python("script.py")
    module = trained(callbacks := all_five(), batch_size=64)[1]
    torch.testing.assert_close(torch.load("0.pt"), torch.load("1.pt"), atol=0, rtol=0)
    torch.testing.assert_close(
        torch.load("0.pt"), [flat(module), callbacks[3].mixture, callbacks[4].sharpness], atol=1e-3, rtol=0
    )
    assert Path("ddp/figures/landscape.png").exists()


def test_early_stopping_and_the_best_model_also_across_a_resume():
    def run(rounds, out):
        callbacks = [EarlyStopping("test/loss", patience=2), ModelCheckpoint(monitor="test/loss")]
        schedule = {"lr_schedule": lambda number: 1 if number < 4 else 0, "devices": 2}
        return fit(
            Net(), test=blobs(50), rounds=rounds, callbacks=callbacks, out=out, resume=True, **schedule
        ), callbacks[1]

    run(4, "broken")
    for out in ("whole", "broken", "broken"):
        trainer, best = run(20, out)
        assert trainer.summary["rounds"] == 5
        assert torch.equal(flat(Net.load_from_checkpoint(best.best_model_path)), weights_after())


def test_callbacks_see_a_round_as_an_epoch_and_can_log():
    class Norm(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.log("seen", trainer.current_epoch + trainer.callback_metrics["train/lr"])

    assert [row["seen"] for row in fit(Net(), callbacks=[Norm()]).history] == pytest.approx([0.1, 1.1, 2.1])


@pytest.mark.parametrize(
    "callback",
    [
        ProximalTerm(),
        AnalyticHead(),
        DifficultyMonitor(),
        TQDMProgressBar(),
        pytorch.callbacks.GradientAccumulationScheduler({1: 2}),
        pytorch.callbacks.BackboneFinetuning(),
        type(
            "Decays", (Callback,), {"on_train_epoch_end": lambda _, t, __: t.optimizers[0].param_groups[0].update(lr=0)}
        )(),
        ModelCheckpoint(every_n_train_steps=2),
    ],
)
def test_a_callback_that_would_be_ignored_is_refused(callback):
    with pytest.raises(UserError, match=type(callback).__name__):
        fit(Net(), callbacks=[callback])


@pytest.mark.parametrize("interval", [None, "step", "epoch"])
def test_learning_rate_monitor_follows_the_rounds(interval):
    monitor = LearningRateMonitor(interval)
    fit(Net(), callbacks=[monitor], logger=(logger := CSVLogger("logs")), lr_schedule=lambda number: 1 / number)
    logged = {row["step"]: float(row["lr-SGD"]) for row in rows(logger.log_dir) if row["lr-SGD"]}
    assert logged == pytest.approx({"1": 0.1, "2": 0.05, "3": 0.1 / 3})


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_a_timer_stops_the_run_after_a_round(interval):
    class Late(Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            if trainer.current_epoch == 1:
                timer.load_state_dict({"time_elapsed": {"train": 4000}})

    timer = Timer("00:01:00:00", interval)
    assert fit(Net(), rounds=5, callbacks=[timer, Late()], out="run").summary["rounds"] == 2


@pytest.mark.parametrize("package", [pytorch, pytorch_lightning])
def test_model_summary_and_a_checkpoint_without_a_test_set(package, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger(package.__name__), "handlers", [caplog.handler])
    module, last = Net() if package is pytorch else OldImport(), package.callbacks.ModelCheckpoint()
    module.example_input_array = torch.zeros(1, 6) if package is pytorch else None
    fit(module, callbacks=[package.callbacks.ModelSummary(), last], eval_every=2, out="run")
    assert torch.equal(flat(type(module).load_from_checkpoint(last.best_model_path)), flat(module))
    assert "Trainable params" in caplog.text and last.best_model_path.endswith("epoch=2-step=3.ckpt")


def test_what_a_callback_sets_on_the_module_reaches_every_client_and_survives_a_resume():
    class Weighted(Net):
        weight = 1.0

        def training_step(self, batch, batch_idx):
            return self.weight * super().training_step(batch, batch_idx)

    class Anneals(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.weight /= 2

    for rounds in (2, 3):
        result = weights_after(Weighted(), callbacks=[Anneals()], devices=2, rounds=rounds, out="run", resume=True)
    torch.testing.assert_close(result, weights_after(lr_schedule=lambda number: 0.5 ** (number - 1)))


def test_a_callback_can_freeze_layers_for_the_clients():
    class Freezes(Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.body.requires_grad_(False)

    fit(module := Net(), callbacks=[Freezes()], devices=2)
    fit(first := Net(), rounds=1)
    assert torch.equal(flat(module.body), flat(first.body)) and not torch.equal(flat(module.head), flat(first.head))


def test_a_landscape_under_bf16_is_not_flat():
    plain, mixed = LossLandscape(3), LossLandscape(3)
    fit(Net(), callbacks=[plain], out="plain")
    fit(Net(), callbacks=[mixed], out="mixed", precision="bf16-mixed")
    assert mixed.sharpness == pytest.approx(plain.sharpness, rel=0.5)


def test_the_path_begins_again_when_layers_thaw():
    class Thaws(Net):
        def on_train_epoch_start(self):
            self.body.requires_grad_(self.current_epoch > 0)

    trained([LossLandscape(3)], Thaws(), epochs=4)
    assert len(json.loads(Path("landscape/path.json").read_text())["path"]) == 3
