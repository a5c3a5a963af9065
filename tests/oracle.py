"""FedAvg around a stock Trainer: what a federated run of any module must equal."""

import numpy as np
import torch
from torch.utils.data import DataLoader

from fl_common.isolation import derive_seed, seed_all
from fl_lightning.site.solo_trainer import lightning_of
from support import federation, fit

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Shuffled:
    """The trainer's order of a client's samples, so that batches of any size can be compared."""

    def __init__(self, size, seed):
        rng = np.random.default_rng(seed)
        self.orders, self.epoch = [rng.permutation(size).tolist() for _ in range(20)], 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.orders[0])

    def __iter__(self):
        return iter(self.orders[self.epoch])


def stock_trainer(module, **options):
    return lightning_of(module).Trainer(accelerator="cpu", **QUIET | options)


def stock_fedavg(make, clients, rounds, batch_size, **options):
    state, total = make().state_dict(), sum(map(len, clients))
    for number in range(1, rounds + 1):
        trained = []
        for index, client in enumerate(clients):
            module, seed = make(), derive_seed(0, number, index, "train")
            module.load_state_dict(state)
            loader = DataLoader(client, batch_size, sampler=Shuffled(len(client), seed), generator=torch.Generator())
            seed_all(seed)
            stock_trainer(module, **options).fit(module, loader)
            trained.append(module.state_dict())
        for name, value in state.items():
            if value.is_floating_point() and not value.is_sparse:
                state[name] = sum(len(client) / total * own[name] for client, own in zip(clients, trained, strict=True))
    return state


def assert_trains_as_stock(make, clients=None, *, local_steps=None, local_epochs=2, **options):
    """On one worker and on two, which must also agree bit for bit."""
    clients = clients or federation((20, 30, 6))
    work = {"local_steps": local_steps} if local_steps else {"local_epochs": local_epochs}
    limit = {"max_steps": local_steps} if local_steps else {"max_epochs": local_epochs}
    expected, (one, two) = stock_fedavg(make, clients, 2, 8, **limit, **options), (make(), make())
    for devices, module in ((1, one), (2, two)):
        fit(module, clients, rounds=2, devices=devices, local_state="reset", **work, **options)
    torch.testing.assert_close(one.state_dict(), expected, atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(one.state_dict(), two.state_dict(), atol=0, rtol=0)
    assert any(not torch.equal(a, b) for a, b in zip(one.parameters(), make().parameters(), strict=True))
