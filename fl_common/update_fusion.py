"""Plain SGD on a matrix whose gradient is a matrix product needs no gradient: one addmm_ does both.

That saves writing and reading a tensor of the matrix's size, which is a third of the step of a wide Linear layer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
SMALLEST = 1 << 15  # values in a matrix; below that, a further call from Python costs more than it saves


def descend(parameter: Tensor, gradient: Tensor, lr: Tensor) -> None:
    """The form of the update that `take_out_matrix_updates` looks for."""
    parameter.addcmul_(gradient, lr, value=-1)


def take_out_matrix_updates(graph: Any, tensors: Sequence[Tensor]) -> Callable[[Any], list[Tensor]]:
    """Make the graph return the factors of such gradients. Returns what to call with its outputs, to apply them."""
    placeholders = dict(zip(graph.graph.find_nodes(op="placeholder"), tensors, strict=True))
    (output,) = graph.graph.find_nodes(op="output")
    results, factors, matrices = list(output.args[0]), [], []
    for update in graph.graph.find_nodes(op="call_function", target=aten.addcmul_.default):
        parameter, gradient, lr = update.args[:3]
        matrix, (product, is_transposed) = placeholders.get(parameter), _product_behind(gradient)
        if (
            update.users
            or update.kwargs != {"value": -1}
            or product is None
            or matrix is None
            or lr not in placeholders
        ):
            continue
        if not (matrix.is_contiguous() and matrix.numel() >= SMALLEST and product.meta["val"].dtype == matrix.dtype):
            continue
        if sum(own.meta["val"].numel() for own in product.args) > matrix.numel():
            continue
        with graph.graph.inserting_before(product):  # copies, since a factor may be a parameter that is about to change
            factors += [graph.graph.call_function(aten.mul.Tensor, (product.args[0], lr))]
            factors += [graph.graph.call_function(aten.clone.default, (product.args[1],))]
        rows, columns = product.meta["val"].shape
        matrices.append(matrix.view(columns, rows).t() if is_transposed else matrix.view(rows, columns))
        graph.graph.erase_node(update)
    output.args = ([*results, *factors],)
    graph.graph.eliminate_dead_code()
    graph.recompile()

    def finish(outputs: Any) -> list[Tensor]:
        rest = outputs[len(results) :]
        for matrix, left, right in zip(matrices, rest[::2], rest[1::2], strict=True):
            matrix.addmm_(left, right, alpha=-1)
        return list(outputs[: len(results)])

    return finish


def _product_behind(node: Any) -> tuple[Any, bool]:
    """The matrix product that the node is a view of, if it is one, and whether it is transposed."""
    is_transposed = False
    if node.target == aten.view.default:
        node = node.args[0]
    while node.target in (aten.t.default, aten.detach.default):
        is_transposed ^= node.target == aten.t.default
        node = node.args[0]
    return (node if node.target == aten.mm.default else None), is_transposed
