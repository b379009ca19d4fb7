"""Plain vision transformers written straight to ONNX, which is quicker to make and to run.

Unlike a traced graph, it has fused attention, normalisation and layer scales folded into the
weights, and a last block that computes the class token alone.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from oodguard.images import InputSpec
from oodguard_training.export.building import Builder, import_runtime_operators
from oodguard_training.export.editing import make_model
from oodguard_training.export.optimize.token_merging import is_ensemble, networks_in

END = 2**31


@dataclass(frozen=True)
class _Encoded:
    tokens: str
    taps: list[str]
    sizes: str
    """How many patches each token stands for; empty if none were merged."""


def transformer_graph(
    network: Any, spec: InputSpec, output: onnx.ValueInfoProto
) -> onnx.ModelProto:
    """The graph of a `TappedNetwork` whose taps, if any, are the first token of a block."""
    model, node = network.model, Builder("vit/")
    blocks = [block for each in networks_in(model) for block in each.blocks]
    plan = dict(zip(blocks, network.merging or [0] * len(blocks), strict=True))
    tapped = [model.get_submodule(name) for name in network.layers]
    values = node("Cast", node("Transpose", "pixels", perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    # Centred on mid-grey, so that half precision loses nothing to a large common term.
    values = node("Sub", values, np.float32(128))
    taps, finals = [], []
    for branch in model.branches if is_ensemble(model) else [network]:
        given = _resize(node, branch, values) if is_ensemble(model) else values
        tokens = _embed(node, branch.model, branch.normalise, given)
        encoded = _encode(node, branch.model, tokens, plan, tapped)
        taps += encoded.taps
        if is_ensemble(model):
            finals += [_read_out(node, branch.model, encoded, each) for each in branch.readouts]
        else:
            finals.append(_own_pooling(node, model, encoded))
    node("Concat", *taps, *finals, axis=1, output=output.name)
    shape: list[str | int] = ["batch", spec.height, spec.width, 3]
    pixels = helper.make_tensor_value_info("pixels", TensorProto.UINT8, shape)
    graph = make_model(helper.make_graph(node.nodes, "vit", [pixels], [output], node.weights))
    import_runtime_operators(graph)
    return graph


def _resize(node: Builder, branch: Any, values: str) -> str:
    values = values if branch.columns is None else node("MatMul", values, branch.columns)
    return values if branch.rows is None else node("MatMul", branch.rows.T, values)


def _embed(node: Builder, model: Any, normalise: Any, values: str) -> str:
    patches = model.patch_embed.proj
    grey, white = (normalise(torch.full((1, 3, 1, 1), level / 255)) for level in (128, 255))
    weight = patches.weight * (white - grey) / 127
    weight = weight.flip(1) if normalise.rule.bgr else weight
    offset = patches(grey.expand(-1, -1, *patches.kernel_size)).flatten()
    maps = node("Conv", values, weight, strides=patches.stride)
    rows = node("Transpose", node("Reshape", maps, [0, 0, -1]), perm=[0, 2, 1])
    starts = offset.expand(model.patch_embed.num_patches, -1)
    if model.cls_token is not None:
        rows, starts = node("Pad", rows, [0, 1, 0, 0, 0, 0]), torch.cat([*model.cls_token, starts])
    return node("Add", rows, starts + model.pos_embed[0])


def _encode(
    node: Builder, model: Any, tokens: str, plan: dict[Any, int], tapped: list[Any]
) -> _Encoded:
    count, pool = model.pos_embed.shape[1], model.attn_pool
    sizes, bias, taps = "", "", []
    for block in model.blocks:
        tokens = _attend(node, block, tokens, bias, last=pool is None and block is model.blocks[-1])
        if merged := plan[block]:
            tokens, sizes = _merge(node, tokens, sizes, count, merged)
            count -= merged
            bias = node("Reshape", node("Log", sizes), [0, 1, 1, -1])
            bias = node("Expand", bias, [1, 1, count, 1])
        tokens = _feed_forward(node, tokens, block.norm2, block.mlp, block.ls2)
        if block in tapped:
            first = node("Gather", tokens, 0, axis=1)
            taps.append(node("LayerNormalization", first, torch.ones(model.embed_dim)))
    return _Encoded(_norm(node, tokens, model.norm), taps, sizes)


def _own_pooling(node: Builder, model: Any, encoded: _Encoded) -> str:
    first = encoded.tokens if model.attn_pool is None else _pool(node, model.attn_pool, encoded)
    return node("Gather", first, 0, axis=1)


def _read_out(node: Builder, model: Any, encoded: _Encoded, readout: Any) -> str:
    if readout.pooling == "own":
        pooled = _own_pooling(node, model, encoded)
    elif encoded.sizes:
        shares = node("Div", encoded.sizes, np.float32(model.pos_embed.shape[1]))
        pooled = node("ReduceSum", node("Mul", encoded.tokens, shares), [1], keepdims=0)
    else:
        pooled = node("ReduceMean", encoded.tokens, [1], keepdims=0)
    kept = readout.channels()
    return node("LayerNormalization", node("Gather", pooled, kept, axis=1), torch.ones(len(kept)))


def _feed_forward(node: Builder, tokens: str, norm: Any, mlp: Any, scale: Any = None) -> str:
    hidden = node("Gelu", _linear(node, _norm(node, tokens, norm), mlp.fc1))
    return node("Add", tokens, _linear(node, hidden, mlp.fc2, scale))


def _pool(node: Builder, pool: Any, encoded: _Encoded) -> str:
    """Attention pooling. Its one query is constant, so it folds into the keys' weights, and the
    values are projected after the average.
    """
    keys, values = pool.kv.weight.view(2, pool.num_heads, pool.head_dim, -1)
    query = pool.q(pool.latent).view(pool.num_heads, 1, -1) * pool.scale
    logits = node("MatMul", encoded.tokens, (query @ keys)[:, 0].T)
    if encoded.sizes:
        logits = node("Add", logits, node("Log", encoded.sizes))
    attention = node("Softmax", node("Transpose", logits, perm=[0, 2, 1]))
    averages = node("Unsqueeze", node("MatMul", attention, encoded.tokens), [2])
    mixed = node("Reshape", node("MatMul", averages, values.mT), [0, 1, -1])
    mixed = node("Add", mixed, _bias(pool.kv).chunk(2)[1])
    return _feed_forward(node, _linear(node, mixed, pool.proj), pool.norm, pool.mlp)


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
