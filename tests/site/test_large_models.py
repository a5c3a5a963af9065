"""Frozen bases and adapters, language models and graphs."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import Subset

from fl_callbacks import LossLandscape
from fl_common.files import load_tree
from fl_common.torch_internals import still_share_memory
from fl_lightning import ClientData, UserError, load_model
from fl_lightning import methods as m
from fl_lightning.core.tensors import GlobalValues, ModelTensors
from fl_lightning.executors.local.team import Team
from oracle import stock_trainer
from support import Net, blobs, fit, flat, train, weights_after


class Adapted(Net):
    def __init__(self, seed=0, dtype=torch.float32):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.base = nn.Sequential(nn.Linear(6, 256), nn.Linear(256, 256), nn.Linear(256, 6))
        self.base.to(dtype).requires_grad_(False)

    def forward(self, x):
        return super().forward(x + self.base(x.to(self.base[1].weight.dtype)).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_base_is_never_copied_sent_or_checkpointed(dtype, monkeypatch):
    sent, broadcast, addresses = [], Team.broadcast, set()
    monkeypatch.setattr(Team, "broadcast", lambda self, tensor: sent.append(tensor.nbytes) or broadcast(self, tensor))

    class Watches(Adapted):
        def forward(self, x):
            addresses.add(torch._C._data_address(self.base[1].weight))
            return super().forward(x)

    options = {"methods": [m.FedNTD(), m.Ditto()], "callbacks": [LossLandscape(3, 8, path=False)], "devices": 2}
    trainer = fit(module := Watches(dtype=dtype), None, blobs(9), out="run", **options)
    trainer.client_model(0)(torch.ones(1, 6))
    assert len(addresses) == 1 and max(sent) < 1000
    assert max(file.stat().st_size for file in Path("run/checkpoint").rglob("*.*")) < 50_000
    assert list(load_tree(Path("run/checkpoint/state.safetensors"))["base"]) == ["base.1.weight"]
    trainer.client_model(0).base[1].weight.data.zero_()
    assert torch.equal(module.base[1].weight, Adapted(dtype=dtype).base[1].weight)


def test_a_base_in_a_mapped_file_is_held_once_too():
    save_file(Adapted().state_dict(), "base.safetensors")
    (module := Adapted()).base[1].weight.data = load_file("base.safetensors")["base.1.weight"]
    start = GlobalValues(ModelTensors(module))
    assert still_share_memory(module.base[1].weight, start.others["base.1.weight"])
    assert torch.equal(module.base[1].weight, Adapted().base[1].weight)


def test_a_resume_needs_the_same_base():
    fit(Adapted(), rounds=1, out="run")
    with pytest.raises(UserError, match=r"changes in the frozen base \(base.1.weight"):
        fit(Adapted(seed=1), out="run", resume=True)
    assert torch.equal(weights_after(Adapted(), out="run", resume=True), weights_after(Adapted()))


def test_a_large_frozen_layer_that_moves_is_put_back_averaged_and_checkpointed():
    class Drifts(Adapted):
        def on_train_start(self):
            self.base[1].weight.data += 0.001

    fit(Drifts(), rounds=1, out="run")
    fit(module := Drifts(), out="run", resume=True, devices=2)
    torch.testing.assert_close(module.base[1].weight, Adapted().base[1].weight + 0.003)


def test_features_that_depend_on_their_batch_are_not_computed_once():
    def frozen():
        (module := Net()).body[1] = nn.BatchNorm1d(8, track_running_stats=False)
        module.body.requires_grad_(False)
        return module

    pool, parts = blobs(16), (range(8), range(8, 16))
    shared, apart = [Subset(pool, part) for part in parts], [list(Subset(pool, part)) for part in parts]
    torch.testing.assert_close(weights_after(frozen(), shared), weights_after(frozen(), apart))


def test_an_unfinished_run_of_a_frozen_backbone_loads():
    train("--freeze-backbone", "--out", "run")
    whole = load_model("run")
    Path("run/summary.json").unlink()
    assert torch.equal(flat(load_model("run")), flat(whole))


def language_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=12, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


class Causal(Net):
    def __init__(self):
        super().__init__(lr=0.5)
        del self.body, self.head
        self.model = peft.get_peft_model(language_model(), peft.LoraConfig(r=2, fan_in_fan_out=True))

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss


def padded(texts):
    tokens = nn.utils.rnn.pad_sequence(texts, batch_first=True)
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.where(tokens > 0, -100)}
    return transformers.BatchEncoding(batch)


def test_a_causal_language_model_leaves_an_adapter_that_peft_loads():
    texts = [torch.arange(1, 4 + index % 7) for index in range(24)]
    trainer = fit(module := Causal(), [texts[:10], texts[10:]], texts, collate_fn=padded, out="run", devices=2)
    losses = [row["test/loss"] for row in trainer.history]
    assert (
        losses == sorted(losses, reverse=True) and losses[0] > losses[-1] and trainer.summary["test_accuracy"] is None
    )
    expected = module.eval().model(**padded(texts)).logits
    for model in (peft.PeftModel.from_pretrained(language_model(), "run/adapter"), load_model("run").model):
        assert torch.equal(model.eval()(**padded(texts)).logits, expected)
    assert not torch.equal(language_model().eval()(**padded(texts)).logits, expected)
    assert (
        Path("run/model.safetensors").stat().st_size
        < 5000
        > Path("run/adapter/adapter_model.safetensors").stat().st_size
    )


def test_personal_adapters(caplog):
    texts = [torch.arange(1, 6)] * 4
    with pytest.raises(UserError, match="head is frozen"):
        fit(Causal(), [texts], collate_fn=padded, methods=[m.FedPer()], head="model.base_model.model.lm_head")
    fit(Causal(), [texts], collate_fn=padded, methods=[m.LocalOnly()], rounds=1, out="run")
    assert "none is written" in caplog.text and not Path("run/adapter").exists()
    assert Path("run/client_models/0.safetensors").stat().st_size < 5000
    module = Net()
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["head", "body.0"]), module)
    assert fit(module, [blobs(8)], methods=[m.FedPer()]).history[0]["comm/bytes_up"] == 4 * 2 * (6 + 8)


def test_there_is_no_accuracy_over_nodes_that_a_mask_sets_apart():
    class Masked(Net):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0])[batch[2]], batch[1][batch[2]])

    nodes = torch.utils.data.TensorDataset(*blobs(20).tensors, torch.arange(20) % 5 != 2)
    assert fit(Masked(), [nodes], nodes).summary["test_accuracy"] is None


@pytest.mark.parametrize(("frozen_a", "merged"), [(False, 4), (True, 2)])
def test_the_mean_of_adapters_is_exact_only_with_a_frozen_a(frozen_a, merged):
    class Scalar(Net):
        def __init__(self):
            super().__init__(lr=1)
            self.a, self.b = nn.Parameter(torch.ones(1), not frozen_a), nn.Parameter(torch.zeros(1))

        def training_step(self, batch, batch_idx):
            return ((self.a - batch[0]).square() + (self.b - batch[0]).square()).sum() / 2

    fit(module := Scalar(), [torch.utils.data.TensorDataset(torch.tensor([own])) for own in (1.0, 3.0)], rounds=1)
    assert (module.b * module.a).item() == merged  # the clients' products have the mean 5, or with a frozen A 2


def test_graphs_train_as_in_a_stock_trainer_and_have_an_accuracy():
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GCNConv, global_mean_pool

    class Graphs(Net):
        def __init__(self):
            super().__init__()
            self.body = GCNConv(6, 8)

        def forward(self, graphs):
            return self.head(global_mean_pool(self.body(graphs.x, graphs.edge_index).tanh(), graphs.batch))

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch), batch.y)

    edges = torch.tensor([[0, 1], [1, 0]])
    graphs = [Data(x.repeat(2 + index % 3, 1), edges, y=y[None]) for index, (x, y) in enumerate(blobs(40))]
    stock, loader = copy.deepcopy(module := Graphs()), DataLoader(graphs[:20], 8)
    stock_trainer(stock, max_epochs=3).fit(stock, loader)
    trainer = fit(module, [ClientData(loader, test=DataLoader(graphs[20:], 8))])
    torch.testing.assert_close(flat(module), flat(stock))
    (whole,) = DataLoader(graphs[20:], 20)
    assert trainer.client_metrics["0"]["test/accuracy"] == (module(whole).argmax(1) == whole.y).double().mean()
    halves = [DataLoader(graphs[:20], 8), DataLoader(graphs[20:], 8)]
    assert fit(Graphs(), halves, halves[1], methods=[m.AFL(), m.FedLC()]).summary["test_accuracy"] > 0.7
