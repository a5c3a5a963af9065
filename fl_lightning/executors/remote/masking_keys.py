"""A site's key for secure aggregation, and how it makes sure of the other sites'.

The coordinator passes these keys on, and signs all certificates. So a key counts only if it is signed by the holder of
a certificate that the site has got by another way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from fl_common.errors import UserError
from fl_common.files import atomic
from fl_lightning.executors.pairwise_masks import PairSecrets
from fl_lightning.executors.remote.requests import Refused, SignedKey

KEY_FILE = "masking.key"


@dataclass(frozen=True)
class Identity:
    private_key: Path  # of the site's certificate
    peers: Path  # a folder with NAME.crt for each of the other sites


class MaskingKeys:
    def __init__(self, name: str, names: Sequence[str], identity: Identity | None, folder: Path) -> None:
        if identity is None:
            raise UserError("SecureAggregation needs the site's identity, which `fl-lightning deploy join` gives it.")
        self._name, self._names = name, list(names)
        self._peers = {other: _public_key_of(other, identity.peers) for other in names if other != name}
        self._own = _kept_key(folder / KEY_FILE)
        signer: Any = load_pem_private_key(identity.private_key.read_bytes(), password=None)
        public = self._own.public_key().public_bytes_raw().hex()
        self.signed = SignedKey(public, signer.sign(_statement(name, public), PKCS1v15(), SHA256()).hex())

    def shared_with(self, keys: Sequence[SignedKey]) -> PairSecrets:
        """`keys` has one for each site, in the experiment's order."""
        if len(keys) != len(self._names):
            raise Refused("keys", "it does not bring a masking key for each site")
        public_keys = {}
        for client, (name, key) in enumerate(zip(self._names, keys, strict=True)):
            if name == self._name:
                continue
            try:
                statement = _statement(name, key.public)
                self._peers[name].verify(bytes.fromhex(key.signature), statement, PKCS1v15(), SHA256())
            except (InvalidSignature, ValueError):
                raise Refused("keys", f"the masking key of {name} is not signed by the holder of {name}.crt") from None
            public_keys[client] = X25519PublicKey.from_public_bytes(bytes.fromhex(key.public))
        return PairSecrets(self._names.index(self._name), self._own, public_keys)


def _statement(name: str, public: str) -> bytes:
    return f"fl_lightning: the masking key of {name} is {public}".encode()


def _public_key_of(name: str, peers: Path) -> Any:
    file = peers / f"{name}.crt"
    try:
        return x509.load_pem_x509_certificate(file.read_bytes()).public_key()
    except (OSError, ValueError) as error:
        raise UserError(
            f"SecureAggregation needs the certificate of {name} as {file}. Get it from that site itself, where it is "
            "startup/client.crt, and not through the coordinator, which could make one up."
        ) from error


def _kept_key(file: Path) -> X25519PrivateKey:
    """It outlasts a restart, so that the other sites' masks still cancel. Whoever made the kit does not know it."""
    if not file.exists():
        content = X25519PrivateKey.generate().private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        with atomic(file, durable=True) as partial:
            partial.touch(mode=0o600)
            partial.write_bytes(content)
    key = load_pem_private_key(file.read_bytes(), password=None)
    assert isinstance(key, X25519PrivateKey)
    return key
