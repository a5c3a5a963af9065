"""The recipes that bring their own module, run on small files of the real formats."""

import csv
import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

from fl_lightning.data.heart import HOSPITALS, read_heart
from fl_lightning.server.current_round import CurrentRound
from support import ROOT, rows, run_notebook

USUAL = "--wandb disabled --accelerator cpu --devices 1"


def test_a_hospital_alone_reads_the_samples_that_it_has_among_all_four():
    rng, hospital = np.random.default_rng(0), runpy.run_path(str(ROOT / "recipes/hospitals_heart.py"))["Hospital"]
    Path("data/heart").mkdir(parents=True)
    for position, (file, _) in enumerate(HOSPITALS.values()):
        table = rng.integers(0, 3, (40, 14)).astype(object)
        table[:, 2], table[:, 11], table[0, 3] = rng.integers(1 + position % 3, 5, 40), "?", "?"
        np.savetxt(f"data/heart/{file}", table, "%s", ",")
    together = read_heart(Path("data")).by_client()
    for name, (file, _) in HOSPITALS.items():
        (alone := hospital(f"data/heart/{file}")).setup("fit")
        for split in ("train", "test"):
            own, expected = getattr(alone, f"{split}_dataloader")().dataset, getattr(together[name], split)
            torch.testing.assert_close(own.tensors, expected.tensors, rtol=0, atol=0)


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


def test_the_instruction_recipe_learns_from_answers_alone_and_weighs_clients_by_their_tokens(monkeypatch):
    words = ["<end>", "<unknown>", "Instruction:", "Context:", "Answer:", "say", "yes", "no"]
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel({own: i for i, own in enumerate(words)}, "<unknown>"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=by_word, eos_token="<end>").save_pretrained("base")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **sizes)).eval()
    base.save_pretrained("base")
    table = ["instruction,context,response,category,split"]
    table += [f"say,,yes,short,{split}" for split in ("train", "train", "test")]
    table += [f"say,no,no no no no no,long,{split}" for split in ("train", "train", "test")]
    Path("rows.csv").write_text("\n".join([*table, f"{'say ' * 600},,yes,short,train"]))
    weights, jobs = [], CurrentRound.jobs

    def noting_weights(self, kind, details):
        weights.append([own.get("aggregation_weight") for own in details.values()])
        return jobs(self, kind, details)

    monkeypatch.setattr(CurrentRound, "jobs", noting_weights)
    flags = f"{USUAL} --model base --data rows.csv --client-column category --rounds 1 --lr 0.03 --out run"
    monkeypatch.setattr(sys, "argv", ["lora_instructions.py", *flags.split()])
    runpy.run_path(str(ROOT / "recipes/lora_instructions.py"), run_name="__main__")
    assert weights == [[12 / 16, 4 / 16]]  # of "long" and "short"; an answer's end is a token too

    def loss_of(model):
        losses = []
        for prompt, answer in (([2, 5, 4], [6, 0]), ([2, 5, 3, 7, 4], [7, 7, 7, 7, 7, 0])):
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            losses += F.cross_entropy(logits, torch.tensor(answer), reduction="none").tolist()
        return np.mean(losses)

    before, after = (float(row["test/loss"]) for row in rows("run"))
    assert before == pytest.approx(loss_of(base)) and after < before
    assert after == pytest.approx(loss_of(peft.PeftModel.from_pretrained(base, "run/adapter")))
