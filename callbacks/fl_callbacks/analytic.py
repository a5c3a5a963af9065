"""AFL's law of aggregation, for any features."""

from fl_callbacks.maths.analytic import Solution, local_solution, merge

__all__ = ["Solution", "local_solution", "merge"]
