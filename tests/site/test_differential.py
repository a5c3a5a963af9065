"""Every module ends with the weights of FedAvg around a stock Trainer, on one worker and on two."""

import random

import pytest

from oracle import assert_trains_as_stock
from zoo import GAN, ZOO, SizedInSetup, random_mix

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("kind", ZOO, ids=lambda kind: kind.__name__)
def test_the_zoo(kind):
    assert_trains_as_stock(kind)


@pytest.mark.parametrize("kind", [ZOO[0], SizedInSetup, GAN], ids=lambda kind: kind.__name__)
def test_local_steps_are_max_steps(kind):
    assert_trains_as_stock(kind, local_steps=6)


@pytest.mark.parametrize("options", [{"gradient_clip_val": 0.2}, {"accumulate_grad_batches": 3}], ids=str)
def test_the_trainers_own_options(options):
    assert_trains_as_stock(ZOO[0], **options)


@pytest.mark.parametrize("seed", range(24))
def test_random_mixes_of_hooks_schedulers_and_optimisers(seed):
    kind, options = random_mix(random.Random(seed))
    assert_trains_as_stock(lambda: kind(norm=seed % 2, dropout=0.2), **options)
