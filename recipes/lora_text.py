"""LoRA on a Hugging Face encoder over Banking77, split by Dirichlet, from AFL's one-round head on the same encoder.

--data also takes any table of texts and labels, and --model any encoder. The other arguments of TextClassifier and of
fl_lightning.data.Texts are flags too, as --rank 4 and --text-column question. It needs the extra [text].
"""

from typing import Any

import lightning as L
import torch
import torch.nn.functional as F

from fl_lightning import UserError, recipe

PRESET = {
    "model": {
        "class_path": f"{__file__}:TextClassifier",
        "init_args": {"encoder": "sentence-transformers/all-MiniLM-L6-v2", "lr": 1e-3},
    },
    "data": {
        "class_path": "fl_lightning.data.Texts",
        "init_args": {"download": "banking77", "tokenizer": "${model.init_args.encoder}"},
    },
    "method": "afl+fedavg",
    "clients": 20,
    "alpha": 0.3,
    "rounds": 12,
    "clients_per_round": 4,
    "local_steps": 16,
    "lr_decay": 0.9,
    "eval_every": 4,
}


class TextClassifier(L.LightningModule):
    """A Linear head on the mean of an adapted encoder's outputs. With `frozen_a` only B trains, as in FFA-LoRA."""

    def __init__(self, encoder: str, num_classes: int, lr: float, rank: int = 8, frozen_a: bool = False) -> None:
        super().__init__()
        self.encoder, self.lr = with_adapters(encoder, rank), lr
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, num_classes)
        for name, parameter in self.encoder.named_parameters():
            if frozen_a and "lora_A" in name:
                parameter.requires_grad_(False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None].float()
        return self.head((tokens * mask).sum(1) / mask.sum(1))

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return F.cross_entropy(self(batch["input_ids"], batch["attention_mask"]), batch["labels"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr, weight_decay=0)


def with_adapters(name: str, rank: int) -> Any:
    try:
        import peft
        import transformers
    except ModuleNotFoundError as error:
        raise UserError(f'This recipe needs {error.name}: pip install "fl-lightning[text]"') from error
    try:
        base = transformers.AutoModel.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load --model {name}: {str(error).splitlines()[0]}") from error
    is_known = base.config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=None if is_known else "all-linear")
    return peft.get_peft_model(base, config).train()


if __name__ == "__main__":
    spellings = {"--model": "--encoder", "--no-warm-start": "--method=fedavg"}
    recipe.main(__doc__, paper=PRESET, laptop=PRESET, spellings=spellings)
