"""No command replaces a file that it did not write, and a saved partition gives the same run again."""

import csv
import json
from pathlib import Path

import pytest
from lightning.pytorch import Callback, Trainer
from torch.utils.data import DataLoader, Subset

from fl_callbacks import LossLandscape
from fl_lightning import ClientData, UserError, cli, partition
from support import DIGITS, QUIET, Net, blobs, everything_in, fit, picture, rows, summary, train

NO_PARTITION = "--dataset digits --model mlp --image-size 8 --rounds 1"


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("name", ["paper.tex", "index.html", "curves.pdf"])
def test_compare_replaces_only_what_it_wrote_and_nobody_has_edited(name, refused):
    train("--out", "run", "--rounds", 1)
    write(f"paper/{name}")
    assert name in refused("compare", "run", "--out", "paper") and everything_in("paper") == {name: b"mine"}
    Path("paper", name).rename("paper/notes.txt")
    cli.main(["compare", "run", "--out", "paper"])
    table = Path("paper/table.csv").read_text()
    cli.main(["compare", "run", "--out", "paper", "--metric", "test/loss"])
    assert Path("paper/table.csv").read_text() != table
    write(f"paper/{name}", "edited")
    before = everything_in("paper")
    assert name in refused("compare", "run", "--out", "paper") and everything_in("paper") == before


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    "name",
    ["config.yaml", "partition.json", "model.json", "clients.csv", "figures/curves.png", "checkpoint/clients/a.pt"],
)
def test_a_run_does_not_start_where_it_would_replace_a_file(name, resume):
    write(f"project/{name}")
    with pytest.raises(UserError, match=name.partition("/")[0]):
        fit(Net(), out="project", resume=resume)
    assert everything_in("project") == {name: b"mine"}


def test_an_input_is_not_replaced(refused):
    train("--out", "first", "--rounds", 1)
    write("second/config.yaml", "# edited\n" + Path("first/config.yaml").read_text().partition("\n")[2])
    write("sweep/fedavg/seed0/config.yaml", "lr: 1")
    before = everything_in("second"), everything_in("sweep")
    assert "not part of a run" in refused("train", "--config", "second/config.yaml", "--out", "second")
    assert "not part of a run" in refused("sweep", "--methods", "fedavg", "--out", "sweep", *NO_PARTITION.split())
    assert (everything_in("second"), everything_in("sweep")) == before


def test_the_demo_refuses_before_it_trains(refused):
    write("site/index.html")
    assert "index.html" in refused("demo", "--out", "site") and everything_in("site") == {"index.html": b"mine"}


def test_other_files_beside_a_run_are_left_alone():
    own = ["notes.txt", "data/.tmpAbC123", "other-run/.model.safetensors.7.partial", "checkpoint/best.ckpt"]
    for name in own:
        write(f"project/{name}")
    for rounds in (1, 2):
        fit(Net(), out="project", rounds=rounds, resume=True)
    assert all(Path("project", name).read_text() == "mine" for name in own)


def same_run(first, second):
    clients = [Path(run, "clients.csv").read_text() for run in (first, second)]
    weights = [summary(run)["weights_sha256"] for run in (first, second)]
    return (
        clients[0] == clients[1] and weights[0] == weights[1] and rows(first, timed=False) == rows(second, timed=False)
    )


@pytest.mark.parametrize("flags", [(), ("--holdout", 0.1, "--train-fraction", 0.5)])
def test_a_saved_partition_gives_the_same_run_with_its_held_out_rows(flags):
    train("--clients", 4, "--alpha", 1, "--client-holdout", 0.2, *flags, "--out", "first", base=NO_PARTITION)
    saved = ("--partition", "first/partition.json", *flags)
    train(*saved, "--client-holdout", 0.2, "--out", "second", base=NO_PARTITION)
    train(*saved, "--out", "third", base=NO_PARTITION)
    assert same_run("first", "second") and same_run("first", "third")
    trained, tested = (partition.load("first/partition.json", split) for split in ("train", "test"))
    assert all(len(test) and not set(test) & set(own) for own, test in zip(trained, tested, strict=True))


def test_tuning_on_a_saved_partition_leaves_its_test_rows_alone():
    train("--clients", 4, "--alpha", 1, "--client-holdout", 0.2, "--out", "first", base=NO_PARTITION)
    train("--partition", "first/partition.json", "--holdout", 0.1, "--out", "trial", base=NO_PARTITION)
    tested, scored = (set().union(*partition.load(f"{run}/partition.json", "test")) for run in ("first", "trial"))
    assert scored and not tested & scored


def test_a_saved_partition_of_client_folders_keeps_names_and_classes():
    for client in ("north", "south"):
        for index in range(6):
            picture(f"wards/{client}/{'ab'[index % 2]}/{index}.png", (40 * index, 9 * len(client), 0))
    base = "--dataset wards --model mlp --image-size 8 --rounds 1 --client-holdout 0.3"
    train("--partition", "client", "--out", "first", base=base)
    train("--partition", "first/partition.json", "--out", "second", base=base)
    assert same_run("first", "second") and json.loads(Path("second/model.json").read_text())["classes"] == ["a", "b"]


def test_a_scripts_partition_holds_its_held_out_rows(refused):
    pool = blobs(30)
    clients = [ClientData(Subset(pool, [0, 1, 2]), val=Subset(pool, [3]), test=Subset(pool, [4, 5])), Subset(pool, [9])]
    fit(Net(), clients, out="script", rounds=1)
    found = {split: [list(own) for own in partition.load("script/partition.json", split)] for split in ("val", "test")}
    assert found == {"val": [[3], []], "test": [[4, 5], []]}
    train("--partition", "script/partition.json", "--out", "run", base=NO_PARTITION)
    assert [list(own) for own in partition.load("run/partition.json", "test")] == found["test"]
    flags = "train", *DIGITS.split(), *QUIET.split(), "--partition", "script/partition.json"
    assert "says which rows are held out" in refused(*flags, "--client-holdout", 0.2)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_with_line_breaks_stay_in_their_cells():
    class Logs(Net):
        def test_step(self, batch, batch_idx):
            self.log("odd\rname", 1.0)

    names = ["north\r", "so\nuth"]
    fit(Logs(), {name: ClientData(blobs(9), test=blobs(9)) for name in names}, rounds=2, out="run")
    with Path("run/clients.csv").open(newline="") as file:
        assert [row["client"] for row in csv.DictReader(file)] == names * 2
    with Path("run/metrics.csv").open(newline="") as file:
        assert [row["clients/test/odd\rname"] for row in csv.DictReader(file)] == ["1.0", "1.0"]


def test_plots_of_the_users_are_kept():
    class Draws(Callback):
        def on_train_end(self, trainer, module):
            write("run/figures/curves.png")

    fit(Net(), callbacks=[Draws()], out="run", rounds=1)
    write("figures/landscape.png")
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, callbacks=[LossLandscape()])
    with pytest.raises(UserError, match="dirpath"):
        trainer.fit(Net(), DataLoader(blobs(9)))
    assert Path("run/figures/curves.png").read_text() == Path("figures/landscape.png").read_text() == "mine"
