"""The chat page in a real browser."""

import re
import shutil

import pytest

from tests.server.servers import Server

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)><b>"


def test_the_page_takes_a_key_streams_stops_and_shows_markup_as_text(folder, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    flags = "--bits", 8, "--ranks", 2, "--served-model-name", MARKUP
    with Server(tmp_path / "log", folder, *flags, ANYSHARD_API_KEY="sesame") as server, sync_playwright() as driver:
        page, urls = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text(MARKUP)
        expect(page.locator("#ranks tr")).to_have_count(2)

        page.get_by_label("Message").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator(".assistant small")).to_have_text(re.compile(r"tokens/s"))
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant")).to_contain_text("(stopped)")
        server.wait_for_answers(0)

        answer = f'data: {{"choices": [{{"delta": {{"content": "{MARKUP}"}}}}], "usage": {{"completion_tokens": 1}}}}'
        page.route("**/chat/completions", lambda route: route.fulfill(body=f"{answer}\n\ndata: [DONE]\n\n"))
        page.get_by_label("Message").fill("again")
        page.keyboard.press("Enter")
        expect(page.locator(".assistant").last).to_contain_text(MARKUP)
        expect(page.locator("img, b")).to_have_count(0)
        assert all(url.startswith(server.url) for url in urls)
