"""What an ONNX file, and the files exported with it, say of its classes and preprocessing."""

import json
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import helper

from oodguard.errors import UsageError
from oodguard_training.models.class_names import parse_names, read_names
from oodguard_training.models.hugging_face import processor_preprocessing
from oodguard_training.models.normalisation import Normalisation
from oodguard_training.models.preprocessing import UNPUBLISHED, Preprocessing, size_of

NAME_KEYS = ("names", "id2label", "labels", "classes", "class_names", "class_labels")
NAME_FILES = ("config.json", "labels.txt")  # Optimum's and Custom Vision's.
PIXEL_RANGES = {
    "normalized_0_1": Normalisation(),
    "normalized_1_1": Normalisation((0.5,), (0.5,)),
    "nominalrange_0_255": Normalisation(pixel_max=255),
}
ANY_SIZE = 0


def class_names(model: onnx.ModelProto, path: Path) -> list[str] | None:
    for node in model.graph.node:
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if names := given.get("classlabels_strings"):
            return [name.decode(errors="replace") for name in names]
        if (names := given.get("values_strings")) and (keys := given.get("keys_int64s")):
            return [
                name.decode(errors="replace") for _, name in sorted(zip(keys, names, strict=True))
            ]
    properties = _properties(model)
    for key in NAME_KEYS:
        if names := parse_names(properties.get(key, "")):
            return names
    for file in filter(Path.is_file, map(path.with_name, NAME_FILES)):
        try:
            return read_names(file)
        except UsageError:  # some other tool's file of that name
            continue
    return None


def stated_preprocessing(model: onnx.ModelProto, path: Path) -> Preprocessing | None:
    properties = _properties(model)
    try:
        if properties.get("author") == "Ultralytics":
            return _ultralytics(properties)
        if "image.nominalpixelrange" in properties or "image.bitmappixelformat" in properties:
            return _image_metadata(properties)
    except (KeyError, ValueError, TypeError) as error:
        raise UsageError(f"The metadata of {path} cannot be understood: {error!r}.") from error
    if path.with_name("preprocessor_config.json").is_file():
        return processor_preprocessing(str(path.resolve().parent))
    return None


def _properties(model: onnx.ModelProto) -> dict[str, str]:
    return {each.key.lower(): each.value for each in model.metadata_props}


def _ultralytics(properties: dict[str, str]) -> Preprocessing:
    height, width = json.loads(properties["imgsz"])
    crop = 1 if height == width else 0
    return Preprocessing(Normalisation(), size_of(height, width), crop, "bilinear")


def _image_metadata(properties: dict[str, str]) -> Preprocessing:
    """The keys that the ONNX standard has for images, and those that Custom Vision adds."""
    rule = PIXEL_RANGES[properties.get("image.nominalpixelrange", "normalized_0_1").lower()]
    mean, std, method = (
        properties.get(f"customvision.preprocess.{key}", "null")
        for key in ("normalizemean", "normalizestd", "cropmethod")
    )
    rule = replace(
        rule,
        mean=tuple(map(float, json.loads(mean) or rule.mean)),
        std=tuple(map(float, json.loads(std) or rule.std)),
        bgr=properties.get("image.bitmappixelformat", "").lower().startswith("bgr"),
    )
    crop = 1 if method == "FullImageShorterSide" else 0
    return replace(UNPUBLISHED, rule=rule, size=ANY_SIZE, crop=crop)
