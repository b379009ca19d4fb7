"""OpenVINO on any x86 processor. Without bf16 instructions it computes in single precision."""

from importlib.util import find_spec

import pytest

from oodguard.runtime import bf16

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="no OpenVINO here")
PRETEND_SCRIPT = "from oodguard.runtime import bf16; bf16.unavailable = lambda: None\n"


def pretend_bf16(patch, *, present=True):
    patch.setattr(bf16, "unavailable", lambda: None if present else "no bf16 instructions")
