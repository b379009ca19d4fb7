"""Writing an ONNX graph node by node."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import Tensor

RUNTIME_DOMAIN = "com.microsoft"
RUNTIME_OPERATORS = frozenset({"MultiHeadAttention", "MatMulIntegerToFloat"})

Operand = str | Tensor | np.ndarray | np.generic | list[int] | int


class Builder:
    """Collects nodes and their constants, under names that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self._prefix = prefix

    def __call__(self, operator: str, *inputs: Operand, output: str = "", **attributes: Any) -> str:
        """Add a node, and return its output's name. An input that is not a name is a constant."""
        output = output or f"{self._prefix}{operator}_{len(self.nodes)}"
        domain = RUNTIME_DOMAIN if operator in RUNTIME_OPERATORS else ""
        names = [self._name(operand) for operand in inputs]
        self.nodes.append(
            helper.make_node(operator, names, [output], output, domain=domain, **attributes)
        )
        return output

    def ranking(self, values: str, count: int, *, largest: bool = True) -> tuple[str, str]:
        """The `count` largest or smallest values along axis 1, in order, and their indices."""
        ordered = self("TopK", values, [count], axis=1, largest=largest)
        self.nodes[-1].output.append(f"{ordered}/indices")
        return ordered, f"{ordered}/indices"

    def span(self, rows: str, start: int, stop: int, step: int = 1, axis: int = 1) -> str:
        return self("Slice", rows, [start], [stop], [axis], [step])

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, Tensor):
            operand = operand.detach().numpy()
        values = np.asarray(operand, np.int64 if isinstance(operand, list | int) else None)
        self.weights.append(numpy_helper.from_array(values, f"{self._prefix}{len(self.weights)}"))
        return str(self.weights[-1].name)


def import_runtime_operators(model: onnx.ModelProto) -> None:
    if all(each.domain != RUNTIME_DOMAIN for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid(RUNTIME_DOMAIN, 1))
