"""Tables of numbers and categories."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from fl_lightning import UserError
from fl_lightning.data.records import read_records
from fl_lightning.data.texts import read_texts

AUTO = {"label": "auto", "client": "auto", "split": "auto"}
CLEAN = """hospital,age,smoker,split,label
A,1.5,no,train,ill
A,3.5,yes,train,well
A,,yes,test,ill
B,10,former,train,well
B,20,NA,train,ill
B,30,no,test,well
"""


def read(text, given=AUTO, **options):
    Path("table.csv").write_text(text, encoding="utf-8")
    return read_records(Path("table.csv"), given, **options)


@pytest.mark.parametrize(
    "text", [CLEAN, "Ward 3\n\n" + CLEAN.replace(",", ";").replace(".", ",") + ";;;;\n", CLEAN.replace("age", "AGE ")]
)
def test_on_request_each_client_is_standardised_by_its_own_training_rows(text):
    clients, root = replace(read(text), scale_by="client").by_client(), 0.5**0.5
    (first, labels), second = clients["A"].train.tensors, clients["B"].test.tensors[0]
    np.testing.assert_allclose(first, [[-root, root, -root], [root, -root, root]], rtol=1e-6)
    np.testing.assert_allclose(clients["A"].test.tensors[0], [[0, -root, root]], rtol=1e-6)
    np.testing.assert_allclose(second, [[15 / 50**0.5, 0, 0]], rtol=1e-6)
    assert labels.tolist() == [0, 1]


def test_without_a_split_column_a_third_is_held_out():
    records = read("client,x,label\n" + "".join(f"A,{row},{row % 2}\n" for row in range(100)))
    assert [(len(own.train), len(own.test)) for own in records.by_client().values()] == [(66, 34)]


@pytest.mark.parametrize(
    ("cells", "heading", "message"),
    [
        (range(20), "patient_id", "looks like an id"),
        (range(20), "", "looks like an id"),
        ([f"name {row}" for row in range(20)], "who", "too many for categories"),
        ([*range(19), "<5"], "dose", "holds numbers, but '<5' in line 21"),
        (['"1,200"', 3] * 10, "count", "may mark thousands"),
        (["1.876", 982] * 10, "ferritin", "the point may mark thousands"),
        (["Male", "male", "female", "female"] * 5, "sex", "is spelt 'Male' elsewhere"),
        ([0, 1] * 10, "fold", "looks like a split"),
    ],
)
def test_a_doubtful_column_is_named(cells, heading, message):
    text = f"{heading},x,client,label\n" + "".join(f"{cell},1,A,{row % 2}\n" for row, cell in enumerate(cells))
    with pytest.raises(UserError, match=message):
        read(text)
    assert read(text, unused=[heading or "number 1"]).features.shape == (20, 1)


def test_all_clients_share_one_scale_so_that_one_with_only_test_rows_has_features():
    records = read(CLEAN + "C,7,no,test,ill\n")
    scaler = StandardScaler().fit([[1.5], [3.5], [10], [20]])
    found = [float(own.test.tensors[0][0, 0]) for own in records.by_client().values()]
    np.testing.assert_allclose(found, [0, *scaler.transform([[30], [7]])[:, 0] * (3 / 4) ** 0.5], rtol=1e-6)
    with pytest.raises(UserError, match="'C' has no training rows"):
        replace(records, scale_by="client").by_client()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["45%", "7.5 %", "", "45%"], [45, 7.5, np.nan, 45]),
        (["1.876", "0.982", "2", "3"], [1.876, 0.982, 2, 3]),
        (["s\u00e9v\u00e8re", "se\u0301ve\u0300re", "mild", "mild"], [1, 1, 0, 0]),
    ],
)
def test_a_column_as_people_write_it_is_one_feature(cells, expected):
    records = read("client,x,label\n" + "".join(f"A,{cell},{row % 2}\n" for row, cell in enumerate(cells)))
    np.testing.assert_array_equal(records.features, np.array(expected)[:, None])


def test_a_missing_column_is_named():
    with pytest.raises(UserError, match="columns 'outcome';"):
        read(CLEAN, AUTO | {"label": "outcome"})


def test_tab_separated_texts_need_no_quoting():
    texts = ['"good" film', '"a start', 'an end"', "plain"]
    for name in ("train.tsv", "test.tsv"):
        Path(name).write_text("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts) + '"a ""b"""\t0\n')
    assert [text for text, *_ in read_texts(Path.cwd(), "text", "auto")[0]] == [*texts, 'a "b"']


def test_numbers_with_a_unit_do_not_become_categories_unasked():
    text = "client,weight,label\n" + "".join(f"A,{60 + row % 12} kg,{row % 2}\n" for row in range(48))
    with pytest.raises(UserError, match="'60 kg', which may be numbers"):
        read(text)
    assert read(text, categories=["weight"]).features.shape == (48, 11)
