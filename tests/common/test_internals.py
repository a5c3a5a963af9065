"""The private names of other libraries that the adapters rely on. Setting one that has gone would fail nowhere else."""

import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning import pytorch
from lightning.fabric import fabric
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch import nn
from torchmetrics import SumMetric

from fl_common import lightning_internals, torch_internals
from fl_common.torchmetrics_internals import last_batch_value, restoring_metric


@pytest.mark.parametrize("package", [pytorch, pytorch_lightning])
def test_lightning(package):
    class Saves(package.LightningModule):
        def __init__(self, size=1):
            super().__init__()
            self.save_hyperparameters()

    trainer, module = package.Trainer(logger=False, accelerator="cpu"), Saves()
    assert callable(trainer._signal_connector.register_signal_handlers) and callable(DDPStrategy._configure_launcher)
    assert trainer.fit_loop.epoch_loop._batches_that_stepped == 0 and callable(trainer._data_connector.prepare_data)
    assert (
        lightning_internals.trainer_of(module) is None and lightning_internals.hyperparameters_name(module) == "kwargs"
    )
    lightning_internals.connect(trainer, module)
    assert module.trainer is trainer and trainer.lightning_module is module
    assert lightning_internals.mode_of(package.utilities.CombinedLoader([[1]], "max_size")) == "max_size"
    assert all(hasattr(module, name) for name in lightning_internals.LIGHTNINGS_OWN)
    assert callable(fabric._load_external_callbacks)
    assert lightning_internals.unsharded(DistributedSamplerWrapper([4, 2], num_replicas=2, rank=0)) == [4, 2]
    assert callable(package.trainer.connectors.callback_connector._load_external_callbacks)
    assert callable(trainer.validate_loop._results.cpu) and callable(trainer.fit_loop.epoch_loop._results.cpu)
    checkpoints = package.callbacks.ModelCheckpoint(), package.callbacks.ModelCheckpoint(every_n_train_steps=2)
    assert list(map(lightning_internals.saves_within_epochs, checkpoints)) == [False, True]
    logger = package.loggers.WandbLogger(name="mine", offline=True)
    assert lightning_internals.wandb_arguments(logger)["name"] == "mine" and lightning_internals.is_offline(logger)
    assert lightning_internals.wandb_run_of(logger) is None


def test_torch():
    layer = nn.Conv2d(1, 1, 3, padding=(1, 2))
    layer.register_buffer("cache", torch.zeros(1), persistent=False)
    (
        layer.register_forward_hook(print),
        layer.weight.register_hook(print),
        layer.weight.register_post_accumulate_grad_hook(print),
    )
    optimizer = torch.optim.SGD(layer.parameters())
    assert not torch_internals.has_step_hooks(optimizer)
    optimizer.register_step_post_hook(print)
    assert torch_internals.has_step_hooks(optimizer) and not torch_internals.is_persistent(layer, "cache")
    assert torch_internals.padding_of(layer) == [1, 1, 2, 2] and torch_internals.count_hooks(layer) == 1
    assert [list(hooks.values()) for hooks in torch_internals.gradient_hooks(layer.weight)] == [[print]] * 2
    assert callable(nn.Module._save_to_state_dict) and callable(nn.Module._load_from_state_dict)
    with torch_internals.default_process_group(object()):
        assert dist.is_initialized()
    assert not dist.is_initialized()


def test_torch_copies_on_write():
    copy = torch_internals.copy_on_write(tensor := torch.ones(3))
    assert torch_internals.still_share_memory(tensor, copy) and tensor.sum() == 3
    tensor.data.mul_(2)
    assert not torch_internals.still_share_memory(tensor, copy) and copy.tolist() == [1, 1, 1]
    assert not torch_internals.iterates_its_own_way(torch.utils.data.DataLoader([1]))


def test_torchmetrics():
    (metric := SumMetric()).update(1.0)
    with restoring_metric(metric):
        metric.update(5.0)
        assert metric.compute() == 6
    assert (metric.compute(), metric.update_count) == (1, 1)


def test_a_metric_remembers_its_last_batch():
    metric = SumMetric()
    assert last_batch_value(metric) is None
    metric(2.0), metric(3.0)
    assert last_batch_value(metric) == 3
