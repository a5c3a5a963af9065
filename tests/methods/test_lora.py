"""Federated LoRA, against the mean of the clients' merged weights."""

import lightning as L
import peft
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_lightning import UserError
from fl_lightning.methods import FedExLoRA, Method
from support import Net, blobs, fit


def adapted():
    module = Net(lr=0.5)
    torch.manual_seed(0)
    module.body = peft.get_peft_model(module.body, peft.LoraConfig(r=2, lora_alpha=4, target_modules=["0"]))
    return module


def merged(module):
    layer = module.body.base_model.model[0]
    return (layer.base_layer.weight + layer.get_delta_weight("default")).detach()


def test_fedex_lora_gives_the_mean_of_the_clients_merged_weights_and_resumes():
    loaders = [DataLoader(blobs(size, size, classes), 4) for size, classes in ((12, (0, 1)), (36, (1, 2)))]
    alone, exact, apart = [adapted(), adapted()], adapted(), adapted()
    for module, loader in zip(alone, loaders, strict=True):
        fit(module, [loader], rounds=1)
    expected = 0.25 * merged(alone[0]) + 0.75 * merged(alone[1])
    fit(exact, loaders, rounds=1, methods=[FedExLoRA()], devices=2, out="run"), fit(apart, loaders, rounds=1)
    torch.testing.assert_close(merged(exact), expected)
    assert (merged(apart) - expected).abs().max() > 1e-3
    resumed = fit(adapted(), loaders, methods=[FedExLoRA()], out="run", resume=True).summary
    whole, plain = (fit(adapted(), loaders, methods=own).summary for own in ([FedExLoRA()], []))
    assert (resumed["weights_sha256"], resumed["traffic"]) == (whole["weights_sha256"], whole["traffic"])
    assert whole["traffic"]["down"] - plain["traffic"]["down"] == 2 * 2 * 4 * 8 * 6  # the base, in rounds 2 and 3
    with pytest.raises(UserError, match="this one has none"):
        fit(Net(), methods=[FedExLoRA()])


class Layer(L.LightningModule):
    """W + s B A with W = 0. Training leaves it alone."""

    def __init__(self, width, rank, scale):
        super().__init__()
        config = peft.LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=["0"])
        self.layer = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(width, width, bias=False)))[0]
        self.double().layer.base_layer.weight.zero_()
        self.a, self.b = self.layer.lora_A["default"].weight, self.layer.lora_B["default"].weight

    def training_step(self, batch, batch_idx):
        return self.layer(batch[0]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD([self.a, self.b], 0.0)


def combined(factors, methods, sizes=None, scale=1, frozen_a=False):
    """The base and the merged weight after a round in which client k ends with `factors[k]`, its B and A."""

    class Ends(Method):
        @torch.no_grad()
        def prepare(self, client):
            client.model.b.copy_(factors[client.id][0])
            client.model.a.copy_(factors[client.id][1])

    module = Layer(*factors[0][0].shape, scale)
    if frozen_a:
        module.a.requires_grad_(False).copy_(factors[0][1])
    clients = [TensorDataset(torch.ones(size, len(module.b)).double()) for size in sizes or [1] * len(factors)]
    fit(module, clients, rounds=1, methods=[Ends(), *methods])
    base = module.layer.base_layer.weight
    return base, (base + scale * module.b @ module.a).detach()


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64)


def test_opposite_scalars_cancel_when_averaged_apart_and_not_in_the_exact_mean():
    factors = [(sign * torch.ones(1, 1), sign * torch.ones(1, 1)) for sign in (1, -1)]
    assert float(combined(factors, [])[1]) == pytest.approx(0, abs=1e-9)
    assert float(combined(factors, [FedExLoRA()])[1]) == pytest.approx(1)


def test_the_residual_is_the_factors_covariance_and_no_change_of_basis_moves_the_merged_weight():
    b, a, bases, shares = drawn(3, 7, 2), drawn(3, 2, 7), drawn(3, 2, 2), torch.tensor([1, 2, 5]).double() / 8
    options = {"sizes": [1, 2, 5], "scale": 2}
    residual, weight = combined(list(zip(b, a, strict=True)), [FedExLoRA()], **options)
    b_off, a_off = (own - (shares[:, None, None] * own).sum(0) for own in (b, a))
    torch.testing.assert_close(residual, 2 * sum(shares[k] * b_off[k] @ a_off[k] for k in range(3)))
    assert torch.linalg.matrix_rank(residual, atol=1e-6) == (3 - 1) * 2
    side_by_side, one_under_another = torch.cat(list(b), 1), torch.cat(list(shares[:, None, None] * a))
    torch.testing.assert_close(weight, 2 * side_by_side @ one_under_another)
    turned = list(zip(b @ bases, bases.inverse() @ a, strict=True))
    torch.testing.assert_close(combined(turned, [FedExLoRA()], **options)[1], weight)
    assert (combined(turned, [], **options)[1] - weight).abs().max() > 0.1


def test_with_one_client_or_one_frozen_a_the_plain_mean_is_exact():
    b, a = drawn(2, 5, 2), drawn(2, 5)
    for methods in ([], [FedExLoRA()]):
        torch.testing.assert_close(combined([(b[0], a)], methods)[1], b[0] @ a)
    torch.testing.assert_close(combined([(own, a) for own in b], [], frozen_a=True)[1], (b @ a).mean(0))


def test_keep_local_is_enough_to_share_only_a():
    class FedSA(Method):
        def keep_local(self, model, head):
            return [name for name, _ in model.named_parameters() if "lora_B" in name or name.startswith("head")]

    trainer = fit(adapted(), [blobs(8, 1), blobs(8, 2)], rounds=2, methods=[FedSA()])
    first, second = (trainer.client_model(client).body.base_model.model[0] for client in (0, 1))
    assert first.lora_A["default"].weight.equal(second.lora_A["default"].weight)
    assert not first.lora_B["default"].weight.equal(second.lora_B["default"].weight)
    assert trainer.history[-1]["comm/bytes_up"] == 2 * 4 * 2 * 6


@pytest.mark.parametrize(
    ("targets", "message"), [(["0", "1"], "body.0 does not meet"), (["2"], "another layer shares")]
)
def test_a_base_that_cannot_take_the_residual_is_refused(targets, message):
    module = Net()
    module.body = nn.Sequential(nn.Embedding(3, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    module.body[3].weight = module.body[2].weight
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=targets), module.body)
    with pytest.raises(UserError, match=message):
        fit(module, [TensorDataset(torch.arange(3), torch.arange(3))], methods=[FedExLoRA()])
