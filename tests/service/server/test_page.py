import pytest
from playwright.sync_api import expect

from tests.support.pictures import flat
from tests.support.toy import write_toy_bundle

MARKUP = "<img src=x onerror=document.title=1>"

expect.set_options(timeout=30_000)


@pytest.fixture
def page(browser):
    """A page that records each address it asks for, and each script error."""
    page = browser.new_page()
    page.requested, page.errors = [], []
    page.on("request", lambda request: page.requested.append(request.url))
    page.on("pageerror", page.errors.append)
    yield page
    page.close()


def choose(page, name, content):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": content})


def marker(page, kind):
    return float(page.locator(f"#histogram .{kind} line").get_attribute("x1"))


def is_own(server, url):
    return url.startswith((server.url, f"blob:{server.url}", "data:"))


def test_a_photo_shows_its_classes_and_its_place_beside_gamma(page, start_server, tmp_path):
    server = start_server(bundle=write_toy_bundle(tmp_path / "toy", classes=[MARKUP, "b", "c"]))
    page.goto(server.url)
    expect(page.locator("#histogram .bar")).to_have_count(40)

    choose(page, "dim.png", flat(50))
    expect(page.locator("#verdict")).to_have_text(f"Accepted: {MARKUP}")
    expect(page.locator("#classes tr")).to_have_count(3)
    assert marker(page, "score") < marker(page, "gamma")

    dropped = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "bright.png"));
            return transfer;
        }""",
        list(flat(250)),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    expect(page.locator("#verdict")).to_contain_text("Rejected")
    assert marker(page, "score") > marker(page, "gamma")

    choose(page, MARKUP, b"not a photo")
    expect(page.locator("#detail")).to_contain_text(f"{MARKUP}: The data is not an image")
    assert (page.title(), page.errors) == ("oodguard", [])
    assert all(is_own(server, url) for url in page.requested)


def test_the_api_page_needs_nothing_from_outside(page, server):
    page.route(lambda url: not is_own(server, url), lambda route: route.abort())
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("Predict Batch")).to_be_visible()
    assert all(is_own(server, url) for url in page.requested)
