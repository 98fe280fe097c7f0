"""Who may call, and how the server starts."""

import concurrent.futures
import shutil
import ssl
import subprocess
import threading

import httpx
import openai
import pytest

from lamina.options.server import ServerOptions
from lamina.server import Server
from lamina.server.access import Access
from server.servers import served, wait_until


def status(server, route="/v1/models", **headers):
    return server.http.get(route, headers=headers).status_code


def test_only_loopback_names_and_its_own_pages_by_default(server):
    assert server.url.startswith("http://127.0.0.1:")
    for host in "localhost", "LOCALHOST:80", "127.0.0.1:9", "[::1]:8080":
        assert status(server, Host=host) == 200
    for host in "site.example", "localhost.site.example", "127.0.0.1.site.example:80", "":
        assert status(server, Host=host) == status(server, "/", Host=host) == 403
    assert status(server, Origin=server.url) == 200
    for origin in "https://site.example", "null", "http://127.0.0.1:1":
        response = server.http.post("/tokenize", content='{"content": "a"}', headers={"Origin": origin})
        assert (response.status_code, "access-control-allow-origin" in response.headers) == (403, False)


def test_allowed_origins_and_hosts(llm):
    site = "https://site.example"
    with served(llm, allow_origin=f"{site}/", allow_host="proxy.example", api_key="k") as server:
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for response in (
            server.http.options("/completion", headers={"Origin": site} | asking),
            server.http.get(
                "/props", headers={"Origin": site, "Host": "proxy.example:443", "X-Api-Key": "k"}
            ),
        ):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, site)
        assert status(server, "/health", Origin="https://other.example") == 403


def test_keys(llm, tmp_path, monkeypatch):
    (tmp_path / "keys").write_bytes("\ufeff# Team\r\n second \r\n\r\n".encode())
    monkeypatch.setenv("LAMINA_API_KEY", "third")
    with served(llm, api_key="first", api_key_file=tmp_path / "keys") as server:
        assert [status(server, route) for route in ("/", "/health", "/metrics", "/slots")] == [
            200,
            200,
            401,
            401,
        ]
        for key in "firs", "firstx", "# Team", "none":
            with pytest.raises(openai.AuthenticationError):
                server.openai.with_options(api_key=key).models.list()

        def cached(key):
            reply = server.openai.with_options(api_key=key).completions.create(model="any", prompt="A secret")
            return reply.usage.prompt_tokens_details.cached_tokens

        assert list(map(cached, ["first", "second", "third", "first"])) == [0, 0, 0, 6]


def test_keys_keep_their_saved_states_apart(llm, tmp_path):
    with served(llm, api_key=["first", "second", "third"], state_folder=tmp_path) as server:

        def post(key, route, **body):
            return server.http.post(route, json=body, headers={"X-Api-Key": key})

        for key, length in ("first", 10), ("second", 20):
            post(key, "/completion", prompt=[66] * length, n_predict=1, id_slot=0)
            post(key, "/slots/0?action=save", filename="a").raise_for_status()
        replies = [post(key, "/slots/1?action=restore", filename="a") for key in ("first", "second", "third")]
        assert [reply.json().get("n_restored") for reply in replies] == [10, 20, None]
        assert replies[2].status_code == 400


def test_another_address_needs_a_key_or_leave(refused):
    with refused("0.0.0.0", "LAMINA_API_KEY", "--allow-no-key"):
        Server(host="0.0.0.0", port=0)
    for options in {"api_key": "k"}, {"allow_no_key": True}:
        Access(ServerOptions(host="0.0.0.0", **options), is_loopback=False).check_source(
            {"host": "any.example"}
        )


def test_bad_options_are_refused_before_a_model_loads(server, tmp_path, refused):
    (tmp_path / "empty").write_text("# None yet\n")
    for options, word in [
        ({"api_key": ""}, "API key"),
        ({"api_key_file": tmp_path / "empty"}, "no key"),
        ({"api_key_file": tmp_path / "missing"}, "cannot read"),
        ({"tls_cert": tmp_path / "empty"}, "PEM"),
        ({"tls_key": tmp_path / "empty"}, "tls_cert"),
        ({"state_folder": tmp_path / "missing"}, "not a folder"),
        ({"port": httpx.URL(server.url).port}, "in use"),
    ]:
        with refused(word):
            Server(**{"port": 0} | options)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls(llm, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    making = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    with served(llm, tls_cert=cert, tls_key=key) as server:
        trusting = ssl.create_default_context(cafile=cert)
        assert server.url.startswith("https://")
        assert httpx.get(f"{server.url}/health", verify=trusting, trust_env=False).json() == {"status": "ok"}


def test_it_is_ready_only_once_it_is_warm(llm, monkeypatch):
    warm, done = threading.Event(), threading.Event()
    monkeypatch.setattr(llm, "warm_up", warm.wait)

    def serve(server):
        with server.serving(llm):
            done.wait()

    with (
        Server(port=0) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        pool.submit(serve, server)
        try:
            assert [http.get(route).status_code for route in ("/health", "/props", "/")] == [503, 503, 200]
            warm.set()
            wait_until(lambda: http.get("/health").status_code == 200)
        finally:
            warm.set()
            done.set()
