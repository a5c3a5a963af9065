"""Sweeps that tune, and runs side by side. Most runs here are stand-ins that write a run's files and train nothing."""

import csv
import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from fl_lightning import UserError, cli
from fl_lightning.commands import sweep_processes, sweep_queue
from fl_lightning.commands.sweep import expand
from fl_lightning.experiment.resolve import as_config
from fl_lightning.experiment.sweep_record import Choice, Trial
from fl_lightning.report import compare_plots
from support import QUIET, rows

SMALL = f"--dataset digits --model mlp --image-size 8 --clients 2 --rounds 2 {QUIET}".split()
# The last row of a run by its rate: accuracy, loss, a score of the user's, and clients left out.
HELD_OUT = {
    0.01: "0.5,0.9,3,0",
    0.1: "0.7,0.8,2,0",
    0.2: "0.8,0.85,1,0",
    0.3: "0.6,0.7,4,0",
    1: "0.99,,9,0",
    2: "0.99,0.1,9,1",
}


def stand_in(settings):
    folder = Path(settings.out)
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "summary.json").exists():
        raise sweep_processes.UserError("It holds another run.")
    with Path("started").open("a") as file:
        print(folder, file=file)
    if settings.lr == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    # On the test set the lowest rate would win.
    last = HELD_OUT[settings.lr] if settings.holdout else f"{1 - settings.lr},1,0,0"
    (folder / "config.yaml").write_text(yaml.safe_dump({"format_version": 1, **as_config(settings)}))
    (folder / "metrics.csv").write_text(
        f"round,test/accuracy,test/loss,test/own,clients/left_out\n1,{1 - settings.lr},1,0,0\n2,{last}\n"
    )
    (folder / "summary.json").write_text('{"format_version": 1, "rounds": 2}')


@pytest.fixture
def sweep(monkeypatch):
    """Writes a sweep file, and returns the command that runs it with stand-ins."""
    monkeypatch.setattr(sweep_queue, "run_experiment", stand_in)
    monkeypatch.setattr(compare_plots, "draw_curves", lambda path, *_: path.parent.mkdir(exist_ok=True) or path.touch())

    def command(text, *flags):
        Path("s.yaml").write_text(text)
        return ["sweep", "s.yaml", *SMALL, *flags]

    return command


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def choice(method="fedavg"):
    return json.loads(Path("runs/s/tuning", method, "choice.json").read_text())


def compared(*runs):
    cli.main(["compare", *map(str, runs)])
    with Path("comparison/table.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_real_sweep_tunes_on_held_out_data_and_then_uses_the_test_set(capfd):
    Path("s.yaml").write_text("methods: [fedavg]\ntune: {lr: [1e-6, 0.1]}\n")
    cli.main(["sweep", "s.yaml", *SMALL, "--holdout", "0.25", "--devices", "2"])
    trial, final = "runs/s/tuning/fedavg/lr=0.1/seed0", "runs/s/fedavg/seed0"
    assert [(config(run)["lr"], config(run)["holdout"], config(run)["devices"]) for run in (trial, final)] == [
        (0.1, 0.25, 1),
        (0.1, 0, 2),
    ]
    assert choice()["trials"][1]["score"] == float(rows(trial)[-1]["test/accuracy"])
    printed = capfd.readouterr().out
    assert (
        "2 runs go side by side" in printed
        and f"{choice()['trials'][1]['score']:.4g} on held-out training data." in printed
    )


def test_the_best_trial_runs_on_the_seeds_and_bad_ones_are_named(sweep, capsys):
    command = sweep("methods: [fedavg]\nseeds: [3, 4]\ntune: {lr: [0.01, 0.1, 0.3, 1, 2, 5]}\n")
    cli.main(command)
    assert (choice()["format_version"], choice()["chosen"], choice()["seed"]) == (1, {"lr": 0.1}, 3)
    assert [trial["score"] for trial in choice()["trials"]] == [0.5, 0.7, 0.6, None, None, None]
    error = capsys.readouterr().err
    assert all(text in error for text in ("lr=1 diverged", "lr=2 diverged", "lr=5 failed")) and "edge" not in error
    (line,) = compared(*Path("runs/s").iterdir())
    assert [line[name] for name in ("seeds", "final_accuracy_mean", "chosen", "trials")] == ["2", "0.9", "lr=0.1", "6"]
    assert "lr=5 failed" in Path("comparison/index.html").read_text()
    assert len(compared("runs/s/tuning")) == 5 and "not its final runs" in capsys.readouterr().err

    Path("started").unlink()
    cli.main([*command, "--seeds", "7"])
    assert Path("started").read_text().split() == ["runs/s/tuning/fedavg/lr=5/seed3", "runs/s/fedavg/seed7"]


def test_the_edge_is_pointed_out_and_a_wider_grid_replaces_the_final_runs(sweep, capsys):
    cli.main(sweep("methods: [fedavg]\ntune: {lr: [0.1, 0.01]}\n"))
    assert "lr=0.1 lies at the edge" in capsys.readouterr().err
    compared("runs")
    assert "lr=0.1 (edge)" in Path("comparison/table.md").read_text()
    cli.main(sweep("methods: [fedavg]\ntune: {lr: [0.1, 0.01, 0.2, 0.3]}\n"))
    assert [(line["method"], line["final_accuracy_mean"]) for line in compared("runs")] == [("fedavg", "0.8")]
    assert config("runs/s/tuning/fedavg/superseded/lr=0.1/seed0")["lr"] == 0.1


def test_the_metric_and_its_direction_decide(sweep, refused):
    command = sweep("methods: [fedavg]\ntune: {lr: [0.1, 0.2, 0.3]}\nmetric: test/own\nmode: max\n")
    assert "nearest: test/loss" in refused(*command, "--metric", "tset/loss")
    for flags, lr in (([], 0.3), (["--mode", "min"], 0.2), (["--metric", "test/loss"], 0.3)):
        cli.main([*command, *flags])
        assert config("runs/s/fedavg/seed0")["lr"] == lr
    assert Path("started").read_text().count("tuning") == 3 and choice()["mode"] == "min"


def test_unequal_budgets_never_pass_in_silence(sweep, capsys):
    text = "tune: {lr: [0.1]}\nmethods:\n  - fedavg\n  - {method: fedprox, tune: {fedprox.mu: [0.5, 1]}}\n"
    cli.main(sweep(text + "  - {name: fixed, method: fedavg, lr: 0.3}\n"))
    warning = "unequal numbers of trials (fedavg 1, fedprox 2, fixed 0)"
    error = capsys.readouterr().err
    assert warning in error and "all trials have the same test/accuracy" in error
    assert (config("runs/s/fixed/seed0")["lr"], config("runs/s/fedprox/seed0")["fedprox"]["mu"]) == (0.3, 0.5)
    compared("runs")
    assert "fedprox 2" in capsys.readouterr().err and "0 to 2 trials" in Path("comparison/paper.md").read_text()


def test_no_choice_is_made_among_failed_or_outdated_trials(sweep, refused):
    error = refused(*sweep("methods: [fedavg, {method: fedprox, tune: {lr: [5]}}]\ntune: {lr: [0.1]}\n"))
    assert "All its trials failed" in error and "1 of 2 runs failed: runs/s/fedprox/seed0" in error
    error = refused(*sweep("methods: [fedavg]\ntune: {lr: [0.1, 0.3]}\nbatch_size: 5\n"))
    assert "different settings" in error and choice()["chosen"] == {"lr": 0.1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tune: {lr: [0.1]}\nholdout: 0", "never uses the test set"),
        ("tune: {lr: [0.1]}\ncases: [{holdout: 0.1}, {holdout: 0.2}]", "share one holdout"),
        ("tune: {lr: [0.1, 1e-1]}", "lr=0.1 twice"),
        ("tune: {lr: [0.1, fast]}", "cannot be 'fast'"),
        ("tune: {lr: 0.1}", "needs a list"),
        ("tune: {lr: {values: [0.1]}}", "values as a list"),
        ("tune: {learning_rate: [0.1]}", "Did you mean 'lr'"),
        ("seeds: [0, 1, 1]", "listed twice"),
        ("tune: [lr]", "must hold settings"),
        ("tune: {lrr: [0.1]}", "Did you mean 'lr'"),
        ("tune: {seed: [0, 1]}", "cannot be tuned"),
        ("tune: {clients_per_round: [2, 4]}", "cannot be tuned"),
        ("tune: {model: [cnn]}", "a flag sets it too"),
        ("tune: {lr: [0.1]}\ncases: [{lr: 1}]", "`cases:` sets it too"),
        ("tune: {fedprox.mu: [0.1]}", "no effect"),
        ("tune: {lr: [0.1]}\nmetric: test/own", "--mode min"),
        ("metric: test/loss", "`tune:`"),
        (f"tune: {{lr: {list(range(101))}, momentum: {list(range(100))}}}", "10,101 runs"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_refused_before_any_run(text, message, sweep, refused):
    assert message in refused(*sweep(f"methods: [fedavg]\n{text}\n")) and not Path("runs").exists()


def test_the_cases_of_a_sweep_are_the_columns_even_for_a_method_that_they_do_not_touch(sweep):
    cli.main(sweep("lr: 0.1\nmethods: [fedavg, {method: fedprox, lr: 0.3}]\ncases: [{fedprox.mu: 1}, {fedprox.mu: 2}]"))
    compared("runs")
    latex = Path("comparison/paper.tex").read_text()
    assert "Method & fedprox.mu=1 & fedprox.mu=2" in latex and "warning" not in latex
    assert r"FedAvg & \textbf{90.00} & \textbf{90.00}" in latex and "FedProx lr=0.3 & 70.00 & 70.00" in latex


def test_a_key_reaches_its_run_and_no_name(sweep, capsys, refused, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("keyed.py").write_text(
        "from fl_lightning.methods import Method\n"
        "class Keyed(Method):\n    def __init__(self, key: int = 0):\n        self.key = key\n"
    )
    text = "methods: [{method: 'keyed.py:Keyed', keyed.key: 987654}]\ncases: [{keyed.key: 987655, lr: 0.1}]"
    cli.main(sweep(text))
    compared("runs")
    written = "".join(path.read_text() for path in (*Path().rglob("sweep.json"), Path("comparison/index.html")))
    assert "98765" not in f"{capsys.readouterr()}{list(Path().rglob('*'))}{written}"
    Path("secretive.py").write_text(Path("keyed.py").read_text() + "    secrets = ('key',)\n")
    text = text.replace("keyed.py", "secretive.py")
    assert "98765" not in refused(*sweep(text.replace("987654", "987654x")))

    (run,) = expand(yaml.safe_load(text), {}, Path("out"))
    monkeypatch.setattr(sweep_processes, "as_config", lambda _: {})
    monkeypatch.setattr(sweep_processes.subprocess, "Popen", lambda command, env, **_: (command, env))
    process = sweep_processes.Process(run, None, gpus="3")
    command, environment = process._child
    assert yaml.safe_load(Path(command[command.index("--config") + 1]).read_text()) == {
        "keyed.key": 987654,
        "asked_settings": ["lr"],
    }
    assert environment["CUDA_VISIBLE_DEVICES"] == "3"


def test_devices_are_shared_out(monkeypatch):
    def lanes(count, side_by_side=None, **settings):
        (run,) = expand({"methods": "fedavg", "preset": "laptop"}, {}, Path("out"))
        found = sweep_queue.lanes_for([replace(run, **settings)] * count, side_by_side)
        return [(lane.devices, lane.gpus) for lane in found]

    monkeypatch.setattr(sweep_queue, "num_cuda_devices", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1")
    assert lanes(9) == lanes(9, True, image_size=224) == [(1, "7"), (1, "5"), (1, "3"), (1, "1")]
    assert lanes(2) == [(2, "7,5"), (2, "3,1")]
    assert lanes(9, accelerator="cpu", devices=3) == [(1, None)] * 3
    assert lanes(1) == lanes(9, False) == lanes(9, image_size=224) == lanes(9, num_nodes=2) == [(None, None)]


def wait_for(*names):
    deadline = time.monotonic() + 30
    while not all(map(os.path.exists, names)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_runs_overlap_and_a_crash_costs_one_whose_output_is_shown(sweep, monkeypatch, capsys):
    def run(settings):
        os.write(1, f"first of {settings.name}\n".encode())
        Path(settings.name).touch()
        wait_for("a", "b")
        os.write(2, f"second of {settings.name}\n".encode())
        stand_in(settings)

    monkeypatch.setattr(sweep_queue, "run_experiment", run)
    with pytest.raises(SystemExit, match="2"):
        cli.main(sweep("method: fedavg\nmethods: [{name: a, lr: 5}, {name: b}, {name: c}]", "--devices", "2"))
    output = capsys.readouterr()
    assert "    first of a\n    second of a\n" in output.err and "first of b" not in output.out + output.err
    assert "1 of 3 runs failed: runs/s/a/seed0" in output.err and len(list(Path().rglob("summary.json"))) == 2


def test_ctrl_c_stops_every_run_and_starts_no_other(sweep, monkeypatch):
    def run(settings):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            Path(settings.name).touch()
            wait_for("a", "b")
            if settings.name == "a":
                os.kill(os.getppid(), signal.SIGINT)
            time.sleep(30)
        except KeyboardInterrupt:
            Path(f"saved-{settings.name}").touch()
            raise

    monkeypatch.setattr(sweep_queue, "run_experiment", run)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        with pytest.raises(SystemExit, match="130"):
            cli.main(sweep("method: fedavg\nmethods: [{name: a}, {name: b}, {name: c}]", "--devices", "2"))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert sorted(path.name for path in Path().glob("saved-*")) == ["saved-a", "saved-b"] and not Path("c").exists()


def test_tables_list_the_methods_as_the_sweep_does(sweep):
    cli.main(sweep("lr: 0.1\nmethods: [scaffold, moon, fedavg, fedprox]"))
    assert [row["method"] for row in compared("runs/s")] == ["fedavg", "scaffold", "moon", "fedprox"]


@pytest.mark.parametrize(
    "methods",
    [
        *(f"[{{name: {name}}}]" for name in ("FedProx", "FedProx (mu=1)", "Fed-Prox", "FedProx_0.01")),
        "[{fedprox: {mu: 1}}]",
        "{fedavg: {}, fedprox: {}}",
    ],
)
def test_an_entry_never_runs_one_method_in_the_guise_of_another(methods, sweep, refused):
    assert "names fedprox, but would run" in refused(*sweep(f"methods: {methods}"))


def test_an_entry_may_leave_the_method_to_the_file(caplog):
    entries = [{"name": "FedProx"}, {"fedprox.mu": 1}, {"name": "Ours"}]
    runs = expand({"method": "fedprox", "methods": entries}, {}, Path("out"))
    assert [run.method for run in runs] == ["fedprox"] * 3 and "no `method:`" not in caplog.text


@pytest.mark.parametrize("name", ["Ours", "without FedEGG"])
def test_a_name_without_any_method_is_refused(name, sweep, refused):
    assert f"{name!r} has no `method:`" in refused(*sweep(f"methods: [{{name: FedAvg (slow)}}, {{name: {name}}}]"))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ({"cases": [{"alpha": 5}]}, "both under `cases:` and by `alphas:`"),
        ({"methods": [{"method": "moon", "fedprox.mu": 1}]}, "arguments of fedprox"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(file, message):
    with pytest.raises(UserError, match=message):
        expand({"methods": ["fedavg"], "alphas": [0.1, 1]} | file, {}, Path("out"))


def test_alphas_that_repeat_a_run_are_pointed_out(caplog):
    expand({"methods": ["fedavg"], "alphas": [0.1, 1], "partition": "iid"}, {}, Path("out"))
    assert "alpha has no effect" in caplog.text


@pytest.mark.parametrize(
    ("scores", "at_the_edge"),
    [({1: 0.9, 2: 0.8, 3: 0.7}, True), ({1: 0.9, 2: 0.9, 3: 0.7}, False), ({0: 0.9, 2: 0.8, 3: 0.7}, False)],
)
def test_zero_and_a_tie_are_no_edge(scores, at_the_edge):
    trials = [Trial({"mu": value}, score) for value, score in scores.items()]
    assert bool(Choice(trials[0].values, "test/accuracy", "max", 0.1, 0, trials).at_the_edge) == at_the_edge
