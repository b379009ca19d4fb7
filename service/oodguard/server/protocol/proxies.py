"""Serving below a path prefix, whether or not the proxy strips it."""

from urllib.parse import quote

from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class BelowPrefix:
    """Routes see no prefix. Links and redirects are relative, so they need not know of one."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, prefix = scope["path"], self._prefix
        if prefix and path.startswith(f"{prefix}/"):
            scope["path"] = path = path.removeprefix(prefix)
        elif prefix and path == prefix:
            return await _redirect(f"./{_last_segment(path)}/", scope)(scope, receive, send)
        if path.endswith("/") and (last := _last_segment(path[:-1])):
            return await _redirect(f"../{last}", scope)(scope, receive, send)
        await self._app(scope, receive, send)


def _last_segment(path: str) -> str:
    return quote(path.rpartition("/")[2])


def _redirect(link: str, scope: Scope) -> RedirectResponse:
    query = scope["query_string"].decode("latin-1")
    return RedirectResponse(f"{link}?{query}" if query else link)
