"""Pictures as data URIs, for pages and answers that carry their own images."""

import base64
import io

from PIL import Image

from oodguard.images import Pixels


def thumbnail_uri(pixels: Pixels, side: int = 160) -> str:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=90)
    return data_uri("jpeg", buffer)


def data_uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
