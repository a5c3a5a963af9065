from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl_lightning import UserError, partition
from support import train

CIFAR100 = np.repeat(np.arange(100), 500)


def assert_whole(parts, count):
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(count))


def main_share(parts):
    return np.mean([np.bincount(CIFAR100[part]).max() / len(part) for part in parts])


@pytest.mark.parametrize(
    ("clients", "alpha", "least", "low", "high"),
    [(500, 0.3, 1, 0.05, 0.2), (1000, 0.01, 10, 0.6, 1), (100, 100, 1, 0, 0.04)],
)
def test_dirichlet_meets_the_minimum_and_stays_skewed(clients, alpha, least, low, high):
    parts = partition.dirichlet(CIFAR100, clients=clients, alpha=alpha, seed=0, min_size=least)
    assert_whole(parts, 50_000)
    assert len(parts) == clients and min(map(len, parts)) >= least and low < main_share(parts) <= high


def test_dirichlet_shares_have_the_variance_that_alpha_gives():
    parts = partition.dirichlet(np.repeat(np.arange(400), 1000), 10, 0.5)
    shares = np.stack([np.bincount(part // 1000, minlength=400) for part in parts]) / 1000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * 0.5 + 1), rel=0.1)


@given(st.lists(st.integers(-3, 9), min_size=1, max_size=60), st.data())
def test_every_partition_is_disjoint_and_complete(labels, data):
    clients = data.draw(st.integers(1, len(labels)))
    least, alpha = data.draw(st.integers(1, len(labels) // clients)), data.draw(st.sampled_from([1e-9, 0.1, 1e6]))
    for parts in (
        partition.iid(labels, clients),
        partition.dirichlet(labels, clients, alpha, min_size=least),
        partition.shards(labels, clients, least),
    ):
        assert_whole(parts, len(labels))
        assert len(parts) == clients and min(map(len, parts)) >= least


def test_the_form_of_the_labels_does_not_matter():
    labels = np.arange(200) % 7
    splits = [
        partition.dirichlet(form, 5, 0.3) for form in (labels, labels.tolist(), torch.tensor(labels), 10 * labels + 3)
    ]
    assert all(np.array_equal(a, b) for split in splits for a, b in zip(split, splits[0], strict=True))


def test_shards_and_client_ids():
    assert all(len(set(CIFAR100[part])) <= 2 for part in partition.shards(CIFAR100, 100, 2))
    assert [part.tolist() for part in partition.by_client(["b", "a", "b"])] == [[1], [0, 2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"alpha": 0}, "alpha"),
        ({"alpha": -1}, "alpha"),
        ({"alpha": np.nan}, "alpha"),
        ({"min_size": 11}, "min_size"),
        ({"clients": 101}, "more clients"),
    ],
)
def test_what_cannot_be_met_is_refused(change, message):
    with pytest.raises(UserError, match=message):
        partition.dirichlet(np.arange(100) % 3, **{"clients": 10, "alpha": 1} | change)


def test_saved_partitions_carry_a_version(tmp_path):
    partition.save([np.array([2, 0]), np.array([1])], path := tmp_path / "partition.json")
    assert [part.tolist() for part in partition.load(path)] == [[2, 0], [1]]
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(UserError, match="format version 2"):
        partition.load(path)


def top_up_by_search(counts, liking, min_size):
    """The rule itself, with a search of all clients for each donor."""
    sizes = counts.sum(0)
    for client in np.flatnonzero(sizes < min_size):
        for label in np.lexsort((-liking[:, client], -counts[:, client])):
            while sizes[client] < min_size and (spare := np.minimum(counts[label], sizes - min_size)).max() > 0:
                moved = min(min_size - sizes[client], spare.max())
                counts[label, [spare.argmax(), client]] += (-moved, moved)
                sizes = counts.sum(0)


@pytest.mark.parametrize(("clients", "alpha", "least"), [(1000, 0.01, 1), (200, 0.01, 25), (300, 0.5, 12)])
def test_the_top_up_takes_from_whoever_can_spare_the_most(clients, alpha, least, monkeypatch):
    parts = partition.dirichlet(np.arange(5000) % 10, clients, alpha, min_size=least)
    monkeypatch.setattr(partition, "_top_up", top_up_by_search)
    expected = partition.dirichlet(np.arange(5000) % 10, clients, alpha, min_size=least)
    assert all(map(np.array_equal, parts, expected))


def test_a_hundred_thousand_clients():
    parts = partition.dirichlet(np.arange(500_000) % 10, 100_000, 0.01)
    assert_whole(parts, 500_000)
    assert min(map(len, parts)) == 1


@pytest.mark.parametrize(
    "text",
    ["[[0, 1], [2]]", '{"clients": [[0, 1], [2]]}', '{"10": [2], "9": [0, 1]}', '{"clients": {"b": [2], "a": [0, 1]}}'],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_partitions_of_other_tools(text, encoding):
    Path("p.json").write_text(text, encoding)
    assert [part.tolist() for part in partition.load("p.json")] == [[0, 1], [2]]


def test_a_mapping_is_saved_with_its_indices():
    partition.save({1: {3, 2}, 0: np.arange(2)}, "p.json")
    assert [part.tolist() for part in partition.load("p.json")] == [[0, 1], [2, 3]]


def test_repeated_and_unused_indices_are_named(caplog):
    Path("p.json").write_text("[[0, 1, 2, 2], [1, 4]]")
    train(
        "--partition",
        "p.json",
        "--clients-per-round",
        2,
        "--rounds",
        1,
        base="--dataset digits --model mlp --image-size 8",
    )
    assert "repeats 2 indices, such as 1, 2" in caplog.text and "1,433 of the 1,437" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"train": [0], "test": [1]}', "names a split"),
        ('{"train_idx": [0], "test_idx": [1]}', "names a split"),
        ('{"a": [0], "a": [1]}', "'a' is given twice"),
        ("[0, 1, 0]", "not a partition"),
        ("[[0, -1]]", "index -1"),
        (f"[[{2**70}]]", "not a partition"),
        ("[" * 5000 + "]" * 5000, "limit"),
    ],
    ids=range(7),
)
def test_what_is_not_a_partition_is_refused(text, message):
    Path("p.json").write_text(text)
    with pytest.raises(UserError, match=message):
        partition.load("p.json")


def test_too_many_clients_are_refused_as_the_file_is_read(monkeypatch):
    monkeypatch.setattr("fl_common.limits.MAX_CLIENTS", 2)
    Path("p.json").write_text("[[0], [1], [2]]")
    with pytest.raises(UserError, match="3 clients are more than the limit of 2"):
        partition.load("p.json")


def test_under_the_cap_a_client_with_its_even_share_gets_no_later_class():
    labels = np.repeat(np.arange(20), 100)

    def overfed(parts):
        counts = np.stack([np.bincount(labels[part], minlength=20) for part in parts])
        return (counts[:, 1:] > 0) & (counts.cumsum(1)[:, :-1] >= 2000 / 10)

    capped, free = (partition.dirichlet(labels, 10, 0.3, cap=cap) for cap in (True, False))
    assert sorted(np.concatenate(capped)) == list(range(2000))
    assert overfed(free).any() and not overfed(capped).any()
