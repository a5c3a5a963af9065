"""Virtual time and asynchronous rounds, against hand arithmetic and a plain event loop."""

import copy
import heapq
import statistics
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning import Callback

from fl_lightning import Clock, UserError, cli
from fl_lightning.core.clock import Timing
from fl_lightning.methods import DP, FedAsync, FedBuff, FedEGG, FedProx, Median, Scaffold, TopK
from fl_lightning.report.compare import compare
from support import DIGITS, QUIET, Net, blobs, federation, fit, flat, weights_after

NAMES = ("north", "south", "east", "west")
SPEEDS = dict(zip(NAMES, (1.0, 2.3, 3.7, 9.1), strict=True))
MODEL_BYTES = 4 * 83


def named(names=NAMES):
    return dict(zip(names, federation(), strict=False))


def column(trainer, name):
    return [row[name] for row in trainer.history]


def test_a_clock_without_a_deadline_changes_no_bit_and_waits_for_the_slowest():
    clock = Clock(SPEEDS, bytes_per_second=MODEL_BYTES / 2)
    timed, plain = (fit(Net(), named(), local_steps=2, clock=own) for own in (clock, None))
    assert timed.summary["weights_sha256"] == plain.summary["weights_sha256"]
    assert column(timed, "clock/seconds") == pytest.approx([22.2, 44.4, 66.6])  # 2 steps, and 2 s each way


@pytest.mark.parametrize(("options", "cohort", "seconds"), [({"deadline": 5}, 4, 5.0), ({"over_selection": 2}, 2, 4.6)])
def test_late_clients_do_not_count_but_their_traffic_does(options, cohort, seconds):
    late = fit(Net(), named(), local_steps=2, clients_per_round=cohort, clock=Clock(SPEEDS, **options))
    assert late.summary["weights_sha256"] == fit(Net(), named(NAMES[:2]), local_steps=2).summary["weights_sha256"]
    assert column(late, "clock/seconds") == pytest.approx([seconds, 2 * seconds, 3 * seconds])
    assert late.summary["participation"] == {"north": 3, "south": 3, "east": 0, "west": 0}
    assert late.summary["traffic"]["up"] == late.summary["traffic"]["down"] == 3 * 4 * MODEL_BYTES


def test_with_exponential_durations_rounds_last_as_their_order_statistics_say():
    timing = Timing(Clock(jitter="exponential(1)", availability=0.9), list("abcdefghijklm"), 0)
    rounds = [[timing.seconds(client, number, 1, 0) for client in range(13)] for number in range(1500)]
    assert statistics.fmean(max(own[:10]) for own in rounds) == pytest.approx(2.929, abs=0.1)
    assert statistics.fmean(sorted(own)[9] for own in rounds) == pytest.approx(1.347, abs=0.04)
    present = [timing.available(range(13), number) for number in range(1500)]
    assert statistics.fmean(set(range(10)) <= set(own) for own in present) == pytest.approx(0.349, abs=0.04)
    assert statistics.fmean(len(own) >= 10 for own in present) == pytest.approx(0.966, abs=0.02)


def test_a_trace_and_a_function_set_each_clients_work_by_round():
    Path("trace.csv").write_text("Client;Round;Step seconds;availability\nnorth;1;10;\nnorth;3;;0\nsouth;2;100;1\n")
    steps = {"north": 1, "south": 2}
    clock = Clock(trace="trace.csv")
    trainer = fit(
        Net(), named(NAMES[:2]), local_steps=lambda name, number: steps[name] * number, clock=clock, devices=2
    )
    assert column(trainer, "clock/seconds") == [10, 410, 1010] and column(trainer, "clients/trained") == [2, 2, 1]
    assert torch.equal(weights_after(local_steps=lambda *_: 3), weights_after(local_steps=3))


def by_an_event_loop(step, uploads_per_step, rounds):
    """All four clients work at once, each for one full-batch step. One that has answered waits for the server's."""
    model, waiting, buffer, version = Net(), [], [], 0

    def begin(client, now):
        own, (inputs, labels) = copy.deepcopy(model), federation()[client].tensors
        F.cross_entropy(own(inputs), labels).backward()
        change = torch.cat([-0.1 * parameter.grad.flatten() for parameter in own.parameters()])
        heapq.heappush(waiting, (now + SPEEDS[NAMES[client]], client, version, flat(model), change))

    for client in range(4):
        begin(client, 0.0)
    while version < rounds:
        now, client, fetched, start, change = heapq.heappop(waiting)
        buffer.append((client, version - fetched, start, change))
        if len(buffer) == uploads_per_step:
            torch.nn.utils.vector_to_parameters(step(flat(model), [own[1:] for own in buffer]), model.parameters())
            version += 1
            for client, *_ in buffer:
                begin(client, now)
            buffer = []
    return flat(model), now


def buffered(weights, arrived):
    return weights + 0.7 * sum(change / (1 + age) ** 0.5 for age, _, change in arrived) / 2


def mixing(discount):
    def step(weights, arrived):
        ((age, start, change),) = arrived
        return torch.lerp(weights, start + change, 0.6 * discount(age))

    return step


@pytest.mark.parametrize(
    ("method", "step"),
    [
        (FedBuff(2, server_lr=0.7), buffered),
        (FedAsync(0.6), mixing(lambda age: (age + 1) ** -0.5)),
        (FedAsync(0.6, power=10, hinge=4), mixing(lambda age: 1 if age <= 4 else 1 / (10 * (age - 4) + 1))),
    ],
)
def test_asynchronous_rounds_are_those_of_a_plain_event_loop(method, step):
    module = Net()
    trainer = fit(module, named(), rounds=20, batch_size=64, methods=[method], clock=Clock(SPEEDS))
    weights, seconds = by_an_event_loop(step, method.uploads_per_step, 20)
    torch.testing.assert_close(flat(module), weights)
    assert trainer.history[-1]["clock/seconds"] == pytest.approx(seconds)


def test_the_identities_of_the_two_papers():
    options = {"local_steps": 2, "clients_per_round": 3}
    torch.testing.assert_close(
        weights_after(methods=[FedBuff(3)], **options), weights_after(weighting="uniform", **options)
    )
    alone = {"local_steps": 2, "clients_per_round": 1}
    for method in (FedBuff(1), FedAsync(1.0)):
        torch.testing.assert_close(weights_after(methods=[method], **alone), weights_after(**alone))
    torch.testing.assert_close(*(weights_after(methods=[own], **alone) for own in (FedBuff(1, 0.5), FedAsync(0.5))))


def test_a_stack_resumes_with_jobs_in_flight_on_other_workers_and_keeps_only_what_is_in_use():
    class Count(Callback):
        def on_train_epoch_end(self, trainer, module):
            stored.append(len(trainer._federation.store.index))

    def run(**options):
        methods = [FedBuff(2), FedProx(), TopK(0.3, feedback=False), FedEGG(blobs(20, 7), tau=50)]
        clock = Clock("halfnormal(1)", availability=0.9, jitter="lognormal(1, 0.3)")
        return fit(Net(norm=True), federation([9] * 12), clients_per_round=6, methods=methods, clock=clock, **options)

    stored = []
    whole = run(rounds=30, callbacks=[Count()])
    run(rounds=7, devices=2, out="run")
    resumed = run(rounds=30, out="run", resume=True)
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]
    for name in ("clock/seconds", "comm/bytes_up", "comm/bytes_down"):
        assert column(resumed, name) == column(whole, name)
    assert max(stored) <= 2 * 6 and 1 < statistics.fmean(column(whole, "clock/staleness")[10:]) < 3.5  # about 6 / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": lambda: [FedBuff(), Scaffold()]}, "counts on a cohort"),
        ({"methods": lambda: [FedBuff(), Median()]}, "its own rule"),
        ({"methods": lambda: [FedBuff(5)]}, "only 4 clients are at work"),
        ({"methods": lambda: [FedAsync()], "clock": Clock(deadline=1)}, "takes no deadline"),
        ({"methods": lambda: [DP(noise_multiplier=1.0)], "clock": Clock()}, "does not cover a clock"),
        ({"clock": Clock({"north": 1})}, "no value for the client 'south'"),
        ({"clock": Clock(SPEEDS | {"nort": 1})}, "which is no client"),
        ({"clock": Clock("normal(1, 2)")}, "A distribution is one of"),
        ({"local_steps": lambda name, number: 2 - number}, r"local_steps\('\w+', 2\)"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(options, message):
    with pytest.raises(UserError, match=message):
        fit(Net(), named(), **options | {"methods": options.get("methods", list)()})


def test_the_command_line_takes_a_clock_and_compare_goes_by_it(capsys):
    flags = [*f"{DIGITS} {QUIET} --clock.bytes-per-second 1e6".split(), "--clock.step-seconds", "lognormal(1, 0.5)"]
    for method in ("fedavg", "fedbuff"):
        cli.main(["train", *flags, "--method", method, "--out", f"runs/{method}"])
    cli.main(["train", "--out", "runs/fedbuff", "--resume", "--rounds", "4", "--devices", "1"])
    (table,) = compare(["runs"], "page", target=0.01)
    assert [line.seconds for line in table.lines] == [
        [own[0].history[0]["clock/seconds"]] for own in table.case.groups.values()
    ]
    assert "Virtual seconds to target" in capsys.readouterr().out and Path("runs/fedavg/figures/timeline.png").exists()
