"""What epoch hooks do to a dataset is the client's own, on any worker and after a resume."""

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler

from fl_lightning import UserError
from fl_lightning.methods import DP
from oracle import stock_trainer
from support import Net, blobs, fit, flat

pytestmark = pytest.mark.filterwarnings("ignore")


class Window(Dataset):
    def __init__(self, seed=0):
        self.samples, self.rows, self.shift, self.cache = blobs(64, seed), list(range(16)), torch.zeros(1), {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, position):
        inputs, label = self.cache.setdefault(self.rows[position], self.samples[self.rows[position]])
        return inputs + self.shift, label


class Slides(Net):
    def on_train_epoch_end(self):
        dataset = self.trainer.train_dataloader.dataset
        dataset.rows[:] = [row + 8 for row in dataset.rows]
        dataset.shift += 0.1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("local_state", [None, "keep"])
def test_one_client_is_one_stock_fit_and_the_dataset_stays_as_given(local_state):
    stock, dataset = Slides(), Window()
    stock_trainer(stock, max_epochs=4).fit(stock, DataLoader(Window(), 8))
    fit(ours := Slides(), [DataLoader(dataset, 8)], rounds=4, local_state=local_state)
    torch.testing.assert_close(flat(ours), flat(stock))
    assert (dataset.rows, float(dataset.shift)) == (list(range(16)), 0)


def test_clients_that_share_a_dataset_do_not_see_each_others_changes():
    shared = Window()
    fit(together := Slides(), [DataLoader(shared, 8), DataLoader(shared, 4)], rounds=3)
    fit(apart := Slides(), [DataLoader(Window(), 8), DataLoader(Window(), 4)], rounds=3)
    assert torch.equal(flat(together), flat(apart))


def test_a_resumed_run_goes_on_with_the_changed_datasets(tmp_path):
    fit(whole := Slides(), [Window(0), Window(1)], rounds=4)
    fit(Slides(), [Window(0), Window(1)], rounds=2, out=tmp_path)
    fit(resumed := Slides(), [Window(0), Window(1)], rounds=4, out=tmp_path, resume=True)
    assert torch.equal(flat(resumed), flat(whole))


def test_kept_changes_go_over_what_the_hooks_that_start_a_fit_do():
    class Rewinds(Slides):
        def on_train_start(self):
            self.trainer.train_dataloader.dataset.rows = list(range(4, 20))

    stock_trainer(stock := Rewinds(), max_epochs=3).fit(stock, DataLoader(Window(), 8))
    fit(ours := Rewinds(), [DataLoader(Window(), 8)], rounds=3, local_state="keep")
    torch.testing.assert_close(flat(ours), flat(stock))


class SwapsTheTransform(Net):
    def on_train_epoch_end(self):
        dataset = self.trainer.train_dataloader.dataset
        assert not hasattr(dataset, "transform")
        dataset.transform = torch.nn.Identity()


@pytest.mark.parametrize("local_state", [None, "keep"])
def test_a_value_that_cannot_be_stored_for_the_next_round_is_refused(local_state):
    with pytest.raises(UserError, match=r'sets Window\.transform.*local_state="reset"'):
        fit(SwapsTheTransform(), [Window()], rounds=2, local_state=local_state)


@pytest.mark.parametrize("options", [{"rounds": 1}, {"rounds": 2, "local_state": "reset"}], ids=str)
def test_such_a_value_may_be_lost_after_the_only_round_or_on_request(options):
    assert len(fit(SwapsTheTransform(), [Window()], **options).history) == options["rounds"]


def test_changes_that_secret_cohorts_would_lose_are_refused_unless_reset_is_asked_for():
    def run(**options):
        method = DP(noise_multiplier=1.0, clip=1.0, key=1)
        return fit(Slides(), [Window(seed) for seed in range(4)], clients_per_round=3, methods=[method], **options)

    with pytest.raises(UserError, match=r'DP does not let a client remember.*local_state="reset"'):
        run()
    assert len(run(local_state="reset").history) == 3


def test_hooks_find_a_part_of_a_dataset_as_a_subset():
    seen = []

    class Looks(Net):
        def on_train_start(self):
            part = self.trainer.train_dataloader.dataset
            seen.append((part.dataset, part.indices, hasattr(part, "rows")))

    fit(Looks(), [Subset(whole := Window(), [3, 5, 8])], rounds=1)
    assert seen[-1] == (whole, [3, 5, 8], False)


class Weighted(LightningDataModule):
    scale = 1.0

    def setup(self, stage):
        self.samples = blobs(24)
        self.sampler = WeightedRandomSampler(torch.ones(24), 24)

    def train_dataloader(self):
        return DataLoader(self.samples, 8, sampler=self.sampler)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * self.scale, batch[1]


@pytest.mark.parametrize("work", [{"rounds": 1, "local_epochs": 3}, {"rounds": 3}, {"local_state": "keep"}], ids=str)
@pytest.mark.parametrize("way", ["loader", "batch sampler", "datamodule", "in a step"])
def test_a_sampler_draws_by_the_weights_that_a_hook_gave_it(way, work):
    drawn = []

    class Focuses(Net):
        def training_step(self, batch, batch_idx):
            drawn.append(set(batch[1].tolist()))
            if way == "in a step" and batch_idx == 2:
                self.trainer.train_dataloader.sampler.weights.copy_(self.weights())
            return super().training_step(batch, batch_idx)

        def weights(self):
            return (self.trainer.datamodule.samples.tensors[1] == 0).double()

        def on_train_epoch_end(self):
            loader = self.trainer.train_dataloader
            owners = {"loader": loader, "batch sampler": loader.batch_sampler, "datamodule": self.trainer.datamodule}
            if way in owners:
                owners[way].sampler.weights = self.weights()

    fit(Focuses(), [site := Weighted()], **work)
    assert drawn[-6:] == [{0}] * 6 and len(drawn[-7]) > 1
    assert site.sampler.weights.tolist() == [1] * 24


def test_a_kept_fit_goes_on_with_what_a_hook_set_on_the_datamodule():
    scales = []

    class Fades(Net):
        def on_train_epoch_end(self):
            scales.append(self.trainer.datamodule.scale)
            self.trainer.datamodule.scale *= 0.5

    fit(Fades(), [Weighted()], local_state="keep")
    assert scales == [1, 0.5, 0.25]
