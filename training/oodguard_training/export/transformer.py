"""A plain vision transformer written straight to ONNX, which is quicker to make and to run.

Unlike a traced graph, it has fused attention, normalisation and layer scales folded into the
weights, and a last block that computes the class token alone.
"""

from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from oodguard.images import InputSpec
from oodguard_training.export.building import Builder, import_runtime_operators
from oodguard_training.export.editing import make_model

END = 2**31


def transformer_graph(
    network: Any, spec: InputSpec, output: onnx.ValueInfoProto
) -> onnx.ModelProto:
    """The graph of a `TappedNetwork` whose taps, if any, are class tokens."""
    model, node = network.model, Builder("vit/")
    tokens, count = _embed(node, model, network.normalise), model.patch_embed.num_patches + 1
    sizes, bias, taps = "", "", []
    plan = network.merging or [0] * len(model.blocks)
    for number, (block, merged) in enumerate(zip(model.blocks, plan, strict=True)):
        tokens = _attend(node, block, tokens, bias, last=number == len(plan) - 1)
        if merged:
            tokens, sizes = _merge(node, tokens, sizes, count, merged)
            count -= merged
            bias = node("Reshape", node("Log", sizes), [0, 1, 1, -1])
            bias = node("Expand", bias, [1, 1, count, 1])
        hidden = node("Gelu", _linear(node, _norm(node, tokens, block.norm2), block.mlp.fc1))
        tokens = node("Add", tokens, _linear(node, hidden, block.mlp.fc2, block.ls2))
        if f"blocks.{number}" in network.layers:
            first = node("Gather", tokens, 0, axis=1)
            taps.append(node("LayerNormalization", first, torch.ones(model.embed_dim)))
    final = _norm(node, node("Gather", tokens, 0, axis=1), model.norm)
    node("Concat", *taps, final, axis=1, output=output.name)
    shape: list[str | int] = ["batch", spec.height, spec.width, 3]
    pixels = helper.make_tensor_value_info("pixels", TensorProto.UINT8, shape)
    graph = make_model(helper.make_graph(node.nodes, "vit", [pixels], [output], node.weights))
    import_runtime_operators(graph)
    return graph


def _embed(node: Builder, model: Any, normalise: Any) -> str:
    patches = model.patch_embed.proj
    # Centred on mid-grey, so that half precision loses nothing to a large common term.
    grey, white = (normalise(torch.full((1, 3, 1, 1), level / 255)) for level in (128, 255))
    weight = patches.weight * (white - grey) / 127
    weight = weight.flip(1) if normalise.rule.bgr else weight
    offset = patches(grey.expand(-1, -1, *patches.kernel_size)).flatten()
    values = node("Cast", node("Transpose", "pixels", perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    maps = node("Conv", node("Sub", values, np.float32(128)), weight, strides=patches.stride)
    rows = node("Transpose", node("Reshape", maps, [0, 0, -1]), perm=[0, 2, 1])
    starts = torch.cat([model.cls_token[0], offset.expand(model.patch_embed.num_patches, -1)])
    return node("Add", node("Pad", rows, [0, 1, 0, 0, 0, 0]), starts + model.pos_embed[0])


def _attend(node: Builder, block: Any, tokens: str, bias: str, *, last: bool) -> str:
    attention = block.attn
    seen = asking = _norm(node, tokens, block.norm1)
    if last:
        tokens, asking = node.span(tokens, 0, 1), node.span(seen, 0, 1)
        bias = bias and node.span(bias, 0, 1, axis=2)
    parts = zip((asking, seen, seen), attention.qkv.weight.chunk(3), strict=True)
    offsets = _bias(attention.qkv).chunk(3)
    inputs = [_affine(node, *part, offset) for part, offset in zip(parts, offsets, strict=True)]
    inputs += ["", "", bias] if bias else []
    mixed = node("MultiHeadAttention", *inputs, num_heads=attention.num_heads)
    return node("Add", tokens, _linear(node, mixed, attention.proj, block.ls1))


def _merge(node: Builder, tokens: str, sizes: str, count: int, merged: int) -> tuple[str, str]:
    """As `token_merging.merge`, with a product in place of its scatter, which CUDA reorders."""
    odd_count, even_count = count // 2, (count - 1) // 2
    unit = node("Div", tokens, node("ReduceL2", tokens, [2]))
    evens = node("Transpose", node.span(unit, 2, END, 2), perm=[0, 2, 1])
    likeness = node("MatMul", node.span(unit, 1, END, 2), evens)
    order = node.ranking(node("ReduceMax", likeness, [2]), odd_count)[1]
    gone = node.span(order, 0, merged)
    kept = node.ranking(node.span(order, merged, END), odd_count - merged, largest=False)[0]
    partners = node("GatherElements", node("ArgMax", likeness, axis=2), gone, axis=1)
    meets = node("Equal", node("Reshape", partners, [0, 1, -1]), np.arange(even_count)[:, None])
    shares = node("Cast", meets, to=TensorProto.FLOAT)

    def gathered(rows: str) -> str:
        odd = node.span(rows, 1, END, 2)
        moved, stayed = (node("GatherND", odd, picks, batch_dims=1) for picks in (gone, kept))
        even = node("Add", node.span(rows, 2, END, 2), node("MatMul", shares, moved))
        return node("Concat", node.span(rows, 0, 1), stayed, even, axis=1)

    if not sizes:
        zeros = node("Mul", node.span(unit, 0, 1, axis=2), np.float32(0))
        sizes = node("Add", zeros, np.float32(1))
    sums, sizes = gathered(node("Mul", tokens, sizes)), gathered(sizes)
    return node("Div", sums, sizes), sizes


def _norm(node: Builder, rows: str, layer: Any) -> str:
    return node("LayerNormalization", rows, layer.weight, _bias(layer), epsilon=layer.eps)


def _linear(node: Builder, rows: str, layer: Any, scale: Any = None) -> str:
    gain = getattr(scale, "gamma", torch.ones(1))
    return _affine(node, rows, layer.weight * gain[:, None], _bias(layer) * gain)


def _affine(node: Builder, rows: str, weight: Tensor, bias: Tensor) -> str:
    return node("Add", node("MatMul", rows, weight.T), bias)


def _bias(layer: Any) -> Tensor:
    bias: Tensor = torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return bias
