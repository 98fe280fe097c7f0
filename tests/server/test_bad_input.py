"""Each bad request gets a status and a cause, and the server goes on."""

import logging

import pytest

from lamina.runtime.programs import Programs
from server.servers import ENDLESS, QUESTION, served, wait_until

CHAT, PLAIN, NATIVE = "/v1/chat/completions", "/v1/completions", "/completion"
VALID = {
    CHAT: {"messages": QUESTION, "max_tokens": 1},
    PLAIN: {"prompt": "a"},
    NATIVE: {"prompt": "a"},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
    "/score": {"context": "a", "continuations": ["b"]},
    "/v1/embeddings": {"input": "a"},
    "/rerank": {"query": "a", "documents": ["b"]},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [1]},
    "/apply-template": {"messages": QUESTION},
}
BROKEN_SCHEMA = {"type": "string", "pattern": "^(a$"}
BAD = [
    (CHAT, "messages", None),
    (CHAT, "messages", "Hi"),
    (CHAT, "messages", []),
    (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}]),
    (CHAT, "messages", [{"role": "user", "content": "x" * 200}]),
    (CHAT, "messages", [{"role": "user", "content": "x" * 2**21}]),
    (CHAT, "temperature", "0.5"),
    (CHAT, "temperature", "hot"),
    (CHAT, "temprature", 0.5),
    (CHAT, "max_completion_tokens", True),
    (CHAT, "stream", "yes"),
    (CHAT, "logprobs", 1),
    (CHAT, "top_logprobs", 65),
    (CHAT, "n", 0),
    (CHAT, "n", 5000),
    (CHAT, "tools", [{"type": "function", "function": {"name": "a b"}}]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "functions", [{"name": "f"}]),
    (CHAT, "response_format", {"type": "yaml"}),
    (CHAT, "response_format", {"type": "json_schema"}),
    (CHAT, "response_format", {"type": "json_schema", "json_schema": {"schema": BROKEN_SCHEMA}}),
    (CHAT, "chat_template_kwargs", [1]),
    (CHAT, "chat_template_kwargs", {"messages": 1}),
    (CHAT, "top_p", False),
    (CHAT, "cache_salt", "x" * 2000),
    (CHAT, "stop", [1] * 10**5),
    (CHAT, "banned", ["x" * 1000] * 1000),
    (PLAIN, "logit_bias", {"-1": 1}),
    (PLAIN, "prompt", 5),
    (PLAIN, "prompt", ""),
    (PLAIN, "prompt", []),
    (PLAIN, "prompt", [1, 10**6]),
    (PLAIN, "prompt", [[1.5]]),
    (PLAIN, "prompt", ["a", "x" * 200]),
    (PLAIN, "prompt", "x" * 2**21),
    (PLAIN, "logprobs", -1),
    (PLAIN, "best_of", 3),
    (PLAIN, "logit_bias", {"1": "much"}),
    (PLAIN, "logit_bias", {"999999": 1}),
    (PLAIN, "logit_bias", [1]),
    (NATIVE, "n_predict", 1.5),
    (NATIVE, "repeat_penalty", 0),
    (NATIVE, "json_schema", BROKEN_SCHEMA),
    (NATIVE, "grammar", "root ::= missing"),
    (NATIVE, "stop", [1]),
    (NATIVE, "mirostat", 1),
    (NATIVE, "id_slot", 16),
    (NATIVE, "lora", [{"id": 0, "scale": 1}]),
    (NATIVE, "lora", "/etc/hostname"),
    ("/infill", "input_suffix", None),
    ("/infill", "input_extra", [{"text": 1}]),
    ("/score", "continuations", []),
    ("/score", "continuations", ["x" * 200]),
    ("/score", "context", 1),
    ("/score", "context", [10**9]),
    ("/score", "context", "x" * 200),
    ("/detokenize", "tokens", ["a"] * 10**5),
    ("/v1/embeddings", "input", []),
    ("/v1/embeddings", "input", "x" * 200),
    ("/v1/embeddings", "dimensions", 65),
    ("/v1/embeddings", "pooling", "none"),
    ("/rerank", "documents", [1]),
    ("/tokenize", "content", None),
    ("/detokenize", "tokens", [-1]),
    ("/apply-template", "messages", [1]),
]


@pytest.mark.parametrize(("route", "field", "value"), BAD, ids=lambda value: f"{value}"[:30])
def test_the_field_is_named(server, route, field, value):
    response = server.http.post(route, json=VALID[route] | {field: value})
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert error["message"].startswith(field) and len(error["message"]) < 400
    assert server.llm.name not in error["message"]


@pytest.mark.parametrize("route", VALID)
def test_a_body_that_is_no_json_object(server, route):
    for body in b"", b"{", b"[]", b'{"a": NaN}', b'{"a": "\xff"}', b'{"a": "\\ud800"}', b"[" * 10**5:
        response = server.http.post(route, content=body)
        assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)


def test_a_body_as_an_editor_saves_it(server):
    response = server.http.post("/tokenize", content='\ufeff{\r\n"content": "hello"\r\n}\r\n'.encode())
    assert response.json()["tokens"] == server.llm.tokenizer.encode("hello")


def test_an_unknown_route_or_method(server):
    replies = server.http.get("/v1/none"), server.http.get(NATIVE), server.http.get("/page/..%2Fapp.py")
    assert [(one.status_code, "error" in one.json()) for one in replies] == [
        (404, True),
        (405, True),
        (404, True),
    ]


def test_a_large_body_is_refused_before_it_is_sent(llm):
    with served(llm, max_body_bytes=1000) as server:
        with server.begin(NATIVE, {}, length=1001) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
        assert server.http.post(NATIVE, content=iter([b" " * 600] * 2)).status_code == 413
        assert server.http.post("/tokenize", content=b'{"content": ""}'.ljust(1000)).status_code == 200


def test_a_full_queue_refuses_until_there_is_room(llm):
    with served(llm, max_queue=3) as server:
        with server.begin(NATIVE, ENDLESS | {"n": 2}):
            wait_until(lambda: llm.activity.running == 2)
            refused = server.http.post(PLAIN, json={"prompt": ["a", "b"]})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            server.post(PLAIN, prompt="a")
        wait_until(lambda: not llm.activity.running)
        server.post(PLAIN, prompt=["a", "b", "c"])


def test_saved_state_stays_in_its_folder(llm, server, tmp_path):
    assert server.http.post("/slots/0?action=save", json={"filename": "a"}).status_code == 501
    (folder := tmp_path / "state").mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "notes").write_text("kept")
    with served(llm, state_folder=folder) as server:
        assert "nothing to save" in server.http.post("/slots/0?action=save", json={"filename": "a"}).text
        server.post(PLAIN, prompt="a")
        for name in (
            "../x",
            str(tmp_path / "x"),
            "a/b",
            "a\\b",
            "..",
            ".",
            "",
            "~",
            "a\0",
            "é" * 200,
            "link",
            "notes",
        ):
            for action in "save", "restore":
                response = server.http.post(f"/slots/0?action={action}", json={"filename": name})
                assert (response.status_code, response.json()["error"]["param"]) == (400, "filename")
                assert str(folder) not in response.text
        assert server.http.post("/slots/x?action=save").json()["error"]["param"] == "id_slot"
        assert server.http.post("/slots/0?action=burn").json()["error"]["param"] == "action"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["link", "notes", "state"]
    assert (folder / "notes").read_text() == "kept"


def test_a_failed_step_is_a_500_and_no_prompt_or_key_is_logged(llm, monkeypatch, caplog):
    prompt, key = "Private words.", "Private-key"

    def fail(*arguments):
        raise ValueError(prompt)

    caplog.set_level(logging.DEBUG, "lamina")
    caplog.set_level(logging.DEBUG, "uvicorn")
    with served(llm, api_key=key) as server:
        server.http.headers["Authorization"] = f"Bearer {key}"
        with monkeypatch.context() as patch:
            patch.setattr(Programs, "run", fail)
            response = server.http.post(f"{PLAIN}?key={key}", json={"prompt": prompt})
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        server.post(PLAIN, prompt=prompt)
    assert "ValueError" in caplog.text and "POST /v1/completions 200" in caplog.text
    assert "Private" not in caplog.text + response.text
