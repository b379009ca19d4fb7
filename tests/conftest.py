import itertools
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

import oodguard_training  # noqa: F401  (turns telemetry off before any test imports a library)
from tests.support.console import is_own
from tests.support.postgres import Postgres
from tests.support.processes import Server
from tests.support.toy import write_toy_bundle

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keep features and pixels out of the user's cache, but go on using its downloaded models."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(usual / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def unavailable(reason):
    """Skip for want of a program, except in CI, which installs them all."""
    (pytest.fail if os.environ.get("CI") and os.environ.get("REAL_PHOTOS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def program():
    """Find the first of the given programs on PATH."""

    def find(*names):
        return next(filter(None, map(shutil.which, names)), None) or unavailable(f"no {names[0]}")

    return find


@pytest.fixture(scope="session")
def real_photos():
    if not os.environ.get("REAL_PHOTOS"):
        pytest.skip("set REAL_PHOTOS to a folder with clothing/, flowers/ and formats/")
    return Path(os.environ["REAL_PHOTOS"]).resolve(strict=True)


@pytest.fixture(scope="session")
def toy_bundle(tmp_path_factory):
    return write_toy_bundle(tmp_path_factory.mktemp("bundles") / "toy")


@pytest.fixture(scope="session")
def postgres(program):
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), reverse=True)
    cluster = Postgres(program("initdb", *debian))
    yield cluster
    cluster.remove()


@pytest.fixture(params=["sqlite", "postgresql"])
def state(request, tmp_path):
    """An empty state of each kind."""
    if request.param == "sqlite":
        return tmp_path / "state"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def start_server(toy_bundle, tmp_path):
    """Start servers that share one state folder, and kill them after the test."""
    servers, numbers = [], itertools.count()

    def start(*arguments, bundle=toy_bundle, state=tmp_path / "state", **variables):
        log = tmp_path / f"server-{next(numbers)}.log"
        servers.append(server := Server(bundle, state, log, *arguments, **variables))
        return server

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="module")
def server(toy_bundle, tmp_path_factory):
    """One toy server for a whole module."""
    folder = tmp_path_factory.mktemp("server")
    running = Server(toy_bundle, folder / "state", folder / "server.log")
    yield running
    running.kill()


@pytest.fixture(scope="module")
def browser(program):
    executable = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])


@pytest.fixture
def open_console(browser):
    """Open pages that accept every question. None may hit a script error or another address."""
    pages, errors, requested = [], [], []

    def open_at(url, **options):
        pages.append(page := browser.new_page(**options))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: requested.append((request.url, url)))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        return page

    yield open_at
    for page in pages:
        page.close()
    assert errors == []
    assert [url for url, base in requested if not is_own(url, base)] == []
