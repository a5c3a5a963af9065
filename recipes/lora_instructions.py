"""Instruction-tune a small causal language model with LoRA, on GSM8K's word problems and their worked answers.

--data also takes any table of instructions and answers, and --model any causal language model. The other arguments of
InstructionTuner and of fl_lightning.data.Instructions are flags too, as --rank 4 and --client-column category. It needs
the extra [text].
"""

from typing import Any

import lightning as L
import torch

from fl_lightning import UserError, recipe

PRESET = {
    "model": {
        "class_path": f"{__file__}:InstructionTuner",
        "init_args": {"base": "HuggingFaceTB/SmolLM2-135M", "lr": 1e-3},
    },
    "data": {
        "class_path": "fl_lightning.data.Instructions",
        "init_args": {"download": "gsm8k", "tokenizer": "${model.init_args.base}", "batch_size": 2},
    },
    "trainer": {"callbacks": [{"class_path": f"{__file__}:ScoreFirst"}]},
    "partition": "iid",
    "clients": 8,
    "rounds": 4,
    "clients_per_round": 4,
    "local_steps": 4,
    "eval_every": 4,
    "test_samples": 48,
}


class InstructionTuner(L.LightningModule):
    """Loss and accuracy are means over the answers' tokens, since the prompts have no labels."""

    def __init__(self, base: str, lr: float, rank: int = 8) -> None:
        super().__init__()
        self.model, self.lr = with_adapters(base, rank), lr

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> Any:
        return self.model(**batch, use_cache=False).loss

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        output, next_tokens = self.model(**batch, use_cache=False), batch["labels"][:, 1:]
        is_right = (output.logits[:, :-1].argmax(-1) == next_tokens)[next_tokens >= 0]
        self.log_dict({"loss": output.loss, "accuracy": is_right.float().mean()}, batch_size=len(is_right))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr, weight_decay=0)


class ScoreFirst(L.Callback):
    """A value that is logged before round 1 gives the run a round 0, in which the untuned model is scored."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        pl_module.log("adapter_parameters", float(sum(p.numel() for p in pl_module.parameters() if p.requires_grad)))


def with_adapters(name: str, rank: int) -> Any:
    try:
        import peft
        import transformers
    except ModuleNotFoundError as error:
        raise UserError(f'This recipe needs {error.name}: pip install "fl-lightning[text]"') from error
    try:
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load --model {name}: {str(error).splitlines()[0]}") from error
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, target_modules="all-linear")
    return peft.get_peft_model(base, config).train()


if __name__ == "__main__":
    recipe.main(__doc__, paper=PRESET, laptop=PRESET, spellings={"--model": "--base"})
