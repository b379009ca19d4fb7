"""Who may change things, and who may ask for predictions."""

import secrets

from starlette.datastructures import Headers

from oodguard.errors import UnauthorizedError, UsageError
from oodguard.server.settings import Settings
from oodguard.server.state.token import ensure_token


class Access:
    def __init__(self, settings: Settings) -> None:
        if settings.admin_token:
            self._token = settings.admin_token.get_secret_value()
        else:
            self._token = ensure_token(settings.state_folder)
        self._key = settings.api_key.get_secret_value() if settings.api_key else None
        self.needs_key = self._key is not None
        if self._key == self._token:
            raise UsageError("The API key must differ from the admin token, or clients can set γ.")

    def check_token(self, given: str | None) -> None:
        if given is None:
            raise UnauthorizedError("This route needs the header `Authorization: Bearer <token>`.")
        if not _matches(given, self._token):
            raise UnauthorizedError("The admin token is wrong.")

    def check_key(self, headers: Headers) -> None:
        """Pass anyone if no key is set. The admin token does for the key."""
        if self._key is None:
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = headers.get("x-api-key") or (bearer.strip() if scheme.lower() == "bearer" else "")
        if not given:
            raise UnauthorizedError(
                "This route needs the API key, as `Authorization: Bearer <key>` or `X-API-Key`."
            )
        if not (_matches(given, self._key) or _matches(given, self._token)):
            raise UnauthorizedError("The API key is wrong.")


def _matches(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())
