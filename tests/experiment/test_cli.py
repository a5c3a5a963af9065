import runpy
import shutil
import sys
from pathlib import Path

import pytest
import timm
import torch
import yaml
from safetensors.torch import load_file, save_file

from fl_lightning import cli
from fl_lightning.commands.sweep import expand
from fl_lightning.experiment.resolve import as_config
from fl_lightning.experiment.yaml_files import read_yaml
from fl_lightning.methods import built_in
from support import DIGITS, IMAGE_RECIPES, QUIET, ROOT, python, rows, summary, train

PROMISED = """--devices --accelerator --num-nodes --precision --seed --preset --method --dataset --data --model
--image-size --partition --alpha --clients --clients-per-round --rounds --local-epochs --local-steps --batch-size --lr
--out --resume --wandb --config --print-config --guide-data --guide-level"""
RECIPES = [path.stem for path in IMAGE_RECIPES]


@pytest.fixture
def recipe(monkeypatch, capsys):
    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        runpy.run_path(str(ROOT / "recipes" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def resolved(capsys):
    def run(*flags):
        cli.main(["train", "--print-config", *map(str, flags)])
        return yaml.safe_load(capsys.readouterr().out)

    return run


def test_help_has_the_promised_flags_and_imports_nothing_heavy():
    result = python("-X", "importtime", ROOT / "recipes/fedegg_cifar100.py", "--help")
    assert set(PROMISED.split()) <= set(result.stdout.split())
    assert "torch" not in result.stderr + python("-X", "importtime", "-m", "fl_lightning", "--help").stderr


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_runs(name, recipe):
    output = recipe(name, *f"{DIGITS} {QUIET} --devices 2 --guide-data fonts --out run".split())
    assert output.startswith("Preset: laptop") and summary("run")["test_accuracy"] > 0.15
    assert any(column.startswith(name.split("_")[0] + "/") for column in rows("run")[-1])


def test_train_has_the_flagships_paper_preset_and_keeps_its_own_laptop_one(recipe, resolved):
    flags = "--method", "fedegg", "--preset", "paper"
    assert yaml.safe_load(recipe("fedegg_cifar100", "--print-config", *flags)) == resolved(*flags)
    kept = {"rounds": 40, "clients_per_round": 10, "local_epochs": 1, "lr": 0.02, "image_size": 32, "eval_every": 1}
    assert resolved("--preset", "laptop").items() >= (kept | {"extra_methods": None}).items()


@pytest.mark.parametrize("name", ["fedegg_cifar10", "fedegg_cifar100"])
def test_the_baseline_gets_all_that_fedegg_gets(name, recipe):
    def config(*flags):
        return yaml.safe_load(recipe(name, "--print-config", "--preset", "laptop", *flags))

    guided, baseline = config(), config("--method", "fedavg")
    assert {key for key in guided if guided[key] != baseline.get(key)} == {"method", "fedegg"}
    assert baseline["extra_methods"] == "afl+refit" and config("--model", "cnn")["extra_methods"] == "refit"
    assert "refit" not in config("--method", "afl")


@pytest.mark.parametrize(("dataset", "file"), [("cifar10", "fedegg_laptop_cifar10"), ("cifar100", "fedegg_laptop")])
def test_the_sweep_behind_fedeggs_results_is_the_laptop_preset(dataset, file, recipe):
    preset = yaml.safe_load(recipe(f"fedegg_{dataset}", "--print-config", "--preset", "laptop"))
    runs = map(as_config, expand(read_yaml(ROOT / f"sweeps/{file}.yaml"), {}, Path("runs")))
    (run,) = (run for run in runs if (run["dataset"], run["method"], run["seed"]) == (dataset, "fedegg", 0))
    assert {key for key in preset if preset[key] != run[key]} == {"name", "out"}


def test_the_default_preset_and_the_share_of_emnist(recipe):
    config = yaml.safe_load(recipe("fedcl_mnist", "--print-config", "--dataset", "emnist", "--accelerator", "cpu"))
    assert (config["preset"], config["train_fraction"]) == ("laptop", 0.1)


def test_a_flag_beats_the_config_which_beats_the_preset(resolved):
    Path("c.yaml").write_text("preset: paper\nrounds: 7\nlr: 0.5\nlocal_steps: 3\nmethod: fedprox\nfedprox:\n  mu: 2\n")
    config = resolved("--lr", 0.25, "--config", "c.yaml", "--fedprox.mu=3")
    assert [config[name] for name in ("lr", "rounds", "image_size", "local_steps", "local_epochs")] == [
        0.25,
        7,
        224,
        3,
        None,
    ]
    assert config["fedprox"] == {"mu": 3}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_as_people_write_it(encoding, resolved):
    text = "lr: 1e-3\r\nClients-Per-Round: 010\r\nwandb: disabled\r\naugment: yes\r\n"
    text += "method: FedCL\r\nfedcl:\r\n\tthresholds: [0.8, .4]\r\n"
    Path("c.yaml").write_bytes(text.encode(encoding))
    config = resolved("--config", "c.yaml")
    assert [config[name] for name in ("lr", "clients_per_round", "wandb", "augment")] == [0.001, 10, "disabled", True]
    assert config["fedcl"]["thresholds"] == [0.8, 0.4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ronds: 3", "Did you mean 'rounds'"),
        ("lr: 0,1", "lr cannot be '0,1'"),
        ("lr: 1\nLR: 2", "twice"),
        ("- 1", "name: value"),
        ("", "name: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_a_doubtful_config_is_refused(text, message, refused):
    Path("c.yaml").write_text(text)
    assert message in refused("train", "--config", "c.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method scafold", "Did you mean 'scaffold'"),
        ("--method scaffold+feddyn", "cannot be stacked"),
        ("--method fedprox --fedprox.nu 1", "Did you mean 'fedprox.mu'"),
        ("--method fedprox --fedprox.mu -1", "fedprox.mu must be"),
        ("--fedprox.mu 1", "no effect"),
        ("--alpha nan", "alpha"),
        ("--image-size 100000", "limit of 4,096"),
        ("--model os:system", "is refused"),
        ("--label-column y", "no effect"),
        ("--lr -1", "lr must be"),
        ("--model resnet17", "Unknown model"),
        ("--model lenet5", "too small"),
        ("--model nowhere:Net", "Cannot import"),
        ("--dataset cifar1000", "Did you mean"),
        ("--weights missing.pt", "Cannot read weights"),
        ("--local-epochs 2 --local-steps 3", "not both"),
        ("--preset desktop", "Unknown preset"),
    ],
)
def test_mistakes_end_in_one_message_before_anything_is_written(flags, message, refused):
    assert message in refused("train", *f"{DIGITS} {QUIET} --out run {flags}".split())
    assert not Path("run").exists()


def test_a_runs_config_repeats_it_in_a_new_folder():
    train(
        "--method",
        "fedprox+fedegg",
        "--guide-data",
        "fonts",
        "--fedprox.mu",
        0.3,
        "--augment",
        "--lr-milestones",
        "1,2",
        "--out",
        "first",
    )
    cli.main(["train", "--config", "first/config.yaml", "--devices", "2"])
    (second,) = Path("runs").iterdir()
    assert summary(second)["weights_sha256"] == summary("first")["weights_sha256"]
    assert [float(row["train/lr"]) for row in rows(second)] == pytest.approx([0.1, 0.01, 0.001])


def test_the_users_own_module_and_method(refused, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_project.py").write_text(
        "import torch, support\n"
        "from fl_lightning.methods import Method\n"
        "class Mine(support.Net):\n"
        "    def __init__(self, num_classes, lr, width=8):\n"
        "        super().__init__(lr)\n"
        "        self.body = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, width))\n"
        "        self.head = torch.nn.Linear(width, num_classes)\n"
        "class Halved(Method):\n"
        "    def __init__(self, factor: float = 0.5):\n"
        "        self.factor = factor\n"
        "    def aggregate(self, server):\n"
        "        server.log('factor', self.factor)\n"
    )
    train(
        "--model",
        "my_project:Mine",
        "--model-args.width",
        "5",
        "--method",
        "my_project:Halved",
        "--halved.factor",
        "1e-1",
        "--out",
        "run",
    )
    assert (
        load_file("run/model.safetensors")["head.weight"].shape == (10, 5) and rows("run")[0]["halved/factor"] == "0.1"
    )
    assert "no effect" in refused("train", *DIGITS.split(), "--model", "my_project:Mine", "--momentum", 0.9)


def test_a_trimmed_timm_model_from_a_local_file_is_saved_whole():
    start = timm.create_model("resnet10t")
    save_file(start.state_dict(), "start.safetensors")
    train(
        "--model",
        "resnet10t",
        "--weights",
        "start.safetensors",
        "--image-size",
        "32",
        "--rounds",
        "1",
        "--local-steps",
        "1",
        "--test-samples",
        "8",
        "--out",
        "run",
    )
    plain = timm.create_model("resnet10t", num_classes=10)
    plain.load_state_dict(load_file("run/model.safetensors"))
    assert torch.equal(plain.layer4[0].conv2.weight[..., 0, :], start.layer4[0].conv2.weight[..., 0, :])


def test_a_pretrained_resnet_from_the_hub_with_moons_projection():
    flags = "--model resnet18.a1_in1k --image-size 32 --method afl+moon --projection 64 --train-fraction 0.3 --lr 0.001"
    train(*flags.split(), "--rounds", 1, "--local-steps", 1, "--out", "run")
    assert float(rows("run")[0]["test/accuracy"]) > 0.5


def test_methods_are_listed_with_their_papers(capsys):
    cli.main(["methods"])
    output = capsys.readouterr().out
    assert all(f"{name:<12} {kind.paper}" in output for name, kind in built_in().items()) and "mu=0.01" in output


@pytest.mark.renders
def test_the_demo_ends_in_a_table_and_a_plot(capsys):
    cli.main(["demo"])
    assert "Final (%)" in capsys.readouterr().out and Path("runs/demo/curves.png").exists()
    assert all(summary(f"runs/demo/{method}")["test_accuracy"] > 0.7 for method in ("fedavg", "fedegg", "fedcl", "afl"))


def test_a_run_killed_before_its_first_checkpoint_starts_again_with_its_own_settings():
    train("--method", "scaffold", "--out", "whole")
    Path("run").mkdir()
    shutil.copy("whole/config.yaml", "run")
    cli.main(["train", "--out", "run", "--resume", "--devices", "1"])
    assert summary("run")["weights_sha256"] == summary("whole")["weights_sha256"]


def test_the_order_of_the_methods_is_no_part_of_a_run():
    train("--method", "fedprox+fedavgm", "--out", "whole")
    train("--method", "fedprox+fedavgm", "--rounds", 1, "--out", "parts")
    train("--method", "FedAvgM+fedprox", "--out", "parts", "--resume")
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"]


ALIASES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{level}: &a{level} {{{', '.join(f'k{key}: *a{level - 1}' for key in range(9))}}}\n" for level in range(1, 10)
)
BEYOND_LIMITS = {
    "aliases": ALIASES,
    "aliases in a value": yaml.safe_dump({"model_args": {"x": ALIASES}}),
    "a cycle": "a: &a {b: *a}",
    "depth": "a: " + "[" * 5000 + "]" * 5000,
    "size": "name: " + "x" * 3_000_000,
}


@pytest.mark.parametrize("kind", BEYOND_LIMITS)
def test_yaml_beyond_a_limit_is_refused_wherever_it_is_read(kind, refused):
    Path("run").mkdir()
    Path("run/config.yaml").write_text(BEYOND_LIMITS[kind])
    Path("run/metrics.csv").touch()
    assert "limit of" in refused("train", "--config", "run/config.yaml", "--print-config")
    assert "limit of" in refused("sweep", "run/config.yaml", "--methods", "fedavg")
    assert kind == "aliases in a value" or "limit of" in refused("compare", "run")


@pytest.mark.parametrize(
    "flags", ["--devices 5000", "--image-size 100000", "--config deep.yaml", "--partition deep.json", "--dataset loop"]
)
def test_a_limit_is_refused_before_torch_is_imported(flags):
    Path("deep.yaml").write_text("a: " + "[" * 5000 + "]" * 5000)
    Path("deep.json").write_text("[" * 5000 + "]" * 5000)
    Path("loop/cat").mkdir(parents=True)
    Path("loop/cat/again").symlink_to("..")
    result = python("-X", "importtime", "-m", "fl_lightning", "train", *flags.split(), check=False)
    assert result.returncode == 2 and "limit of" in result.stderr and " torch\n" not in result.stderr


def test_hardware_is_refused_before_any_data_is_looked_for(refused):
    assert "no CUDA GPU" in refused("train", "--accelerator", "gpu", "--dataset", "nowhere")


def test_a_dict_among_the_models_arguments_stays_a_dict():
    Path("nested_model.py").write_text(
        "import torch\n"
        "class Own(torch.nn.Sequential):\n"
        "    def __init__(self, options=None, **others):\n"
        "        assert (options, others) == ({'name': 'adam', 'betas': {'first': 0.9}}, {})\n"
        "        super().__init__(torch.nn.Flatten(), torch.nn.Linear(64, 10))\n"
    )
    Path("own.yaml").write_text("model_args: {options: {name: adam, betas: {first: 0.9}}}")
    train("--config", "own.yaml", "--model", "nested_model:Own", "--rounds", 1, "--out", "run")
    assert summary("run")["rounds"] == 1


def test_under_masks_a_run_ends_with_the_clients_mean_alone(caplog):
    train("--method", "secureaggregation", "--client-holdout", 0.2, "--rounds", 1, "--out", "run")
    assert "on average." in caplog.text and not Path("run/clients.csv").exists()
