"""`fl_callbacks.analytic` fits AFL's head on any features, in float64, and merges such fits exactly."""

from fl_callbacks.maths.analytic import Solution, local_solution, merge

__all__ = ["Solution", "local_solution", "merge"]
