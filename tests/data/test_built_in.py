"""Tables in each form that people save them, from the file to the clients of an experiment."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.preprocessing import StandardScaler

from fl_lightning import UserError
from fl_lightning.data import Tables
from fl_lightning.experiment.datasets import load_data
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS

ROWS = [
    {
        "hospital": "north" if row < 8 else "south",
        "age": None if row < 8 else 30.5 + row**2,  # north never measures it
        "weight": 60 + 3 * row,
        "smoker": ("no", "yes", "former")[row % (2 if row < 8 else 3)],
        "split": "test" if row % 4 == 3 else "train",
        "label": "ill" if row % 3 else "well",
    }
    for row in range(16)
]
MODEL = {"class_path": "own_project.Regressor"}


def save(name, rows, without=(), header=True):
    path, rows = Path(name), [{key: row[key] for key in row if key not in without} for row in rows]
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)) + "\n\n")
    else:
        lines = [list(rows[0])] * header + [
            ["" if cell is None else str(cell) for cell in row.values()] for row in rows
        ]
        path.write_text("\n".join(map(("\t" if path.suffix == ".tsv" else ",").join, lines)))
    return name


def of(hospital, split=None):
    return [row for row in ROWS if row["hospital"] == hospital and split in (None, row["split"])]


def clients(config=None, **arguments):
    described = {"model": MODEL, "data": {"class_path": "fl_lightning.data.Tables", "init_args": arguments}}
    data = load_data(resolve({}, PRESETS, described | (config or {})))
    return {
        (name, split): [own.tolist() for own in getattr(client, split).batch(slice(None), "cpu")]
        for name, client in data.clients.items()
        for split in ("train", "test")
    }


def a_file_each(suffix):
    for hospital in ("north", "south"):
        save(f"wards/{hospital}{suffix}", of(hospital), ["hospital"])
    return clients(data="wards")


def a_file_each_for_each_split(pattern):
    for hospital in ("north", "south"):
        for split in ("train", "test"):
            save("wards/" + pattern.format(hospital, split), of(hospital, split), ["hospital", "split"])
    return clients(data="wards")


def as_sites():
    reordered = [dict(reversed(row.items())) for row in of("south")]
    return clients(
        {"sites": {"north": {"data": save("a.csv", of("north"))}, "south": {"data": save("b.tsv", reordered)}}}
    )


FORMS = {
    "tsv": lambda: clients(data=save("all.tsv", ROWS)),
    "jsonl": lambda: clients(data=save("all.jsonl", ROWS)),
    "parquet": lambda: clients(data=save("all.parquet", ROWS)),
    "no header": lambda: clients(data=save("all.csv", ROWS, header=False), column_names=list(ROWS[0])),
    "a csv each": lambda: a_file_each(".csv"),
    "a parquet each": lambda: a_file_each(".parquet"),
    "folders": lambda: a_file_each_for_each_split("{}/{}.jsonl"),
    "names": lambda: a_file_each_for_each_split("{}_{}.csv"),
    "split folders": lambda: a_file_each_for_each_split("{1}/{0}.csv"),
    "sites": as_sites,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_files_clients(form):
    assert FORMS[form]() == clients(data=save("clean.csv", ROWS))


def test_the_scale_is_scikit_learns_on_the_pooled_training_rows():
    numbers = np.array([[row["age"] or np.nan, row["weight"]] for row in ROWS])
    is_training = np.array([row["split"] == "train" for row in ROWS])
    scaler = StandardScaler().fit(numbers[is_training])
    counts = scaler.n_samples_seen_
    expected = np.nan_to_num(scaler.transform(numbers[~is_training])) * np.sqrt((counts - 1) / counts)
    features, _ = next(iter(Tables(save("all.csv", ROWS)).test_dataloader()))
    np.testing.assert_allclose(features[:, :2], expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["Great Britain", "st-mary", "no_5"])
def test_a_clients_files_are_one_client_whatever_its_name(name):
    for hospital, client in (("north", name), ("south", "south")):
        for split, stem in (("train", client), ("test", f"{client}_test")):
            save(f"wards/{stem}.csv", of(hospital, split), ["hospital", "split"])
    assert {client for client, _ in clients(data="wards")} == {name, "south"}
    Path("wards/south_test.csv").rename("wards/South-test.csv")
    with pytest.raises(UserError, match="Use one spelling"):
        clients(data="wards")


def test_a_number_is_predicted_only_on_request():
    name = save("all.csv", of("south"))
    with pytest.raises(UserError, match="give --regression"):
        Tables(name, label_column="age").train_dataloader()
    _, targets = next(iter(Tables(name, label_column="age", regression=True).test_dataloader()))
    assert targets.tolist() == [151.5, 255.5]


def test_doubtful_files_are_refused_with_the_cause(monkeypatch):
    with pytest.raises(UserError, match="If it has no header"):
        clients(data=save("bare.csv", ROWS, header=False))
    with pytest.raises(UserError, match="If it has no header"):
        clients(data="bare.csv", label_column="60")
    with pytest.raises(UserError, match="has a header"):
        clients(data=save("all.csv", ROWS), column_names=list(ROWS[0]))
    save("odd/north.csv", of("north"), ["weight"]), save("odd/south.csv", of("south"))
    with pytest.raises(UserError, match="has the column 'weight'"):
        clients(data="odd")
    with pytest.raises(UserError, match="the privacy guarantee would not cover them"):
        clients({"method": "dp", "dp": {"epsilon": 1}}, data="all.csv")
    name = save("all.parquet", ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"fl-lightning\[parquet\]"):
        clients(data=name)
