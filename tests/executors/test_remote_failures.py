"""Sites that die, hang or lose their link, and a coordinator that is killed."""

import os
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from fl_lightning import UserError
from fl_lightning.core.messages import Upload
from fl_lightning.executors.remote import wire
from fl_lightning.executors.remote.requests import Request, Work
from fl_lightning.methods import FedBuff, Method, Scaffold
from remote_sites import Federation, data_of, outcome, simulated
from support import Net, flat, summary

TWO, THREE = ("north", "west"), ("north", "south", "west")
KEPT = {"local_state": "keep", "rounds": 4}


def net():
    return Net(norm=True, dropout=0.2, momentum=0.5)


def scaffold():
    return [Scaffold()]


def jobs_of(sites, name):
    questions = [wire.decoded(content, Request).question for content in list(sites.sent[name])]
    return [question for question in questions if isinstance(question, Work)]


def trains(question, number):
    return isinstance(question, Work) and (question.job.kind, question.job.round) == ("train", number)


def test_a_restarted_site_a_broken_link_and_a_lost_request_change_nothing(caplog):
    """The site dies after it has written round 2's state, so that its answer is lost and its state must not count."""
    mishaps = ["restart", "break", "lose"]

    def on_answer(name, answer):
        is_upload = name == "west" and isinstance(answer.content, Upload)
        if is_upload and mishaps[:1] == ["restart"] and trains(jobs_of(sites, name)[-1], 2):
            mishaps.pop(0)
            sites.restart(name)
            raise EOFError
        if is_upload and mishaps[:1] == ["break"] and trains(jobs_of(sites, name)[-1], 3):
            mishaps.pop(0)
            sites.connect(name, "west-again")
            raise EOFError

    def on_request(name, request):
        if name == "north" and mishaps == ["lose"] and trains(request.question, 4):
            mishaps.pop(0)
            return False

    with Federation(net, scaffold, names=TWO, **KEPT) as sites:
        sites.start("west", later=True)
        sites.on_answer, sites.on_request = on_answer, on_request
        remote = sites.fit(deadline=1)
    assert not mishaps and outcome(remote) == outcome(simulated(net(), scaffold(), names=TWO, **KEPT))
    assert "west has been restarted, and rejoins" in caplog.text and "north has not answered in round 4" in caplog.text
    assert Path("west.log").read_text().count("Round 3 of 4") == 1, "the answer that was lost is sent again"
    assert remote.summary["missing"] == []


def test_a_site_that_comes_back_with_other_data_is_refused():
    def on_request(name, request):
        if trains(request.question, 2) and "west" in sites.processes:
            sites.restart(name)

    with Federation(Net, names=["west"]) as sites:
        sites.make_data = lambda _: data_of("south")
        sites.start("west", later=True)
        sites.on_request = on_request
        with pytest.raises(UserError, match="In round 2, west has reconnected with data that differs"):
            sites.fit()


def test_a_killed_coordinator_resumes_to_the_same_bits_under_new_attempts():
    def die(name, answer):
        if name == "west" and isinstance(answer.content, Upload) and trains(jobs_of(sites, name)[-1], 3):
            Path("attempts").write_text(" ".join(work.attempt for work in jobs_of(sites, name)))
            os.kill(os.getpid(), signal.SIGKILL)

    with Federation(net, scaffold, names=TWO, out="run", **KEPT) as sites:
        if not (child := os.fork()):
            try:
                sites.on_answer = die
                sites.fit()
            finally:
                os._exit(0)
        assert os.WTERMSIG(os.waitpid(child, 0)[1]) == signal.SIGKILL
        resumed = sites.fit(resume=True)
    assert outcome(resumed) == outcome(simulated(net(), scaffold(), names=TWO, **KEPT))
    attempts = [work.attempt for work in jobs_of(sites, "west")]
    assert trains(jobs_of(sites, "west")[0], 3) and attempts == [work.attempt for work in jobs_of(sites, "north")]
    assert [work.job.kind for work in jobs_of(sites, "west")] == ["train", "evaluate"] * 2
    attempts += Path("attempts").read_text().split()
    assert len(set(attempts)) == len(attempts) == 9


def test_a_signal_does_not_wait_for_a_site_that_is_silent_in_an_evaluation():
    def on_request(_, request):
        if isinstance(request.question, Work) and (request.question.job.kind, request.question.job.round) == (
            "evaluate",
            2,
        ):
            os.kill(os.getpid(), signal.SIGTERM)
            return False

    with Federation(net, scaffold, names=["west"], out="run", **KEPT) as sites:
        sites.on_request = on_request
        with pytest.raises(SystemExit):
            sites.fit()
        sites.on_request = None
        resumed = sites.fit(resume=True)
    assert outcome(resumed) == outcome(simulated(net(), scaffold(), names=["west"], **KEPT))


class WithoutSouth(Method):
    def select(self, server, clients):
        return [client for client in clients if client != 1 or server.round not in (2, 3)]


def test_a_quorum_goes_on_and_records_who_was_missing(caplog):
    """South trains in round 2, but its answer is lost, so it goes on from its state of round 1."""

    def on_answer(name, answer):
        if name == "south" and isinstance(answer.content, Upload) and trains(jobs_of(sites, name)[-1], 2):
            raise EOFError

    class Return(Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.round == 4:
                sites.connect("south")

    def training_data(name):
        return data_of(name).train

    with Federation(net, scaffold, training_data, THREE, out="run", **KEPT) as sites:
        sites.on_answer = on_answer
        sites.fit(module := net(), deadline=2, quorum=2, callbacks=Return())
    simulated(expected := net(), [Scaffold(), WithoutSouth()], training_data, names=THREE, **KEPT)
    torch.testing.assert_close(flat(module), flat(expected))
    assert summary("run")["missing"] == [{"site": "south", "round": number, "job": "train"} for number in (2, 3)]
    assert "Going on in round 2 without south" in caplog.text


def test_asynchronous_rounds_take_no_quorum():
    with pytest.raises(UserError, match="Leave out --quorum"):
        Federation(Net, lambda: [FedBuff(buffer=2)]).fit(quorum=2)
