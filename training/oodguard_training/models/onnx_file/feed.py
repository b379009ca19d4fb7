"""How a graph takes images: their layout and type, and how many at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from onnx import TensorProto
from torch import Tensor, nn

from oodguard.errors import UsageError
from oodguard_training.export.editing import cpu_session
from oodguard_training.models.onnx_file.graph import Graph, run_quietly

TORCH_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.UINT8: torch.uint8,
}


@dataclass(frozen=True)
class Layout:
    channels: int
    channels_last: bool


LAYOUTS = (Layout(3, False), Layout(3, True), Layout(1, False), Layout(1, True))


class Arrange(nn.Module):
    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout, self.dtype = layout, dtype

    def forward(self, images: Tensor) -> Tensor:
        images = images.permute(0, 2, 3, 1) if self.layout.channels_last else images
        return (images if self.dtype.is_floating_point else images.round()).to(self.dtype)


class Feed:
    """What the input declares. Any axis may be symbolic, so a trial run settles the rest."""

    def __init__(self, graph: Graph, path: Path) -> None:
        self._graph, self._path = graph, path
        tensor = graph.input.type.tensor_type
        sides = [max(dimension.dim_value, 0) for dimension in tensor.shape.dim] or [0] * 4
        self._layouts = [
            layout
            for layout in LAYOUTS
            if len(sides) == 4 and sides[3 if layout.channels_last else 1] == layout.channels
        ] or [
            layout
            for layout in LAYOUTS
            if len(sides) == 4 and not sides[3 if layout.channels_last else 1]
        ]
        if not self._layouts or tensor.elem_type not in TORCH_TYPES:
            raise UsageError(
                f"{path} must take float or uint8 images of 1 or 3 channels, as [N, C, H, W] or "
                f"[N, H, W, C], and it takes {graph.session.get_inputs()[0].type} "
                f"{graph.session.get_inputs()[0].shape}."
            )
        self.dtype, self.batch = TORCH_TYPES[tensor.elem_type], sides[0]
        height, width = sides[1:3] if self._layouts[0].channels_last else sides[2:]
        self.height, self.width = height or None, width or None

    def arrange(self, height: int, width: int) -> Arrange:
        """Find the layout in which one image of this size runs."""
        graph, errors = self._graph, []
        if self.batch > 1:
            for value in (graph.input, *graph.model.graph.output):
                value.type.tensor_type.shape.dim[0].dim_value = 1
            del graph.model.graph.value_info[:]
        for layout in self._layouts:
            arrange = Arrange(layout, self.dtype)
            try:
                session = cpu_session(graph.model) if self.batch > 1 else graph.session
                run_quietly(session, graph.input.name, noise(arrange, 1, height, width))
            except Exception as error:  # onnxruntime's errors have no base of their own
                errors.append(str(error).strip())
            else:
                return arrange
        if self.batch > 1:
            raise UsageError(
                f"{self._path} takes only batches of {self.batch}. Export it with a batch of 1, "
                "or of any size."
            )
        raise UsageError(f"{self._path} does not run at {height} x {width} (--size): {errors[0]}")


def noise(arrange: Arrange, count: int, height: int, width: int) -> NDArray[Any]:
    shape = (count, arrange.layout.channels, height, width)
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    arranged: Tensor = arrange(images if arrange.dtype.is_floating_point else 255 * images)
    return arranged.contiguous().numpy()
