"""Virtual time and asynchronous rounds, against hand arithmetic and a plain event loop."""

import copy
import gc
import heapq
import statistics
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning import Callback
from torch.utils.data import TensorDataset

from fl_lightning import Clock, UserError, cli
from fl_lightning.core.clock import Timing
from fl_lightning.methods import (
    DP,
    Change,
    FedAsync,
    FedBuff,
    FedDyn,
    FedEGG,
    FedProx,
    Median,
    Method,
    PowerOfChoice,
    Reply,
    Scaffold,
    TopK,
    Upload,
)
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


def test_an_on_off_chain_is_on_for_its_share_in_spells_and_needs_no_checkpoint():
    first, resumed = (Timing(Clock(availability="chain(0.1, 0.3)"), list(map(str, range(200))), 0) for _ in range(2))
    present = [set(first.available(range(200), number)) for number in range(1, 201)]
    assert statistics.fmean(map(len, present)) / 200 == pytest.approx(0.1 / (0.1 + 0.3), abs=0.02)
    gone = sum(len(before - after) for before, after in pairwise(present))
    assert gone / sum(map(len, present[:-1])) == pytest.approx(0.3, abs=0.02)
    assert set(resumed.available(range(200), 150)) == set(first.available(range(200), 150)) == present[149]


@pytest.mark.parametrize(("inverse", "settles_at"), [(False, 0.2), (True, 0.5)])
def test_a_client_that_is_seldom_there_counts_less_unless_its_weight_is_inverse(inverse, settles_at):
    class Quadratic(Net):
        def training_step(self, batch, batch_idx):
            return (self.head.bias[0] - batch[0]).square().mean() / 2

    class Inverse(Method):
        def reply(self, client):
            return Reply(update_scale=0.5 / (0.8, 0.2)[client.id] if inverse else 1)

        def refine(self, server):
            server.log("weight", server.model.head.bias[0].item())

    lines = [f"{client},{number},{int(client == (number % 5 == 0))}" for number in range(1, 61) for client in (0, 1)]
    Path("trace.csv").write_text("\n".join(["client,round,availability", *lines]))
    clients = [TensorDataset(torch.tensor([optimum])) for optimum in (0.0, 1.0)]
    trainer = fit(Quadratic(), clients, rounds=60, methods=[Inverse()], clock=Clock(trace="trace.csv"))
    assert statistics.fmean(column(trainer, "inverse/weight")[-5:]) == pytest.approx(settles_at, abs=0.04)


def test_below_its_quorum_a_round_is_abandoned_and_still_costs_time_and_traffic():
    Path("trace.csv").write_text("client,round,step_seconds\nsouth,2,9\nsouth,3,1\n")
    options = {"local_steps": 1, "methods": [Scaffold()]}
    clock = Clock(SPEEDS, deadline=3, quorum=2, trace="trace.csv")
    once, twice = (fit(Net(), named(), rounds=rounds, clock=clock, **options) for rounds in (1, 2))
    assert once.summary["weights_sha256"] == twice.summary["weights_sha256"]
    trainer = fit(Net(), named(), clock=clock, **options)
    assert column(trainer, "clock/abandoned") == [0, 1, 0] and column(trainer, "clock/seconds") == [3, 6, 9]
    assert column(trainer, "comm/bytes_up")[1:] == [4 * 2 * MODEL_BYTES] * 2
    assert trainer.summary["participation"] == {"north": 2, "south": 2, "east": 0, "west": 0}
    without_deadline = Clock(SPEEDS, availability=dict(zip(NAMES, (1, 1, 0, 0), strict=True)), quorum=3)
    trainer = fit(module := Net(), named(), rounds=1, local_steps=1, clock=without_deadline)
    assert column(trainer, "clock/seconds") == [2.3] and torch.equal(flat(module), flat(Net()))


def test_over_selection_favours_no_id_among_equally_fast_clients():
    trainer = fit(Net(), named(), rounds=12, local_steps=1, clients_per_round=2, clock=Clock(over_selection=2))
    assert min(trainer.summary["participation"].values()) >= 3


def test_a_late_clients_state_stays_and_the_server_still_divides_by_all_clients():
    class Counts(Method):
        def reply(self, client):
            client.state["turns"] = client.state.get("turns", 0) + 1
            return Reply(individual={"turns": torch.tensor(client.state["turns"])})

        def refine(self, server):
            self.state["turns"] = [int(visit.sent["turns"]) for visit in server.visits]

    Path("trace.csv").write_text("client,round,step_seconds\neast,3,1\n")
    fit(Net(), named(), local_steps=1, methods=[counts := Counts()], clock=Clock(SPEEDS, deadline=3, trace="trace.csv"))
    assert counts.state["turns"] == [3, 3, 1]
    options = {"rounds": 1, "local_steps": 1, "weighting": "uniform", "clock": Clock(SPEEDS, deadline=3)}
    mean = weights_after(clients=named(), **options) - flat(Net())  # of the two that are in time
    for method, name, factor in ((FedDyn(), "H", 1), (Scaffold(), "c", -1 / 0.1)):
        fit(Net(), named(), methods=[method], **options)
        torch.testing.assert_close(method.state[name], factor * mean * 2 / 4)


def test_a_trace_and_a_function_set_each_clients_work_by_round():
    Path("trace.csv").write_text("Client;Round;Step seconds;availability\nnorth;1;10;\nnorth;3;;0\nsouth;2;100;1\n")
    steps = {"north": 1, "south": 2}
    clock = Clock(step_seconds=1, trace="trace.csv")
    trainer = fit(
        Net(), named(NAMES[:2]), local_steps=lambda name, number: steps[name] * number, clock=clock, devices=2
    )
    assert column(trainer, "clock/seconds") == [10, 410, 1010] and column(trainer, "clients/trained") == [2, 2, 1]
    assert torch.equal(weights_after(local_steps=lambda *_: 3), weights_after(local_steps=3))


def test_a_trace_that_leaves_out_a_clients_speed_is_refused_unless_one_is_given():
    Path("trace.csv").write_text("client,step_seconds\nnorth,0.01\n")
    with pytest.raises(UserError, match="no step_seconds for the client 'south'"):
        fit(Net(), named(NAMES[:2]), clock=Clock(trace="trace.csv"))
    trainer = fit(Net(), named(NAMES[:2]), local_steps=1, clock=Clock(step_seconds=2, trace="trace.csv"))
    assert column(trainer, "clock/seconds") == [2, 4, 6]


def test_the_default_asynchronous_mean_moves_buffers_to_the_clients_values():
    class OneByOne(Method):
        uploads_per_step = 1

    # With these arguments, FedAsync takes each arriving client's model as it is.
    modules = [Net(norm=True), Net(norm=True)]
    for module, method in zip(modules, (FedAsync(alpha=1, power=0), OneByOne()), strict=True):
        fit(module, named(), methods=[method], rounds=4, lr_schedule=lambda _: 1e-12)
    torch.testing.assert_close(list(modules[1].buffers()), list(modules[0].buffers()))


def test_a_client_whose_upload_with_its_buffers_just_fits_the_deadline_counts():
    module = Net(norm=True)
    each_way = sum(own.nbytes for own in module.state_dict().values() if own.is_floating_point())
    clock = Clock(step_seconds=1, bytes_per_second=each_way, deadline=3.001)
    assert column(fit(module, named(), local_steps=1, clock=clock), "clock/late") == [0, 0, 0]


def test_frozen_parameters_that_move_make_an_upload_late():
    class WithTeacher(Net):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.Parameter(torch.zeros(1000), requires_grad=False)

        def on_train_batch_end(self, *_):
            self.teacher += 1

    def late(deadline):
        clock = Clock(step_seconds=1, bytes_per_second=MODEL_BYTES + 4000, deadline=deadline)
        return column(fit(WithTeacher(), named(), rounds=2, local_steps=1, clock=clock), "clock/late")

    # The step and the way up take a second each. So does the way down, once the teacher has moved.
    assert [late(deadline) for deadline in (2, 2.9, 3.001)] == [[4, 4], [0, 4], [0, 0]]


def test_a_reply_makes_a_client_late_from_round_1_on():
    class Chatty(Method):
        def reply(self, client):
            client.state["rounds"] = client.state.get("rounds", 0) + 1
            return Reply(individual={"rounds": torch.full((83,), float(client.state["rounds"]))})

        def aggregate(self, server):
            server.log("rounds", max(float(visit.sent["rounds"][0]) for visit in server.visits))

    # The model's two ways and the reply take a second each, so south needs 5.3 s, and 4.3 s without its reply.
    trainer = fit(Net(), named(), methods=[Chatty()], local_steps=1, clock=Clock(SPEEDS, MODEL_BYTES, deadline=5))
    assert column(trainer, "clock/late") == [3, 3, 3] and column(trainer, "chatty/rounds") == [1, 2, 3]


@pytest.mark.parametrize("weighting", ["size", "uniform"])
def test_an_asynchronous_method_that_waits_for_all_is_fedavg_under_the_same_weighting(weighting):
    class Waiting(Method):
        uploads_per_step = 4

    modules = [Net(norm=True), Net(norm=True)]
    for module, methods in zip(modules, ([], [Waiting()]), strict=True):
        fit(module, methods=methods, weighting=weighting)
    torch.testing.assert_close(modules[1].state_dict(), modules[0].state_dict())


@pytest.mark.parametrize("hook", ["weigh", "draw_cohort"])
def test_a_hook_that_asynchronous_rounds_would_skip_is_refused(hook):
    with pytest.raises(UserError, match=f"Own.{hook} would never run"):
        fit(Net(), methods=[type("Own", (FedBuff,), {hook: lambda self, server, given: given})(2)])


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


@pytest.mark.parametrize(
    ("method", "staleness", "change", "missed", "move"),
    [
        (FedBuff(1), 3, 1, 5, 0.5),
        (FedAsync(1.0), 3, 1, 0, 0.5),
        (FedAsync(1.0, power=10, hinge=4), 5, 1, 0, 1 / 11),
        (FedAsync(1.0), 3, 0, 1, -0.5),  # a stale client that has learnt nothing drags the model back
    ],
)
def test_the_discount_of_staleness_by_hand(method, staleness, change, missed, move):
    change, missed = (Change(torch.tensor([float(own)])) for own in (change, missed))
    uploads = [Upload(0, change, staleness=staleness, missed=missed)]
    assert float(method.combine_uploads(None, uploads).update) == pytest.approx(move)


def test_fedbuff_holds_the_versions_in_use_and_nothing_that_grows_with_the_rounds():
    class Measures(Callback):
        def on_train_epoch_end(self, trainer, module):
            folder = trainer._federation.store.folder
            versions.append({int(file.name[8:].partition(".")[0]) for file in folder.glob("version-*")})
            files.append(len(list(folder.iterdir())))
            if len(files) in (12, 39):
                gc.collect()
                tensors.append(sum(own.numel() for own in gc.get_objects() if type(own) is torch.Tensor))

    versions, files, tensors = [], [], []
    clock = Clock(dict(zip(NAMES, (1, 1, 1, 6.5), strict=True)))
    fit(Net(), named(), rounds=40, local_steps=1, methods=[FedBuff(3)], clock=clock, callbacks=[Measures()])
    # Only the slow client's job outlasts a round. It arrives in round 7, and pushes another's into round 8.
    assert versions[:6] == [{1}] * 6 and 1 not in versions[6]
    assert max(map(len, versions)) <= 2 and max(files) <= 4
    assert tensors[1] - tensors[0] < 83  # less than one model in 27 rounds


def test_a_stack_resumes_with_jobs_in_flight_on_other_workers():
    def run(**options):
        methods = [FedBuff(2), FedProx(), TopK(0.3, feedback=False), FedEGG(blobs(20, 7), tau=50)]
        clock = Clock("halfnormal(1)", availability=0.9, jitter="lognormal(1, 0.3)")
        return fit(Net(norm=True), federation([9] * 12), clients_per_round=6, methods=methods, clock=clock, **options)

    whole = run(rounds=30)
    run(rounds=7, devices=2, out="run")
    resumed = run(rounds=30, out="run", resume=True)
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]
    for name in ("clock/seconds", "comm/bytes_up", "comm/bytes_down"):
        assert column(resumed, name) == column(whole, name)
    assert 1 < statistics.fmean(column(whole, "clock/staleness")[10:]) < 3.5  # about 6 / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": lambda: [FedBuff(), Scaffold()]}, "needs synchronous rounds"),
        ({"methods": lambda: [FedBuff(), Median()]}, "another aggregation rule"),
        ({"methods": lambda: [FedBuff(5)]}, "only 4 clients are at work"),
        ({"methods": lambda: [FedAsync()], "clock": Clock(deadline=1)}, "takes no deadline"),
        ({"methods": lambda: [DP(noise_multiplier=1.0)], "clock": Clock()}, "does not cover a clock"),
        ({"methods": lambda: [FedBuff()], "clock": Clock(quorum=2)}, "quorum"),
        ({"clock": Clock(quorum=5)}, "a cohort has only 4"),
        ({"clock": Clock(availability="chain(0.5)")}, "chain.wake, sleep"),
        ({"clock": Clock(availability="chain(0, 2)")}, "chance to wake"),
        ({"clock": Clock({"north": 1})}, "no value for the client 'south'"),
        ({"clock": Clock(SPEEDS | {"nort": 1})}, "no client has that name"),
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


class HalfPrecision(Method):
    def transform_upload(self, client, upload):
        upload.change_bytes //= 2


class Threshold(Method):
    def compress(self, vector, memory, generator):
        is_large = vector.abs() > 0.5
        return vector * is_large, 8 * int(is_large.sum())


class KnowsItsShapes(Method):
    def prepare(self, client):
        self.size = 4

    def compress(self, vector, memory, generator):
        return vector, self.size


@pytest.mark.parametrize(
    ("methods", "clock", "message"),
    [
        (lambda: [HalfPrecision()], Clock(1, 100, deadline=99), "transform_upload, an update takes 166 bytes"),
        (lambda: [HalfPrecision(), FedBuff(2)], Clock(1, 100), "smaller only in the hook `compress`"),
        (lambda: [HalfPrecision(), TopK(0.1)], Clock(1, 100, deadline=99), "transform_upload and TopK.compress"),
        (lambda: [Threshold()], Clock(1, 100, deadline=99), "does not depend on its values"),
        (lambda: [KnowsItsShapes()], Clock(1, 100), "set it in `setup` too"),
        (lambda: [PowerOfChoice()], Clock(1, 100, deadline=99), "cannot cut a survey short"),
        (lambda: [], Clock(availability=0), "no client can be reached"),
        (lambda: [FedBuff(2)], Clock(availability=dict.fromkeys(NAMES, 0) | {"north": 1}), "waits for 2 uploads"),
    ],
)
def test_what_the_clock_cannot_time_is_refused(methods, clock, message):
    with pytest.raises(UserError, match=message):
        fit(Net(), named(), methods=methods(), clock=clock, clients_per_round=2, local_steps=1)


@pytest.mark.parametrize("name", ["step_seconds", "bytes_per_second"])
def test_a_trace_that_begins_late_for_a_client_is_refused(name):
    with pytest.raises(UserError, match=f"no {name} for the client 'b' in round 1"):
        Timing(Clock(), ["a", "b"], 0, [(1, "a", name, 5.0), (3, "b", name, 5.0)])


def test_rounding_makes_no_client_late():
    assert column(fit(Net(), named(), local_steps=3, clock=Clock(0.1, deadline=0.3)), "clock/late") == [0, 0, 0]
