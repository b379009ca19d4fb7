"""Every error that oodguard raises on purpose, classed by whose fault it is.

`status` and `code` are what the HTTP API answers with; the message names the cause.
"""

from collections.abc import Mapping, Sequence
from typing import Any


class OodguardError(Exception):
    status = 500
    code = "internal_error"


class UsageError(OodguardError):
    """The caller's fault: the same input will fail again."""

    status = 400
    code = "bad_request"


class ImageError(UsageError):
    """An image that is empty, cut short or damaged."""

    code = "bad_image"


class UnsupportedImageError(ImageError):
    status = 415
    code = "unsupported_image"


class UnsupportedEncodingError(UsageError):
    status = 415
    code = "unsupported_encoding"


class TooLargeError(UsageError):
    status = 413
    code = "too_large"


class ImageTooLargeError(ImageError, TooLargeError):
    status = 413
    code = "image_too_large"


class UnauthorizedError(UsageError):
    status = 401
    code = "unauthorized"


class ForbiddenHostError(UsageError):
    status = 403
    code = "forbidden_host"


class NotFoundError(UsageError):
    status = 404
    code = "not_found"


class ConflictError(UsageError):
    """The state is not what the request took it to be."""

    status = 409
    code = "conflict"


class DiscardsCalibrationError(ConflictError):
    """A swap would replace a γ that was set from the operator's photos with one that was not."""

    code = "discards_calibration"


class SlowUploadError(UsageError):
    status = 408
    code = "upload_timeout"


class InvalidValueError(UsageError):
    """A well-formed request with a value that makes no sense."""

    status = 422
    code = "invalid_value"


class CalibrationError(InvalidValueError):
    """The data cannot support the threshold that was asked for."""

    code = "cannot_calibrate"


class LetsInTooMuchError(CalibrationError):
    """The threshold would keep its reject rate, but let in what it is there to stop."""

    code = "lets_in_too_much"


class CannotTeachError(InvalidValueError):
    """The bundle or its calibration lacks what teaching needs."""

    code = "cannot_teach"


class KnownClassError(InvalidValueError):
    """Examples to reject that look like photos which the model is there to accept."""

    code = "looks_known"


class BundleError(UsageError):
    """A bundle that is missing, damaged or in the way."""

    status = 422
    code = "bad_bundle"


class NotReadyError(UsageError):
    """The Open Inference Protocol says "not ready" with a 4xx."""

    code = "not_ready"


class ServerError(OodguardError):
    """The fault of the model or the machine, not of the caller."""


class DeviceError(ServerError):
    code = "device_unavailable"


class ScoreError(ServerError):
    """The graph gave a number that is not finite."""

    code = "non_finite_score"


class UnavailableError(ServerError):
    """A passing fault: the same request may work later."""

    status = 503
    code = "unavailable"


class OverloadedError(UnavailableError):
    code = "overloaded"


class StateError(UnavailableError):
    """The state store cannot be read or written."""

    code = "state_unavailable"


def needs_extra(what: str, extra: str) -> str:
    return (
        f"{what} needs the extra `{extra}`: in the checkout, run `make install EXTRAS={extra}` "
        f"or `pip install '.[{extra}]'`."
    )


def listing(problems: Sequence[str], most: int = 50) -> str:
    """Join problems for an error message of bounded length."""
    more = f"; and {len(problems) - most} more" if len(problems) > most else ""
    return "; ".join(problems[:most]) + more


def describe_invalid(problems: Sequence[Mapping[str, Any]]) -> str:
    """Put pydantic's findings into words, without quoting the input."""
    places = (".".join(map(str, problem["loc"])) for problem in problems)
    return listing(
        [
            f"{place}: {problem['msg']}" if place else problem["msg"]
            for place, problem in zip(places, problems, strict=True)
        ]
    )
