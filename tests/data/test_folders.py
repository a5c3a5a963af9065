"""Folders and archives of images: read as meant, or refused with the cause."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fl_lightning import UserError
from fl_lightning.data import load
from support import class_folders, picture


def seen(splits):
    return splits.train.fingerprint(), splits.test.fingerprint(), list(splits.train.classes)


@pytest.fixture
def clean():
    class_folders("clean/train")
    class_folders("clean/test", count=2)
    return seen(load("./clean"))


@pytest.mark.parametrize("names", [("training_set", "test_set"), ("seg_train", "seg_test"), ("TrainData", "eval")])
def test_splits_under_other_names(clean, names):
    for old, new in zip(("train", "test"), names, strict=True):
        shutil.copytree(f"clean/{old}", f"set/{new}")
    assert seen(load("./set")) == clean


def test_what_lies_beside_the_classes_is_named_and_not_read(clean, caplog):
    class_folders("clean/val", count=3)
    for stray in ("train/@eaDir/x/0.png", "train/cat/@eaDir/0.png", "unlabelled/0.png", "train/loose.png"):
        picture(f"clean/{stray}", 0)
    pq.write_table(pa.table({"x": [1]}), "clean/metadata.parquet")
    assert seen(splits := load("./clean")) == clean and splits.validation_size == 6
    for name in ("validation split (6 samples)", "train/@eaDir/", "unlabelled/", "loose.png", "metadata.parquet"):
        assert name in caplog.text


def test_clients_with_their_own_training_and_test_data():
    for client, count in (("north", 1), ("south", 2)):
        class_folders(f"sites/{client}/train", ("cat", "train"))
        class_folders(f"sites/{client}/test", ("cat", "train"), count)
    splits = load("./sites", by_client=True)
    assert list(splits.train.classes) == ["cat", "train"] and splits.client_ids == ["north"] * 8 + ["south"] * 8
    assert splits.test_client_ids == ["north"] * 2 + ["south"] * 4
    assert splits.test.targets.tolist() == [0, 1, 0, 0, 1, 1]


def test_a_class_may_be_called_train_and_letters_may_differ_by_case():
    class_folders("sites/north", ("bus", "train"))
    assert list(load("./sites", by_client=True).train.classes) == ["bus", "train"]
    class_folders("letters", "Aa")
    assert list(load("./letters").train.classes) == ["A", "a"]


@pytest.mark.parametrize(
    ("folders", "by_client", "message"),
    [
        ("north/apple south/Apple south/bear", True, "'Apple' is spelt 'apple'"),
        ("site1/cat site01/dog", True, "'site1' is spelt 'site01'"),
        ("01 1 2", False, "'1' is spelt '01'"),
        ("cat dog nan", False, "missing value"),
        ("cat dog test", False, "named as a split"),
        ("cat/train cat/test dog/train dog/test", True, "named as a split"),
        ("cat cat/test dog", False, "split inside a class"),
        ("xray_train/cat xray_train/dog xray_test/cat xray_test/dog", False, "If it is a split, rename"),
        ("xray_train/cat xray_train/dog xray_test/cat", True, "looks like a split"),
    ],
)
def test_doubtful_folders(folders, by_client, message):
    class_folders("set", folders.split())
    with pytest.raises(UserError, match=message):
        load("./set", by_client=by_client)


@pytest.mark.parametrize(
    ("kind", "top", "message"),
    [(np.float32, 255, "floats must run from 0 to 1"), (np.uint16, 4095, "nearly black"), (np.float32, 1, "")],
)
def test_deep_images_are_never_blanked(kind, top, message):
    for name in "ab":
        Path("set", name).mkdir(parents=True)
        Image.fromarray(np.linspace(0, top, 64).reshape(8, 8).astype(kind)).save(f"set/{name}/0.tif")
    if not message:
        assert load("./set").train.pixels.mean() == pytest.approx(127.5, abs=0.5)
        return
    with pytest.raises(UserError, match=message):
        load("./set")


def test_a_blank_set_is_pointed_out(caplog):
    for name in "ab":
        picture(f"set/{name}/0.png", 255)
    load("./set")
    assert "nearly blank" in caplog.text


@pytest.mark.parametrize("form", [name for name, _ in shutil.get_archive_formats()])
def test_every_archive_of_the_standard_library(clean, form):
    assert seen(load(shutil.make_archive("packed", form, ".", "clean"))) == clean


def test_a_zip_from_windows(clean):
    with zipfile.ZipFile("packed.ZIP", "w") as archive:
        archive.writestr("clean\\train\\", "")
        for file in Path("clean").rglob("*.png"):
            archive.writestr(str(file).replace("/", "\\").replace(".png", "..png"), file.read_bytes())
    assert seen(load("packed.ZIP")) == clean


@pytest.mark.parametrize(("target", "message"), [("..", "limit of 20"), (".", "limit of 20"), ("loop", "levels")])
def test_a_loop_of_links_is_refused(target, message):
    class_folders("set")
    Path("set/cat/loop").symlink_to(target)
    with pytest.raises(UserError, match=message):
        load("./set")


def test_clients_inside_the_test_folder_are_not_its_classes():
    for folder in ("train/0", "train/1", "test/0", "test/1"):
        class_folders(f"set/{folder}", ("0", "1"), count=1)
    splits = load("./set", by_client=True)
    assert (splits.test.targets.tolist(), splits.test_client_ids) == ([0, 1, 0, 1], ["0", "0", "1", "1"])


@pytest.mark.parametrize("names", [("cat", "dog", "test1"), ("train_imgs", "test_imgs")])
def test_a_split_is_not_taken_for_a_class(names):
    class_folders("set", names)
    with pytest.raises(UserError, match="looks like a split, not a class"):
        load("./set")
    class_folders("things", ("bullet train", "test tube"))
    assert len(load("./things").train.classes) == 2


def test_splits_that_were_unpacked_into_folders_of_their_own_name():
    class_folders("intel/seg_train/seg_train", count=3)
    class_folders("intel/seg_test/seg_test", count=1)
    splits = load("intel")
    assert (len(splits.train), len(splits.test), list(splits.test.classes)) == (6, 2, ["cat", "dog"])


@pytest.mark.parametrize("written", ["a.png", "a"])
def test_bare_file_names_whose_images_lie_in_a_subfolder_are_pointed_there(written):
    picture("scans/images/a.png", (1, 2, 3))
    Path("scans/labels.csv").write_text(f"path,label\n{written},cat\n")
    with pytest.raises(UserError, match=r"as in images/a\.png"):
        load("scans/labels.csv")


@pytest.mark.parametrize(
    ("image", "mask"), [("images/{}.jpg", "masks/{}.png"), ("scan ({}).png", "scan ({})_mask_1.png")]
)
def test_the_masks_of_images_are_not_samples(image, mask, caplog):
    for folder in ("train/benign", "train/normal", "test/normal"):
        picture(f"set/{folder}/{image.format(1)}", 100)
        picture(f"set/{folder}/{mask.format(1)}", 255)
    splits = load("./set")
    assert splits.train.pixels[:, 0, 0, 0].tolist() == [100, 100] and len(splits.test) == 1
    assert "train/benign/" + mask.format(1).partition("/")[0] in caplog.text


def test_masks_are_a_class_only_where_they_belong_to_no_image():
    for file in ("mask/1.png", "mask/2_mask.png", "bare/1.png", "bare/2.png"):
        picture(f"faces/{file}", 0)
    assert load("./faces").train.targets.tolist() == [0, 0, 1, 1]
    class_folders("outlines", ("images", "masks"))
    with pytest.raises(UserError, match="only the class 'images'"):
        load("./outlines")


def test_every_file_that_may_hold_samples_or_labels_is_named(clean, caplog):
    strays = ("metadata.jsonl", "real_test.txt", "train/cat/4.jp2")
    for name in (*strays, "README.md", "train/cat/Thumbs.db"):
        Path("clean", name).touch()
    assert seen(load("./clean")) == clean and f"./clean: {', '.join(strays)}." in caplog.text


def test_a_table_beside_the_one_folder_of_an_archive_is_named(caplog):
    class_folders("set/images")
    Path("set/labels.csv").touch()
    load(shutil.make_archive("packed", "zip", "set"))
    assert "labels.csv" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zip_that_does_not_state_the_encoding_of_its_names(encoding):
    stand_in = "caf".ljust(len("café".encode(encoding)), "_")
    class_folders("set", (stand_in, "tea"))
    packed = Path(shutil.make_archive("packed", "zip", "set"))
    packed.write_bytes(packed.read_bytes().replace(stand_in.encode(), "café".encode(encoding)))
    assert list(load("packed.zip").train.classes) == ["café", "tea"]


def test_a_list_of_test_images_beside_class_folders_is_a_doubt():
    class_folders("photos")
    Path("photos/photos_test.txt").write_text("cat/0.png\n")
    with pytest.raises(UserError, match="may list held-out images"):
        load("photos")
    assert len(load("photos", columns={"split": "none"}).train) == 8
