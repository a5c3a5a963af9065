"""The test set is never validation data."""

import pytest
import wandb
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger

from fl_lightning import ClientData, UserError
from support import Net, blobs, federation, fit, wandb_history, wandb_records


class Scored(Net):
    def __init__(self, name="dice"):
        super().__init__()
        self.logged_as = name

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log_dict({"train_loss": loss, "both": -1.0})
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_dict({self.logged_as: self(batch[0]).softmax(1).gather(1, batch[1][:, None]).mean(), "both": 1.0})


@pytest.mark.parametrize(
    ("logged", "monitor", "column"),
    [
        ("dice", "dice", "val/dice"),
        ("val_dice", "val_dice", "val/val_dice"),
        ("valid/dice", "valid/dice", "val/dice"),
        ("metrics/dice", "metrics/dice_epoch", "val/metrics/dice"),
        ("dice", "accuracy", "val/accuracy"),
        ("dice", "both", "val/both"),
        ("dice", "test/dice", "test/dice"),
        ("dice", "train_loss", "train/train_loss"),
    ],
)
def test_a_name_means_the_validation_data_unless_it_is_a_column(logged, monitor, column):
    best = ModelCheckpoint("best", monitor=monitor, mode="max")
    trainer = fit(Scored(logged), None, blobs(30, 8), blobs(30, 9), callbacks=[best], rounds=2)
    assert float(best.best_model_score) == max(row[column] for row in trainer.history)


def test_without_the_servers_it_means_the_clients_validation_data():
    best = ModelCheckpoint("best", monitor="dice", mode="max")
    clients = [ClientData(own, val=blobs(len(own), 7)) for own in federation()]
    trainer = fit(Scored(), clients, blobs(30, 8), callbacks=[best], rounds=2)
    assert float(best.best_model_score) == max(row["clients/val/dice_weighted"] for row in trainer.history)


@pytest.mark.parametrize("name", ["val_loss", "val/dice", "dice", "accuracy", "test_dice"])
@pytest.mark.parametrize("own_test_data", [False, True])
def test_without_validation_data_a_monitor_is_refused(name, own_test_data):
    clients = [ClientData(own, test=own if own_test_data else None) for own in federation()]
    with pytest.raises(UserError, match=f"EarlyStopping monitors '{name}', but no validation gives"):
        fit(Scored(name), clients, None if own_test_data else blobs(30), callbacks=[EarlyStopping(name, strict=False)])


def test_no_test_score_stands_under_a_name_of_validation():
    class Reads(Callback):
        def on_validation_end(self, trainer, module):
            self.names = set(trainer.callback_metrics)

    trainer = fit(Scored("val/dice"), None, blobs(30), callbacks=[reads := Reads()], rounds=1)
    assert "test/dice" in trainer.history[0] and "held_out" not in trainer.summary
    assert not [name for name in {*trainer.history[0], *reads.names} if name.startswith(("val", "dice", "accuracy"))]


def test_what_a_module_gives_straight_to_a_logger_is_named_after_the_test_set_too():
    class Direct(Net):
        def validation_step(self, batch, batch_idx):
            self.logger.log_metrics({"val/acc": 0.5, "epoch": 1})
            wandb.log(data={"Loss/valid": 2.0})

    fit(Direct(), None, blobs(30), logger=WandbLogger(save_dir=".", offline=True), rounds=1)
    names = {name for row in wandb_history(wandb_records("wandb")) for name in row}
    assert {"test/acc", "test/Loss/valid", "epoch"} <= names and not {"val/acc", "Loss/valid"} & names


@pytest.mark.parametrize("hook", ["on_train_end", "on_fit_end"])
def test_the_summary_describes_the_model_that_a_callback_puts_back(hook):
    callback = LambdaCallback(**{hook: lambda _, module: module.load_state_dict(Net().state_dict())})
    trainer = fit(Net(), None, test := blobs(30), callbacks=[callback], devices=2)
    assert trainer.summary["test_loss"] == pytest.approx(Net().training_step(test.tensors, 0).item())
    assert trainer.history[-1]["test/loss"] == trainer.summary["test_loss"] > trainer.history[-2]["test/loss"]


@pytest.mark.parametrize(("name", "monitor"), [("val/map", None), ("map", "map"), ("test/map", "test/map")])
def test_a_callback_cannot_pass_a_test_score_off_as_validation(name, monitor):
    class Counts(Net):
        def validation_step(self, batch, batch_idx):
            self.seen = len(batch[1])

    def run(val):
        logs = LambdaCallback(on_validation_epoch_end=lambda _, module: module.log(name, module.seen))
        callbacks = [logs, ModelCheckpoint("best", monitor=monitor)]
        return fit(Counts(), None, blobs(30), val, callbacks=callbacks, rounds=1).history[0][name]

    if name == "test/map":
        assert run(None) == 30
    else:
        assert run(blobs(9)) == 9
        with pytest.raises(UserError, match="runs on the test set"):
            run(None)
