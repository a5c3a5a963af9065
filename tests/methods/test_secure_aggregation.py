"""SecureAggregation against the same run without masks, and against Python's own integers."""

from dataclasses import replace
from fractions import Fraction

import pytest
import scipy.stats
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fl_lightning import ClientData, UserError
from fl_lightning.core.masked import WORDS, Masking
from fl_lightning.core.messages import Job
from fl_lightning.core.plan import ClientInfo, Plan
from fl_lightning.executors import integer_coding, masking
from fl_lightning.executors.collecting import Collector
from fl_lightning.executors.pairwise_masks import PairSecrets
from fl_lightning.methods import AFL, DP, FedEGG, Method, Reply, Scaffold, SecureAggregation, built_in
from quick_methods import maker
from support import Net, blobs, federation, fit, flat

REFUSED = """faults fedasync fedbuff fedcl feddisco fedexlora fedftg fedgen fednova geometricmedian krum median nnm
powerofchoice qfedavg qsgd topk trimmedmean"""


class Logging(Net):
    def training_step(self, batch, batch_idx):
        self.log("mean", batch[0].mean())
        self.log("count", float(len(batch[0])), reduce_fx="sum")
        self.log("largest", batch[0].max(), reduce_fx="max")
        if (batch[1] == 2).any():
            self.log("rare", 1.0)
        return super().training_step(batch, batch_idx)


@pytest.fixture
def arrivals(monkeypatch):
    """Every job and upload, as the server's side gets it."""
    found, add = [], Collector.add

    def noting(self, job, upload):
        found.append((job, upload))
        return add(self, job, upload)

    monkeypatch.setattr(Collector, "add", noting)
    return found


@pytest.mark.parametrize(("coding", "step"), [("narrow", 40), ("wide", 50), ("precise", 130)])
def test_masked_terms_add_up_to_the_exact_integer_sum(coding, step):
    generator = torch.Generator().manual_seed(0)
    sizes = 10.0 ** torch.randint(-25, 4, (5, 200), generator=generator)
    values = (torch.randn(5, 200, generator=generator) * sizes).to(torch.float32 if step == 40 else torch.float64)
    keys = [X25519PrivateKey.generate() for _ in values]
    total = torch.zeros(WORDS[coding], 200, dtype=torch.int64)
    for client in (3, 0, 4, 1, 2):
        words = integer_coding.encoded(values[client], 1.0, coding, 5)
        secrets = PairSecrets(client, keys[client], {other: key.public_key() for other, key in enumerate(keys)})
        secrets.add_masks(words, range(5), b"purpose", further_bits=40)
        integer_coding.carry(words)
        total += words
    exact = [Fraction(sum(int(Fraction(own) * 2**step) for own in column), 2**step) for column in values.T.tolist()]
    expected = torch.tensor(list(map(float, exact)), dtype=values.dtype)
    torch.testing.assert_close(integer_coding.decoded(total, coding, [200]), expected, atol=0, rtol=3e-16)


@pytest.mark.parametrize("name", sorted(built_in().keys() - {"secureaggregation", "centralised"}))
def test_a_method_keeps_its_weights_under_masks_or_is_refused_by_name_before_training(name, arrivals):
    def run(*more):
        clients = [ClientData(own, test=blobs(9)) for own in federation()]
        own = {"fedegg": lambda: FedEGG(blobs(20, 9), iota=9), "dp": lambda: DP(0.1, noise_multiplier=0)}
        method = own.get(name, maker(name))()
        trainer = fit(module := Net(), clients, blobs(30), methods=[method, *more], rounds=2)
        return flat(module), trainer.history[-1]

    if name in REFUSED.split():
        with pytest.raises(UserError, match=f"cannot be stacked: {built_in()[name].__name__} "):
            run(SecureAggregation())
        assert not arrivals
        return
    (weights, row), (plain_weights, plain_row) = run(SecureAggregation()), run()
    assert torch.equal(weights, plain_weights)
    shared = [column for column in row if not column.startswith(("time/", "comm/"))]
    assert [row[column] for column in shared] == pytest.approx(
        [plain_row[column] for column in shared], abs=1e-12, nan_ok=True
    )


def test_afl_gives_the_pooled_head_and_its_wide_head_from_one_masked_message_a_client(arrivals):
    clients, test = federation(), blobs(50)
    fit(module := Net(), clients, test, rounds=0, methods=[AFL(), SecureAggregation()])
    assert len(arrivals) == len(clients)
    inputs, labels = (torch.cat(column) for column in zip(*(own.tensors for own in clients), strict=True))
    pooled = torch.linalg.lstsq(module.body(inputs).double(), torch.eye(3).double()[labels]).solution
    torch.testing.assert_close(module.head.weight.T, pooled.float(), atol=1e-5, rtol=0)
    plain, secure = (
        fit(Net(), clients, test, rounds=0, methods=[AFL(width=32), *more]) for more in ([], [SecureAggregation()])
    )
    assert secure.summary["test_loss"] == plain.summary["test_loss"]


def test_only_uniform_words_leave_a_client_and_no_mask_is_used_twice(arrivals):
    class Wide(Logging):
        def __init__(self):
            super().__init__(norm=True)
            self.idle = torch.nn.Parameter(torch.zeros(5000))

    for _ in range(2):
        trainer = fit(Wide(), rounds=1, methods=[Scaffold(), SecureAggregation()])
    for _, upload in arrivals:
        assert (upload.change, upload.logged, upload.drift) == (None, {}, 0) and upload.loss != upload.loss
        assert not any(reply.summed or reply.individual for reply in upload.replies.values())
    large = [term.words[0] for _, upload in arrivals for term in upload.masked if term.words.shape[1] > 5000]
    assert len(large) == 2 * 4 * 2 and len(torch.cat(large).unique()) == sum(map(len, large))
    counts = torch.bincount(torch.cat(large).view(torch.uint8), minlength=256)
    assert scipy.stats.chisquare(counts).pvalue > 1e-9  # the masks are not seeded
    weights, statistics = len(flat(Wide())), 16
    assert trainer.history[-1]["comm/bytes_up"] == 4 * (2 * 8 * weights + 16 * statistics)


def test_metrics_are_pooled_or_withheld(caplog):
    clients = [ClientData(own, test=blobs(5 + len(own), len(own))) for own in (*federation(), blobs(9, classes=(0, 1)))]
    plain, secure = (fit(Logging(), clients, methods=more, out=str(len(more))) for more in ([], [SecureAggregation()]))
    row, plain_row = secure.history[-1], plain.history[-1]
    for column in ("train/loss", "train/mean", "train/count", "clients/drift", "clients/test/accuracy_weighted"):
        assert row[column] == pytest.approx(plain_row[column], abs=1e-12)
    spreads = {f"clients/test/{name}_{kind}" for name in ("loss", "accuracy") for kind in ("min", "p10", "max")}
    assert plain_row.keys() - row.keys() == {"train/largest", "train/rare", *spreads}
    assert "train/largest is withheld" in caplog.text and "train/rare is withheld" in caplog.text
    assert plain.client_metrics and not secure.client_metrics


def test_a_round_with_too_few_clients_left_trains_nobody():
    options = {"rounds": 8, "client_dropout": 0.4}
    plain, secure = (fit(Net(), methods=more, **options).history for more in ([], [SecureAggregation()]))
    trained = [row["clients/trained"] for row in plain]
    assert {2, 3} <= set(trained)
    assert [row["clients/trained"] for row in secure] == [count if count >= 3 else 0 for count in trained]


class Telling(Method):
    def reply(self, client):
        return Reply(individual={"secret": torch.ones(1)})


class ReadsLosses(Method):
    def aggregate(self, server):
        server.log("worst", max(visit.loss for visit in server.visits))


class OnlyOneSends(Method):
    def reply(self, client):
        return None if client.id else Reply(summed={"alone": torch.ones(1)})


class AsksOne(Method):
    def start(self, server):
        server.survey(clients=[0])

    def survey(self, client):
        return Reply(summed={"alone": torch.ones(1)})


class SinglesOut(Method):
    def broadcast(self, server):
        return lambda client: {"own": torch.tensor(client)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients_per_round": 2}, "at least 3 clients"),
        ({"clients": [ClientData(blobs(9), test=blobs(9)), *federation()]}, "scores of 1 clients"),
        ({"methods": [DP(noise_multiplier=1)], "clients_per_round": 3}, "keeps cohorts secret"),
        ({"methods": [FedEGG(blobs(9), client_loss="running")]}, "running loss"),
        ({"methods": [Telling()]}, "reads each client's own 'secret'"),
        ({"methods": [ReadsLosses()]}, "one client's loss"),
        ({"methods": [OnlyOneSends()]}, "only some clients sent alone"),
        ({"methods": [AsksOne()]}, "asks only 1 of the clients"),
        ({"methods": [SinglesOut()]}, "single out"),
        ({"clients": [*federation(), blobs(9)], "poison": True}, "client 4 returned NaN"),
    ],
)
def test_what_would_show_one_client_is_refused(options, message):
    options = options | {"methods": [*options.get("methods", ()), SecureAggregation()]}
    if options.pop("poison", False):
        options["clients"][-1].tensors[0][0] = torch.nan
    with pytest.raises(UserError, match=message):
        fit(Net(), **options)


def test_masks_do_not_cancel_if_one_client_was_given_another_model(monkeypatch):
    def with_another_model(upload, job, working, secrets):
        before = working.start.weights.clone()
        working.start.weights[0] += job.client == 2
        try:
            return masking.masked(upload, job, working, secrets)
        finally:
            working.start.weights.copy_(before)

    monkeypatch.setattr("fl_lightning.executors.local.worker.masked", with_another_model)
    with pytest.raises(UserError, match="masks do not cancel"):
        fit(Net(), methods=[SecureAggregation()])


def test_a_site_refuses_a_job_in_which_its_term_would_stand_out():
    plan = Plan([ClientInfo(size) for size in (10, 30, 60)], 1, 3, names=list("abc"))
    agreed = Masking("attempt", [0, 1, 2], 100.0)
    job = Job(1, "train", 1, 1, 0, aggregation_weight=0.3, statistics_weight=0.3, masking=agreed)
    assert masking.why_not_safe(job, plan, []) is None
    assert "without masks" in masking.why_not_safe(replace(job, masking=None), plan, [])
    for cohort in ([0, 1], [0, 1, 1], [0, 1, 7]):
        assert "cohort" in masking.why_not_safe(replace(job, masking=replace(agreed, cohort=cohort)), plan, [])
    for weight in ("aggregation_weight", "statistics_weight"):
        assert "weight" in masking.why_not_safe(replace(job, **{weight: 0.0}), plan, [])


def test_a_metric_that_is_too_large_to_mask_is_refused():
    class Large(Net):
        def training_step(self, batch, batch_idx):
            self.log("cost", 1e16)
            return super().training_step(batch, batch_idx)

    with pytest.raises(UserError, match="train/cost is too large to be masked"):
        fit(Large(), methods=[SecureAggregation()])
