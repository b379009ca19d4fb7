import signal

import pytest
from playwright.sync_api import expect

from tests.support.console import MARKUP, choose, give_secret, sign_in
from tests.support.pictures import flat
from tests.support.toy import SCORES, write_toy_bundle

PHONE = {"width": 360, "height": 640}
DROP = """files => {
    const transfer = new DataTransfer();
    for (const bytes of files) transfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
    return transfer;
}"""


def marker(page, kind):
    return float(page.locator(f"#histogram .{kind} line").get_attribute("x1"))


def revision(server):
    return server.http.get("/threshold").json()["revision"]


def test_every_photo_gets_a_verdict_that_lasts_while_it_is_true(
    open_console, start_server, tmp_path
):
    write_toy_bundle(tmp_path / "models" / "next", classes=["x", "y", "z"])
    bundle = write_toy_bundle(tmp_path / "toy", classes=[MARKUP, "b", "c"])
    server = start_server(f"--models={tmp_path / 'models'}", bundle=bundle)
    page = open_console(server.url)
    verdict = page.locator("#verdict")
    expect(page.locator("#histogram .bar")).to_have_count(40)

    choose(page, dim=flat(50))
    expect(verdict).to_have_text(f"Accepted: {MARKUP}")
    expect(page.locator("#classes tr")).to_have_count(3)
    expect(page.locator("#known li")).to_have_text([MARKUP, "b", "c"])
    assert marker(page, "score") < marker(page, "gamma")
    assert "γ" not in page.inner_text("body")

    server.as_admin("POST", "/model/swap", json={"bundle": "next"}).raise_for_status()
    expect(page.locator("#detail")).to_contain_text("The model has changed")
    page.click("#judge-again")
    expect(verdict).to_have_text("Accepted: x")
    server.admin("recalibrate", json={"threshold": 40}).raise_for_status()
    expect(page.locator("#detail")).to_contain_text("The threshold has changed")
    expect(verdict).to_have_text("Out of date")
    expect(page.locator("#histogram .score")).to_have_count(0)

    dropped = page.evaluate_handle(DROP, [list(flat(250)), list(b"text"), list(flat(5))])
    page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
    expect(page.locator("#photos .tile")).to_have_text(["rejected", "no verdict", "x", "outdated"])
    expect(verdict).to_contain_text("Rejected")
    expect(page.locator("#classes-caption")).to_have_text("Closest known classes")
    assert marker(page, "score") > marker(page, "gamma")

    choose(page, **{MARKUP: b"not a photo"})
    expect(page.locator("#detail")).to_contain_text(f"{MARKUP}: The data is not an image")
    assert page.title() == "oodguard"


def test_the_page_asks_for_the_secret_that_is_needed(open_console, start_server):
    server = start_server(OODGUARD_API_KEY="the-key")
    page, requested = open_console(server.url), []
    page.on("request", lambda request: requested.append(request.url))
    choose(page, one=flat(50), two=flat(60))
    expect(page.locator("#secret-title")).to_have_text("Enter the API key")
    page.keyboard.press("Escape")
    expect(page.locator("#batch-summary")).to_have_text("2 photos: 2 failed")
    page.click("#judge-again")
    give_secret(page, "the-key")
    expect(page.locator("#batch-summary")).to_have_text("2 photos: 2 accepted")

    page.fill("#rate", "20")
    page.click("#apply")
    expect(page.locator("#where-token")).to_be_visible()
    give_secret(page, f"“{server.token}”")
    expect(page.locator("#secret-status")).to_contain_text("curly quotes")
    give_secret(page, "the-key")
    expect(page.locator("#secret-status")).to_contain_text("not this server's admin token")
    assert revision(server) == 1
    give_secret(page, server.token)
    expect(page.locator("#apply-status")).to_have_text("Revision 2 is live: the threshold is 160.")
    assert not any(server.token in url for url in requested)
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0


def test_the_figures_follow_the_threshold_and_the_traffic(open_console, start_server):
    server = start_server()
    server.predict_all(map(flat, [10, 170, 250, 251]))
    page = open_console(server.url)
    sign_in(page, server.token)
    expect(page.locator("#ood-rate")).to_have_text("50.0%")
    expect(page.locator("#review")).to_be_hidden()

    page.fill("#rate", "0.1")
    expect(page.locator("#effect")).to_contain_text("needs at least 999")
    expect(page.locator("#apply")).to_be_disabled()
    page.fill("#rate", "20")
    expect(page.locator("#effect")).to_contain_text("75.0% of recent traffic")
    assert marker(page, "preview") < marker(page, "gamma")
    server.predict(flat(20))
    expect(page.locator("#effect")).to_contain_text("60.0% of recent traffic")

    page.dblclick("#apply")
    expect(page.locator("#apply-status")).to_contain_text("Revision 2 is live")
    expect(page.locator("#histogram .gamma")).to_have_text("Threshold 160")
    expect(page.locator("#ood-rate")).to_have_text("60.0%")

    # The second click comes before the answer, and then after it, on the row that has moved there.
    for expected, delay in [(3, 0), (4, 300)]:
        expect(page.locator("#history tr")).to_have_count(expected - 1)
        page.get_by_role("button", name="Restore").first.dblclick(delay=delay)
        expect(page.locator("#history-status")).to_contain_text(f"Revision {expected} is live")
        expect(page.locator("#apply-status")).to_be_empty()
        assert revision(server) == expected
    server.admin("recalibrate", json={"threshold": 7}).raise_for_status()
    expect(page.locator("#history-status")).to_be_empty()


def test_a_phone_shows_far_off_traffic_and_restores_the_first_revision(
    open_console, start_server, tmp_path
):
    server = start_server(bundle=write_toy_bundle(tmp_path / "toy", scores=SCORES / 10))
    for step in range(55):
        server.admin("recalibrate", json={"threshold": 15 + step / 10}).raise_for_status()
    server.predict_all(map(flat, [5, 30, 240, 250]))
    page = open_console(server.url, viewport=PHONE)
    sign_in(page, server.token)

    expect(page.locator("#legend .beyond")).to_contain_text("50.0% of traffic that scores above")
    chart = page.locator("#histogram").bounding_box()
    bars = [bar.bounding_box() for bar in page.locator("#histogram .traffic.rejected").all()]
    assert len(bars) == 2
    assert all(bar["x"] + bar["width"] <= chart["x"] + chart["width"] for bar in bars)
    line = page.locator("#histogram .gamma line").bounding_box()
    for text in (each.bounding_box() for each in page.locator("#histogram text").all()):
        assert text["height"] >= 12
        assert not line["y"] + 2 < text["y"] + text["height"] / 2 < line["y"] + line["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]

    page.get_by_role("button", name="Show 6 older revisions").click()
    expect(page.locator("#history tr")).to_have_count(56)
    expect(page.locator("[aria-busy]")).to_have_count(0)
    page.get_by_role("button", name="Restore").last.click()
    expect(page.locator("#history tr").first).to_contain_text("57 · rollback to 1")
    expect(page.locator("#history-status")).to_be_in_viewport(ratio=1)


def test_a_hung_or_dead_server_is_reported_in_plain_words(open_console, start_server):
    server = start_server()
    page = open_console(server.url, viewport=PHONE)
    sign_in(page, server.token)
    page.fill("#rate", "20")
    expect(page.locator("#apply")).to_be_enabled()
    offline = page.locator("#offline")

    server.process.send_signal(signal.SIGSTOP)
    expect(offline).to_contain_text("The server has not answered for")
    page.locator("#history").scroll_into_view_if_needed()
    expect(offline).to_be_in_viewport(ratio=1)
    server.process.send_signal(signal.SIGCONT)
    expect(offline).to_be_hidden()

    server.kill()
    page.click("#apply")
    expect(page.locator("#apply-status")).to_contain_text("The server cannot be reached.")
    expect(page.locator("#apply-status")).to_be_in_viewport(ratio=1)
    choose(page, photo=flat(9))
    expect(page.locator("#detail")).to_have_text("photo: The server cannot be reached.")


@pytest.mark.parametrize(
    ("operation", "is_form"),
    [("Recalibrate Threshold", False), ("Recalibrate Threshold", True), ("Rollback", False)],
)
def test_the_api_pages_examples_work_as_given(open_console, server, operation, is_form):
    page = open_console(server.url)
    page.goto(f"{server.url}/docs")
    page.locator(".btn.authorize").click()
    page.locator(".modal-ux input").fill(server.token)
    page.locator(".modal-ux .authorize").click()
    page.locator(".modal-ux .btn-done").click()
    page.get_by_text(operation, exact=True).click()
    page.get_by_role("button", name="Try it out").click()
    if is_form:
        page.locator("select.content-type").first.select_option("multipart/form-data")
        photo = {"name": "photo.png", "mimeType": "image/png", "buffer": flat(9)}
        page.set_input_files(".opblock input[type=file]", photo)
    with page.expect_response("**/threshold/r*") as answer:
        page.get_by_role("button", name="Execute").click()
    if is_form:  # one photo is too few, and nothing else is wrong
        assert "0.05 needs at least 19" in answer.value.json()["error"]
    else:
        assert answer.value.json()["dry_run"]
