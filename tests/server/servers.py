"""Real servers on loopback, and what tests ask of them."""

import contextlib
import json
import re
import socket
import sys
import time
from unittest import mock
from urllib.parse import urlsplit

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

import lamina
from tiny import CONTROL_TOKENS, QWEN, TOKENS, write_tiny

CONTEXT = 128
QUESTION = [{"role": "user", "content": "Rain?"}]
ENDLESS = {"prompt": "hello", "ignore_eos": True, "context_shift": True, "n_predict": -1}
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


def write_model(path):
    """With a template for tools and reasoning, and tokens for infill."""
    tokens = TOKENS + INFILL
    metadata = {
        "tokenizer.chat_template": QWEN,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in CONTROL_TOKENS + INFILL else 1 for token in tokens],
    }
    return write_tiny(path, type="Q8_0", metadata=metadata)


class Served:
    def __init__(self, llm, url, http):
        self.llm, self.url, self.http = llm, url, http
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)

    def post(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, route, **body):
        response = self.http.post(route, json=body | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n")[:-1]]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(one.value for one in samples if one.name == name and one.labels == labels)

    def begin(self, route, body, length=None):
        """A bare connection that has sent a request."""
        address, data = urlsplit(self.url), json.dumps(body).encode()
        connection = socket.create_connection((address.hostname, address.port), timeout=30)
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection


@contextlib.contextmanager
def served(llm, **options):
    """It skips the warm-up, so that only the programs that a test needs are compiled."""
    with (
        mock.patch.object(llm, "warm_up"),
        lamina.server.serving(llm, **{"port": 0, "drain_seconds": 1} | options) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        yield Served(llm, url, http)


@contextlib.contextmanager
def served_by_the_command(model_path, log, *flags):
    command = [sys.executable, "-m", "lamina", "serve", model_path, "--port", "0", "--context", str(CONTEXT)]
    with log.open("w") as errors, psutil.Popen([*command, *flags], stderr=errors) as process:
        try:
            while not (ready := re.search(r"^serving.* (\S+)\n", log.read_text(), re.MULTILINE)):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            with httpx.Client(base_url=ready[1], timeout=60, trust_env=False) as http:
                yield Served(None, ready[1], http), process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
