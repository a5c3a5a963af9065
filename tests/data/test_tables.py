"""CSV, Parquet and .npz files: read as meant, or refused with the cause."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

from fl_lightning import UserError, cli, partition
from fl_lightning.commands import sweep
from fl_lightning.data import load
from support import QUIET, class_folders, picture, train

OWN = "--model mlp --image-size 8 --rounds 1"
CLASSES = ("apple", "bear", "bus")
FORMS = pytest.mark.parametrize("form", ["csv", "parquet"])


@pytest.fixture
def clean():
    """18 training and 6 test images, of 3 classes and 2 clients."""
    rows = [(name, index) for name in CLASSES for index in range(8)]
    return {
        "path": [str(picture(f"img/{name}{i}.png", (100 * CLASSES.index(name), 20 * i, 0))) for name, i in rows],
        "label": [name for name, _ in rows],
        "client": [("north", "south")[i % 2] for _, i in rows],
        "split": ["train" if i < 6 else "test" for _, i in rows],
    }


def saved(columns, form="csv", name="list", encoding="utf-8", **options):
    path = Path(f"{name}.{form}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "csv":
        lines = [columns, *zip(*columns.values(), strict=True)]
        path.write_text("".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in lines), encoding)
    else:
        embedded = {
            heading: [{"bytes": Path(cell).read_bytes(), "path": None} for cell in cells]
            for heading, cells in columns.items()
            if str(cells[0]).endswith(".png")
        }
        pq.write_table(pa.table(columns | embedded, **options), path)
    return str(path)


def renamed(columns, **names):
    return {names.get(heading, heading): cells for heading, cells in columns.items() if names.get(heading, heading)}


def only(columns, split):
    rows = [row for row, own in enumerate(columns["split"]) if own == split]
    return {heading: [cells[row] for row in rows] for heading, cells in renamed(columns, split=None).items()}


def seen(splits):
    return splits.train.fingerprint(), splits.test.fingerprint(), splits.client_ids, splits.test_client_ids


@FORMS
@pytest.mark.parametrize(
    "names",
    [
        {},
        {"client": "hospital", "split": "set"},
        {"path": "filepaths", "label": "labels", "split": "data set"},
        {"path": "image_id", "client": "user_id", "split": "anything"},
        {"path": "Image", "label": "class", "client": "writer_id"},
    ],
)
def test_csv_and_parquet_share_one_vocabulary(clean, form, names):
    expected, splits = load(saved(clean, name="clean")), load(saved(renamed(clean, **names), form))
    assert seen(splits) == seen(expected)
    assert (len(splits.train), len(splits.test), splits.test_client_ids) == (18, 6, ["north", "south"] * 3)


def test_a_run_says_what_it_read_and_what_it_left(clean, caplog):
    clean["split"] = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
    clean |= {"split": clean["split"] * 3, "age": range(24)}
    train("--dataset", saved(clean), "--out", "run", base=OWN)
    assert "12 training, 6 validation and 6 test samples; 3 classes; 2 clients" in caplog.text
    assert "the validation split (6 samples), the column 'age'" in caplog.text


@FORMS
def test_validation_rows_are_the_test_set_only_without_another(clean, form):
    expected = load(saved(clean, name="clean"))
    clean["split"] = [split.replace("test", "Valid") for split in clean["split"]]
    assert seen(load(saved(clean, form))) == seen(expected)


@pytest.mark.parametrize("held_out", ["eval", "dev", "validation", "holdout"])
def test_parquet_files_are_trained_on_only_if_named_so(clean, held_out, caplog):
    expected = load(saved(clean))
    for name, split in (("train", "train"), (held_out, "test"), ("extra", "test")):
        saved(only(clean, split), "parquet", f"hub/data/{name}-00000-of-00001")
    assert seen(load("./hub")) == seen(expected) and "extra-00000" in caplog.text


def test_one_parquet_file_goes_by_its_rows_and_its_own_name(clean):
    assert len(load(saved(clean, "parquet", "dev/eval_and_more")).train) == 18
    with pytest.raises(UserError, match="named as a test split"):
        load(saved(only(clean, "test"), "parquet", "test"))


def test_parquet_splits_of_unknown_names_are_refused(clean):
    for name, split in (("gallery", "train"), ("query", "test")):
        saved(only(clean, split), "parquet", f"hub/{name}-00000-of-00001")
    with pytest.raises(UserError, match="gallery, query"):
        load("./hub")


def test_parquet_keeps_the_order_of_the_classes_that_it_names(clean):
    features = {"label": {"names": ["z", "A", "a"]}, "split": {"names": ["test", "train"]}}
    clean["label"] = [CLASSES.index(name) for name in clean["label"]]
    clean["split"] = [int(split == "train") for split in clean["split"]]
    splits = load(saved(clean, "parquet", metadata={"huggingface": json.dumps({"info": {"features": features}})}))
    assert list(splits.train.classes) == ["z", "A", "a"] and splits.test.targets.tolist() == [0, 0, 1, 1, 2, 2]


@FORMS
@pytest.mark.parametrize(
    ("heading", "values"), [("fold", [0, 1]), ("is_valid", [False, True]), ("use", ["train", "query"])]
)
def test_a_column_like_a_split_is_a_doubt(clean, form, heading, values):
    clean[heading] = [values[split == "test"] for split in clean.pop("split")]
    with pytest.raises(UserError, match=f"'{heading}' looks like a split.*--split-column"):
        load(path := saved(clean, form))
    assert len(load(path, columns={"split": "none"}).train) == 24
    if heading != "fold":
        assert len(load(path, columns={"split": heading}).train) == 18


def test_the_folders_of_the_paths_can_be_the_split(clean):
    expected = load(saved(clean, name="clean"))
    for split in ("train", "test"):
        Path(split).symlink_to("img")
    clean["path"] = [path.replace("img", split) for path, split in zip(clean["path"], clean.pop("split"), strict=True)]
    assert seen(load(saved(clean))) == seen(expected)


def test_flags_settle_the_columns(clean, refused):
    path = saved(renamed(clean, path="scan", label="dx", client="patient_id"))
    flags = ["--dataset", path, "--path-column", "scan", "--label-column", "dx"]
    assert "--label-column" in refused("train", *flags[:4])
    assert "--client-column 'patient_id'" in refused("train", *flags)
    assert "Did you mean 'patient_id'" in refused("train", *flags, "--client-column", "patient")
    assert "no effect" in refused("train", *flags, "--client-column", "patient_id", "--alpha", 1)
    train(*flags, "--client-column", "patient_id", "--out", "run", base=OWN)
    assert list(map(len, partition.load("run/partition.json"))) == [9, 9]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["label_column"] == "dx"
    train(*flags, "--clients", 3, "--out", "three", base=OWN)
    assert len(partition.load("three/partition.json")) == 3


def test_two_columns_of_one_rank_are_a_doubt(clean):
    with pytest.raises(UserError, match="could be hospital or centre"):
        load(saved(renamed(clean, client="hospital") | {"centre": clean["label"]}))


@FORMS
@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("label", ["NA"], "missing value"),
        ("label", ["Apple"], "one spelling"),
        ("label", ["01", "1"], "one spelling"),
        ("client", ["North"], "one spelling"),
        ("client", ["n/a"], "missing value"),
    ],
)
def test_doubtful_names_stop_unless_their_column_is_named(clean, form, column, values, message, caplog):
    clean[column][: len(values)] = values
    with pytest.raises(UserError, match=f"{message}.*--{column}-column"):
        load(path := saved(clean, form))
    splits = load(path, columns={column: column})
    assert values[0] in [*splits.train.classes, *splits.client_ids] and message in caplog.text


@pytest.mark.parametrize("name", ["1,000", "1.000", "1.10", "1_2", "007"])
def test_names_like_numbers_stay_as_written(clean, name):
    clean["client"] = [{"north": name, "south": "1"}[client] for client in clean["client"]]
    assert set(load(saved(clean)).client_ids) == {name, "1"}


@pytest.mark.parametrize(("name", "encoding"), [("España", "cp1252"), ("é", "utf-8"), ("север", "utf-16")])
def test_names_keep_their_letters(clean, name, encoding):
    clean["label"] = [label.replace("bus", name) for label in clean["label"]]
    assert set(load(saved(clean, encoding=encoding)).train.classes) == {"apple", "bear", name}


@pytest.mark.parametrize(("name", "encoding"), [("автобус", "cp1251"), ("公共汽车", "gbk"), ("りんご", "cp932")])
def test_another_code_page_is_not_garbled_in_silence(clean, name, encoding):
    clean["label"] = [label.replace("bus", name) for label in clean["label"]]
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load(saved(clean, encoding=encoding))


def test_an_unclosed_quote_does_not_swallow_rows(clean):
    Path("list.csv").write_text('path,label,note\nimg/bus0.png,a,\nimg/bus1.png,b,"big\nimg/bus2.png,b,\n')
    with pytest.raises(UserError, match="line 3"):
        load("list.csv")


@pytest.mark.parametrize("written", [r"C:\Users\me\img\{}.png", "/home/other/img/{}.png", "Img/{}.PNG"])
def test_paths_from_another_machine(clean, written):
    expected = load(saved(clean, name="clean"))
    clean["path"] = [written.format(Path(path).stem) for path in clean["path"]]
    assert seen(load(saved(clean))) == seen(expected)
    picture("IMG/apple0.png", 0)
    with pytest.raises(UserError, match="line 2: there is no file"):
        load("list.csv")


def test_hugging_face_image_folders(clean):
    expected = load(saved(clean))
    for split in ("train", "test"):
        own = renamed(only(clean, split), path="file_name")
        saved({heading: cells[::-1] for heading, cells in own.items()}, name=f"hub/{split}/metadata")
        Path("hub", split, "img").symlink_to(Path("img").absolute())
    assert seen(load("./hub")) == seen(expected)


def test_medmnist(caplog):
    arrays = {}
    for split, count in (("train", 12), ("val", 2), ("test", 3)):
        arrays[f"{split}_images"] = np.random.default_rng(count).integers(0, 256, (count, 8, 8), np.uint8)
        arrays[f"{split}_labels"] = np.arange(count, dtype=np.uint8)[:, None]
    np.savez_compressed("path.npz", **arrays)
    splits = load("path.npz")
    assert np.array_equal(splits.test.pixels[..., 0], arrays["test_images"])
    assert splits.train.targets.tolist() == list(range(12))
    train("--dataset", "path.npz", "--clients", 2, base=OWN)
    assert "12 training, 2 validation and 3 test" in caplog.text
    for change, message in (
        ({"train_labels": np.zeros((12, 14), np.uint8)}, "Multi-label"),
        ({"train_images": np.zeros((12, 8, 8, 8), np.uint8)}, "Only 2D"),
        ({"train_labels": np.array([{}] * 12)}, "pickle"),
    ):
        np.savez("bad.npz", **arrays | change)
        with pytest.raises(UserError, match=message):
            load("bad.npz")


def test_other_formats_are_named():
    Path("leaf.json").write_text(json.dumps({"users": ["u"], "user_data": {"u": {"x": [0.5] * 50_000}}}))
    with pytest.raises(UserError, match=r"format \.json, which is unknown"):
        load("leaf.json")
    pq.write_table(pa.table({"image": [[[1, 2], [3, 4]]], "label": [0]}), "arrays.parquet")
    with pytest.raises(UserError, match="column image holds arrays"):
        load("arrays.parquet")
    pq.write_table(pa.table({"images": [[{"bytes": b"png", "path": "a"}]] * 2, "label": [0, 1]}), "lists.parquet")
    with pytest.raises(UserError, match="column images holds arrays"):
        load("lists.parquet")


def test_parquet_of_bare_bytes():
    buffers = [io.BytesIO(), io.BytesIO()]
    for level, buffer in zip((0, 200), buffers, strict=True):
        Image.new("L", (8, 8), level).save(buffer, "PNG")
    pq.write_table(pa.table({"img": [b.getvalue() for b in buffers], "path": ["a", "b"], "label": [1, 0]}), "a.parquet")
    assert load("a.parquet").train.pixels[:, 0, 0, 0].tolist() == [0, 200]


def test_a_sweep_keeps_the_datas_clients_when_its_runs_are_commands(clean, monkeypatch):
    monkeypatch.setattr(sweep, "forks", lambda: False)
    cli.main(["sweep", "--methods", "fedavg", "--dataset", saved(clean), *OWN.split(), *QUIET.split()])
    assert list(map(len, partition.load("runs/sweep/fedavg/seed0/partition.json"))) == [9, 9]


def counts(path, **columns):
    splits = load(f"./{path}", columns=columns)
    return len(splits.train), len(splits.test or ())


@pytest.mark.parametrize(
    ("folders", "is_read"),
    [
        (("{client}/train", "{client}/test"), True),
        (("train2017", "val2017"), False),
        (("train_imgs", "test_imgs"), False),
    ],
)
def test_a_split_in_the_paths_is_read_or_doubted_at_any_level(clean, folders, is_read):
    places = (
        folders[split == "test"].format(client=own) for split, own in zip(clean["split"], clean["client"], strict=True)
    )
    paths = [str(picture(f"{place}/{index}.png", index)) for index, place in enumerate(places)]
    path = saved(renamed(clean, split=None) | {"path": paths})
    if is_read:
        assert counts(path) == (18, 6)
        return
    with pytest.raises(UserError, match="write train, val or test"):
        counts(path)


@pytest.mark.parametrize(
    ("heading", "of_training", "of_test"),
    [
        ("is_training_img", "1", "0"),
        ("test_flag", "0.0", "1.0"),
        ("istrain", "yes", "no"),
        ("phase", "tr", "te"),
        ("partition", "0", "2"),
    ],
)
def test_a_coded_split_is_never_trained_on(clean, heading, of_training, of_test):
    coded = [of_training if split == "train" else of_test for split in clean["split"]]
    path = saved(renamed(clean, split=None) | {"source": ["train"] * 24, heading: coded})
    with pytest.raises(UserError, match=f"--split-column '{heading}'"):
        counts(path)
    if heading in ("is_training_img", "test_flag", "istrain"):
        assert counts(path, split=heading) == (18, 6)
        return
    with pytest.raises(UserError, match="Write train, val or test in their place"):
        counts(path, split=heading)


def test_image_ids_without_their_extension(clean):
    assert counts(saved(clean | {"path": [path.removesuffix(".png") for path in clean["path"]]})) == (18, 6)


def test_parquet_splits_and_configurations_are_not_merged(clean, caplog):
    for name, split in (("train", "train"), ("test", "test"), ("ood_test", "test"), ("train_unlabeled", "test")):
        saved(only(clean, split), "parquet", f"set/160px/{name}-00000-of-00001")
    assert counts("set/160px") == (18, 6) and "ood_test" in caplog.text
    saved(only(clean, "train"), "parquet", "set/320px/train-00000-of-00001")
    with pytest.raises(UserError, match="configurations 160px, 320px"):
        counts("set")


@pytest.mark.parametrize("heading", ["path", "group"])
def test_splits_that_only_names_tell_are_a_doubt(clean, heading):
    clean[heading] = [f"{split}_{index}.png" for index, split in enumerate(clean.pop("split"))]
    for name in clean[heading]:
        picture(name, 0)
    with pytest.raises(UserError, match=f"'{heading}' are marked with several splits"):
        counts(path := saved(clean))
    assert counts(path, split="none") == counts(saved(clean, name="train")) == (24, 0)


@pytest.mark.parametrize("header", ["file_name,split", "img_id,img_filename,y,split", "path,label,split"])
def test_class_folders_do_not_overrule_the_splits_of_a_table_beside_them(header):
    class_folders("set")
    Path("set/metadata.csv").write_text(f"{header}\ncat/0.png,test\n")
    with pytest.raises(UserError, match=r"metadata\.csv.*--split-column none"):
        counts("set")
    assert counts("set", split="none") == (8, 0)
    class_folders("set/test", count=1)
    assert counts("set") == (8, 2)
