"""Failures that are not the user's mistake."""


class WorkerLost(RuntimeError):
    """Another process of the run has died, or cannot be reached."""


class ClientError(RuntimeError):
    """An exception in a client's module, data or method hooks."""
