"""Whether this machine's NVIDIA driver and GPU can run ONNX Runtime's CUDA provider."""

import contextlib
import ctypes
import io
import sys

import onnxruntime as ort

CUDA = "CUDAExecutionProvider"
# From NVIDIA's cuda.h.
CAPABILITY_MAJOR, CAPABILITY_MINOR, SCHEDULE_BLOCKING_SYNC = 75, 76, 4
OLDEST_CAPABILITY = (7, 5)


def require_cuda() -> None:
    """Load CUDA's libraries, or raise a RuntimeError with the reason why there is no GPU."""
    if CUDA not in ort.get_available_providers():
        raise RuntimeError("this platform's onnxruntime has no CUDA support")
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError("no NVIDIA driver was found") from error
    if driver.cuInit(0) != 0:
        raise RuntimeError("the NVIDIA driver sees no GPU")
    _check_versions(driver)
    # By default a thread that waits for the GPU spins, on a core that decoding needs.
    driver.cuDevicePrimaryCtxSetFlags_v2(0, SCHEDULE_BLOCKING_SYNC)
    # It prints each missing library to standard output, where the verdicts go.
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()


def _check_versions(driver: ctypes.CDLL) -> None:
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    supported, needed = version.value // 1000, int(ort.cuda_version.split(".")[0] or 0)
    if supported < needed:
        raise RuntimeError(
            f"the NVIDIA driver supports CUDA {supported}, and onnxruntime needs CUDA {needed}; "
            "update the driver (CUDA 13 needs 580 or later)"
        )
    driver.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR, 0)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR, 0)
    if needed >= 13 and (major.value, minor.value) < OLDEST_CAPABILITY:
        raise RuntimeError(
            f"this GPU has compute capability {major.value}.{minor.value}, and CUDA {needed} "
            "needs 7.5 or more (a T4 or newer)"
        )
