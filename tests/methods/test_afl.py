from functools import reduce

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.utils.data import Subset, TensorDataset

from fl_callbacks.analytic import local_solution, merge
from fl_common.probe import Probe
from fl_lightning import UserError, load_model, partition
from fl_lightning.data import load
from fl_lightning.experiment.datasets import load_data
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS
from fl_lightning.folding import for_inference
from fl_lightning.methods import AFL, Method, Refit
from fl_lightning.site import features
from support import Net, blobs, federation, fit, flat, summary, train


def pooled(x, y, classes):
    return torch.from_numpy(np.linalg.lstsq(x.double().numpy(), np.eye(classes)[y.numpy()], rcond=None)[0])


@pytest.mark.parametrize("clients", [2, 10, 20, 50, 100, 200])
def test_the_papers_dummy_data_table(clients):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(10_000, 512, generator=generator, dtype=torch.float64), torch.arange(10_000) % 10
    expected, parts = pooled(x, y, 10), list(zip(x.chunk(clients), y.chunk(clients), strict=True))
    merged = reduce(merge, (local_solution(*part, 10) for part in parts))
    without_ridge = merged.covariance - merged.gamma * torch.eye(512)
    with_ri = (torch.linalg.solve(without_ridge, merged.covariance @ merged.weight) - expected).abs().sum()
    from_sums = (merged.unregularised() - expected).abs().sum()
    # Without regularisation each client inverts its own X'X, which is singular once it has under 512 samples.
    gram, cross = 0, 0
    for own_x, own_y in parts:
        own = own_x.T @ own_x
        gram, cross = gram + own, cross + own @ (torch.linalg.inv(own) @ own_x.T @ F.one_hot(own_y, 10).double())
    without = (torch.linalg.solve(gram, cross) - expected).abs().sum()
    print(f"{clients} clients: {from_sums:.1e} from the sums, {with_ri:.1e} with the step, {without:.1e} without")
    assert max(from_sums, with_ri) < 1e-9 and (without < 1e-9 if clients <= 10 else without > 1e-3)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=8), st.randoms(), st.sampled_from([0.1, 1, 100]))
def test_any_split_order_and_grouping_gives_the_pooled_solution(sizes, rng, gamma):
    x, y = blobs(sum(sizes), dtype=torch.float64).tensors
    x = torch.cat([x, x[:, :1], 0 * x[:, :1]], 1)  # a repeated and a dead feature
    solutions = [local_solution(*part, 3, gamma) for part in zip(x.split(sizes), y.split(sizes), strict=True)]
    while len(solutions) > 1:
        rng.shuffle(solutions)
        solutions.append(merge(solutions.pop(), solutions.pop()))
    torch.testing.assert_close(solutions[0].unregularised(), pooled(x, y, 3), atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("width", [0, 1100])
def test_the_trainers_result_is_the_same_for_any_split_and_worker_count(width):
    data, test, outputs = blobs(300), blobs(100, 5), []
    labels = data.tensors[1]
    splits = [
        (partition.iid(labels, 1), 1),
        (partition.dirichlet(labels, 40, 0.01), 2),
        (partition.shards(labels, 300, 1), 3),
    ]
    for parts, devices in splits:
        trainer = fit(
            module := Net(),
            [Subset(data, part) for part in parts],
            test,
            rounds=0,
            methods=[AFL(width)],
            devices=devices,
        )
        outputs.append(module(test.tensors[0]).detach())
        assert trainer.summary["test_accuracy"] == int((outputs[-1].argmax(1) == test.tensors[1]).sum()) / 100
    for output in outputs[1:]:
        torch.testing.assert_close(output, outputs[0], atol=0 if width else 1e-6, rtol=0)
    torch.testing.assert_close(
        module.head.weight.T.double(), pooled(module.body(data.tensors[0]).detach(), labels, 3), atol=1e-5, rtol=0
    )


def test_the_wide_head_solves_what_no_linear_one_can():
    x = torch.randn(1500, 6, generator=torch.Generator().manual_seed(0))
    clients = [TensorDataset(part, (part[:, 0] * part[:, 1] > 0).long()) for part in x.chunk(3)]
    plain, wide = (fit(Net(), clients[1:], clients[0], rounds=0, methods=[AFL(width)]) for width in (0, 400))
    assert plain.summary["test_accuracy"] < 0.65 and wide.summary["test_accuracy"] > 0.8
    assert wide.summary["upload_bytes"]["afl/wide_gram"] == 8 * 411 * 412 // 2


def test_a_saved_wide_model_predicts_as_it_scored():
    train(
        "--method",
        "afl",
        "--model",
        "resnet10t",
        "--no-pretrained",
        "--image-size",
        16,
        "--afl.width",
        256,
        "--out",
        "run",
    )
    test = load("digits").test.with_options(size=16, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    images, labels = test.batch(np.arange(len(test)), torch.device("cpu"), training=False)
    assert float((load_model("run")(images).argmax(1) == labels).float().mean()) == pytest.approx(
        summary("run")["test_accuracy"], abs=0.003
    )
    timm.create_model("resnet10t", num_classes=10).load_state_dict(load_file("run/model.safetensors"))


def test_a_late_client_gives_what_it_would_have_from_the_start():
    *early, late = federation()
    fit(module := Net(), early, rounds=0, methods=[AFL()], out="run")
    AFL.add_client(module, AFL.load_solution("run"), late)
    fit(expected := Net(), rounds=0, methods=[AFL()])
    torch.testing.assert_close(flat(module), flat(expected), atol=1e-4, rtol=0)


def test_the_warm_starts_scale_has_the_lowest_cross_entropy():
    data = blobs(200)
    best = fit(Net(), [data], data, rounds=1, methods=[AFL()]).history[0]
    for factor in (0.7, 1.4):
        assert (
            fit(Net(), [data], data, rounds=1, methods=[AFL(scale=factor * best["afl/scale"])]).history[0]["test/loss"]
            > best["test/loss"]
        )


def test_features_are_cached_by_backbone_and_data(monkeypatch):
    data, computed, original = blobs(600), [], features.Embedding.compute_own_batches
    monkeypatch.setattr(features, "WORTH_CACHING_SECONDS", 0)
    monkeypatch.setattr(features.Embedding, "compute_own_batches", lambda *args: computed.append(1) or original(*args))

    def passes(module, data, clients, width=0):
        computed.clear()
        fit(module, [Subset(data, part) for part in partition.iid(data, clients)], rounds=0, methods=[AFL(width)])
        return len(computed)

    other_head, other_code = Net(), Net()
    other_head.head, other_code.body[2] = Net(seed=1).head, torch.nn.ReLU()
    assert [passes(Net(), data, 2, width=8), passes(other_head, data, 5)] == [1, 0]
    assert [passes(Net(seed=1), data, 2), passes(other_code, data, 2), passes(Net(), blobs(600, 1), 2)] == [1, 1, 1]


@pytest.mark.parametrize("options", [{"rounds": 0, "methods": [AFL()]}, {"rounds": 2}], ids=["afl", "frozen"])
def test_a_holdout_takes_its_features_from_the_cache_of_the_whole_dataset(options, monkeypatch):
    data, computed, original = blobs(600), [], features.Embedding.compute_own_batches
    monkeypatch.setattr(features, "WORTH_CACHING_SECONDS", 0)
    monkeypatch.setattr(features.Embedding, "compute_own_batches", lambda *args: computed.append(1) or original(*args))

    def run(parts, test):
        (module := Net()).body.requires_grad_(False)
        return module, fit(module, parts, test, **options).history[-1]

    run([data], None)
    *clients, held_out = (Subset(data, part) for part in partition.iid(data, 4))
    module, row = run(clients, held_out)
    assert len(computed) == 1
    *apart, held_out_apart = (TensorDataset(*data[part.indices]) for part in (*clients, held_out))
    expected_module, expected = run(apart, held_out_apart)
    torch.testing.assert_close(flat(module), flat(expected_module))
    assert row["test/loss"] == pytest.approx(expected["test/loss"])


def test_folding_batchnorm_keeps_the_features():
    from fl_lightning.experiment.models import Classifier

    module, batch = (
        Classifier(timm.create_model("resnet10t", zero_init_last=False), 0.1),
        [torch.randn(8, 3, 32, 32), torch.zeros(8).long()],
    )
    module(batch[0])  # gives the statistics values of their own
    found = []

    class Folds(Method):
        def setup(self, server):
            found.append(for_inference(server._working.probe, server._working.example))

    fit(module, [TensorDataset(*batch)], rounds=0, methods=[Folds()])
    fast, probe = found[0], Probe(module.eval(), batch)
    assert fast.module.network.layer1[0].conv1.bias is not None
    torch.testing.assert_close(fast.features(batch), probe.features(batch), atol=1e-4, rtol=1e-4)


def test_what_afl_cannot_do_is_refused():
    with pytest.raises(UserError, match="cannot be a warm start"):
        fit(Net(), methods=[AFL(width=8)])
    fit(Net(), rounds=0, methods=[AFL()], out="run")
    with pytest.raises(UserError, match="finished as AFL without rounds"):
        fit(Net(), rounds=2, methods=[AFL()], out="run", resume=True)


@pytest.mark.parametrize(
    ("method", "rounds"), [(AFL(classifier="lda", ridge=1e-12), 0), (Refit(classifier="lda", ridge=1e-12), 2)]
)
def test_the_lda_head_is_scikit_learns(method, rounds):
    clients = [blobs(60, 1, classes=(0, 0, 1)), blobs(25, 2, classes=(1, 2)), blobs(1, 3)]
    fit(module := Net(), clients, methods=[method], rounds=rounds, devices=2)
    inputs, labels = (torch.cat(column) for column in zip(*(own.tensors for own in clients), strict=True))
    reference = LinearDiscriminantAnalysis("lsqr").fit(module.body(inputs).detach().double(), labels)
    for own, expected in ((module.head.weight, reference.coef_), (module.head.bias, reference.intercept_)):
        # What is added to all classes alike changes no probability.
        assert (own - own[0]).detach().numpy() == pytest.approx(expected - expected[0], rel=1e-3, abs=1e-3)


def test_lda_never_predicts_an_absent_class_and_needs_a_bias():
    fit(module := Net(), federation(classes=(0, 1)), methods=[AFL(classifier="lda")], rounds=1, out="run")
    assert set(module(blobs(50, 9).tensors[0]).argmax(1).tolist()) == {0, 1}
    module.head.bias = None
    with pytest.raises(UserError, match="needs a bias"):
        fit(module, methods=[AFL(classifier="lda")], rounds=0)


@pytest.mark.parametrize("sizes", [(40, 30, 300), (3, 2, 300)], ids=["full rank", "fewer samples than features"])
def test_a_client_that_withdraws_is_forgotten(sizes):
    *staying, leaving = clients = federation(sizes)
    fit(module := Net(), clients, methods=[AFL()], rounds=0, out="run")
    with_all, solution = module.head.weight.clone(), AFL.load_solution("run")
    solution = AFL.remove_client(module, solution, leaving)
    inputs, labels = (torch.cat(column) for column in zip(*(own.tensors for own in staying), strict=True))
    expected = pooled(module.body(inputs).detach(), labels, 3).T.float()
    torch.testing.assert_close(module.head.weight.data, expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(UserError, match="does not hold them all"):
        AFL.remove_client(module, solution, leaving)
    AFL.add_client(module, solution, leaving)
    torch.testing.assert_close(module.head.weight, with_all, atol=1e-3, rtol=1e-3)


def test_the_authors_preprocessing_is_torchvisions():
    from torchvision import transforms

    flags = {"dataset": "digits", "model": "mlp", "image_size": 56, "resize": "pillow", "normalise": "0.25,0.5"}
    test = load_data(resolve(flags, PRESETS)).test
    theirs = transforms.Compose([transforms.Resize(56), transforms.ToTensor(), transforms.Normalize(0.25, 0.5)])
    torch.testing.assert_close(test[3][0], theirs(Image.fromarray(test.pixels[3, :, :, 0])))
    for text in ("0.5,0", "1,2,3", "half", "nan", "125.3,63.0"):
        with pytest.raises(UserError, match="normalise cannot be"):
            load_data(resolve(flags | {"normalise": text}, PRESETS))
