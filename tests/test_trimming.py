import copy

import timm
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from fl_lightning import trim_convolutions


def assert_same_after_a_step(full, trimmed, x, **tolerance):
    for model in (full, trimmed):
        model(x).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(trimmed(x), full(x), **tolerance)
    torch.testing.assert_close(trimmed.state_dict(), full.state_dict(), **tolerance)


@settings(max_examples=150)
@given(st.integers(1, 3), st.sampled_from([1, 2]), st.booleans(), st.data())
def test_any_convolution_keeps_its_outputs_and_gradients(axes, groups, bias, data):
    size, kernel, stride, dilation, padding = (
        data.draw(st.tuples(*[st.integers(low, high)] * axes)) for low, high in ((1, 4), (1, 5), (1, 3), (1, 2), (0, 4))
    )
    assume(all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(size, padding, dilation, kernel, strict=True)))
    full = getattr(nn, f"Conv{axes}d")(2, 4, kernel, stride, padding, dilation, groups, bias).double()
    trimmed, x = copy.deepcopy(full), torch.randn(2, 2, *size).double()
    trim_convolutions(trimmed, x)
    assert_same_after_a_step(full, trimmed, x)


def test_resnet18_at_32_px():
    full, x = (
        timm.create_model("resnet18", num_classes=10, zero_init_last=False).double().eval(),
        torch.randn(3, 3, 32, 32).double(),
    )
    trimmed = copy.deepcopy(full)
    assert trim_convolutions(trimmed, x) == 3 * 8 * 512 * 512 + 5 * 256 * 512
    assert trimmed.layer3[1].conv1._form == "two by two"
    assert_same_after_a_step(full, trimmed, x)
    larger = torch.randn(1, 3, 70, 70).double()
    torch.testing.assert_close(trimmed(larger), full(larger))


def test_full_kernels_load_into_a_trimmed_layer():
    trimmed, other = nn.Conv2d(2, 2, 3, padding="same"), nn.Conv2d(2, 2, 3, padding="same")
    assert trim_convolutions(trimmed, torch.zeros(1, 2, 1, 5)) == 2 * 2 * 6
    trimmed.load_state_dict(other.state_dict())
    torch.testing.assert_close(trimmed.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_a_kernel_that_is_whole_is_held_once():
    trimmed, other = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(2, 3, 3, padding=1)
    trim_convolutions(trimmed, torch.zeros(1, 2, 2, 2))
    trimmed.load_state_dict(other.state_dict())
    assert trimmed._full is None and torch.equal(trimmed.state_dict()["weight"], other.weight)


def test_tied_kernels_and_other_paddings_are_left_alone():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, 1, 1, padding_mode="replicate")
    )
    model[1].weight = model[0].weight
    assert trim_convolutions(model, torch.zeros(1, 2, 1, 1)) == 0


def test_a_kernel_that_forward_reads_in_another_way_stays_whole():
    class Scaled(nn.Sequential):
        def forward(self, images):
            return super().forward(images.to(self[1].weight.dtype)) / self[0].weight.norm()

    model, images = Scaled(nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)), torch.randn(3, 2, 1, 1)
    expected = model(images)
    assert trim_convolutions(model, images) == 2 * 2 * 8  # of the second layer
    torch.testing.assert_close(model(images), expected)


def test_a_layer_that_keeps_its_kernel_under_another_name_is_left_alone():
    layer = nn.Conv2d(2, 2, 3, padding=1)
    layer.raw = layer.weight
    del layer.weight
    layer.register_forward_pre_hook(lambda own, _: setattr(own, "weight", 2 * own.raw))
    assert trim_convolutions(layer, torch.zeros(1, 2, 1, 1)) == 0
