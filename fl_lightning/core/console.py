"""How progress is shown."""

import sys


def bar_interval() -> float:
    """Progress bars redraw rarely where they go into a log file."""
    return 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 15.0
