"""The bytes of frozen tensors that the server has changed, which a client must fetch before it works again."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fl_lightning.core.working_model import WorkingModel


@dataclass
class Downloads:
    changes: dict[str, tuple[int, int]] = field(default_factory=dict)  # by tensor: its checksum, and the count then
    fetched: dict[int, int] = field(default_factory=dict)  # by client: the count of changes at its last download

    def copy(self) -> "Downloads":
        return Downloads(dict(self.changes), dict(self.fetched))

    def catch_up(self, working: WorkingModel, clients: Sequence[int]) -> dict[int, int]:
        """The bytes that each of the clients fetches now."""
        values, count = working.start.others, max((own for _, own in self.changes.values()), default=0)
        for name in sorted(working.start.changed_others - set(working.tensors.local)):
            checksum = zlib.crc32(values[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            if name not in self.changes or self.changes[name][0] != checksum:
                self.changes[name] = checksum, (count := count + 1)
        sizes = {
            client: sum(
                values[name].nbytes for name, (_, at) in self.changes.items() if at > self.fetched.get(client, 0)
            )
            for client in clients
        }
        self.fetched |= dict.fromkeys(clients if count else (), count)
        return sizes
