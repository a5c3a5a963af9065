"""The version that every stored format carries."""

from pathlib import Path

from fl_common.errors import UserError

FORMAT_VERSION = 1


def check_version(found: object, path: Path) -> None:
    if found != FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {found!r}, and this release reads version {FORMAT_VERSION}. "
            "If a newer release wrote it, upgrade fl-lightning."
        )
