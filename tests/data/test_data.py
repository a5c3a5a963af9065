import gzip
import json
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from fl_lightning import UserError, partition
from fl_lightning.data import ImageSet, decoding, load
from sample_files import RunsCode, cifar_archive, content, stand_in
from support import class_folders, picture, summary, train

OWN = "--model mlp --image-size 8 --rounds 1"


def test_batches_equal_torchvisions_transforms():
    pixels = np.random.default_rng(0).integers(0, 256, (4, 10, 10, 3), np.uint8)
    for size in (6, 24):
        images = ImageSet(pixels, [0, 1, 0, 1], "ab", size, [0.4, 0.5, 0.6], [0.2, 0.3, 0.1])
        steps = v2.Compose(
            [v2.ToDtype(torch.float32, scale=True), v2.Resize(size), v2.Normalize(images.mean, images.std)]
        )
        torch.testing.assert_close(images[2][0], steps(torch.from_numpy(pixels[2]).permute(2, 0, 1)), atol=1e-5, rtol=0)


def test_augmentation_shifts_and_mirrors_in_training_only():
    pixels = np.zeros((1, 8, 8, 1), np.uint8)
    pixels[0, 3, 2] = 255
    images, rows = ImageSet(pixels, [0], "a", augment=True), np.zeros(400, int)
    for training, expected in ((True, {(y, x) for y in (2, 3, 4) for x in (1, 2, 3, 4, 5, 6)}), (False, {(3, 2)})):
        assert (
            set(map(tuple, images.batch(rows, torch.device("cpu"), training=training)[0].nonzero()[:, 2:].tolist()))
            == expected
        )


@pytest.mark.parametrize(("train_name", "test_name"), [("Train", "val"), ("train", "valid")])
def test_a_messy_folder_reads_as_a_clean_one(train_name, test_name):
    names = ("café au lait", "dog")
    for root in ("clean/train", "clean/test", f"messy/{test_name}"):
        class_folders(root, names)
    class_folders(f"messy/{train_name}", [unicodedata.normalize("NFD", name) for name in names])
    dog = Path("messy", train_name, "dog")
    (dog / "3.png").rename(dog / "3.PNG")
    for junk in (dog / ".DS_Store", dog / "Thumbs.db", dog / "._0.png", dog.parent / "README.md"):
        junk.write_bytes(b"junk")
    for copy in (
        dog / ".ipynb_checkpoints/0.png",
        dog.parent / "__MACOSX/0.png",
        dog.parent / ".ipynb_checkpoints/0.png",
    ):
        picture(copy, 0)
    clean, messy = load("./clean"), load("./messy")
    assert content(messy.train) == content(clean.train) and content(messy.test) == content(clean.test)


def test_every_kind_of_image_is_read_correctly():
    Path("set/a").mkdir(parents=True)
    Image.new("L", (8, 8), 90).save("set/a/0.png")
    Image.new("RGB", (30, 12), (255, 0, 0)).convert("P").save("set/a/1.png")
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save("set/a/2.png")
    Image.new("CMYK", (8, 8), (255, 0, 0, 0)).save("set/a/3.JPG", quality=100)
    Image.fromarray(np.full((8, 8), 257 * 40, np.uint16)).save("set/a/4.png")
    sideways, exif = np.zeros((8, 8), np.uint8), Image.Exif()
    sideways[:, :4], exif[0x0112] = 255, 6  # the left half becomes the top
    Image.fromarray(sideways).save("set/a/5.png", exif=exif)
    picture("set/b/0.png", 0)
    pixels = load("./set").train.pixels
    np.testing.assert_allclose(pixels[:5, 4, 4], [[90] * 3, [255, 0, 0], [255] * 3, [0, 255, 255], [40] * 3], atol=2)
    assert pixels[5, :4].min() == 255 and pixels[5, 4:].max() == 0


def test_test_labels_follow_the_training_classes():
    class_folders("set/train", "abc")
    class_folders("set/test", "c")
    assert set(load("./set").test.targets) == {2}
    class_folders("set/test", "z")
    with pytest.raises(UserError, match="'z' is not among"):
        load("./set")


def test_images_are_decoded_once_and_again_when_they_change(monkeypatch):
    class_folders("set")
    first = load("./set").train
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "to_array", None)
        patch.setattr(decoding, "IN_MEMORY_BYTES", 0)
        assert isinstance(load("./set").train.pixels, np.memmap)
    picture("set/cat/0.png", 255, (9, 9))
    assert load("./set").train.fingerprint() != first.fingerprint()


@pytest.mark.parametrize("fault", ["truncated", "absurd"])
def test_a_bad_image_is_named(fault):
    class_folders("set")
    path = Path("set/dog/bad.png")
    if fault == "absurd":
        Image.new("1", (9000, 9000)).save(path)
    else:
        Image.effect_noise((64, 64), 50).save(path)
        path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(UserError, match=r"bad\.png"):
        load("./set")


def test_a_set_too_large_for_the_cache_disk_is_refused(monkeypatch):
    class_folders("set")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 100))
    with pytest.raises(UserError, match="FL_LIGHTNING_CACHE"):
        load("./set")


@pytest.mark.parametrize("layout", ["val/{}/{}", "val/images/{}/{}", "val/{}/images/{}"])
def test_tiny_imagenet_in_both_layouts(layout, monkeypatch):
    stand_in(monkeypatch, "tiny-imagenet")
    lines = []
    for index, name in enumerate(["n02", "n01", "n02"]):
        for root in ("a/tiny-imagenet-200", "b/tiny-imagenet-200"):
            picture(f"{root}/train/{name}/images/{index}.JPEG", 60 * index)
            picture(f"{root}/test/images/{index}.JPEG", 0)
        picture(f"a/tiny-imagenet-200/val/images/v{index}.JPEG", 60 * index)
        picture("b/tiny-imagenet-200/" + layout.format(name, f"v{index}.JPEG"), 60 * index)
        lines.append(f"v{index}.JPEG\t{name}\t0\t0\t8\t8\n")
    for root in "ab":
        Path(root, "tiny-imagenet-200/val/val_annotations.txt").write_text("".join(lines))
    shipped, rearranged = load("tiny-imagenet", "a").test, load("tiny-imagenet", "b/tiny-imagenet-200").test
    assert content(shipped) == content(rearranged) and shipped.targets.tolist() == [0, 1, 1]


def test_untrustworthy_files_are_refused(tmp_path):
    Path("pickle.tar.gz").write_bytes(cifar_archive(RunsCode()))
    Path("short.tar.gz").write_bytes(cifar_archive()[:200])
    with zipfile.ZipFile("escape.zip", "w") as archive:
        archive.writestr("../escaped", "")
    for name, message in (
        ("pickle.tar.gz", "would run"),
        ("short.tar.gz", r"short\.tar\.gz"),
        ("escape.zip", "outside"),
    ):
        with pytest.raises(UserError, match=message):
            load("cifar100", name)
    assert not [*tmp_path.rglob("ran"), *tmp_path.rglob("escaped")]


@pytest.mark.parametrize(
    ("name", "folder", "pack"),
    [
        ("mnist", "MNIST/raw", bytes),
        ("fashion-mnist", "fashion-mnist", gzip.compress),
        ("emnist", "EMNIST/raw", gzip.compress),
    ],
)
def test_idx_files(name, folder, pack):
    labels = np.arange(1, 27, dtype=np.uint8) if name == "emnist" else np.arange(10, dtype=np.uint8)
    pixels = np.arange(4 * len(labels), dtype=np.uint8).reshape(-1, 2, 2)
    Path("data", folder).mkdir(parents=True)
    for split in ("emnist-letters-train", "emnist-letters-test") if name == "emnist" else ("train", "t10k"):
        for kind, values in (("images-idx3", pixels), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            Path("data", folder, f"{split}-{kind}-ubyte{'' if pack is bytes else '.gz'}").write_bytes(
                pack(header + values.tobytes())
            )
    test = load(name, "data").test
    assert (test.pixels[0, 0, 1, 0], test.targets.tolist()) == (2 if name == "emnist" else 1, list(range(len(labels))))


@pytest.mark.parametrize(
    "name", ["cifar10", "cifar100", "tiny-imagenet", "mnist", "fashion-mnist", "emnist", "imagenet"]
)
def test_other_data_does_not_pass_for_a_named_dataset(name):
    class_folders("images/train", "abc", count=1)
    with pytest.raises(UserError, match=f"is not {name}: it holds 3 classes") as error:
        load(name, "images")
    assert load(str(error.value).partition("--dataset ")[2]).train.classes == ["a", "b", "c"]


def test_nor_does_it_in_the_publishers_format():
    Path("two.tar.gz").write_bytes(cifar_archive())
    with pytest.raises(UserError, match="it holds 2 classes, not 100"):
        load("cifar100", "two.tar.gz")


CLEAN = "path,label,client\nimg/cat/0.png,cat,é\nimg/cat/1.png,cat,b\nimg/dog/0.png,dog,é\n"


@pytest.mark.parametrize(
    "raw",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(",", ";").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        (
            "My images\n\n" + CLEAN.replace("path,label,client", "Path, LABEL ,Client ID").replace("b\n", "b\n,,\n\n")
        ).encode(),
        CLEAN.replace("/", "\\").replace("\n", ",\r").encode(),
    ],
)
def test_a_csv_as_people_save_it(raw):
    class_folders("img")
    Path("clean.csv").write_text(CLEAN, encoding="utf-8")
    Path("saved.csv").write_bytes(raw)
    clean, saved = load("clean.csv"), load("saved.csv")
    assert content(saved.train) == content(clean.train) and saved.client_ids == clean.client_ids == ["é", "b", "é"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("label", "kind", "header"),
        ("1.png", "9.png", "line 3: there is no file"),
        ("cat,b", ",b", "line 3: the label is empty"),
        ("cat,b", "Cat,b", "one spelling"),
        ("cat,b", "cat.,b", "one spelling"),
        ("cat,b", "cat, big,b", "quotes"),
        ("1.png", "0.png", "line 2 too"),
    ],
)
def test_a_doubtful_csv_names_the_line(old, new, message):
    class_folders("img")
    Path("list.csv").write_text(CLEAN.replace(old, new), encoding="utf-8")
    with pytest.raises(UserError, match=message):
        load("list.csv")


def test_folders_csv_and_parquet_give_the_same_federation(refused):
    for client in ("north", "south"):
        class_folders(f"sites/{client}", count=3)
    files = sorted(Path("sites").rglob("*.png"))
    Path("list.csv").write_text("path,label,client\n" + "".join(f"{f},{f.parts[2]},{f.parts[1]}\n" for f in files))
    columns = {"image": [{"bytes": f.read_bytes(), "path": None} for f in files], "client": [f.parts[1] for f in files]}
    names = {
        "huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}})
    }
    Path("hub/data").mkdir(parents=True)
    for split, labels in (("train", [int(f.parts[2] == "dog") for f in files]), ("test", [-1] * len(files))):
        pq.write_table(
            pa.table(columns | {"label": labels}, metadata=names), f"hub/data/{split}-00000-of-00001.parquet"
        )
    for index, flags in enumerate(("--data sites --partition client", "--dataset list.csv", "--dataset hub")):
        train(*flags.split(), "--out", f"run{index}", base=OWN)
    assert len({summary(f"run{index}")["weights_sha256"] for index in range(3)}) == 1
    assert list(map(len, partition.load("run1/partition.json"))) == [6, 6]
    assert "--partition client" in refused("train", "--data", "sites")


def test_a_folder_without_a_test_split_can_hold_some_out():
    class_folders("set", count=10)
    train("--data", "set", "--clients", 2, "--holdout", 0.2, "--out", "run", base=OWN)
    assert summary("run")["test_accuracy"] is not None and sum(map(len, partition.load("run/partition.json"))) == 16


def test_numbers_that_a_spreadsheet_rewrote_are_the_same_client():
    class_folders("img")
    ids = ("12", "12.0", "1.20E+01", "\uff11\uff12")
    lines = [f"img/cat/{index}.png,{index % 2},{client}\n" for index, client in enumerate(ids)]
    Path("list.csv").write_text("path,label,client\n" + "".join(lines), encoding="utf-8")
    assert load("list.csv").client_ids == ["12"] * 4
