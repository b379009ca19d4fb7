"""The HTTP client behind the commands that change a running server."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from oodguard.class_folders import folder_name
from oodguard.errors import ImageError, OodguardError, UnavailableError, UsageError, listing
from oodguard.images import InputSpec, decode, png_of
from oodguard.options import DEFAULT_HOST
from oodguard.runtime.machine import usable_cores
from oodguard.server.settings import Settings, is_loopback
from oodguard.server.state.token import stored_token
from oodguard.sources import ListedPhoto, list_photos
from oodguard.text import printable

# Scoring thousands of photos takes the server minutes.
TIMEOUT = httpx.Timeout(3600, connect=5)


class AdminClient:
    def __init__(self, url: str | None, settings: Settings) -> None:
        try:
            self._url = httpx.URL(url or f"http://{DEFAULT_HOST}:{settings.port}")
        except httpx.InvalidURL as error:
            raise UsageError(f"{url} is not a valid URL: {error}.") from error
        if self._url.scheme not in ("http", "https"):
            raise UsageError(f"The URL must start with http:// or https://, not {url}.")
        local = is_loopback(self._url.host)
        if settings.admin_token:
            token = settings.admin_token.get_secret_value()
        elif local:
            token = stored_token(settings.state_folder)
        else:
            raise UsageError(
                f"The generated token is sent to loopback only. For {self._url.host}, "
                "set OODGUARD_ADMIN_TOKEN."
            )
        self._http = httpx.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {token}"},
            timeout=TIMEOUT,
            # A proxy from the environment would carry the token off the machine.
            trust_env=not local,
        )

    def recalibrate(self, fields: dict[str, Any], folder: Path | None) -> dict[str, Any]:
        if folder is None:
            return self._call("POST", "/threshold/recalibrate", content=json.dumps(fields))
        return self._upload("/threshold/recalibrate", fields, folder)

    def teach(self, fields: dict[str, Any], folder: Path) -> dict[str, Any]:
        return self._upload("/teach", fields, folder)

    def lessons(self) -> list[dict[str, Any]]:
        return list(self._call("GET", "/teach")["lessons"])

    def remove_lesson(self, lesson_id: str, *, dry_run: bool) -> dict[str, Any]:
        if not lesson_id.isalnum():
            raise UsageError(f"{lesson_id!r} is no lesson's id; `oodguard lessons` lists them.")
        return self._call("DELETE", f"/teach/{lesson_id}", params={"dry_run": dry_run})

    def rollback(self, revision: int, fields: dict[str, Any]) -> dict[str, Any]:
        return self._call("POST", "/threshold/rollback", json={"revision": revision, **fields})

    def swap(self, name: str | None, fields: dict[str, Any], folder: Path | None) -> dict[str, Any]:
        if folder is None:
            return self._call("POST", "/model/swap", json={"bundle": name, **fields})
        files = _uploads(folder, self.swap(name, {"dry_run": True}, None)["input"])
        return self._call("POST", "/model/swap", data={"bundle": name or "", **fields}, files=files)

    def _upload(self, path: str, fields: dict[str, Any], folder: Path) -> dict[str, Any]:
        files = _uploads(folder, self._call("GET", "/model")["input"])
        return self._call("POST", path, data=fields, files=files)

    def _call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        try:
            response = self._http.request(method, path, **options)
            answer: dict[str, Any] = response.json()
        except httpx.HTTPError as error:
            raise UnavailableError(f"No answer from {self._url}: {error}.") from error
        except ValueError as error:
            raise UnavailableError(
                f"{self._url} answered {response.status_code}, but not as oodguard does."
            ) from error
        if not response.is_success:
            kind = UsageError if response.is_client_error else OodguardError
            raise kind(answer.get("error", f"{self._url} answered {response.status_code}."))
        return answer


def _uploads(folder: Path, model_input: dict[str, Any]) -> list[tuple[str, tuple[str, bytes]]]:
    """Send each photo as the very pixels that the model sees, where that is smaller.

    The scores are the same, and a thousand phone photos then fit in one request.
    """
    spec = InputSpec(**{"white_level": None} | model_input)

    def shrink(path: Path) -> bytes | ImageError:
        try:
            pixels = decode(path, spec)
        except ImageError as error:
            return error
        # A photo's PNG is seldom much under half of its pixels, and takes long to make.
        if (size := path.stat().st_size) > pixels.nbytes // 2:
            png = png_of(pixels, spec)
            if len(png) < size:
                return png
        return path.read_bytes()

    listed = list_photos(folder).held_out("val")
    uploads, problems = [], []
    with ThreadPoolExecutor(usable_cores()) as pool:
        results = pool.map(shrink, [photo.path for photo in listed.photos])
        for photo, result in zip(listed.photos, results, strict=True):
            if isinstance(result, ImageError):
                problems.append(f"{photo.name}: {result}")
            else:
                uploads.append(
                    ("images", (printable(_upload_name(photo, listed.is_table)), result))
                )
    if problems:
        raise UsageError(f"Nothing was changed. Remove these files: {listing(problems)}")
    return uploads


def _upload_name(photo: ListedPhoto, is_table: bool) -> str:
    """The server reads a photo's class and group from the folders in its name."""
    *folders, name = photo.name.split("/")
    if is_table:
        folders, name = (
            [folder_name(photo.label)] if photo.label else [],
            ":".join([*folders, name]),
        )
    if photo.group:
        folders = [*folders[:1], folder_name(f"group {photo.group}")]
    return "/".join([*folders, name])
