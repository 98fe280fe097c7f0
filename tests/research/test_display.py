"""What a notebook shows. A model's text must not become markup."""

import dataclasses
from html.parser import HTMLParser

from lamina import ToolCall, research

MARKUP = '"><b>$x$</b>&lt;'


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.texts, self.tooltips = [], [], []
        self.feed(result._repr_html_())
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.tooltips += [value for name, value in attributes if name == "title"]

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_a_completion_and_a_score(llm):
    out = llm.generate("hello", max_tokens=1, seed=7)
    calls = [ToolCall("1", MARKUP, MARKUP)]
    page = Page(dataclasses.replace(out, text=MARKUP, reasoning=MARKUP, tool_calls=calls))
    assert page.texts.count(MARKUP) == 4
    assert "b" not in page.tags
    assert "seed: 7" in page.texts[-1]
    (score,) = llm.score("hello", ["ab"])
    assert {"97", "98", *(f"{logprob:.3f}" for logprob in score.token_logprobs)} <= set(Page(score).texts)


def test_a_trace_and_a_lens(llm):
    trace = dataclasses.replace(research.run(llm, "a b", "blk.*.pattern"), tokens=[MARKUP])
    assert {MARKUP, "blk.0.pattern … blk.1.pattern", "(8, 3, 3)"} <= set(Page(trace).texts)
    lens = research.logit_lens(llm, "a\n ", top=1)
    page = Page(dataclasses.replace(lens, top_tokens=[[[MARKUP]] * 3] * 2))
    assert page.texts[:4] == ["layer", "a", "\\n", "␣"]
    assert page.texts.count(MARKUP) == sum(tip.endswith(MARKUP) for tip in page.tooltips) == 6
    assert "b" not in page.tags


def test_an_importance_matrix(llm):
    matrix = research.importance_matrix(llm, range(32), chunk_tokens=16)
    assert Page(matrix).tags.count("tr") == 1 + 14
