"""The hooks by which a method weighs, revises and combines the uploads."""

import pytest
import torch

from fl_lightning import UserError
from fl_lightning.methods import Change, Method
from support import Net, federation, fit


def test_a_client_without_weight_does_not_reach_the_buffers():
    class OnlyTheFirst(Method):
        def weigh(self, server, weights):
            return {client: float(client == 0) for client in weights}

    weighed, alone = Net(norm=True), Net(norm=True)
    fit(weighed, federation(), methods=[OnlyTheFirst()])
    fit(alone, federation()[:1])
    torch.testing.assert_close(weighed.state_dict(), alone.state_dict())


def test_an_upload_that_a_method_removes_does_not_count():
    class KeepsTheFirst(Method):
        def revise_uploads(self, server, uploads):
            del uploads[1:]

    revised, alone = Net(norm=True), Net(norm=True)
    fit(revised, federation(), methods=[KeepsTheFirst()])
    fit(alone, federation()[:1])
    torch.testing.assert_close(revised.state_dict(), alone.state_dict())


def test_a_change_without_buffers_leaves_them_to_the_mean():
    class Mean(Method):
        def combine_uploads(self, server, uploads):
            return Change(update=torch.stack([upload.change.update for upload in uploads]).mean(0))

    modules = [Net(norm=True), Net(norm=True)]
    for module, methods in zip(modules, ([], [Mean()]), strict=True):
        fit(module, methods=methods, weighting="uniform")
    torch.testing.assert_close(modules[1].state_dict(), modules[0].state_dict())


def test_weights_that_leave_out_a_client_are_refused():
    class Forgets(Method):
        def weigh(self, server, weights):
            return {0: 1.0}

    with pytest.raises(UserError, match="a weight for each client"):
        fit(Net(), methods=[Forgets()])
