import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_url

from lamina.loading import open_checkpoint
from tiny import write_tiny


class Hub(ThreadingHTTPServer):
    """Serves `folder` as the repo org/repo."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder, self.commit, self.gated = folder, "a" * 40, False
        self.requests, self.downloads = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, *names, **options):
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_tiny(self.folder / name, layers=1, metadata={"general.name": name}, **options)

    def stop(self):
        self.shutdown()
        self.server_close()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        name = path.removeprefix(f"/org/repo/resolve/{hub.commit}/")
        if path == "/api/models/org/repo":
            files = [
                file.relative_to(hub.folder).as_posix() for file in hub.folder.rglob("*") if file.is_file()
            ]
            info = {"id": "org/repo", "sha": hub.commit, "siblings": [{"rfilename": file} for file in files]}
            self.reply(200, json.dumps(info).encode())
        elif name == path:
            self.reply(404, error="RepoNotFound")
        elif hub.gated:
            self.reply(403, error="GatedRepo")
        else:
            hub.downloads += [name] * (self.command == "GET")
            self.reply(200, (hub.folder / name).read_bytes())

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "model")
    # The library reads its environment once, at import.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    assert hf_hub_url("org/repo", "file").startswith(hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.stop()


def name_of(source):
    return open_checkpoint(source).metadata["general.name"]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "m-Q4_K_M.gguf"),
        ("q4_k", "m.Q4_K.gguf"),
        ("F16", "m_f16.gguf"),
        ("Q2_K", "Q2_K/m.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_tag_picks_one_file(hub, tag, file):
    hub.add("m-Q4_K_M.gguf", "m.Q4_K.gguf", "m-IQ4_K.gguf", "m_f16.gguf", "m-BF16.gguf", "Q2_K/m.gguf")
    hub.add("mmproj-F16.gguf")
    checkpoint = open_checkpoint(f"org/repo:{tag}")
    assert (checkpoint.name, checkpoint.metadata["general.name"]) == (f"org/repo:{tag}", file)
    assert hub.downloads == [file]


def test_parts_in_a_subfolder_are_downloaded_once(hub):
    hub.add("Q8_0/m-Q8_0.gguf", "Q4_0/m-Q4_0.gguf", split=2)
    for _ in range(2):
        assert len(open_checkpoint("org/repo:Q8_0").files) == 2
    assert hub.downloads == [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


def test_repo_alone_picks_the_only_gguf(hub, refused):
    hub.add("m-Q8_0.gguf", "mmproj-m.gguf")
    assert name_of("org/repo") == "m-Q8_0.gguf"
    hub.add("m-Q4_K_M.gguf")
    with refused("org/repo: ", "several", "m-Q4_K_M.gguf, m-Q8_0.gguf"):
        open_checkpoint("org/repo")
    with refused("org/repo:Q4_K: ", "m-Q4_K_M.gguf, m-Q8_0.gguf"):
        open_checkpoint("org/repo:Q4_K")


def test_repo_alone_prefers_safetensors_and_takes_only_what_it_needs(hub, make_folder):
    index = {"weight_map": {"lm_head.weight": "part.safetensors"}}
    folder = make_folder(files={"model.safetensors.index.json": index, "consolidated.safetensors": {}})
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    hub.add("m-Q8_0.gguf")
    assert open_checkpoint("org/repo").files[0].name == "part.safetensors"
    assert hub.downloads == ["config.json", "model.safetensors.index.json", "part.safetensors"]
    hub.stop()
    assert open_checkpoint("org/repo").files[0].name == "part.safetensors"


def test_unsupported_model_is_refused_before_its_weights(hub, make_folder, refused):
    make_folder(model_type="falcon")
    with refused("falcon"):
        open_checkpoint("org/repo")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("outage", ["offline", "unreachable"])
def test_cache_serves_every_revision_without_the_hub(hub, monkeypatch, refused, outage):
    hub.add("m-Q8_0.gguf", "m-Q4_0.gguf", "m-F16.gguf")
    open_checkpoint("org/repo:Q8_0")
    hub.commit = "b" * 40
    open_checkpoint("org/repo:Q4_0")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True) if outage == "offline" else hub.stop()

    assert [name_of("org/repo:Q8_0"), name_of("org/repo:Q4_0")] == ["m-Q8_0.gguf", "m-Q4_0.gguf"]
    with refused("org/repo:F16: not in the hub's cache"):
        open_checkpoint("org/repo:F16")
    assert hub.requests == []


def test_missing_and_gated_repos(hub, refused):
    with refused("org/other: no such file, folder or hub repo"):
        open_checkpoint("org/other")
    hub.add("m.gguf")
    hub.gated = True
    with refused("org/repo: ", "gated", "hf auth login"):
        open_checkpoint("org/repo")


def test_endpoint_from_the_environment_with_a_progress_bar(hub, tmp_path):
    hub.add("m-Q8_0.gguf")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    # This position makes the library draw its bar even into a pipe.
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "TQDM_POSITION": "-1"}
    code = "import lamina.loading as l; l.open_checkpoint('org/repo:Q8_0')"
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True)
    assert b"m-Q8_0.gguf" in run.stderr and b"100%" in run.stderr


@pytest.mark.parametrize(
    "source",
    [
        "models/x.gguf",
        "x.gguf",
        "x",
        "./org/repo",
        "../repo",
        "a/b/c",
        "~nobody-here/x",
        "here/x",
        Path("org/repo"),
    ],
)
def test_mistyped_path_stays_off_the_network(hub, refused, source):
    Path("here").mkdir()
    with refused(Path(source), "is missing"):
        open_checkpoint(source)
    assert hub.requests == []


def test_local_folder(hub, refused):
    Path("org/repo").mkdir(parents=True)
    with refused("holds no GGUF model and no model.safetensors"):
        open_checkpoint("org/repo")
    for name in ("a.gguf", "mmproj-a.gguf", "._a.gguf"):
        write_tiny(f"org/repo/{name}")
    assert open_checkpoint("org/repo").files == [Path("org/repo/a.gguf")]
    write_tiny("org/repo/b.gguf")
    with refused("several", "a.gguf, b.gguf"):
        open_checkpoint("org/repo")
    assert hub.requests == []
