"""The server's options, from the command line or OODGUARD_* variables."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from oodguard.errors import UsageError, describe_invalid
from oodguard.options import DEFAULT_BUNDLE, DEFAULT_HOST, DEFAULT_PORT, Device
from oodguard.sources import is_source

MOST_WORKERS = 256

LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


def _default_state() -> str:
    return str(Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "oodguard"))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OODGUARD_", env_ignore_empty=True)

    bundle: str = DEFAULT_BUNDLE
    host: str = Field(DEFAULT_HOST, min_length=1)
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    allowed_hosts: str = ""
    cors_origins: str = ""
    root_path: str = ""
    device: Device = "auto"
    workers: Annotated[int, Field(ge=1, le=MOST_WORKERS)] | None = None
    state: str = Field(default_factory=_default_state, repr=False)
    admin_token: SecretStr | None = None
    api_key: SecretStr | None = None
    models: Path = Path("models")
    examples: Path | None = None
    review: bool = False
    review_size: int = Field(500, ge=1, le=2000)
    review_queue_size: int = Field(100, ge=0, le=2000)
    review_days: float = Field(7, gt=0, le=3650)
    review_sample_rate: float = Field(0.1, ge=0, le=1)
    # Longer than the idle time of common load balancers, which would else reuse a closing socket.
    idle_seconds: PositiveInt = 75
    linger_seconds: int = Field(0, ge=0)
    max_queue: PositiveInt = 256
    max_batch: PositiveInt = 64
    upload_budget_mb: PositiveInt = 512
    log_level: LogLevel = "info"

    @field_validator("workers", mode="before")
    @classmethod
    def _auto_is_none(cls, given: object) -> object:
        return None if given == "auto" else given

    @field_validator("admin_token", "api_key")
    @classmethod
    def _fits_in_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        text = token.get_secret_value().strip()  # a token read from a file ends in a newline
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("must be printable ASCII, and not blank")
        return SecretStr(text)

    @field_validator("examples")
    @classmethod
    def _holds_photos(cls, path: Path | None) -> Path | None:
        if path is None:
            return None
        # It may lead into a zip, as `photos.zip/train` does.
        is_there = os.path.exists(path) or any(map(os.path.isfile, path.parents))  # noqa: PTH110
        if not (is_there and is_source(path)):
            raise ValueError("must be a folder, a table or a zip")
        return path

    @field_validator("cors_origins")
    @classmethod
    def _as_browsers_write_them(cls, listed: str) -> str:
        origins = [each.lower().rstrip("/") for each in listed.replace(",", " ").split()]
        if not all(
            re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[\w.:\[\]-]+", o, re.ASCII) for o in origins
        ):
            raise ValueError("each must be * or a scheme and host, as in https://shop.example")
        return ",".join(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", o) for o in origins)

    @field_validator("root_path")
    @classmethod
    def _is_a_path(cls, path: str) -> str:
        if not re.fullmatch(r"[\w./~-]*", path):
            raise ValueError("must be a path, as in /guard")
        return f"/{path.strip('/')}".rstrip("/")

    @property
    def state_is_default(self) -> bool:
        """Nobody chose to share the default state, so services on it are kept apart."""
        return "state" not in self.model_fields_set

    @property
    def state_place(self) -> Path | str:
        """A folder, or a database URL. A mistyped URL must not become a folder's name."""
        is_url = re.search(r"://|^\s*postgres(ql)?:|\bpassword=", self.state)
        return self.state if is_url else Path(self.state).expanduser()

    @property
    def state_folder(self) -> Path:
        """Where a generated token is kept."""
        if isinstance(place := self.state_place, str):
            raise UsageError(
                "With a database URL as --state, set OODGUARD_ADMIN_TOKEN, alike on every replica."
            )
        return place


def load_settings(**given: Any) -> Settings:
    try:
        return Settings(**given)
    except ValidationError as error:
        # No chaining: the original error quotes its input, which may be the token.
        raise UsageError(f"A setting is not valid: {describe_invalid(error.errors())}.") from None
