"""Tables of numbers and categories."""

from pathlib import Path

import numpy as np
import pytest

from fl_lightning import UserError
from fl_lightning.data.records import read_records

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
def test_each_client_is_standardised_by_its_own_training_rows(text):
    clients, root = read(text).by_client(), 0.5**0.5
    (first, labels), second = clients["A"].train.tensors, clients["B"].test.tensors[0]
    np.testing.assert_allclose(first, [[-root, root, -root], [root, -root, root]], rtol=1e-6)
    np.testing.assert_allclose(clients["A"].test.tensors[0], [[0, -root, root]], rtol=1e-6)
    np.testing.assert_allclose(second, [[15 / 50**0.5, 0, 0]], rtol=1e-6)
    assert labels.tolist() == [0, 1]


def test_without_a_split_column_a_third_is_held_out_and_tuning_never_sees_it():
    records = read("client,x,label\n" + "".join(f"A,{row},{row % 2}\n" for row in range(100)))
    sizes = [
        (len(own.train), len(own.test)) for tuning in (False, True) for own in records.by_client(tuning=tuning).values()
    ]
    assert sizes == [(66, 34), (43, 23)]


@pytest.mark.parametrize(
    ("cells", "heading", "message"),
    [
        (range(20), "patient_id", "looks like an id"),
        (range(20), "", "looks like an id"),
        ([f"name {row}" for row in range(20)], "who", "too many for categories"),
        ([*range(19), "<5"], "dose", "holds numbers, but '<5' in line 21"),
        (['"1,200"', 3] * 10, "count", "may mark thousands"),
        (["Male", "male", "female", "female"] * 5, "sex", "is spelt 'Male' elsewhere"),
        ([0, 1] * 10, "fold", "looks like a split"),
    ],
)
def test_a_doubtful_column_is_named(cells, heading, message):
    text = f"{heading},x,client,label\n" + "".join(f"{cell},1,A,{row % 2}\n" for row, cell in enumerate(cells))
    with pytest.raises(UserError, match=message):
        read(text)
    assert read(text, unused=[heading or "number 1"]).features.shape == (20, 1)
