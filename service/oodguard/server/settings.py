"""The server's options, from the command line or OODGUARD_* variables."""

import os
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

LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)]


def _default_state() -> str:
    return str(Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "oodguard"))


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="OODGUARD_", env_ignore_empty=True)

    bundle: str = DEFAULT_BUNDLE
    host: str = Field(DEFAULT_HOST, min_length=1)
    port: int = Field(DEFAULT_PORT, ge=0, le=65535)
    device: Device = "auto"
    state: str = Field(default_factory=_default_state)
    admin_token: SecretStr | None = None
    max_queue: PositiveInt = 256
    max_batch: PositiveInt = 64
    upload_budget_mb: PositiveInt = 512
    log_level: LogLevel = "info"

    @field_validator("admin_token")
    @classmethod
    def _fits_in_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is None:
            return None
        text = token.get_secret_value().strip()  # a token read from a file ends in a newline
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("must be printable ASCII, and not blank")
        return SecretStr(text)

    @property
    def state_folder(self) -> Path:
        if "://" in self.state:
            raise UsageError("--state takes a folder, not a URL.")
        return Path(self.state).expanduser()


def load_settings(**given: Any) -> Settings:
    try:
        return Settings(**given)
    except ValidationError as error:
        # No chaining: the original error quotes its input, which may be the token.
        raise UsageError(f"A setting is not valid: {describe_invalid(error.errors())}.") from None
