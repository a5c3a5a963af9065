"""What a run says, and where its costs are booked."""

import csv
import re
import shlex
import sys
import time
from pathlib import Path

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from fl_common import console
from fl_lightning import FederatedTrainer, cli
from fl_lightning.experiment.closing import _baseline_of
from fl_lightning.methods import FedEGG
from support import Net, blobs, federation, fit, rows, summary, train

GUIDED = ("--method", "fedegg", "--guide-data", "fonts")


def test_a_log_file_gets_a_line_for_each_evaluation_and_no_bar(caplog, capsys):
    train(*GUIDED, "--fedegg.tau", 9, "--rounds", 5, "--eval-every", 2, "--out", "run")
    accuracies = {row["round"]: float(row["test/accuracy"]) for row in rows("run") if row["test/accuracy"]}
    shown = re.findall(r"Round (\d)/5 \[[\d:]+\] accuracy ([\d.]+%)", caplog.text)
    assert shown == [(number, f"{value:.2%}") for number, value in accuracies.items()] and len(shown) == 3
    assert "\r" not in capsys.readouterr().err
    up = sum(float(row["comm/bytes_up"]) for row in rows("run"))
    for part in (
        "6 clients", "Dir(0.5)", "cohort of 3", "starts at 0.1", "guided in 5 of 5 rounds", "run/figures",
        f"Accuracy {accuracies['5']:.2%} at the end; the best was {max(accuracies.values()):.2%}",
        f"{up / 1e6:.2f}MB up",
    ):  # fmt: skip
        assert part in caplog.text


def test_a_terminal_gets_a_bar(caplog, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train()
    assert "3/3" in capsys.readouterr().err and "Round 1/3" not in caplog.text


def test_equal_clients_and_no_test_set_are_described_briefly(caplog):
    FederatedTrainer(1, devices=1, enable_progress_bar=True).fit(Net(), [blobs(10), blobs(10)])
    assert "Clients hold 10 samples each." in caplog.text and "to test on" not in caplog.text


def test_the_skew_by_hand(caplog):
    clients = [blobs(10, classes=(0,)), blobs(30, classes=(1,)), blobs(50), blobs(0)]
    fit(Net(), clients, rounds=1, enable_progress_bar=True)
    assert "10 to 50 samples, 30 at the median" in caplog.text
    assert "1 of 3 classes, and 100% of its samples" in caplog.text


def test_a_gate_that_never_opens_is_a_warning_and_the_baselines_command_gives_the_same_run(caplog):
    train(*GUIDED, "--fedegg.tau", -50, "--name", "mine", "--out", "my run")
    assert any(
        record.levelname == "WARNING" and "had no effect on this run" in record.message for record in caplog.records
    )
    cli.main([*shlex.split(re.search(r"baseline.*: fl-lightning (.*)", caplog.text)[1])])
    assert summary("runs/fedavg-digits-seed0")["weights_sha256"] == summary("my run")["weights_sha256"]


@pytest.mark.parametrize(
    ("method", "baseline"),
    [
        ("afl+fedegg", "fedavg+afl"),
        ("fedprox+refit", "fedavg+refit"),
        ("scaffold+fedegg+refit", "scaffold+refit"),
        ("fedavg+refit", None),
    ],
)
def test_the_baseline_keeps_the_closed_form_heads(method, baseline):
    assert _baseline_of(method) == baseline


def test_long_work_shows_its_progress(caplog, monkeypatch):
    monkeypatch.setattr(console, "QUIET_SECONDS", -1)
    fit(Net(), methods=[FedEGG(blobs(20))])
    assert "Surveying" not in caplog.text
    fit(Net(), methods=[FedEGG(blobs(20))], enable_progress_bar=True)
    assert caplog.text.count("Surveying the clients for fedegg: 0%") == 1


class StartsLate(Callback):
    def on_train_start(self, trainer, module):
        clock = time.perf_counter
        self.patch.setattr(time, "perf_counter", lambda: clock() + 1000)


def test_work_before_round_one_is_not_booked_to_it_and_loggers_get_the_totals(monkeypatch):
    StartsLate.patch = monkeypatch
    options = {"methods": [FedEGG(blobs(20))], "out": "run", "resume": True, "test": blobs(30)}
    trainer = fit(Net(), rounds=2, callbacks=[StartsLate()], **options)
    assert trainer.history[0]["time/round_seconds"] < 1000 <= trainer.summary["seconds"]["preparation"]
    trainer = fit(Net(), rounds=4, logger=CSVLogger("logs"), **options)
    clients = len(federation())
    survey, a_round = clients * (8 * 8 + 8), clients * (2 * 4 * 83 + 8)
    assert [row["comm/bytes_up"] + row["comm/bytes_down"] for row in trainer.history] == [a_round] * 4
    assert trainer.summary["traffic"]["preparation"] == survey
    with Path("logs/lightning_logs/version_0/metrics.csv").open() as file:
        logged = list(csv.DictReader(file))
    assert [float(row["comm/total_bytes"]) for row in logged] == [survey + 3 * a_round, survey + 4 * a_round]
    best = max(row["test/accuracy"] for row in trainer.history)
    assert float(logged[-1]["test/best_accuracy"]) == pytest.approx(best) == trainer.summary["best_accuracy"]


class Stops(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 2


def test_a_run_that_stops_between_evaluations_reports_its_last_model():
    stopped = fit(Net(), test=blobs(99), rounds=9, eval_every=2, callbacks=[Stops()])
    assert stopped.summary["test_loss"] == fit(Net(), test=blobs(99), rounds=3).summary["test_loss"]
