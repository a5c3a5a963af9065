"""A callback reads only the samples that the training loader's sampler draws."""

import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, WeightedRandomSampler

from fl_callbacks import AnalyticHead, DifficultyMonitor
from support import Net, blobs, flat

pytestmark = pytest.mark.filterwarnings("ignore")
DATA, TRAINING = blobs(96), list(range(1, 96, 2))


def fitted(loader, callbacks, **limit):
    trainer = Trainer(**limit, callbacks=callbacks, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(module := Net(), loader)
    return module


class Frozen(AnalyticHead):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8, "sampler": SubsetRandomSampler(TRAINING)},
        {"batch_size": 8, "sampler": TRAINING},
        {"batch_size": 8, "sampler": WeightedRandomSampler(torch.arange(96) % 2, 16)},
        {"batch_sampler": [TRAINING[:20], TRAINING[20:]]},
    ],
)
def test_held_out_samples_reach_neither_the_head_nor_the_hardest(options):
    monitors = DifficultyMonitor(), DifficultyMonitor()
    module = fitted(DataLoader(DATA, **options), [Frozen(), monitors[0]], max_epochs=1)
    expected = fitted(DataLoader(Subset(DATA, TRAINING), 8), [Frozen(), monitors[1]], max_epochs=1)
    torch.testing.assert_close(flat(module), flat(expected))
    assert [index for index, _ in monitors[0].hardest] == [TRAINING[index] for index, _ in monitors[1].hardest]


def test_reading_a_samplers_samples_does_not_advance_it():
    def weights(callbacks):
        sampler = SubsetRandomSampler(TRAINING, torch.Generator().manual_seed(0))
        return flat(fitted(DataLoader(DATA, 8, sampler=sampler), callbacks, max_epochs=2))

    assert torch.equal(weights([DifficultyMonitor()]), weights([]))
