"""JSON without repeated keys or endless nesting. This module imports nothing heavy."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from fl_common.errors import UserError


def parsed_json(text: str, path: Path | str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise UserError(
            f"{path} is nested deeper than the limit of about {sys.getrecursionlimit():,} levels."
        ) from None
    except ValueError as error:
        raise UserError(f"Could not read {path} as JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return content
