"""What the author of a method can rely on, and the mistakes that are refused."""

import pytest
import torch
import torch.nn.functional as F

from fl_lightning import UserError, testing
from fl_lightning.core.messages import Change
from fl_lightning.methods import FedNova, FedProx, Method, Reply, Scaffold
from support import Net, federation, fit, flat, weights_after
from zoo import Manual


def method(name, **members):
    return type(name, (Method,), members)()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"agregate": lambda self, server: None}, "Did you mean 'aggregate'"),
        ({"adjust_gradient": lambda self, c: None}, "Did you mean 'adjust_gradients'"),
        ({"on_round_end": lambda self, server: None}, "on_round_end is not a hook"),
        ({"aggregate": lambda self, server: 2 * server.update}, "Change server.update in place"),
        ({"refine": lambda self, server: server.weights()}, "Change server.model in place"),
        ({"adjust_gradients": lambda self, client: [client.weights()]}, "Change the gradients in place"),
        ({"weigh": lambda self, server, weights: None}, "must return its result"),
        ({"needs": ("clasifier",)}, "Did you mean 'classifier'"),
    ],
)
def test_mistakes_in_a_method_are_named(members, message):
    with pytest.raises(UserError, match=message):
        fit(Net(), methods=[method("Mine", **members)])


def test_helpers_and_in_place_results_are_no_mistakes():
    class Halves(Method):
        def halve(self, server):
            server.update *= 0.5

        def weights(self):
            return None

        def aggregate(self, server):
            self.halve(server)
            return server.update.mul_(0.5)

    moved = weights_after(methods=[Halves()], rounds=1) - flat(Net())
    torch.testing.assert_close(4 * moved, weights_after(rounds=1) - flat(Net()))


def clip_if_long(self, server):
    if (length := server.update.norm()) > 1:
        server.update.div_(length)


def clip_gradients(self, client):
    torch.nn.utils.clip_grad_norm_(client.model.parameters(), 0.1)


@pytest.mark.parametrize(
    ("hook", "first", "second"),
    [
        ("aggregate", clip_if_long, lambda self, server: server.update.mul_(100)),
        ("adjust_gradients", clip_gradients, lambda self, client: client.pull_to_start(1)),
        (
            "refine",
            lambda _, s: s.model.head.bias.data.add_(1).sum(),
            lambda _, s: s.model.head.bias.data.mul_(2).sum(),
        ),
        ("select", lambda self, server, clients: clients[:2], lambda self, server, clients: clients[1:]),
        ("weigh", lambda _, __, w: {c: v + 1 for c, v in w.items()}, lambda _, __, w: {c: v * v for c, v in w.items()}),
        ("transform_upload", lambda *_: None, lambda *_: None),
    ],
)
def test_an_order_that_matters_never_hangs_on_a_name(hook, first, second):
    results = []
    for one, other in ("AB", "BA"):
        with pytest.raises(UserError, match=f"A and B .* whose {hook} runs first|B and A .* whose {hook} runs first"):
            fit(Net(), methods=[method(one, **{hook: first}), method(other, **{hook: second})])
        results.append(weights_after(methods=[method(one, **{hook: first}), method(other, order=1, **{hook: second})]))
    assert torch.equal(*results)


def test_methods_that_commute_need_no_order():
    odd = method("Odd", select=lambda self, server, clients: [client for client in clients if client != 1])
    small = method("Small", select=lambda self, server, clients: [client for client in clients if client != 3])
    pulls = method("Pulls", adjust_gradients=lambda self, client: client.pull_to_start(0.1))
    trainer = fit(Net(), methods=[odd, small, pulls, FedProx(), FedNova(), Scaffold(0.5)])
    assert trainer.history[-1]["clients/trained"] == 2


class SAM(Method):
    @torch.no_grad()
    def adjust_gradients(self, client):
        parameters = list(client.model.parameters())
        length = torch.cat([parameter.grad.flatten() for parameter in parameters]).norm()
        ascents = [0.5 * parameter.grad / length for parameter in parameters]
        torch._foreach_add_(parameters, ascents)
        client.recompute_gradients()
        torch._foreach_sub_(parameters, ascents)


class Hooked(Net):
    def on_train_start(self):
        pass


@pytest.mark.parametrize(("kind", "batches"), [(Net, 1), (Hooked, 1), (Net, 2)])
def test_a_hook_can_run_the_step_again(kind, batches):
    (data,) = federation((20,))
    options = {"norm": batches == 1}  # BatchNorm would see the halves apart
    expected = Net(**options)
    gradients = torch.autograd.grad(F.cross_entropy(expected(data.tensors[0]), data.tensors[1]), expected.parameters())
    statistics, length = (
        [buffer.clone() for buffer in expected.buffers()],
        torch.cat(list(map(torch.ravel, gradients))).norm(),
    )
    with torch.no_grad():
        torch._foreach_add_(list(expected.parameters()), gradients, alpha=0.5 / float(length))
    there = torch.autograd.grad(F.cross_entropy(expected(data.tensors[0]), data.tensors[1]), expected.parameters())
    fit(
        module := kind(**options),
        [data],
        rounds=1,
        methods=[SAM()],
        batch_size=20 // batches,
        accumulate_grad_batches=batches,
    )
    torch.testing.assert_close(flat(module), flat(Net(**options)) - 0.1 * torch.cat(list(map(torch.ravel, there))))
    torch.testing.assert_close(list(module.buffers())[:2], statistics[:2])


def test_a_manual_step_is_not_run_again():
    with pytest.raises(UserError, match=r"sam calls client\.recompute_gradients"):
        fit(Manual(), methods=[SAM()])


class Counts(Method):
    def prepare(self, client):
        client.state["visits"] = client.state.get("visits", 0) + 1
        if client.round == 3:
            client.state.clear()

    def survey(self, client):
        client.model.head.bias += 1
        if client.round != 3:
            client.state["surveys"] = client.state.get("surveys", 0) + 1
        counts = [client.state.get(name, 0) for name in ("visits", "surveys")]
        return Reply(individual={"counts": torch.tensor(counts), "bias": client.model.head.bias})

    def refine(self, server):
        visits = server.survey().visits
        assert all(torch.equal(visit.sent["bias"], server.model.head.bias + 1) for visit in visits)
        self.state.setdefault("seen", []).append({tuple(visit.sent["counts"].tolist()) for visit in visits})


def test_a_survey_sees_the_clients_state_and_leaves_the_model_alone():
    for rounds, devices in ((2, 1), (4, 2)):
        result = weights_after(methods=[counts := Counts()], rounds=rounds, devices=devices, out="run", resume=True)
    assert counts.state["seen"] == [{(1, 1)}, {(2, 2)}, {(0, 0)}, {(1, 1)}]
    assert torch.equal(result, weights_after(rounds=4))


def test_an_upload_can_be_transformed_and_combined_by_another_rule():
    class Signs(Method):
        def transform_upload(self, client, upload):
            upload.change.update.sign_()
            upload.change_bytes = 11

    class Median(Method):
        def combine_uploads(self, server, uploads):
            return Change(
                torch.stack([upload.change.update for upload in uploads]).median(0).values, uploads[0].change.statistics
            )

    clients, options = federation((8, 8, 8)), {"rounds": 1}
    signs = [(weights_after(clients=[client], **options) - flat(Net())).sign() for client in clients]
    trainer = fit(module := Net(), clients, methods=[Signs(), Median()], devices=2, **options)
    torch.testing.assert_close(flat(module) - flat(Net()), torch.stack(signs).sum(0).sign())
    assert trainer.history[-1]["comm/bytes_up"] == 33


def test_local_tensors_stay_with_their_client_and_cost_no_traffic():
    own_head = method("OwnHead", keep_local=lambda self, model, head: ["head.weight", "head.bias"])
    clients, body, heads = federation((8, 8)), Net().body.state_dict(), [Net().head for _ in range(2)]
    for _ in range(3):
        bodies = []
        for client, head in zip(clients, heads, strict=True):
            (local := Net()).body.load_state_dict(body)
            local.head = head
            local.zero_grad()
            local.training_step(client.tensors, 0).backward()
            local.configure_optimizers().step()
            bodies.append(local.body.state_dict())
        body = {name: (bodies[0][name] + bodies[1][name]) / 2 for name in body}
    trainer = fit(module := Net(), clients, methods=[own_head], devices=2)
    torch.testing.assert_close(module.body.state_dict(), body)
    assert torch.equal(module.head.weight, Net().head.weight) and trainer.history[-1]["comm/bytes_up"] == 2 * 4 * 56


@pytest.mark.parametrize("place", ["upload sizes", "bytes up", "bytes down"])
def test_check_uploads_fails_when_counting_is_removed(place, monkeypatch):
    from fl_lightning.server import sampling
    from fl_lightning.server.current_round import CurrentRound

    receive = CurrentRound.receive

    def without_replies(self, uploads):
        receive(self, uploads)
        self.result.costs.bytes_up -= sum(sum(upload.reply_bytes.values()) for upload in uploads.each)

    removal = {
        "upload sizes": (Reply, "sizes", lambda self: {}),
        "bytes up": (CurrentRound, "receive", without_replies),
        "bytes down": (sampling, "size_of", lambda message: 0),
    }
    monkeypatch.setattr(*removal[place])
    with pytest.raises(AssertionError, match="miscounted"):
        testing.check_uploads(Scaffold)
