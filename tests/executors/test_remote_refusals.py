"""What a site and the coordinator refuse of each other, and what may leave a site."""

import hashlib
import json
import pickle
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from fl_lightning import ClientData, UserError
from fl_lightning.core.logged import Logged
from fl_lightning.core.messages import Gram, Upload
from fl_lightning.executors.remote import remote_sites, wire
from fl_lightning.executors.remote.requests import Answer, Description, Prepare, Request, Work
from fl_lightning.methods import AFL, DP, FedPer, FedProx, Refit, Scaffold
from remote_sites import SIZES, Federation, data_of, outcome, simulated
from support import Net

TWO = ("north", "west")


class OtherNet(Net):
    def forward(self, x):
        return self.head(self.body(2 * x))


@pytest.mark.parametrize(
    ("own", "named", "said"),
    [
        ({"methods": [FedProx(0.5)]}, "fedprox.mu", "fedprox.mu is 0.5 here and 0.1 at the coordinator"),
        ({"methods": [FedProx(0.1), DP(epsilon=1)]}, "method, dp.clip", "dp.epsilon is 1 here and not given at the"),
        ({"rounds": 2, "local_epochs": 2}, "rounds, local_epochs", "rounds is 2 here and 3 at the coordinator"),
        ({"make_module": OtherNet}, "the model's code", "the model's code is"),
    ],
)
def test_a_site_takes_part_only_in_its_own_experiment(own, named, said):
    with Federation(Net, lambda: [FedProx(0.1)], names=["west"], own={"west": own}) as sites:
        with pytest.raises(UserError, match=f"west refuses: its experiment differs .* in {named}"):
            sites.fit()
        sites.wait_for("west")
    assert said in Path("west.error").read_text() and len(sites.arrived["west"]) == 1


def test_another_learning_rate_is_noticed():
    with (
        Federation(Net, names=["west"], own={"west": {"make_module": lambda: Net(lr=0.2)}}) as sites,
        pytest.raises(UserError, match=r"lr is 0\.1 here and 0\.2 at west"),
    ):
        sites.fit()


def on_jobs(change):
    return lambda _, request: change(request.question) if isinstance(request.question, Work) else None


def job_with(**changes):
    return lambda work: setattr(work, "job", replace(work.job, **changes))


NOT_AGREED, MALFORMED = "not one that its experiment describes", "malformed"
FORBIDDEN_JOBS = [
    (job_with(round=4), NOT_AGREED),
    (job_with(client=1), NOT_AGREED),
    (job_with(lr_factor=100.0), NOT_AGREED),
    (job_with(local_steps=1), NOT_AGREED),
    (job_with(messages={"afl": {}}), NOT_AGREED),
    (job_with(kind="survey"), NOT_AGREED),
    (lambda work: work.extras.settings.update({("", "lr"): 9.0}), NOT_AGREED),
    (lambda work: work.extras.requires_grad.update({"head.bias": False}), NOT_AGREED),
    (lambda work: work.extras.bypassed.append("body"), NOT_AGREED),
    (job_with(kind="shell"), MALFORMED),
    (job_with(round="1"), MALFORMED),
    (job_with(state="../../other"), MALFORMED),
    (lambda work: setattr(work, "run", "../other"), MALFORMED),
    (lambda work: setattr(work, "weights", work.weights[:1]), MALFORMED),
    (lambda work: setattr(work, "weights", work.weights.double()), MALFORMED),
    (lambda work: work.extras.tensors.update(other=torch.zeros(1)), MALFORMED),
    (lambda work: pickle.dumps(work), MALFORMED),
    (job_with(state="job99"), "no longer holds the state"),
    (lambda work: bytes(60_000), "larger than its --max-message-mb"),
]


def test_every_job_is_held_against_the_experiment():
    with Federation(
        Net, lambda: [Scaffold()], names=["west"], own={"west": {"site": {"max_message_mb": 0.05}}}
    ) as sites:
        for change, reason in FORBIDDEN_JOBS:
            sites.on_request = on_jobs(change)
            with pytest.raises(UserError, match=f"In round 1, west refuses: .*{reason}"):
                sites.fit()
        assert not any(isinstance(answer, Upload) for answer in sites.answers("west"))
        sites.on_request = None
        assert outcome(sites.fit()) == outcome(simulated(Net(), [Scaffold()], names=["west"]))


def test_a_site_trains_a_round_on_one_model_only():
    class Stop(Callback):
        def on_train_epoch_end(self, *_):
            raise InterruptedError

    with Federation(Net, names=["west"]) as sites:
        for _ in range(2):
            with pytest.raises(InterruptedError):
                sites.fit(callbacks=Stop())
        with pytest.raises(UserError, match="west refuses: it has answered other jobs of this kind in this round"):
            sites.fit(Net(seed=1))


def test_a_private_site_gives_no_scores():
    with Federation(Net, lambda: [DP(noise_multiplier=1)], names=["west"]) as sites:
        sites.on_request = on_jobs(job_with(kind="evaluate"))
        with pytest.raises(UserError, match=NOT_AGREED):
            sites.fit()
    assert "scores" not in Path("west.log").read_text().partition("Each message")[0]


def summed(upload):
    return upload.replies["scaffold"].summed


BAD_UPLOADS = [
    (lambda own: setattr(own.change, "update", own.change.update[:1]), r"the update has the shape and type \(\(1,\)"),
    (lambda own: setattr(own.change, "update", own.change.update.long()), "the update has the shape and type"),
    (lambda own: setattr(own.change, "update", own.change.update.to_sparse()), "update has the wrong type"),
    (lambda own: own.change.frozen.update({"head.bias": torch.zeros(3)}), "a tensor that the sites do not share"),
    (lambda own: setattr(own, "change", None), "the change of the model is missing"),
    (lambda own: setattr(own, "client", 0), "in another site's name"),
    (lambda own: setattr(own, "loss", "low"), "loss has the wrong type"),
    (lambda own: own.notices.append("Text"), "only the coordinator may set"),
    (lambda own: own.replies.clear(), "a method's reply is missing"),
    (lambda own: own.logged.update({"\x1b[2J": Logged(1.0)}), "not printable"),
    (lambda own: summed(own).update(rows=Gram(torch.zeros(2, 2))), "the features of single samples"),
    (lambda own: summed(own).update(c_change=torch.zeros(1)), r"c_change is .* of the shape \(1,\) from west"),
    (lambda own: pickle.dumps(own), "not made of tensors and JSON"),
]


def test_misshapen_and_oversized_uploads_are_refused():
    with Federation(Net, lambda: [Scaffold()], names=TWO) as sites:
        for change, reason in BAD_UPLOADS:

            def on_answer(name, answer, change=change):
                return change(answer.content) if name == "west" and isinstance(answer.content, Upload) else None

            sites.on_answer = on_answer
            with pytest.raises(UserError, match=f"refused: .*{reason}"):
                sites.fit()
        sites.on_answer = None
        with pytest.raises(UserError, match=r"answer is refused: it is above --max-message-mb 0\.0005"):
            sites.fit(max_message_mb=0.0005)


def test_a_site_with_too_few_samples_does_not_join():
    with Federation(Net, names=["west"], own={"west": {"site": {"min_samples": 10}}}) as sites:
        sites.wait_for("west")
    assert "west has 9 held-out test samples" in Path("west.error").read_text()


def test_other_machines_are_named(monkeypatch, caplog):
    with Federation(Net, names=["west"], rounds=1) as sites:
        usual = remote_sites.this_machine
        monkeypatch.setattr(remote_sites, "this_machine", lambda device: usual(device) | {"torch": "2.11.9"})
        sites.fit()
    assert "from a simulation's in the last bits: torch is 2.11.9 here and" in caplog.text
    assert "and 2.11.9 at the coordinator" in Path("west.log").read_text()


def test_a_site_learns_only_the_total_of_the_others_sizes():
    with Federation(Net, names=list(SIZES)[:3], rounds=1) as sites:
        sites.fit()
    questions = [wire.decoded(content, Request).question for content in sites.sent["north"]]
    (census,) = (question.census for question in questions if isinstance(question, Prepare))
    assert [info.samples for info in census.clients] == [1, 1, 1] and census.samples == 60


MARK, NAME = torch.tensor([1.2345678, -2.3456789, 3.4567891, -0.4567891, 0.5678912, 0.6789123]), "/wards/Jane-Doe.png"


def marked(name):
    """The first and the last sample are those that trial steps take."""
    own = data_of(name)
    for part in (own.train, own.test):
        part.tensors[0][[0, -1]] = MARK
    return ClientData(DataLoader(own.train, 4, shuffle=True), test=own.test)


class Talkative(Net):
    """Its notices quote a sample."""

    def on_train_start(self):
        warnings.warn_explicit(f"{NAME} holds {MARK.tolist()}", UserWarning, "lightning/pytorch/utilities/data.py", 1)


class Failing(Talkative):
    def training_step(self, batch, batch_idx):
        if self.global_step or not self.training:
            raise ValueError(f"{NAME} holds {MARK.tolist()}")
        return super().training_step(batch, batch_idx)


def traces_in(content, tensors):
    values = [value for tensor in tensors for value in tensor.flatten() if value]
    traces = [own.numpy().tobytes() for value in values for own in (value, value.double())]
    traces += [f"{float(value):.6f}"[:-1].encode() for value in MARK]
    return [trace for trace in (*traces, NAME.encode(), str(Path.cwd()).encode()) if trace in content]


@pytest.mark.parametrize(
    ("methods", "rounds"),
    [([Scaffold(), Refit()], 2), ([AFL(width=16)], 0), ([FedPer()], 2)],
    ids=["sums", "wide", "local"],
)
def test_a_marked_sample_is_in_no_byte_that_leaves(methods, rounds):
    with Federation(Talkative, lambda: methods, marked, ["west"], rounds=rounds) as sites:
        sites.fit()
    left, features = sites.arrived["west"], Net().body(MARK).detach()
    own = [value for file in Path("west").glob("run-*/own_model*") for value in load_file(file).values()]
    assert bool(own) == isinstance(methods[0], FedPer)
    assert not traces_in(b"".join(left), [MARK, features, *own])
    assert traces_in(wire.encoded(Answer(1, MARK)), [MARK]), "the search would find it"

    entries = [json.loads(line) for line in Path("west/sent.jsonl").read_text().splitlines()]
    assert [entry["sha256"] for entry in entries] == [hashlib.sha256(content).hexdigest() for content in left]
    said = Path("west.log").read_text()
    assert said.index("This will leave west") < said.index("Joined") and NAME in said


def test_an_errors_text_stays_at_the_site():
    with Federation(Failing, list, marked, ["west"]) as sites, pytest.raises(UserError, match="text stays at the site"):
        sites.fit()
    assert any(isinstance(answer, Description) for answer in sites.answers("west"))
    assert not traces_in(b"".join(sites.arrived["west"]), [MARK]) and NAME in Path("west.log").read_text()
