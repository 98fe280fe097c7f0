from functools import cache

import pytest

from text.replies import QUESTION, Chat, tokenizer_for


@pytest.fixture(scope="session")
def template(shared_data):
    """Gives the source of a real chat template."""
    return cache(lambda name: (shared_data / "templates" / f"{name}.jinja").read_text(encoding="utf-8"))


@pytest.fixture
def chat(template):
    """Makes a turn under a real chat template."""

    def make(name, markers="control", messages=(QUESTION,), **options):
        return Chat(tokenizer_for(template(name), markers), messages, **options)

    return make
