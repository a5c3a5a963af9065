"""compile=True against the eager loop. Most tests replay the trace, as a GPU does; those marked so also compile it."""

import random

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_common import capture
from fl_lightning import UserError, trim_convolutions
from fl_lightning.methods import Ditto, FedEGG, FedProx, FedSAM, Scaffold
from support import fit

COUNTER = [0]


class Pictures(L.LightningModule):
    def __init__(self, optimiser=torch.optim.SGD, twist=None, **options):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(
            nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
            nn.Linear(72, 512), nn.Tanh(), nn.Dropout(0.2),
        )  # fmt: skip
        self.head, self.unused = nn.Linear(512, 3), nn.Linear(2, 2)
        self.optimiser, self.options, self.twist = optimiser, {"lr": 0.01} | options, twist
        self.scale, self.steps, self.metric = 1.0, 0, torchmetrics.MeanMetric()

    def forward(self, images):
        return self.head(self.body(images))

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("hits", (logits.argmax(1) == batch[1]).float().sum(), reduce_fx="sum")
        self.log("constant", 2.5)
        loss = self.scale * F.cross_entropy(logits, batch[1])
        return loss * self.twist(self, batch, batch_idx) if self.twist else loss

    def configure_optimizers(self):
        groups = [{"params": [*self.body.parameters(), *self.unused.parameters()]}]
        return self.optimiser([*groups, {"params": self.head.parameters(), "lr": 0.002}], **self.options)


def pictures(count, seed):
    return TensorDataset(
        torch.randn(count, 1, 8, 8, generator=torch.Generator().manual_seed(seed)), torch.arange(count) % 3
    )


CLIENTS = [pictures(size, size) for size in (24, 17, 5, 28)]  # with short last batches, one of a single sample


def run(module=None, **options):
    module = module or Pictures()
    start = {name: value.clone() for name, value in module.state_dict().items()}
    trainer = fit(module, CLIENTS, **{"rounds": 2, "lr_schedule": lambda number: 1 / number} | options)
    return trainer, torch.cat([(value - start[name]).flatten() for name, value in module.state_dict().items()])


def assert_agree(eager, captured, tolerance=1e-4):
    assert captured[0].summary["captured_step"]
    assert (captured[1] - eager[1]).norm() <= tolerance * eager[1].norm()
    for name in ("train/loss", "train/hits", "train/constant", "train/lr"):
        assert captured[0].history[-1][name] == pytest.approx(eager[0].history[-1][name], rel=10 * tolerance)


@pytest.fixture
def replays(monkeypatch):
    """Counts the steps that run from the trace, by trace."""
    counts = []

    def counting(graph, _):
        position = len(counts)
        counts.append(0)

        def replay(*tensors):
            counts[position] += 1
            return graph(*tensors)

        return replay

    monkeypatch.setattr(capture, "compiled_by_inductor", counting)
    return counts


@pytest.mark.parametrize(
    ("module", "options"),
    [
        ({}, {}),
        ({"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, {"gradient_clip_val": 0.5, "batchnorm": "frozen"}),
        ({"optimiser": torch.optim.Adam, "lr": 1e-3, "weight_decay": 0.1}, {}),
        ({"optimiser": torch.optim.AdamW, "lr": 1e-3, "weight_decay": 2.0}, {"methods": lambda: [FedProx(1.0)]}),
        ({"momentum": 0.5}, {"methods": lambda: [Scaffold(), FedProx(0.5)]}),
    ],
)
def test_one_trace_serves_every_client_and_round(module, options, replays):
    def with_compile(flag):
        return run(Pictures(**module), compile=flag, **options | {"methods": options.get("methods", list)()})

    assert_agree(with_compile(False), with_compile(True), 1e-3 if "optimiser" in module else 1e-4)
    assert replays == [4 + 2 * (3 + 2 + 0 + 3)]  # the self-check, and the full batches of two rounds


def test_compiled_it_agrees_and_gives_the_same_bits_on_two_devices_and_after_a_resume():
    one = run(compile=True)
    assert_agree(run(), one)
    run(compile=True, devices=2, rounds=1, out="run")
    assert run(compile=True, out="run", resume=True)[0].summary["weights_sha256"] == one[0].summary["weights_sha256"]


def write_through_a_view(maps):
    maps.view(len(maps), -1)[:, :2].mul_(0.999)  # too little for the self-check to notice
    return maps


@pytest.mark.parametrize(
    ("between", "is_channels_last"),
    [
        (lambda maps: maps.view(len(maps), -1).tanh().view_as(maps), True),
        (lambda maps: F.dropout(maps, 0.3), True),
        (lambda maps: F.dropout2d(maps, 0.3), True),
        (lambda maps: maps * torch.empty_like(maps).bernoulli_(0.7), False),
        (write_through_a_view, False),
    ],
)
def test_convolutions_run_channels_last_unless_the_step_could_tell(between, is_channels_last, monkeypatch):
    layouts = []

    def noting(graph, _):
        convolutions = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
        layouts.append(not convolutions[1].meta["val"].is_contiguous())
        return graph

    def two_convolutions():
        module = Pictures()
        module.body[1] = nn.Conv2d(8, 8, 1)
        module.body[1].register_forward_hook(lambda layer, inputs, maps: between(maps))
        return module

    monkeypatch.setattr(capture, "compiled_by_inductor", noting)
    assert_agree(run(two_convolutions()), run(two_convolutions(), compile=True), 1e-5)
    assert layouts == [is_channels_last]


def test_the_guiding_steps_are_captured_too(replays):
    eager, captured = (run(compile=flag, methods=[FedEGG(pictures(20, 9), tau=99, batch_size=8)]) for flag in (0, 1))
    assert_agree(eager, captured)
    assert replays[1] == 3 + 2 * 2


def test_a_personal_model_is_trained_by_the_same_trace(replays):
    eager, captured = (run(compile=flag, methods=[Ditto()])[0].client_model(0).state_dict() for flag in (False, True))
    torch.testing.assert_close(captured, eager, atol=1e-5, rtol=1e-4)
    assert replays == [4 + 2 * 2 * 8]


def count_on_the_module(module, *_):
    module.steps += 1
    return min(1.0, module.steps / 2)


def count_in_a_global(*_):
    COUNTER[0] += 1
    return 1 + 1e-9 * COUNTER[0]


def assign_to_data(module, *_):
    module.head.bias.data = module.head.bias.data.clamp(-9, 9)  # changes nothing that the self-check could see
    return 1


def log_a_metric(module, batch, _):
    module.metric.update(batch[0].mean())
    module.log("mean", module.metric)
    return 1


@pytest.mark.parametrize(
    ("twist", "reason"),
    [
        (lambda _, batch, index: 2 if index == 7 else 1, "batch's index"),
        (lambda *_: random.random(), "random numbers from Python"),
        (lambda *_: np.random.beta(1, 1), "random numbers from Python"),
        (lambda _, batch, index: 2 if batch[0].max() > 99 else 1, "reads a tensor's value"),
        (lambda _, batch, index: len(set(batch[1].tolist())), "reads a tensor's value"),
        (lambda _, batch, index: batch[0][batch[1] >= 0].abs().mean(), "depends on the data"),
        (count_on_the_module, "changes the module's attributes, such as steps"),
        (assign_to_data, "assigns to a tensor's .data"),
        (lambda _, batch, index: F.one_hot(batch[1], 3).float().mean(), "as one_hot does"),
        (count_in_a_global, "same operators"),
        (log_a_metric, "it "),
    ],
)
def test_a_step_that_a_trace_would_get_wrong_runs_eagerly_and_says_why(twist, reason, replays, caplog):
    captured, eager = (run(Pictures(twist=twist), compile=flag) for flag in (True, False))
    assert "runs eagerly" in caplog.text and reason in caplog.text and not captured[0].summary["captured_step"]
    assert torch.allclose(captured[1], eager[1], atol=1e-6 * (twist is count_in_a_global), rtol=0)


def test_batchnorm_under_loaders_and_a_mask_that_is_written_in_place_are_captured(replays):
    def mask(module, *_):
        module.unused.weight.data *= 0.5
        return 1

    modules, loaders = [Pictures(twist=mask) for _ in range(2)], [DataLoader(own, 8) for own in CLIENTS]
    fit(modules[0], loaders)
    assert fit(modules[1], loaders, compile=True).summary["captured_step"]
    torch.testing.assert_close(modules[1].state_dict(), modules[0].state_dict())


def test_a_method_that_reads_gradients_runs_eagerly_even_under_a_served_one(replays, caplog):
    class Centring(FedProx):
        def adjust_gradients(self, client):
            client.model.head.weight.grad -= client.model.head.weight.grad.mean()

    for method in (FedSAM(), Centring()):
        assert not run(compile=True, methods=[method])[0].summary["captured_step"]
        assert f"{type(method).__name__} works on its gradients" in caplog.text


def test_a_setting_that_a_callback_changes_is_followed(replays):
    class Anneal(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            module.scale = 3.0

    assert_agree(*(run(compile=flag, callbacks=[Anneal()]) for flag in (False, True)))
    assert replays == [4 + 8]


def test_a_wrong_compiler_and_a_missing_one_are_noticed_and_a_resume_keeps_the_choice(monkeypatch, caplog):
    def missing(*_):
        raise RuntimeError("No working C++ compiler found")

    def twice(graph, _):
        return lambda *tensors: [graph(*tensors), graph(*tensors)][1]

    def failing_late(*_):
        return missing

    eager = run()[0].summary["weights_sha256"]
    for compiler, reason in ((twice, "gives other results"), (failing_late, "C++"), (missing, "C++ compiler")):
        caplog.clear()
        monkeypatch.setattr(capture, "compiled_by_inductor", compiler)
        run(compile=True, rounds=1, out=compiler.__name__)
        assert reason in caplog.text
    monkeypatch.setattr(capture, "compiled_by_inductor", lambda graph, _: graph)
    assert run(compile=True, out="missing", resume=True)[0].summary["weights_sha256"] == eager
    run(compile=True, rounds=1, out="captured")
    monkeypatch.setattr(capture, "compiled_by_inductor", missing)
    with pytest.raises(UserError, match="had a captured training step"):
        run(compile=True, out="captured", resume=True)


def test_trim_is_trim_convolutions_on_the_clients_samples(replays):
    by_hand = overhanging()
    assert trim_convolutions(by_hand, torch.zeros(2, 1, 8, 8)) == 8 * 72 * 8
    assert torch.equal(run(overhanging(), trim=True)[1], run(by_hand)[1])
    assert_agree(run(overhanging()), run(overhanging(), trim=True, compile=True))


def overhanging(**options):
    module = Pictures(**options)
    module.body[3] = nn.Sequential(nn.MaxPool2d(6), nn.Conv2d(8, 72, 3, padding=1))
    return module


def test_trim_leaves_whole_a_kernel_whose_norm_the_training_step_reads():
    def penalty(module, *_):
        return module.body[3][1].weight.norm() if module.training else 1

    assert torch.equal(run(overhanging(twist=penalty), trim=True)[1], run(overhanging(twist=penalty))[1])


def test_trim_refuses_an_optimiser_that_reads_whole_kernels():
    with pytest.raises(UserError, match="Adafactor may scale a step"):
        run(overhanging(optimiser=torch.optim.Adafactor), trim=True)


def test_a_hook_on_accumulated_gradients_runs_eagerly(replays, caplog):
    module = Pictures()

    def clip_what_the_self_check_never_meets(parameter):
        parameter.grad.clamp_(-99, 99)

    module.head.bias.register_post_accumulate_grad_hook(clip_what_the_self_check_never_meets)
    assert not run(module, compile=True)[0].summary["captured_step"]
    assert "register_post_accumulate_grad_hook" in caplog.text


def overhanging_with(**members):
    module = overhanging()
    module.__class__ = type("Own", (Pictures,), members)
    return module


def test_trim_leaves_whole_a_kernel_that_validation_reads():
    def validation_step(self, batch, batch_idx):
        self.log("norm", self.body[3][1].weight.norm())

    trimmed, whole = (
        run(overhanging_with(validation_step=validation_step), test=CLIENTS[0], trim=flag)[0] for flag in (True, False)
    )
    assert trimmed.history[-1]["test/norm"] == whole.history[-1]["test/norm"]


def by_exact_type(self):
    layers = [layer for layer in self.modules() if type(layer) in (nn.Conv2d, nn.Linear)]
    return torch.optim.SGD([own for layer in layers for own in layer.parameters()], 0.01)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"on_train_batch_end": lambda *_: None}, "since it has on_train_batch_end"),
        ({"penalty": lambda self: self.current_epoch}, "since it uses self.current_epoch"),
        ({"configure_optimizers": by_exact_type}, "No optimiser trains body.3.1"),
    ],
)
def test_trim_refuses_what_could_meet_a_trimmed_kernel_unseen(members, message):
    with pytest.raises(UserError, match=message):
        run(overhanging_with(**members), trim=True)
