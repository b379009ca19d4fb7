"""The console in a browser, as an operator uses it."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=document.title=1>"

expect.set_options(timeout=30_000)


def give_secret(page, secret):
    page.fill("#token", secret)
    page.press("#token", "Enter")


def sign_in(page, token):
    page.click("#sign-in")
    give_secret(page, token)
    expect(page.locator("#credentials")).to_be_hidden()


def choose(page, **contents):
    files = [{"name": name, "mimeType": "image/png", "buffer": b} for name, b in contents.items()]
    page.set_input_files("#file", files)


def show_pool(page, pool, tiles):
    page.click(f"#show-{pool}")
    expect(page.locator(f"#show-{pool}")).to_have_attribute("aria-pressed", "true")
    expect(page.locator("[aria-busy]")).to_have_count(0)
    expect(page.locator(".kept")).to_have_count(tiles)


def select_all(page):
    for button in page.get_by_role("button", name="Select").all():
        button.click()


def label_selected(page, name):
    page.fill("#label", name)
    page.press("#label", "Enter")
    expect(page.locator("#label-status")).to_contain_text("Labelled")


def is_own(url, base):
    return url.startswith((base, f"blob:{base}", "data:"))
