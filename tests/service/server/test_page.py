import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.pictures import flat
from tests.support.processes import wait_until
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


def test_the_slider_previews_then_applies_with_the_token(page, start_server):
    server = start_server()
    server.predict_all(map(flat, [10, 170, 250, 251]))
    page.goto(server.url)
    expect(page.locator("#ood-rate")).to_have_text("50.0%")
    expect(page.locator("#history tr")).to_have_count(1)
    expect(page.locator("#histogram .traffic")).to_have_count(1)
    expect(page.locator("#review")).to_be_hidden()

    page.fill("#rate", "0.1")
    expect(page.locator("#effect")).to_contain_text("needs at least 999")
    expect(page.locator("#apply")).to_be_disabled()
    page.fill("#rate", "20")
    expect(page.locator("#effect")).to_contain_text("75.0% of recent traffic")
    assert marker(page, "preview") < marker(page, "gamma")
    page.click("#apply")
    expect(page.locator("#effect")).to_contain_text("needs the token")
    assert server.http.get("/threshold").json()["revision"] == 1

    page.fill("#token", server.token)
    page.click("#apply")
    expect(page.locator("#histogram .gamma")).to_have_text("γ = 160")
    page.get_by_role("button", name="Restore").click()
    expect(page.locator("#history tr").first).to_contain_text("3 · rollback to 1")
    assert not any(server.token in url for url in page.requested)
    assert page.errors == []


def test_review_from_a_reject_to_an_export_and_a_new_gamma(page, start_server, tmp_path):
    bundle = write_toy_bundle(tmp_path / "toy", classes=[MARKUP, "b", "c"])
    server = start_server("--review", "--review-sample-rate=1", bundle=bundle)
    for level in [*range(1, 20), 250, 251]:
        server.http.post("/predict", files={"image": (f"../{MARKUP}", flat(level))})
    wait_until(lambda: len(server.as_admin("GET", "/review").json()["sample"]) == 21)
    page.goto(server.url)
    page.on("dialog", lambda dialog: dialog.accept())
    page.fill("#token", server.token)

    def label_group(name):
        page.get_by_role("button", name="Select").click()
        page.fill("#label", name)
        page.press("#label", "Enter")

    page.click("#show-rejects")
    tile = page.locator(".tile").first
    tile.scroll_into_view_if_needed()
    expect(tile.locator("img")).to_have_js_property("naturalWidth", 16)
    assert MARKUP in tile.get_attribute("title")
    label_group(f"../{MARKUP}")
    expect(page.locator(".tile .foreign")).to_have_text([f"../{MARKUP} (new)"] * 2)
    with page.expect_download() as download:
        page.click("#export-new")
    folders = [name.split("/")[:-1] for name in zipfile.ZipFile(download.value.path()).namelist()]
    assert folders == [["%2E.%2F%3Cimg src=x onerror=document.title=1%3E"]] * 2

    page.click("#show-sample")
    expect(page.locator("#review-status")).to_contain_text("19 need a label")
    expect(page.locator("#from-sample")).to_be_disabled()
    label_group(MARKUP)
    page.click("#from-sample")
    expect(page.locator("#review-status")).to_have_text(
        "Revision 2 is live: γ = 19, from 19 images."
    )
    expect(page.locator("#mix td").first).to_have_text(MARKUP)
    assert (page.title(), page.errors, page.locator("img[src=x]").count()) == ("oodguard", [], 0)
    assert all(is_own(server, url) for url in page.requested)
