"""What baseline JPEG with 4:2:0 chroma does to pixels, on a whole batch and with no files."""

import io
import math
from functools import cache

import torch
from PIL import Image, JpegImagePlugin
from torch import Tensor
from torch.nn import functional

from oodguard_training.transforms.corruptions.filters import LUMA
from oodguard_training.transforms.randomness import Draw

BLOCK = 8
RGB_TO_YCBCR = (LUMA, (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def compress(images: Tensor, draw: Draw, quality: int) -> Tensor:
    height, width = images.shape[-2:]
    padding = (0, -width % (2 * BLOCK), 0, -height % (2 * BLOCK))
    centred = functional.pad(images, padding, mode="replicate") * 255 - 128
    to_ycbcr = images.new_tensor(RGB_TO_YCBCR)
    planes = torch.einsum("dc,nchw->ndhw", to_ycbcr, centred).round()
    luma_steps, chroma_steps = images.new_tensor(_quantisation_tables(quality))
    luma = _quantise(planes[:, :1], luma_steps)
    chroma = _quantise(functional.avg_pool2d(planes[:, 1:], 2), chroma_steps)
    chroma = functional.interpolate(chroma, scale_factor=2, mode="bilinear")
    centred = torch.einsum("cd,ndhw->nchw", to_ycbcr.inverse(), torch.cat([luma, chroma], dim=1))
    return (centred[..., :height, :width] + 128) / 255


@cache
def _quantisation_tables(quality: int) -> list[list[int]]:
    """The luma and chroma tables that Pillow's encoder uses at this quality."""
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=quality)
    file.seek(0)
    tables = JpegImagePlugin.JpegImageFile(file).quantization
    return [list(tables[0]), list(tables[1])]


def _quantise(planes: Tensor, steps: Tensor) -> Tensor:
    """Round the cosine transform of every 8 by 8 block to whole steps."""
    index = torch.arange(BLOCK, device=planes.device, dtype=planes.dtype)
    basis = functional.normalize(torch.cos(index[:, None] * (index + 0.5) * math.pi / BLOCK), dim=1)
    transform = torch.kron(basis, basis)
    blocks = planes.unfold(2, BLOCK, BLOCK).unfold(3, BLOCK, BLOCK)
    coefficients = (blocks.flatten(4) @ transform.T / steps).round() * steps
    restored = (coefficients @ transform).view(blocks.shape)
    return restored.transpose(3, 4).reshape(planes.shape).clamp(-128, 127)
