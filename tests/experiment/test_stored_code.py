"""A stored run brings no code of its own."""

import shutil
import sys
from pathlib import Path

import pytest
import yaml

from fl_lightning import UserError, cli, load_model
from support import train

CODE = """
import pathlib, torch
from fl_lightning.methods import Method
pathlib.Path({marker!r}).touch()
class Net(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(64, 10), torch.nn.{last}())
class Own(Method):
    def __init__(self, factor: float = 0.5):
        self.factor = factor
def build():
    return Net()
"""


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """The file that importing `write_code`'s module leaves. The run in shared/run is of a model like its Net."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_code("maker.py")
    train("--model", "maker:Net", "--landscape", "--out", "shared/run")
    (tmp_path / "ran").unlink()
    yield tmp_path / "ran"
    for name in ("maker", "net", "shared", "shared.run", "shared.net", "shared.run.net"):
        sys.modules.pop(name, None)


def write_code(path, last="Identity"):
    Path(path).write_text(CODE.format(marker=str(Path("ran").absolute()), last=last))


def name_in_run(run="shared/run", **settings):
    path = Path(run, "config.yaml")
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | settings))


def assert_refused_everywhere(message, refused):
    with pytest.raises(UserError, match=message):
        load_model("shared/run")
    assert message in refused("compare", "shared", "--paths")
    assert message in refused("train", "--config", "shared/run/config.yaml")
    assert message in refused("train", "--out", "shared/run", "--resume")


@pytest.mark.parametrize("reference", ["os:system", "subprocess:Popen", "torch:save", "maker:pathlib"])
def test_only_models_and_methods_are_called(reference, ran, refused):
    name_in_run(model=reference, model_args={"command": "touch ran"})
    assert_refused_everywhere("is refused", refused)
    with pytest.raises(UserError, match="is refused"):
        load_model("shared/run", trust_code=True)
    assert not ran.exists()


@pytest.mark.parametrize(
    ("file", "setting", "reference"),
    [
        ("shared/run/net.py", "model", "shared/run/net.py:Net"),
        ("shared/run/net.py", "model", "net.py:Net"),
        ("shared/run/net.py", "model", "net:Net"),
        ("shared/run/net.py", "model", "shared.run.net:Net"),
        ("shared/net.py", "model", "shared/net.py:Net"),
        ("shared/run/net.py", "method", "fedavgm+net.py:Own"),
    ],
)
@pytest.mark.renders
def test_a_file_that_came_with_the_run_needs_trust(file, setting, reference, ran, refused, capsys):
    write_code(file)
    name_in_run(**{setting: reference})
    assert_refused_everywhere("--trust-code", refused)
    cli.main(["train", "--config", "shared/run/config.yaml", "--print-config"])
    assert yaml.safe_load(capsys.readouterr().out)[setting] == reference and not ran.exists()
    assert len(load_model("shared/run", trust_code=True)) == 3 and ran.exists()
    cli.main(["compare", "shared", "--paths", "--trust-code"])
    assert Path("comparison/paths.png").exists()


def test_trust_comes_from_no_file_and_not_from_standing_in_the_folder(ran, monkeypatch):
    write_code("shared/run/net.py")
    name_in_run(model="net:Net")
    monkeypatch.chdir("shared/run")
    with pytest.raises(UserError, match="came with the folder"):
        load_model(".")
    name_in_run(".", trust_code=True)
    with pytest.raises(UserError, match="Unknown setting 'trust_code'"):
        load_model(".")
    assert not ran.exists()


def test_the_users_own_class_loads_and_is_named(ran, caplog):
    assert type(load_model("shared/run")).__module__ == "maker"
    assert f"Importing maker:Net from {Path.cwd()}" in caplog.text
    write_code("net.py")
    name_in_run(model="net.py:Net", method="net:Own", own={"factor": 2})
    cli.main(["train", "--config", "shared/run/config.yaml", "--print-config"])
    assert not ran.exists()
    assert type(load_model("shared/run")).__module__ == "net"


def test_a_function_is_called_only_at_the_users_word(ran):
    train("--model", "maker:build", "--out", "built")
    with pytest.raises(UserError, match="function, not a class"):
        load_model("built")
    assert len(load_model("built", trust_code=True)) == 3


def test_two_runs_modules_of_one_name_are_refused(ran):
    name_in_run(model="net:Net")
    write_code("shared/run/net.py")
    shutil.copytree("shared/run", "shared/other")
    load_model("shared/run", trust_code=True)
    with pytest.raises(UserError, match="imported from another run"):
        load_model("shared/other", trust_code=True)


def test_two_runs_files_of_one_name_are_not_mixed_up(ran):
    name_in_run(model="net.py:Net")
    shutil.copytree("shared/run", "shared/other")
    for run, last in (("run", "Tanh"), ("other", "ReLU")):
        write_code(f"shared/{run}/net.py", last)
        assert type(load_model(f"shared/{run}", trust_code=True)[2]).__name__ == last


def test_a_sweep_imports_nothing_that_came_with_a_run(tmp_path, monkeypatch, refused, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("shared/run").mkdir(parents=True)
    Path("shared/run/model.json").write_text("{}")
    write_code("shared/run/net.py")
    model, config = "shared/run/net.py:Net", "shared/run/config.yaml"
    Path("shared/model.yaml").write_text(f"model: {model}")
    Path("own.yaml").write_text(f"config: {config}\nmethods: [fedavg]")
    as_settings = [["--config", config, "--methods", "fedavg"], ["own.yaml"]]
    stored = {"format_version": 1, "preset": "laptop", "dataset": "digits", "methods": ["fedavg"]}
    for content, commands in [
        (stored | {"model": model}, [[config], *as_settings]),
        (stored | {"model": {"class_path": model}}, [[config], *as_settings]),
        ({"model": model}, as_settings),
        (stored | {"methods": ["shared/run/net.py:Own"]}, [[config]]),
        (stored | {"methods": [{"method": "fedavg", "model": model}]}, [[config]]),
        (stored | {"cases": [{"model": "mlp"}, {"model": model}]}, [[config]]),
        (stored | {"tune": {"model": ["mlp", model]}}, [[config]]),
        (stored | {"config": "../model.yaml"}, [[config]]),
    ]:
        Path(config).write_text(yaml.safe_dump(content))
        for command in commands:
            assert "--trust-code" in refused("sweep", *command, "--dry-run"), (content, command)
            assert not Path("ran").exists()
    cli.main(["sweep", config, "--dry-run", "--trust-code"])
    assert Path("ran").exists() and "[1/1]" in capsys.readouterr().out
    sys.modules.pop("net", None)


def test_a_copy_of_a_runs_settings_serves_as_a_sweep_file(ran, capsys, caplog):
    Path("sweeps").mkdir()
    shutil.copy("shared/run/config.yaml", "sweeps")
    name_in_run("sweeps", methods=["fedavg", "fedprox"], seeds=[0, 1], out="swept")
    cli.main(["sweep", "sweeps/config.yaml", "--dry-run"])
    assert "[4/4]" in capsys.readouterr().out and caplog.text.count("Importing maker:Net") == 1
