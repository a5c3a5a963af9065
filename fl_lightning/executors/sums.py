"""Sums that come out the same in any order, and so on any number of workers."""

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from fl_lightning.core.masked import WORDS, Coding, MaskedTerm
from fl_lightning.core.messages import MODEL, Gram, Key
from fl_lightning.executors.integer_coding import GRAM_SCALE, HIGH_SCALE, LOW_SCALE, NARROW_SCALE, count_values, decoded

if TYPE_CHECKING:
    from fl_lightning.executors.local.team import Team

CHUNK = 1 << 16  # values converted at a time, to stay in the cache
GRAM_BLOCK = 1024


LEAST_STEPS = 2.0**18  # of a term's largest value, or it goes into a sum with finer steps
SHIFT, MOST_SHIFT = 20, 200  # in powers of two, from one such sum to the next
REMAINDER_SHIFT, MOST_REMAINDER_SHIFT = 60, 900  # the same for precise terms, within the range of float64

Term = tuple[Tensor | Gram, float]  # a value and its factor
Form = tuple[str, tuple[int, ...], torch.dtype]
Bin = tuple[Key, int]  # a sum's terms of one magnitude, which are shifted by so many powers of two


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype == torch.float64 or not dtype.is_floating_point


class _FixedPointSum:
    def __init__(self, form: Form, device: torch.device, shift: int) -> None:
        _, self.shape, dtype = form
        self.wide, self.shift = _is_wide(dtype), shift
        self.total = torch.zeros(1 + self.wide, math.prod(self.shape), dtype=torch.int64, device=device)

    def add(self, value: Tensor, factor: float) -> None:
        flat, factor = value.detach().reshape(-1).to(self.total.device), factor * 2.0**self.shift
        chunk = max(len(flat), 1) if flat.is_cuda else CHUNK
        for part, total in zip(flat.split(chunk), self.total.split(chunk, 1), strict=True):
            if self.wide:
                scaled = part.double() * (factor * HIGH_SCALE)
                high = scaled.trunc()
                total[0] += high.long()
                total[1] += scaled.sub_(high).mul_(LOW_SCALE).long()
            else:
                total[0] += ((part.double() if self.shift else part.float()) * (factor * NARROW_SCALE)).long()

    def value(self) -> Tensor:
        if self.wide:
            exact = (self.total[0].double() + self.total[1].double() / LOW_SCALE) / (HIGH_SCALE * 2.0**self.shift)
            return exact.view(self.shape)
        total = self.total[0].double() if self.shift else self.total[0].float()
        return total.div_(NARROW_SCALE * 2.0**self.shift).float().view(self.shape)


class _GramSum:
    def __init__(self, form: Form, device: torch.device) -> None:
        self.total = torch.zeros(form[1], dtype=torch.float64, device=device)
        self._waiting: list[Tensor] = []

    def add(self, value: Gram, factor: float) -> None:
        if value.product is not None:
            self.total += value.product.to(self.total) * GRAM_SCALE**2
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


class _MaskedSum:
    """Its integers wrap around, and mean something only once every client's term is in."""

    def __init__(self, form: Form, device: torch.device) -> None:
        self._coding = cast(Coding, form[0].removeprefix("masked "))
        self._shape = list(form[1])
        size = WORDS[self._coding], count_values(self._coding, self._shape)
        self.total = torch.zeros(size, dtype=torch.int64, device=device)

    def value(self) -> Tensor:
        return decoded(self.total, self._coding, self._shape)


class Sums:
    """One rank's named running sums of at most `terms` terms each.

    A term that is too small or too large for the usual steps goes into a sum with other steps. That depends on the
    term alone, so the order still cannot matter.
    """

    def __init__(self, terms: int, device: torch.device) -> None:
        self.terms, self.device = terms, device
        self.forms: dict[Bin, Form] = {}
        self._sums: dict[Bin, Any] = {}

    def add(self, terms: Mapping[Key, Term], precise: Collection[Key] = ()) -> bool:
        """Add all of the terms; or none, if one is not finite or the model's change is so large that it diverged.

        Of the `precise` ones no digit is lost, however small a value is beside the others.
        """
        shifts = {key: self._shift_for(*term) for key, term in terms.items()}
        if any(shift is None or (shift < 0 and key[0] == MODEL) for key, shift in shifts.items()):
            return False
        for key, (value, factor) in terms.items():
            if isinstance(value, Gram):
                form: Form = ("gram", (value.rows.shape[1],) * 2, torch.float64)
            else:
                form = ("fixed", tuple(value.shape), value.dtype)
            self._sum((key, shifts[key] or 0), form).add(value, factor)
            if key in precise and isinstance(value, Tensor) and value.dtype == torch.float64:
                self._add_remainder(key, form, value * factor, shifts[key] or 0)
        return True

    def _add_remainder(self, key: Key, form: Form, value: Tensor, shift: int) -> None:
        """What the steps at `shift` cut off goes into a sum with finer steps, and so on."""
        while shift < MOST_REMAINDER_SHIFT:
            steps = HIGH_SCALE * LOW_SCALE * 2.0**shift
            value, shift = value - (value * steps).trunc() / steps, shift + REMAINDER_SHIFT
            if not value.any():
                return
            self._sum((key, shift), form).add(value, 1.0)

    def add_masked(self, term: MaskedTerm) -> None:
        assert term.words is not None
        form = (f"masked {term.coding}", tuple(term.shape), torch.int64)
        self._sum(((term.owner, term.name), 0), form).total += term.words.to(self.device)

    def _shift_for(self, value: Tensor | Gram, factor: float) -> int | None:
        values = value.rows if isinstance(value, Gram) else value
        if not values.numel():
            return 0
        low, high = torch.stack(torch.aminmax(values)).tolist()
        if not math.isfinite(peak := abs(factor) * max(abs(low), abs(high))):
            return None
        if isinstance(value, Gram):
            return 0 if peak < 1.001 else None
        coarse, fine = (HIGH_SCALE, HIGH_SCALE * LOW_SCALE) if _is_wide(value.dtype) else (NARROW_SCALE, NARROW_SCALE)
        shift = 0
        while peak * 2.0**shift * coarse * self.terms >= 2.0**62:
            shift -= SHIFT
        while 0 < peak * 2.0**shift * fine < LEAST_STEPS and 0 <= shift < MOST_SHIFT:
            shift += SHIFT
        return shift

    def _sum(self, own: Bin, form: Form) -> Any:
        key, shift = own
        if other := next((other for (name, _), other in self.forms.items() if name == key and other != form), None):
            raise ValueError(f"Clients sent {key} in different shapes or types: {other[1:]} and {form[1:]}.")
        if own not in self._sums:
            self.forms[own] = form
            if form[0] == "fixed":
                self._sums[own] = _FixedPointSum(form, self.device, shift)
            else:
                self._sums[own] = (_GramSum if form[0] == "gram" else _MaskedSum)(form, self.device)
        return self._sums[own]

    def flush(self) -> None:
        for running in self._sums.values():
            if isinstance(running, _GramSum):
                running.flush()

    def reduce(self, team: "Team", forms: Mapping[Bin, Form]) -> dict[Key, Tensor]:
        """The totals over all ranks, on rank 0. `forms` lists the sums that any rank holds."""
        sums = [self._sum(own, forms[own]) for own in sorted(forms)]
        fixed = [running for running in sums if isinstance(running, _FixedPointSum | _MaskedSum)]
        if team.size > 1 and fixed:
            joined = torch.cat([running.total.view(-1) for running in fixed])
            team.add_up(joined)
            for running, part in zip(fixed, joined.split([running.total.numel() for running in fixed]), strict=True):
                running.total = part.view_as(running.total)
        for running in sums:
            if isinstance(running, _GramSum):
                team.add_up(running.total)
        return self.totals() if team.rank == 0 else {}

    def totals(self) -> dict[Key, Tensor]:
        """Ask once, after `flush`."""
        totals: dict[Key, Tensor] = {}
        for key, shift in sorted(self._sums):
            value = self._sums[key, shift].value()
            totals[key] = totals[key] + value if key in totals else value
        return totals
