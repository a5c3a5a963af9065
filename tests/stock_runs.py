"""Our callbacks under a stock Trainer."""

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from fl_callbacks import AnalyticHead, DifficultyMonitor, GuidingTask, LossLandscape, ProximalTerm
from support import Net, blobs


def trained(callbacks, module=None, data=None, epochs=3, batch_size=16, ckpt_path=None, **options):
    module = module or Net()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(max_epochs=epochs, callbacks=callbacks, **{"accelerator": "cpu"} | quiet | options)
    trainer.fit(module, DataLoader(data or blobs(64), batch_size), ckpt_path=ckpt_path)
    return trainer, module


def all_five():
    return [AnalyticHead(), ProximalTerm(0.5), GuidingTask(blobs(40, 3), tau=50), DifficultyMonitor(), LossLandscape(3)]
