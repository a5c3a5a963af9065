"""Sums that come out the same in any order, and so on any number of workers."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fl_lightning.core.messages import Gram, Key
from fl_lightning.runtime.team import Team

CHUNK = 1 << 16  # values converted at a time, to stay in the cache
NARROW_SCALE = 2.0**40  # float32 and below: one int64 a value
HIGH_SCALE, LOW_SCALE = 2.0**10, 2.0**40  # float64: two int64 a value, in steps of 2^-50
GRAM_SCALE = 2.0**15
GRAM_BLOCK = 1024


Term = tuple[Tensor | Gram, float]  # a value and its factor
Form = tuple[str, tuple[int, ...], torch.dtype]


class _FixedPointSum:
    def __init__(self, form: Form, device: torch.device) -> None:
        _, self.shape, self.dtype = form
        self.wide = self.dtype == torch.float64 or not self.dtype.is_floating_point
        self.total = torch.zeros(1 + self.wide, math.prod(self.shape), dtype=torch.int64, device=device)

    def add(self, value: Tensor, factor: float) -> None:
        flat = value.detach().reshape(-1).to(self.total.device)
        chunk = max(len(flat), 1) if flat.is_cuda else CHUNK
        for part, total in zip(flat.split(chunk), self.total.split(chunk, 1), strict=True):
            if self.wide:
                scaled = part.double() * (factor * HIGH_SCALE)
                high = scaled.trunc()
                total[0] += high.long()
                total[1] += scaled.sub_(high).mul_(LOW_SCALE).long()
            else:
                total[0] += (part.float() * (factor * NARROW_SCALE)).long()

    def value(self) -> Tensor:
        if self.wide:
            exact = (self.total[0].double() + self.total[1].double() / LOW_SCALE) / HIGH_SCALE
            return exact.view(self.shape)
        return self.total[0].float().div_(NARROW_SCALE).view(self.shape)


class _GramSum:
    def __init__(self, form: Form, device: torch.device) -> None:
        self.total = torch.zeros(form[1], dtype=torch.float64, device=device)
        self._waiting: list[Tensor] = []

    def add(self, value: Gram, factor: float) -> None:
        for rows in value.rows.split(GRAM_BLOCK):
            self._waiting.append(rows)
            if sum(map(len, self._waiting)) >= GRAM_BLOCK:
                self.flush()

    def flush(self) -> None:
        if self._waiting:
            rows = torch.cat(self._waiting).to(self.total).mul_(GRAM_SCALE).round_()
            self._waiting = []
            for start in range(0, len(self.total), GRAM_BLOCK):  # the upper triangle is enough
                self.total[start : start + GRAM_BLOCK, start:].addmm_(
                    rows[:, start : start + GRAM_BLOCK].T, rows[:, start:]
                )

    def value(self) -> Tensor:
        for start in range(0, len(self.total), GRAM_BLOCK):
            end = start + GRAM_BLOCK
            self.total[end:, start:end] = self.total[start:end, end:].T
        return self.total.div_(GRAM_SCALE**2)


class Sums:
    """One rank's named running sums of at most `terms` terms each."""

    def __init__(self, terms: int, device: torch.device) -> None:
        self.terms, self.device = terms, device
        self.forms: dict[Key, Form] = {}
        self._sums: dict[Key, Any] = {}

    def add(self, terms: Mapping[Any, Term]) -> bool:
        """Add all of the terms; or none, if one is not finite or could overflow."""
        if not all(self._fits(*term) for term in terms.values()):
            return False
        for name, (value, factor) in terms.items():
            if isinstance(value, Gram):
                form: Form = ("gram", (value.rows.shape[1],) * 2, torch.float64)
            else:
                form = ("fixed", tuple(value.shape), value.dtype)
            self._sum(name, form).add(value, factor)
        return True

    def _fits(self, value: Tensor | Gram, factor: float) -> bool:
        if isinstance(value, Gram):
            value, limit = value.rows, 1.001
        else:
            narrow = value.is_floating_point() and value.dtype != torch.float64
            limit = 2.0**62 / (NARROW_SCALE if narrow else HIGH_SCALE) / self.terms
        if not value.numel():
            return True
        low, high = torch.stack(torch.aminmax(value)).tolist()
        return bool(abs(low * factor) < limit and abs(high * factor) < limit)  # false for NaN

    def _sum(self, name: Key, form: Form) -> Any:
        if self.forms.setdefault(name, form) != form:
            raise ValueError(
                f"Clients sent {name} in different shapes or types: {self.forms[name][1:]} and {form[1:]}."
            )
        if name not in self._sums:
            self._sums[name] = (_GramSum if form[0] == "gram" else _FixedPointSum)(form, self.device)
        return self._sums[name]

    def flush(self) -> None:
        for running in self._sums.values():
            if isinstance(running, _GramSum):
                running.flush()

    def reduce(self, team: Team, forms: Mapping[Key, Form]) -> dict[Any, Tensor]:
        """The totals over all ranks, on rank 0. `forms` lists the sums that any rank holds."""
        sums = {name: self._sum(name, form) for name, form in forms.items()}
        fixed = [running for running in sums.values() if isinstance(running, _FixedPointSum)]
        if team.size > 1 and fixed:
            joined = torch.cat([running.total.view(-1) for running in fixed])
            team.add_up(joined)
            for running, part in zip(fixed, joined.split([running.total.numel() for running in fixed]), strict=True):
                running.total = part.view_as(running.total)
        for running in sums.values():
            if isinstance(running, _GramSum):
                team.add_up(running.total)
        return {} if team.rank else {name: running.value() for name, running in sums.items()}
