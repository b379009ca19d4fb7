"""OpenVINO as the bf16 variant, but in single precision, so that any processor gives the same."""

from importlib.util import find_spec

import pytest

from oodguard.runtime import bf16

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="no OpenVINO here")
PRETEND_SCRIPT = """
from oodguard.runtime import bf16
bf16.unavailable, bf16.PRECISION = lambda: None, "f32"
"""


def pretend_bf16(patch, *, present=True):
    patch.setattr(bf16, "PRECISION", "f32")
    patch.setattr(bf16, "unavailable", lambda: None if present else "no bf16 instructions")
