"""On awkward features, a closed-form head equals a reference on the pooled rows, or is refused."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from sklearn.datasets import load_breast_cancer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_callbacks import AnalyticHead
from fl_callbacks.maths import analytic
from fl_common.files import save_tree
from fl_lightning import UserError
from fl_lightning.methods import AFL, Refit
from support import Net, fit

LABELS = torch.arange(120) % 3


def noise(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def head_only(inputs):
    module = Net()
    module.body, module.head = nn.Identity(), nn.Linear(inputs.shape[1], 3, dtype=inputs.dtype)
    return module


def clients_of(inputs):
    return [TensorDataset(x, y) for x, y in zip(inputs.chunk(4), LABELS.chunk(4), strict=True)]


def lstsq(inputs, labels, ridge=0.0):
    x, y = inputs.double().numpy(), np.eye(3)[labels]
    penalty = np.sqrt(ridge * (x**2).sum(0).mean()) * np.eye(x.shape[1])
    return torch.from_numpy(
        np.linalg.lstsq(np.vstack([x, penalty]), np.vstack([y, np.zeros((len(penalty), 3))]), rcond=1e-12)[0]
    )


def assert_scores(scores, expected, atol=1e-4):
    torch.testing.assert_close(scores.detach().double(), expected, atol=atol, rtol=0)


def badly_scaled(large, small):
    """One-hot columns of two categories, which depend on each other; a dead column; and a large one, twice."""
    plain = noise(120, 3) + torch.eye(3)[LABELS]
    categories = [F.one_hot(torch.arange(120) // 7 % count) for count in (2, 4)]
    plain = torch.cat([plain, plain[:, :1], 0 * plain[:, :1], *categories], 1).float()
    return plain, plain * torch.tensor([large, small, 1, large, *[1] * 7])


def nearly_dependent():
    """The last two columns differ in their sixth digit, and that difference tells the class."""
    level = 1e6 + 1e3 * noise(120, 1)
    return torch.cat([noise(120, 2, seed=1), level, level + 2 * LABELS[:, None]], 1).float()


@pytest.mark.parametrize(("large", "small", "devices"), [(1e8, 1e-3, 2), (1, 1e-9, 1)])
def test_dependent_columns_of_any_scale_give_the_pooled_scores(large, small, devices):
    plain, inputs = badly_scaled(large, small)
    first, *others, last = clients_of(inputs)
    fit(module := head_only(inputs), [first, *others], rounds=0, methods=[AFL()], out="run", devices=devices)
    assert_scores(module(inputs), plain.double() @ lstsq(plain[:90], LABELS[:90]))
    solution = AFL.add_client(module, AFL.load_solution("run"), last)
    assert_scores(module(inputs), plain.double() @ lstsq(plain, LABELS))
    AFL.remove_client(module, solution, first)
    assert_scores(module(inputs), plain.double() @ lstsq(plain[30:], LABELS[30:]))
    # Of all the solutions it has the least norm, which shares the weight between equal columns.
    torch.testing.assert_close(module.head.weight[:, 0], module.head.weight[:, 3], atol=0, rtol=1e-4)


def test_with_fewer_samples_than_features_the_unscaled_weights_have_the_least_norm():
    inputs = (noise(4, 7) * torch.tensor([1e9, 1e6, 1e3, 1, 1e-3, 1e-4, 0])).float()
    x = np.vectorize(Fraction)(inputs.double().numpy())
    rows = np.hstack([x @ x.T, np.eye(3, dtype=object)[LABELS[:4]]])  # X'(XX')^-1 Y, in exact fractions
    for pivot in range(4):
        rows[pivot] /= rows[pivot, pivot]
        others = np.arange(4) != pivot
        rows[others] -= np.outer(rows[others, pivot], rows[pivot])
    expected = torch.from_numpy((x.T @ rows[:, 4:]).astype(float))
    unseen = noise(20, 7, seed=1) * inputs.abs().mean(0)
    assert_scores(unseen @ analytic.local_solution(inputs, LABELS[:4], 3).unregularised(), unseen @ expected)


def test_a_dependency_that_holds_up_to_float32_is_one():
    exact = F.one_hot(torch.arange(300_000) % 7).double()
    exact, labels = (exact - exact.mean(0)) / exact.std(0), (torch.arange(300_000) % 7).clamp(max=2)
    assert_scores(analytic.local_solution(exact.float(), labels, 3).unregularised(), lstsq(exact, labels))


def test_float64_features_that_their_sums_cannot_tell_apart_are_refused():
    start = 1.7e9 + 1e6 * noise(120, 1)
    with pytest.raises(UserError, match="nearly dependent"):
        analytic.local_solution(torch.cat([start, start + LABELS[:, None]], 1), LABELS, 3).unregularised()


def test_a_head_that_float32_cannot_hold_is_refused_and_a_ridge_settles_it():
    inputs = nearly_dependent()
    first, *others = clients = clients_of(inputs)
    with pytest.raises(UserError, match=r"nearly dependent.*afl\.classifier to ridge"):
        fit(head_only(inputs), clients, rounds=0, methods=[AFL()])
    with pytest.raises(UserError, match=r"raise refit\.ridge"):
        fit(head_only(inputs), clients, rounds=0, methods=[Refit(ridge=1e-15)])
    fit(module := head_only(inputs), others, rounds=0, methods=[AFL(classifier="ridge", ridge=1e-4)], out="run")
    assert_scores(module(inputs), inputs.double() @ lstsq(inputs[30:], LABELS[30:], 1e-4))
    with pytest.raises(UserError, match="give this call a larger ridge"):
        AFL.add_client(module, AFL.load_solution("run"), first, ridge=0)
    assert_scores(module(inputs), inputs.double() @ lstsq(inputs[30:], LABELS[30:], 1e-4))
    AFL.add_client(module, AFL.load_solution("run"), first)
    assert_scores(module(inputs), inputs.double() @ lstsq(inputs, LABELS, 1e-4))


def test_the_callback_refuses_such_a_head_and_takes_a_ridge():
    def fitted(**ridge):
        callback = AnalyticHead("after", fit_scale=False, **ridge)
        trainer = Trainer(
            max_steps=1, callbacks=[callback], accelerator="cpu", logger=False, enable_checkpointing=False
        )
        trainer.fit(module := head_only(inputs), DataLoader(TensorDataset(inputs, LABELS), 40))
        return module

    inputs = nearly_dependent()
    with pytest.raises(UserError, match="give AnalyticHead a larger ridge"):
        fitted()
    assert_scores(fitted(ridge=1e-4)(inputs), inputs.double() @ lstsq(inputs, LABELS, 1e-4))


def test_weights_that_overflow_are_refused():
    inputs = (1e-41 * noise(120, 3)).float()
    with pytest.raises(UserError, match=r"overflow torch\.float32"):
        fit(head_only(inputs), clients_of(inputs), rounds=0, methods=[AFL()])


def test_lda_bears_columns_with_a_large_offset():
    plain = noise(120, 3) + torch.eye(3)[LABELS]
    inputs, method = (plain + 3e3).float(), AFL(classifier="lda", ridge=1e-9)
    fit(module := head_only(inputs), clients_of(inputs), rounds=0, methods=[method])
    centred = inputs.double() - 3e3
    expected = LinearDiscriminantAnalysis("lsqr").fit(centred, LABELS).predict_proba(centred)
    assert_scores(module(inputs).softmax(1), torch.from_numpy(expected), atol=2e-3)
    with pytest.raises(UserError, match=r"large offset.*raise afl\.ridge"):
        fit(module, clients_of((plain + 1e6).float()), rounds=0, methods=[AFL(classifier="lda")])


def test_lda_takes_one_sample_of_each_class():
    inputs = noise(3, 8).float()
    fit(module := head_only(inputs), [TensorDataset(inputs, LABELS[:3])], rounds=0, methods=[AFL(classifier="lda")])
    unseen = noise(20, 8, seed=1).float()
    assert module(unseen).argmax(1).equal(torch.cdist(unseen, inputs).argmin(1))


@pytest.mark.parametrize("staying", [20, 60, 100])
@pytest.mark.parametrize("scale", [1, 30, 1e3, 1e4])
def test_withdrawal_is_right_or_refused_where_one_column_drives_all_features(scale, staying):
    inputs = noise(120, 30) * torch.tensor([scale, *[1] * 29]) + torch.tensor([3 * scale, *[0] * 29])
    weights = noise(30, 64, seed=1)
    joined, leaving = (inputs.float() @ weights.float()).relu(), (inputs @ weights).relu()[staying:].float()
    rest = analytic.without(analytic.local_solution(joined, LABELS, 3), leaving, LABELS[staying:])
    exact = (inputs @ weights).relu()
    assert_scores(exact @ rest.solved(0.01), exact @ lstsq(exact[:staying], LABELS[:staying], 0.01))
    try:
        scores = exact @ rest.unregularised()
    except UserError as error:
        assert scale > 1 and "Without the withdrawn samples" in str(error)
    else:
        expected = exact @ lstsq(exact[:staying], LABELS[:staying])
        assert (scores - expected).norm() < 3e-3 * expected.norm()


def test_withdrawal_is_right_or_refused_where_rounding_is_most_of_a_feature():
    """In float32, GELU's tail has an error that is small beside its input, and large beside its value."""
    for seed in range(200):
        inputs = (noise(120, 7, seed=seed) + 8) @ noise(7, 8, seed=seed + 1) / 4
        joined, leaving = F.gelu(inputs.float()), F.gelu(inputs[:30]).float()
        rest = analytic.without(analytic.local_solution(joined, LABELS, 3), leaving, LABELS[:30])
        try:
            scores = joined[30:].double() @ rest.unregularised()
        except UserError as error:
            assert "Without the withdrawn samples" in str(error)
        else:
            expected = joined[30:].double() @ lstsq(joined[30:], LABELS[30:])
            assert (scores - expected).norm() < 3e-3 * expected.norm()


@pytest.mark.parametrize("outlier", [1e7, 1e9, 1e11])
def test_withdrawing_an_outlier_that_drowned_the_others_is_refused(outlier):
    inputs = (noise(120, 3) + torch.eye(3)[LABELS]).float()
    inputs[0, 0] = outlier
    with pytest.raises(UserError, match="Without the withdrawn samples"):
        analytic.without(analytic.local_solution(inputs, LABELS, 3), inputs[:30], LABELS[:30]).unregularised()


@pytest.mark.parametrize("is_mixed", [False, True])
def test_withdrawal_keeps_features_of_very_different_scales(is_mixed):
    inputs, labels = map(torch.tensor, load_breast_cancer(return_X_y=True))
    if is_mixed:  # one large column feeds every feature
        inputs = inputs[:, [0, 1, 3, 26]] @ torch.randn(4, 4, generator=torch.Generator().manual_seed(0)).double()
    inputs = inputs.float()
    rest = analytic.without(analytic.local_solution(inputs, labels, 3), inputs[:110], labels[:110])
    assert_scores(inputs.double() @ rest.unregularised(), inputs.double() @ lstsq(inputs[110:], labels[110:]))


def test_a_client_leaves_exactly_with_the_features_that_it_brought():
    """It has nearly all of one feature, so that any other rounding of its own would drown the others' share."""
    module, inputs = Net(), noise(120, 3, 1, 1).float()
    module.body = nn.Sequential(nn.Conv2d(3, 3, 1, groups=3, bias=False), nn.BatchNorm2d(3), nn.Flatten())
    module.head = nn.Linear(3, 3)
    module.body[1].running_var.fill_(3.0)
    inputs[:30, 0] *= 1e4
    fit(module, clients := clients_of(inputs), rounds=0, methods=[AFL()], out="run")
    AFL.remove_client(module, solution := AFL.load_solution("run"), clients[0])
    rest = module.eval().body(inputs[30:]).detach()
    assert_scores(module(inputs[30:]), rest.double() @ lstsq(rest, LABELS[30:]))
    with pytest.raises(UserError, match="Without the withdrawn samples"):
        AFL.remove_client(module, replace(solution, checksums=()), clients[0])


def test_one_sample_of_many_features_has_the_least_norm():
    for seed in range(2):
        sample = noise(1, 500, seed=seed).exp().float()
        assert_scores(analytic.local_solution(sample, LABELS[:1], 3).unregularised(), lstsq(sample, LABELS[:1]), 1e-9)


def test_a_solution_that_holds_only_the_two_sums_opens():
    plain, _ = badly_scaled(1, 1)
    Path("run").mkdir()
    save_tree(Path("run/analytic.safetensors"), analytic.moments(plain[:90], LABELS[:90], 3))  # as the release did
    AFL.add_client(module := head_only(plain), AFL.load_solution("run"), clients_of(plain)[-1])
    assert_scores(module(plain), plain.double() @ lstsq(plain, LABELS))
