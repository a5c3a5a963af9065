"""SecureAggregation between processes, to which only bytes travel."""

import shutil
from datetime import datetime
from functools import cache
from pathlib import Path

import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fl_lightning import UserError
from fl_lightning.core.messages import Upload
from fl_lightning.executors.remote.masking_keys import Identity, MaskingKeys
from fl_lightning.executors.remote.requests import Prepare, Work
from fl_lightning.methods import AFL, Scaffold, SecureAggregation
from remote_sites import Federation, Hospital, SetUpBySite, assert_same_bits, simulated
from support import Net

NAMES = ["north", "south", "east", "west"]


@cache
def key_and_certificate(name):
    key, subject = rsa.generate_private_key(65537, 1024), x509.Name.from_rfc4514_string(f"CN={name}")
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, datetime(2020, 1, 1), datetime(2099, 1, 1))
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, builder.sign(key, hashes.SHA256()).public_bytes(pem)


@pytest.fixture
def sites():
    """The options of a federation whose sites have each other's certificates."""
    Path("peers").mkdir()
    for name in NAMES:
        key, certificate = key_and_certificate(name)
        Path(f"{name}.key").write_bytes(key)
        Path(f"peers/{name}.crt").write_bytes(certificate)
    own = {name: {"site": {"identity": Identity(Path(f"{name}.key"), Path("peers"))}} for name in NAMES}
    return {"names": NAMES, "own": own}


def secure():
    return [Scaffold(), SecureAggregation()]


def job_in(request):
    return request.question.job if isinstance(request.question, Work) else None


@pytest.mark.parametrize(
    ("methods", "options"),
    [(secure, {"clients_per_round": 3}), (lambda: [AFL(width=16), SecureAggregation()], {"rounds": 0})],
)
def test_masked_sites_end_in_the_bits_of_the_simulation_and_send_nothing_plain(sites, methods, options):
    _, federation = assert_same_bits(lambda: Net(norm=True), methods, **sites, **options)
    uploads = [own for name in NAMES for own in federation.answers(name) if isinstance(own, Upload)]
    assert len(uploads) >= len(NAMES) and all(own.masked for own in uploads)
    assert not any(own.change or own.logged or own.drift or own.loss == own.loss for own in uploads)
    assert not any(reply.summed or reply.individual for own in uploads for reply in own.replies.values())
    assert Path("north/masking.key").stat().st_mode & 0o777 == 0o600


def test_a_site_that_is_killed_in_a_round_comes_back_with_masks_that_still_cancel(sites):
    def kill_once(name, request):
        if name == "south" and (job := job_in(request)) and job.round == 2 and "south" in federation.processes:
            federation.restart("south")
            return False

    with Federation(Net, secure, **sites) as federation:
        federation.start("south", later=True)
        federation.on_request = kill_once
        trainer = federation.fit()
        assert "south" not in federation.processes
    assert trainer.summary["weights_sha256"] == simulated(Net(), secure(), names=NAMES).summary["weights_sha256"]


def with_the_coordinators_key(name, request):
    """It signs under a certificate of its own making."""
    if isinstance(request.question, Prepare):
        Path("made-up.key").write_bytes(key_and_certificate("made-up")[0])
        made_up = MaskingKeys("south", NAMES, Identity(Path("made-up.key"), Path("peers")), Path("made-up"))
        request.question.masking_keys[1] = made_up.signed


def with_another_key_under_the_signature(name, request):
    if isinstance(request.question, Prepare):
        request.question.masking_keys[1].public = X25519PrivateKey.generate().public_key().public_bytes_raw().hex()


def without_masks(name, request):
    if job := job_in(request):
        vars(job)["masking"] = None


def with_all_the_weight_on_north(name, request):
    if job := job_in(request):
        vars(job)["aggregation_weight"] = float(name == "north")


def again_without_west(name, request):
    if (job := job_in(request)) and job.kind == "evaluate" and job.round == 2:
        vars(job).update(round=1)
        job.masking.cohort.pop(3 if name != "west" else 0)


def with_another_model_for_north(name, request):
    if name == "north" and job_in(request) and request.question.weights is not None:
        request.question.weights = torch.zeros_like(request.question.weights)


@pytest.mark.parametrize(
    ("dishonesty", "message"),
    [
        (with_the_coordinators_key, "masking key does not match"),
        (with_another_key_under_the_signature, "masking key does not match"),
        (without_masks, "not one that its experiment describes"),
        (with_all_the_weight_on_north, "not one that its experiment describes"),
        (again_without_west, "not one that its experiment describes"),
        (with_another_model_for_north, "masks do not cancel"),
    ],
)
def test_the_coordinator_cannot_single_out_a_site(sites, dishonesty, message):
    with Federation(Net, lambda: [SecureAggregation()], **sites) as federation:
        federation.on_request = dishonesty
        with pytest.raises(UserError, match=message):
            federation.fit()


def test_a_misshapen_term_and_a_quorum_are_refused(sites):
    def cut_short(name, answer):
        if name == "east" and isinstance(answer.content, Upload):
            answer.content.masked[0].words = answer.content.masked[0].words[:, 1:].clone()

    with Federation(Net, secure, **sites) as federation:
        with pytest.raises(UserError, match="Leave out --quorum"):
            federation.fit(quorum=3)
        federation.on_answer = cut_short
        with pytest.raises(UserError, match="east's answer is refused: a term has the shape"):
            federation.fit()


def test_a_site_does_not_begin_without_the_others_certificates(sites):
    shutil.move("peers/east.crt", "east.crt")
    with pytest.raises(UserError, match=r"certificate of east .* not through the coordinator"):
        MaskingKeys("north", NAMES, sites["own"]["north"]["site"]["identity"], Path("north"))


@pytest.mark.parametrize("methods", [lambda: [SecureAggregation()], lambda: [AFL(), SecureAggregation()]])
def test_sites_with_datamodules_their_own_setup_and_kept_state(sites, methods):
    """The server sets its module up on its own DataModule, as the simulation does on the largest client's."""
    options = {"local_state": "keep", "local_steps": 2}
    with Federation(lambda: SetUpBySite(momentum=0.9), methods, Hospital, **sites, **options) as federation:
        remote = federation.fit(test=Hospital("west"))
    local = simulated(SetUpBySite(momentum=0.9), methods(), Hospital, Hospital("west"), names=NAMES, **options)
    assert remote.summary["weights_sha256"] == local.summary["weights_sha256"]
