"""Token merging (Bolya et al., 2023) for timm's plain vision transformers, in torch.

After some blocks' attention, the odd tokens that are most like an even one are averaged into it.
A merged token then draws attention in proportion to the patches that it stands for.
"""

from functools import partial
from typing import Any

import torch
from timm.layers import Attention, AttentionPoolLatent, LayerScale, Mlp, PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

# How far into the network, and which share of the patches goes there. The boldest plan is first.
PLANS = ({1 / 2: 3 / 16, 2 / 3: 3 / 16}, {2 / 3: 1 / 4})
FEWEST_PATCHES = 64
# CUDA's fused attention takes the merged tokens' bias only for a multiple of this many tokens.
TOKEN_MULTIPLE = 8


def networks_in(model: Any) -> list[Any]:
    """The network of each branch of an `Ensemble`, or else the model itself."""
    return [branch.model for branch in model.branches] if is_ensemble(model) else [model]


def is_ensemble(model: Any) -> bool:
    return getattr(model, "is_ensemble", False) is True


def is_plain_transformer(model: Any) -> bool:
    """Whether it is made of nothing but what this file and `export.transformer` know."""
    return all(map(_is_plain, networks_in(model)))


def _is_plain(model: Any) -> bool:
    if type(model) is not VisionTransformer or type(model.patch_embed) is not PatchEmbed:
        return False
    unused = [model.patch_embed.norm, model.norm_pre, model.fc_norm, model.head]
    block: Any
    for block in model.blocks:
        parts = [block, getattr(block, "attn", None), getattr(block, "mlp", None)]
        if [type(part) for part in parts] != [Block, Attention, Mlp]:
            return False
        if type(block.mlp.act) is not nn.GELU or not isinstance(block.norm1, nn.LayerNorm):
            return False
        unused += [block.attn.q_norm, block.attn.k_norm, block.attn.norm, block.mlp.norm]
        unused += [scale for scale in (block.ls1, block.ls2) if type(scale) is not LayerScale]
    if (pool := model.attn_pool) is not None:
        if type(pool) is not AttentionPoolLatent or type(pool.mlp.act) is not nn.GELU:
            return False
        unused += [pool.q_norm, pool.k_norm, pool.mlp.norm]
    return (
        all(type(part) is nn.Identity for part in unused)
        and (model.global_pool, model.num_prefix_tokens) in (("token", 1), ("map", 0))
        and not (model.no_embed_class or model.dynamic_img_size or model.pos_embed is None)
    )


def merge_plans(model: Any) -> list[list[int]]:
    """For each plan, how many tokens each block merges away. None suits other networks."""
    if not is_plain_transformer(model):
        return []
    plans = [[n for each in networks_in(model) for n in _plan(each, shares)] for shares in PLANS]
    return [plan for plan in plans if any(plan)]


def _plan(network: Any, shares: dict[float, float]) -> list[int]:
    blocks, patches = len(network.blocks), network.patch_embed.num_patches
    plan = [0] * blocks
    if patches < FEWEST_PATCHES:
        return plan
    left = wanted = patches + network.num_prefix_tokens
    for depth, share in shares.items():
        # The last block may compute the class token alone.
        if (block := int(depth * blocks)) < blocks - 1 and not plan[block]:
            wanted -= share * patches
            plan[block] = left - TOKEN_MULTIPLE * round(wanted / TOKEN_MULTIPLE)
            left -= plan[block]
    return plan


class Merging:
    """Runs a model's blocks in place of their own `forward`. The weights keep their names.

    The plan has a count for each block, through the branches of an ensemble in turn.
    """

    def __init__(self, model: Any, plan: list[int]) -> None:
        self._sizes, counts = torch.empty(0), iter(plan)
        for network in networks_in(model):
            for number, block in enumerate(network.blocks):
                block.forward = partial(self._run, block, next(counts), first=number == 0)
            if network.attn_pool is not None:
                network.attn_pool.forward = partial(self._pool, network.attn_pool)
        for branch in model.branches if is_ensemble(model) else ():
            branch.mean = self._mean

    def _mean(self, tokens: Tensor) -> Tensor:
        return (tokens * self._sizes).sum(1) / self._sizes.sum(1)

    def _bias(self) -> Tensor:
        return self._sizes.log().transpose(1, 2)[:, None]

    def _pool(self, pool: AttentionPoolLatent, tokens: Tensor) -> Tensor:
        pooled: Tensor = AttentionPoolLatent.forward(pool, tokens, self._bias())
        return pooled

    def _run(self, block: Any, count: int, tokens: Tensor, *, first: bool) -> Tensor:
        if first:
            self._sizes = torch.ones_like(tokens[..., :1])
        tokens = tokens + block.ls1(block.attn(block.norm1(tokens), attn_mask=self._bias()))
        if count:
            tokens, self._sizes = merge(tokens, self._sizes, count)
        result: Tensor = tokens + block.ls2(block.mlp(block.norm2(tokens)))
        return result


def merge(tokens: Tensor, sizes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Merge `count` of the [N, T, D] tokens away; never the first, which may be a class token."""
    unit = functional.normalize(tokens.detach(), dim=2)
    likeness, partners = (unit[:, 1::2] @ unit[:, 2::2].transpose(1, 2)).max(2)
    order = likeness.argsort(dim=1, descending=True, stable=True)
    gone, kept = order[:, :count], order[:, count:].sort(1).values
    sums = torch.cat([tokens * sizes, sizes], dim=2)
    odd, even = sums[:, 1::2], sums[:, 2::2]
    targets = partners.gather(1, gone)[..., None].expand(-1, -1, sums.shape[2])
    even = even.scatter_add(1, targets, odd.take_along_dim(gone[..., None], 1))
    sums = torch.cat([sums[:, :1], odd.take_along_dim(kept[..., None], 1), even], dim=1)
    return sums[..., :-1] / sums[..., -1:], sums[..., -1:]
