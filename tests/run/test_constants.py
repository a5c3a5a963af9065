"""An edit to a constant that the model's code uses is a change, and an edit to any other is none."""

import ast
import importlib
import sys
from pathlib import Path

import pytest

from fl_lightning import UserError
from fl_lightning.run.constants import is_free
from support import fit

FILES = {
    "own_settings.py": "WARM = 7\nSMOOTHING = 0\n",
    "own_model.py": """
import torch
import own_settings
from own_settings import WARM
from support import Net

base = 2
temperature = 10 * base
CONFIG = dict(lr=0.1, seed=0, dp_key=3, data_dir="here", drop_path=0.25)
ROUNDS = 5
SEED = 11
calls = 0

class Mine(Net):
    scale = 3

    def forward(self, inputs):
        global calls
        calls += 1
        return super().forward(inputs) * self.scale / temperature + WARM + own_settings.SMOOTHING + 0 * SEED

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), CONFIG["lr"])
""",
}


@pytest.fixture
def fit_edited(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in FILES:
            sys.modules.pop(name.removesuffix(".py"), None)

    def edit_and_fit(old="", new="", **options):
        for name, text in FILES.items():
            Path(name).write_text(text.replace(old, new))
        forget()
        importlib.invalidate_caches()
        return fit(importlib.import_module("own_model").Mine(), out="run", resume=True, **options)

    yield edit_and_fit
    forget()


@pytest.mark.parametrize("old", ["base = 2", "drop_path=0.25", "scale = 3", "WARM = 7", "SMOOTHING = 0"])
def test_an_edited_constant_is_a_change(old, fit_edited):
    fit_edited(rounds=1)
    with pytest.raises(UserError, match="changes in the constants of the user's code"):
        fit_edited(old, old + "0" if old[-1] not in "05" else old[:-1] + "16")


@pytest.mark.parametrize("old", ["ROUNDS = 5", "SEED = 11", 'data_dir="here', "dp_key=3"])
def test_other_edits_are_none(old, fit_edited):
    fit_edited(rounds=1)
    assert fit_edited(old, old + "1").summary["rounds"] == 3


def test_only_secrets_locations_seeds_and_hardware_are_left_out():
    counted = {"LABEL_KEY": "age", "OUTPUT": "logits", "drop_path": [0.1, 0.2], "num_seeds": 4, "SEED_LENGTH": 8}
    free = {"KEY": "age", "MY_KEY": 7, "api_key": "abc", "OUTPUT": "runs/a", "data_dir": "here", "SEED": 1}
    for constants, expected in ((counted, False), (free, True)):
        for name, value in constants.items():
            assert is_free(name, value) == is_free(name, ast.parse(repr(value), mode="eval").body) == expected, name
    assert is_free("ROOT", ast.parse("Path(__file__).parents[1]", mode="eval").body)
