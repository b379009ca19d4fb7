"""Where the model's input lies on a resized image, rounded as each training library rounds it."""

from PIL import Image

Size = tuple[int, int]


def frame(framing: str, crop: float, size: Size, target: Size) -> tuple[Size, Size]:
    """Return the size that the whole image is resized to, and the target's corner on it.

    A negative coordinate stands for padding.
    """
    if framing == "stretch":
        return target, (0, 0)
    width, height = size
    wanted = wanted_width, wanted_height = int(target[0] / crop), int(target[1] / crop)
    if framing == "squash":
        full = wanted
    elif framing == "border":
        ratio = max(width / wanted_width, height / wanted_height)
        full = max(1, round(width / ratio)), max(1, round(height / ratio))
    else:
        full = (
            max(wanted_width, wanted_height * width // height),
            max(wanted_height, wanted_width * height // width),
        )

    def corner(margin: int) -> int:
        # transformers rounds half a pixel down, and torchvision to the even side.
        if framing == "cropfloor":
            return margin // 2
        return round(margin / 2) if margin >= 0 else -(-margin // 2)

    return full, (corner(full[0] - target[0]), corner(full[1] - target[1]))


def framed(
    image: Image.Image,
    framing: str,
    crop: float,
    target: Size,
    fill: tuple[int, int, int],
    resampling: Image.Resampling,
    reducing_gap: float,
) -> Image.Image:
    """Resize only the region that is kept, and pad it with `fill` where it falls short."""
    (full_width, full_height), (x, y) = frame(framing, crop, image.size, target)
    left, top = max(x, 0), max(y, 0)
    right, bottom = min(x + target[0], full_width), min(y + target[1], full_height)
    box = (
        left * image.width / full_width,
        top * image.height / full_height,
        right * image.width / full_width,
        bottom * image.height / full_height,
    )
    kept = image.resize((right - left, bottom - top), resampling, box, reducing_gap)
    if kept.size == target:
        return kept
    canvas = Image.new("RGB", target, fill)
    canvas.paste(kept, (left - x, top - y))
    return canvas


def source_box(
    framing: str, crop: float, image: Image.Image, fill: tuple[int, int, int]
) -> tuple[int, int, int, int]:
    """The box, on a framed `image`, of a picture that frames to it with no resizing."""
    wanted = width, height = int(image.width / crop), int(image.height / crop)
    if crop > 1 and framing.startswith("crop"):  # Only the shorter side need have been padded.
        last_row = image.crop((0, image.height - 1, image.width, image.height))
        is_wide = last_row.getcolors(1) == [(image.width, fill)]
        wanted = (image.width, height) if is_wide else (width, image.height)
    (width, height), (x, y) = frame(framing, crop, wanted, image.size)
    return -x, -y, width - x, height - y
