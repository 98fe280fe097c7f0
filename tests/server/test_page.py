"""The chat page, in headless Chromium."""

import json
import re
import shutil

import pytest

from server.servers import served, wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")]

COMPLETIONS = "**/v1/chat/completions"
NO_REASONING = {"reasoning": False}  # the tiny model would never end it
MARKUP = "<img src=x onerror=alert(1)>"


class Tab:
    """Notes what the page asks for and complains of. `forced` fields join each request on its way."""

    def __init__(self, page):
        self.page, self.forced = page, {}
        self.bodies, self.urls, self.complaints = [], [], []
        self.draft, self.answer = page.get_by_label("Message"), page.locator(".answer").last
        self.error, self.speed = page.get_by_role("alert"), page.locator(".speed").last
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("console", lambda line: line.type == "error" and self.complaints.append(line.text))
        page.on("pageerror", lambda error: self.complaints.append(str(error)))
        page.route(COMPLETIONS, self._forward)

    def _forward(self, route):
        self.bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.bodies[-1] | NO_REASONING | self.forced))

    def press(self, name):
        self.page.get_by_role("button", name=name).click()

    def configure(self, settings):
        self.press("Settings")
        for label, value in settings.items():
            field = self.page.get_by_label(label)
            field.check() if value is True else field.fill(value)
        self.press("Settings")

    def send(self, text, **forced):
        self.forced = forced
        expect(self.page.locator("#send")).to_be_enabled()
        self.draft.fill(text)
        self.draft.press("Enter")

    def ask(self, text, **forced):
        self.send(text, **forced)
        expect(self.page.locator("#send")).to_be_visible()

    def answer_with(self, *events):
        """For streams that the tiny model does not make."""
        body = "".join(f"data: {one if one == '[DONE]' else json.dumps(one)}\n\n" for one in events)
        self.page.route(COMPLETIONS, lambda route: route.fulfill(body=body), times=1)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=15_000)  # the first reply waits for its programs to compile
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens the page. It must keep to its origin, and log no error but the statuses that are expected."""
    with browser.new_context() as context:
        tab, origins, allowed = Tab(context.new_page()), [], []

        def visit(url, *statuses):
            origins.append(f"{url}/")
            allowed.extend(f"responded with a status of {status}" for status in statuses)
            tab.page.goto(url)
            return tab

        yield visit
    assert [url for url in tab.urls if not url.startswith(tuple(origins))] == []
    assert [line for line in tab.complaints if not any(words in line for words in allowed)] == []


def test_settings_reach_the_request_and_are_remembered(visit, server):
    tab = visit(server.url)
    tab.configure({"System prompt": "Be brief.", "Temperature": "0", "Top-p": "0.5", "Max tokens": "6"})
    tab.page.reload()
    tab.ask("Rain?", ignore_eos=True)
    assert tab.bodies == [
        {
            "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}],
            "temperature": 0,
            "top_p": 0.5,
            "max_tokens": 6,
            "stream": True,
            "timings_per_token": True,
        }
    ]
    reply = server.post(
        "/v1/chat/completions", **tab.bodies[0] | NO_REASONING | tab.forced | {"stream": False}
    )
    assert tab.answer.text_content() == reply["choices"][0]["message"]["content"]
    assert re.fullmatch(
        r"prompt \d+ tokens at [\d.]+/s · output 6 tokens at [\d.]+/s · cut off at the token limit",
        tab.speed.text_content(),
    )
    top_k = server.http.get("/props").json()["default_generation_settings"]["params"]["top_k"]
    expect(tab.page.get_by_label("Top-k")).to_have_attribute("placeholder", str(top_k))


def test_a_reply_streams_until_it_is_stopped_and_stays_in_the_history(visit, server):
    tab = visit(server.url)
    tab.send("Rain?", ignore_eos=True, context_shift=True)
    expect(tab.answer).not_to_be_empty()
    beginning = tab.answer.text_content()
    wait_until(lambda: len(tab.answer.text_content()) > len(beginning))
    tab.press("Stop")
    expect(tab.speed).to_contain_text(re.compile(r"^output \d+ tokens.* · stopped$"))
    partial = tab.answer.text_content()
    assert partial.startswith(beginning)

    tab.ask("More?", messages=[{"role": "user", "content": "Short."}], max_tokens=1)
    assert [message["content"] for message in tab.bodies[-1]["messages"]] == ["Rain?", partial, "More?"]

    tab.send("Again?", messages=[{"role": "user", "content": "Long."}], ignore_eos=True, context_shift=True)
    expect(tab.answer).not_to_be_empty()
    tab.press("New chat")
    expect(tab.page.locator("#send")).to_be_visible()
    tab.ask("Sun?", max_tokens=1)
    assert tab.bodies[-1]["messages"] == [{"role": "user", "content": "Sun?"}]
    expect(tab.page.locator(".turn")).to_have_count(1)


def test_output_stays_text_with_and_without_probabilities(visit, server):
    tab = visit(server.url)
    tab.ask(MARKUP, choices=[MARKUP])
    assert tab.answer.text_content() == MARKUP
    expect(tab.page.locator("img, .token")).to_have_count(0)

    tab.press("New chat")
    tab.configure({"Probabilities": True})
    tab.ask("Rain?", choices=[f"é{MARKUP}"])
    assert tab.bodies[-1].items() >= {"logprobs": True, "top_logprobs": 5}.items()
    tokens, tooltip = tab.page.locator(".token"), tab.page.get_by_role("tooltip")
    assert "".join(tokens.all_text_contents()) == f"é{MARKUP}"
    tokens.first.hover()
    expect(tooltip.locator(".chosen td:first-child")).to_have_text([r"\xc3", r"\xa9"])
    tokens.first.press("ArrowRight")
    expect(tooltip.locator(".chosen")).to_have_text(re.compile(r'^"<"<?[\d.]+%$'))
    assert tooltip.locator("tr").count() in (5, 6)
    expect(tab.page.locator("img")).to_have_count(0)
    tab.page.keyboard.press("Escape")
    expect(tooltip).to_be_hidden()


def test_tokens_find_their_text_past_reasoning_and_text_that_was_held_back(visit, server):
    def chunk(token, **delta):
        entry = {"token": token, "bytes": list(token.encode()), "logprob": -1.0, "top_logprobs": []}
        return {"choices": [{"delta": delta, "logprobs": {"content": [entry]}}]}

    tab = visit(server.url)
    tab.answer_with(
        chunk("<think>"),
        chunk("think", reasoning_content="think"),
        chunk("</think>"),
        chunk("\n\nIf", content="If"),
        chunk(" <"),
        chunk("b>", content=" <b>"),
        {"choices": []},
        "[DONE]",
    )
    tab.ask("Rain?")
    assert tab.page.locator("details .token").all_text_contents() == ["think"]
    assert tab.answer.locator(".token").all_text_contents() == ["If", " <", "b>"]


def test_a_failed_send_gives_the_draft_back(visit, server):
    tab = visit(server.url, 400)
    tab.ask("Rain?", top_p=7)
    expect(tab.error).to_contain_text("top_p")
    expect(tab.draft).to_have_value("Rain?")

    begun = {"choices": [{"delta": {"content": "It"}}]}
    for ending, words in ([{"error": {"message": MARKUP}}], MARKUP), ([], "connection ended"):
        tab.answer_with(begun, *ending)
        tab.ask("Snow?")
        expect(tab.error).to_contain_text(words)
        expect(tab.draft).to_have_value("Snow?")
        expect(tab.page.locator(".turn, img")).to_have_count(0)

    tab.forced = {"choices": ["Yes"]}
    tab.draft.press("Shift+Enter")
    tab.draft.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    tab.draft.press_sequentially("Hail?")
    tab.press("Send")
    expect(tab.answer).to_have_text("Yes")
    expect(tab.error).to_be_empty()
    assert tab.bodies[-1]["messages"] == [{"role": "user", "content": "Snow?\nHail?"}]


def test_it_waits_for_the_model_and_asks_for_the_key(visit, llm):
    with served(llm, api_key="sesame") as server:
        tab = visit(server.url, 401, 503)
        key, status = tab.page.get_by_label("API key"), tab.page.get_by_role("status")
        expect(key).to_be_focused()
        tab.page.route("**/health", lambda route: route.fulfill(status=503), times=1)
        tab.page.reload()
        expect(status).to_have_text("Warming up…")

        key.fill("barley")
        key.press("Enter")
        expect(tab.error).to_contain_text("wrong")
        key.fill("sesame")
        key.press("Enter")
        expect(key).to_be_hidden()
        expect(status).to_contain_text("tiny")
        tab.ask("Rain?", choices=["Yes"])
        expect(tab.answer).to_have_text("Yes")
        assert "sesame" not in tab.page.evaluate("JSON.stringify(localStorage) + document.cookie")
