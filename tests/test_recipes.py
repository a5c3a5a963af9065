"""The two recipes that bring their own module, run by their notebooks on small files of the real formats."""

import csv
import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import transformers

from fl_lightning.data.heart import HOSPITALS
from support import ROOT, rows, run_notebook

USUAL = "--wandb disabled --accelerator cpu --devices 1"


def test_the_hospitals_recipe_and_its_notebook():
    rng = np.random.default_rng(0)
    Path("data/heart").mkdir(parents=True)
    for file, _ in HOSPITALS.values():
        table = rng.integers(1, 4, (40, 14)).astype(object)
        table[:, 13], table[:, 11], table[0, 3] = (table[:, 0] > 1) * 2, "?", "?"
        np.savetxt(f"data/heart/{file}", table, "%s", ",")
    flags = f"{USUAL} --data data --rounds 1 --local-steps 100 --repeats 1 --lr 0 0.1"
    printed = run_notebook("hospitals_heart", recipe=ROOT / "recipes/hospitals_heart.py", flags=flags)
    with Path("runs/hospitals/results.csv").open() as file:
        results = list(csv.DictReader(file))
    assert len(results) == 16 and all(float(row["test/auc"]) > 0.75 for row in results)
    assert "Long Beach" in printed and "Pooled" in printed and "lr=0.1 (edge)" in printed


@pytest.mark.parametrize("flags", ["", "--frozen-a --no-warm-start"])
def test_the_lora_recipe_and_its_notebook(flags):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "card", "cash", "my", "please"]
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    transformers.BertModel(config).save_pretrained("encoder")
    Path("encoder/vocab.txt").write_text("\n".join(words))
    for split in ("train", "test"):
        lines = [f"{'my ' * (index % 3)}{word} please,{word}" for index in range(20) for word in ("card", "cash")]
        Path(f"{split}.csv").write_text("\n".join(["text,category", *lines]))
    all_flags = f"{USUAL} --data . --clients 2 --rounds 1 --local-steps 2 {flags}"
    printed = run_notebook("lora_text", recipe=ROOT / "recipes/lora_text.py", model="encoder", flags=all_flags)
    assert printed and (flags or float(rows("runs/lora")[0]["test/accuracy"]) == 1)  # AFL's head
    adapted = peft.PeftModel.from_pretrained(transformers.BertModel.from_pretrained("encoder"), "runs/lora/adapter")
    assert all(own.any() for name, own in adapted.named_parameters() if "lora_" in name)
    values = 2 * 17 + (1 if flags else 2) * 2 * 8 * 16  # the head, and B or A and B of the query and the value
    assert float(rows("runs/lora")[-1]["comm/bytes_up"]) == 2 * 4 * values


def test_the_lora_recipe_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(sys, "argv", ["lora_text.py"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "recipes/lora_text.py"), run_name="__main__")
    assert 'pip install "fl-lightning[text]"' in capsys.readouterr().err
