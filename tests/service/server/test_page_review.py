from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from tests.support.console import MARKUP, choose, label_selected, select_all, show_pool, sign_in
from tests.support.nginx import nginx_before
from tests.support.pictures import flat
from tests.support.processes import wait_until
from tests.support.review import classes_in, kept, label, review_of, scores
from tests.support.toy import write_toy_bundle


def downloaded(page, button):
    with page.expect_download() as download:
        page.click(button)
    return classes_in(download.value.path())


def test_review_from_a_reject_to_an_export_and_a_new_threshold(
    open_console, start_server, tmp_path
):
    bundle = write_toy_bundle(tmp_path / "toy", classes=[MARKUP, "b", "c"])
    server = start_server("--review", "--review-sample-rate=1", bundle=bundle)
    for level in [*range(1, 20), 250, 251, 252]:
        server.http.post("/predict", files={"image": (f"../{MARKUP}", flat(level))})
    wait_until(lambda: len(kept(server)[1]) == 22)
    page = open_console(server.url)
    sign_in(page, server.token)

    show_pool(page, "rejects", 3)
    tile = page.locator(".kept .tile").first
    tile.scroll_into_view_if_needed()
    expect(tile.locator("img")).to_have_js_property("naturalWidth", 16)
    page.get_by_role("button", name="Enlarge").first.click()
    expect(page.locator("#enlarged-image")).to_have_js_property("naturalWidth", 16)
    expect(page.locator("#enlarged-caption")).to_contain_text(MARKUP)
    assert page.locator("#enlarged-image").bounding_box()["width"] > 400
    page.keyboard.press("Escape")

    select_all(page)
    label_selected(page, f"../{MARKUP}")
    expect(page.locator(".kept .foreign")).to_have_text([f"../{MARKUP} (new)"] * 3)
    tile.click()
    page.dblclick("#unlabel")
    expect(page.locator("#label-status")).to_have_text("Removed the label from 1 image.")
    expect(page.locator(".kept .unlabelled")).to_have_count(1)
    tile.click()
    page.fill("#label", "typo")
    page.dblclick("#give-label", delay=200)
    expect(page.locator("#label-status")).to_have_text("Labelled 1 image.")
    page.click("#export-new")
    page.get_by_label("typo (new)").uncheck()
    assert downloaded(page, "#download") == {f"../{MARKUP}": 2}

    show_pool(page, "sample", 22)
    expect(page.locator("#review-summary")).to_contain_text("19 need a label")
    expect(page.locator("#from-sample")).to_be_disabled()
    select_all(page)
    label_selected(page, MARKUP)
    page.click("#from-sample")
    expect(page.locator("#review-status")).to_have_text("Revision 2 is live: the threshold is 19.")
    expect(page.locator("#mix td").first).to_have_text(MARKUP)
    page.click("#export-all")
    assert downloaded(page, "#download") == {MARKUP: 19}

    page.click("#discard")
    expect(page.locator(".kept")).to_have_count(0)
    show_pool(page, "labelled", 22)
    assert (page.title(), page.locator("img[src=x]").count()) == ("oodguard", 0)


def test_a_sample_that_opens_the_guard_is_asked_about_first(open_console, start_server):
    server = start_server("--review", "--review-sample-rate=1")
    server.predict_all(map(flat, range(230, 249)))
    wait_until(lambda: len(kept(server)[1]) == 19)
    label(server, kept(server)[1], "red").raise_for_status()
    page, questions = open_console(server.url), []
    page.on("dialog", lambda dialog: questions.append(dialog.message))
    sign_in(page, server.token)
    show_pool(page, "sample", 19)
    page.click("#from-sample")
    expect(page.locator("#review-status")).to_have_text("Revision 2 is live: the threshold is 248.")
    warning, move = questions
    assert "100% of the photos are rejected today" in warning
    assert move.startswith("Move the threshold from 190 to 248?")


def test_the_page_says_what_was_not_saved_kept_or_shown(open_console, start_server, tmp_path):
    write_toy_bundle(tmp_path / "models" / "next", classes=["x", "y", "z"])
    options = ["--review-sample-rate=0", "--review-size=6", f"--models={tmp_path / 'models'}"]
    server = start_server("--review", *options)
    server.predict_all(map(flat, range(200, 206)))
    wait_until(lambda: len(kept(server)[0]) == 6)
    page = open_console(server.url)
    sign_in(page, server.token)
    show_pool(page, "rejects", 6)
    select_all(page)

    server.predict_all(map(flat, range(206, 210)))
    wait_until(lambda: review_of(server)["skipped"] == 4)
    label_selected(page, "snow")
    expect(page.locator("#label-status")).to_contain_text("Labelled 2 of 6 images")
    expect(page.locator(".kept .foreign")).to_have_count(2)
    expect(page.locator(".kept .gone")).to_have_count(4)
    notices = page.locator("#review-notices")
    expect(notices).to_contain_text("full at 6 images")
    expect(notices).to_contain_text("skipped 4 rejects")
    expect(page.locator("#show-new")).to_have_text("Show 4 new")
    page.click("#discard")
    expect(page.locator("#review-status")).to_have_text("Deleted 4 images.")
    assert scores(kept(server)[0]) == [204, 205]

    server.as_admin("POST", "/model/swap", json={"bundle": "next"}).raise_for_status()
    expect(page.locator("#label-status")).to_contain_text("images are hidden")
    show_pool(page, "rejects", 0)
    expect(notices).to_contain_text("Hidden by a model swap: 2 images, 2 of them labelled")
    assert downloaded(page, "#export-hidden") == {"snow": 2}


def test_two_operators_on_two_replicas_behind_nginx(
    open_console, program, postgres, start_server, tmp_path
):
    state, options = postgres.new_database(), ["--review", "--review-sample-rate=0"]
    with ThreadPoolExecutor(2) as pool:
        replicas = list(pool.map(lambda _: start_server(*options, state=state), range(2)))
    with nginx_before([each.port for each in replicas], program("nginx"), tmp_path) as url:
        ada, bob = open_console(url), open_console(url)
        for page in (ada, bob):
            sign_in(page, replicas[0].token)
        choose(ada, **{f"{level}.png": flat(level) for level in [9, 200, 201, 202, 203]})
        expect(ada.locator("#batch-summary")).to_have_text("5 photos: 1 accepted, 4 rejected")
        wait_until(lambda: len(kept(replicas[0])[0]) == 4)

        # Bob has not seen Ada's label, so his may not replace it.
        for page in (ada, bob):
            show_pool(page, "rejects", 4)
        select_all(bob)
        bob.route("**/review?grouped=false", lambda route: route.abort())
        ada.locator(".kept .tile").first.click()
        label_selected(ada, "Snow")
        bob.unroute("**/review?grouped=false")
        label_selected(bob, "fog")
        expect(bob.locator("#label-status")).to_contain_text("Labelled 3 of 4 images")
        expect(bob.locator(".kept .tile").first).to_have_text("Snow (new)")
        ada.click("#export-new")
        assert downloaded(ada, "#download") == {"Snow": 1, "fog": 3}

        # Both apply a rate to revision 1. Bob's request is held until Ada's has been answered.
        held = []
        bob.route("**/threshold/recalibrate", lambda route: held.append(route))
        for page, rate in [(bob, "10"), (ada, "20")]:
            page.fill("#rate", rate)
            page.click("#apply")
            wait_until(lambda page=page: page.wait_for_timeout(10) or held)
        expect(ada.locator("#apply-status")).to_contain_text("Revision 2 is live")
        held[0].continue_()
        expect(bob.locator("#apply-status")).to_contain_text("someone else has just changed")
        expect(bob.locator("#histogram .gamma")).to_have_text("Threshold 160")
        bob.get_by_role("button", name="Restore").click()
        expect(ada.locator("#history tr").first).to_contain_text("3 · rollback to 1")
        expect(ada.locator("#apply-status")).to_be_empty()
        expect(ada.locator("#offline")).to_be_hidden()

        for replica in replicas:
            replica.kill()
        expect(ada.locator("#offline")).to_contain_text("in the server's place (HTTP 502)")
