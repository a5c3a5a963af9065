"""Masks that cancel in a cohort's sum: Bonawitz et al., CCS 2017, without the recovery from dropouts.

Each pair of clients shares a secret by X25519. HKDF-SHA256 makes a key of it for one term of one attempt, and AES-CTR
stretches that to the term's length. One client of the pair adds the result and the other subtracts it.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

CHUNK = 1 << 16  # words made at a time, to stay in the cache


class PairSecrets:
    """What one client shares with each of the others."""

    def __init__(self, client: int, own_key: X25519PrivateKey, public_keys: Mapping[int, X25519PublicKey]) -> None:
        self.client = client
        self._secrets = {other: own_key.exchange(key) for other, key in public_keys.items() if other != client}

    @classmethod
    def simulated(cls, client: int, cohort: Sequence[int]) -> "PairSecrets":
        """Anybody can compute these keys. A simulation shows the cost and the rounding, and protects nothing."""
        return cls(client, _simulated_key(client), {other: _simulated_key(other).public_key() for other in cohort})

    def add_masks(self, words: Tensor, cohort: Sequence[int], purpose: bytes, *, further_bits: int) -> None:
        """In place, to int64 on the CPU: masks of 64 bits to the first row, and of `further_bits` to the others.

        They cancel if all of the cohort add theirs for this purpose.
        """
        for other in cohort:
            if other == self.client:
                continue
            key = HKDF(SHA256(), length=32, salt=None, info=purpose).derive(self._secrets[other])
            stream = Cipher(
                algorithms.AES(key), modes.CTR(bytes(16))
            ).encryptor()  # the key is new, so no nonce is needed
            for position, row in enumerate(words):
                for part in row.split(CHUNK):
                    mask = torch.from_numpy(np.frombuffer(stream.update(bytes(part.nbytes)), "<i8").astype(np.int64))
                    if position:
                        mask &= (1 << further_bits) - 1
                    part.add_(mask, alpha=1 if self.client < other else -1)


def _simulated_key(client: int) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(hashlib.sha256(f"simulated client {client}".encode()).digest())
