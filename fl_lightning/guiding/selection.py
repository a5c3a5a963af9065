"""For each of the clients' classes, the nearest classes of a public set."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from fl_common.errors import UserError, check_choice
from fl_common.files import read_json, write_json

LEVELS = ("low", "medium", "high")
MATCHES_PER_CLASS = 4


class Match(BaseModel):
    id: str
    name: str = ""
    similarity: Annotated[float, Field(allow_inf_nan=False)] = 0.0


@dataclass
class Selection:
    """The nearest public classes for each of the clients' classes.

    Args:
        source: Who or what chose them.
        matches: For each class's name, its nearest public classes, best first. Each has an `id`, a `name` and a
            `similarity`.
    """

    source: str
    matches: dict[str, list[Match]]

    def save(self, path: str | Path) -> None:
        """Write the selection to `path` as JSON."""
        matches = {name: [match.model_dump() for match in found] for name, found in self.matches.items()}
        write_json(Path(path), {"source": self.source, "matches": matches})

    @classmethod
    def load(cls, path: str | Path) -> "Selection":
        """Read a selection from the JSON file at `path`, such as a run's guiding.json."""
        try:
            return TypeAdapter(cls).validate_python({"source": str(path)} | read_json(Path(path)))
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{path} is not a selection: {'.'.join(map(str, problem['loc']))}: {problem['msg']}."
            ) from error

    def choose(self, count: int, public_ids: Sequence[str], level: str = "low", seed: int = 0) -> list[str]:
        """Return the ids of the guiding classes: all first choices before any second, and the most similar first.

        Args:
            count: The most classes to return.
            public_ids: The classes of the public set.
            level: The paper's task heterogeneity. "low" takes the nearest classes, "medium" replaces the worse half by
                random classes, and "high" replaces all.
            seed: Seeds the random classes.
        """
        check_choice("guide level", level, LEVELS)
        if not 2 <= count <= len(public_ids):
            raise UserError(f"--guide-classes must be from 2 to {len(public_ids)}, the public set's size, not {count}.")
        ranked = sorted((rank, -m.similarity, m.id) for found in self.matches.values() for rank, m in enumerate(found))
        nearest = list(dict.fromkeys(entry[2] for entry in ranked))[:count]
        if unknown := [name for name in nearest if name not in public_ids]:
            raise UserError(f"The selection names {unknown[0]!r}, which is not a class of the public set.")
        kept = {"low": nearest, "medium": nearest[: (len(nearest) + 1) // 2], "high": []}[level]
        others = sorted(set(public_ids) - set(kept))
        return kept + random.Random(seed).sample(others, len(nearest) - len(kept) if kept else count)
