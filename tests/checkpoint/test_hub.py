"""Where a model's files are: in a folder, or on the hub, which is a mock on this machine."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from huggingface_hub import constants, hf_api, hf_hub_download

import qkconvert
from qkconvert import location

REPO, COMMIT = "meta-llama/Meta-Llama-3-8B", "c0ffee" * 6 + "abcd"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        mock, path = self.server, self.path.partition("?")[0]
        is_api = path.startswith("/api/")
        mock.requests += 1
        if mock.requests == mock.fails_once_at:
            return self.reply(503, b"{}")
        if mock.failure and not (is_api and mock.failure[1] == "GatedRepo"):  # a gated repository can still be listed
            return self.reply(mock.failure[0], b"{}", {"X-Error-Code": mock.failure[1]})
        if "/tree/" in path:
            if mock.listing_failures:
                return self.reply(mock.listing_failures.pop(), b"{}")
            files = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in mock.files.items()]
            return self.reply(200, json.dumps(files).encode())
        if is_api:
            files = [{"rfilename": name, "size": len(content)} for name, content in mock.files.items()]
            return self.reply(200, json.dumps({"id": REPO, "sha": COMMIT, "siblings": files}).encode())
        name = path.split("/", 5)[-1]
        if name not in mock.files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        content = mock.files[name]
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": COMMIT}
        first, _, last = self.headers.get("Range", "=0-").partition("=")[2].partition("-")
        if self.command == "GET" and not last:
            mock.downloaded.add(name)
        part = content[int(first) : int(last) + 1 if last else None]
        return self.reply(206 if "Range" in self.headers else 200, part, headers, cut=name == mock.cut and not last)

    do_HEAD = do_GET

    def reply(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:0] if cut else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(source_of, tmp_path_factory, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = tiny.contents(source_of()) | {"consolidated.safetensors": b"x", "original/model.safetensors": b"x"}
    server.failure, server.cut, server.downloaded = None, None, set()
    server.listing_failures, server.requests, server.fails_once_at = [], 0, None
    server.files |= {"LICENSE": b"Be kind.", "README.md": b"A model."}
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client's pauses between retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_an_alias_downloads_only_what_is_needed(hub, converted_of, out):
    report = tiny.convert("llama-3-8b", out)
    assert (report.source.name, report.source.revision) == (REPO, COMMIT)
    assert hub.downloaded == hub.files.keys() - {"consolidated.safetensors", "original/model.safetensors"}
    assert tiny.kl(tiny.load(out), tiny.load(converted_of())) == 0
    assert f"base_model: {REPO}" in (out / "README.md").read_text()


def test_a_dry_run_reads_only_headers(hub, out):
    plan = qkconvert.convert(REPO, out, dry_run=True)
    assert plan.download_bytes == len(hub.files["model.safetensors"])
    assert "model.safetensors" not in hub.downloaded


def test_a_dry_run_does_not_download_pickled_weights(hub, out):
    hub.files["pytorch_model.bin"] = hub.files.pop("model.safetensors")
    assert "can't be checked" in qkconvert.convert(REPO, out, dry_run=True).warnings[0]
    assert "pytorch_model.bin" not in hub.downloaded


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((403, "GatedRepo"), f"Accept its licence at https://huggingface.co/{REPO}"),
        ((404, "RepoNotFound"), "not found on disk or on the hub"),
        ((404, "RevisionNotFound"), "no such revision"),
        ((403, ""), "denied access"),
        ((429, ""), "rate-limiting"),
        ((503, ""), "Check the connection"),
    ],
)
def test_each_failure_has_its_own_remedy(hub, out, refused, failure, message):
    hub.failure = failure
    assert message in refused("llama-3-8b", "--out", out)


@pytest.mark.parametrize("absent", ["README.md", "config.json"])
def test_one_503_is_outlasted_whichever_request_meets_it(hub, tmp_path, monkeypatch, absent):
    del hub.files[absent]  # without a config, the commit is asked for in another way

    def fetch_with_an_empty_cache():
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / str(hub.fails_once_at)))
        hub.requests = 0
        found = location.locate(REPO)
        assert "lm_head.weight" in found.remote_header("model.safetensors").tensors
        assert found.fetch("model.safetensors").read_bytes() == hub.files["model.safetensors"]

    fetch_with_an_empty_cache()
    for request in range(1, hub.requests + 1):
        hub.fails_once_at = request
        fetch_with_an_empty_cache()


def test_offline_works_once_the_model_is_cached(hub, tmp_path, refused, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE" in refused(REPO, "--out", tmp_path / "a")
    tiny.convert(REPO, tmp_path / "a")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    tiny.convert(REPO, tmp_path / "b")
    assert tiny.contents(tmp_path / "a") == tiny.contents(tmp_path / "b")


def test_a_download_that_is_cut_off_can_be_run_again(hub, out, refused):
    hub.cut = "model.safetensors"
    assert "run the same command again" in refused(REPO, "--out", out)
    hub.cut = None
    assert tiny.convert(REPO, out).passed


def test_a_folder_wins_over_a_repository_of_that_name(hub, source, tmp_path, out, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    assert tiny.convert(f"{tmp_path.name}/source", out).source.name == str(source)
    assert not hub.downloaded


def cache_as_from_pretrained_does(*more):
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json", *more):
        hf_hub_download(REPO, name)
    return hf_hub_download(REPO, "config.json").removesuffix("/config.json")


@pytest.mark.parametrize(("status", "message"), [(429, "rate-limiting"), (503, "Check the connection")])
def test_a_listing_is_retried_and_the_cache_never_stands_in_for_it(hub, out, refused, status, message):
    cache_as_from_pretrained_does("README.md")
    hub.listing_failures = [status] * 99
    assert message in refused(REPO, "--out", out)
    hub.listing_failures = [status] * 2
    tiny.convert(REPO, out)
    assert all((out / name).read_bytes() == hub.files[name] for name in ("LICENSE", "chat_template.jinja"))


def test_offline_a_cache_filled_by_from_pretrained_is_used_only_by_its_path(hub, out, refused, monkeypatch):
    snapshot = cache_as_from_pretrained_does()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert f"pass the folder {snapshot}" in refused(REPO, "--out", out)
    assert tiny.convert(snapshot, out).passed


def test_offline_a_file_that_is_listed_but_not_cached_stops_the_run(hub, out, cli, monkeypatch):
    cache_as_from_pretrained_does("README.md", "generation_config.json")
    qkconvert.convert(REPO, out, dry_run=True)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(qkconvert.InputError, match="not wholly cached"):
            tiny.convert(REPO, out)
    tiny.convert(REPO, out)
    assert (out / "LICENSE").exists()


def test_offline_a_download_by_an_older_client_works_with_a_warning(hub, capsys, monkeypatch):
    cache_as_from_pretrained_does(*hub.files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert location.locate(REPO).sizes.keys() == hub.files.keys()
    assert "may lack files" in capsys.readouterr().err


def test_a_repository_that_holds_only_a_tokenizer(hub, monkeypatch):
    hub.files = {"tokenizer.json": hub.files["tokenizer.json"]}
    assert location.locate(REPO).fetch("tokenizer.json").read_bytes() == hub.files["tokenizer.json"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(location.locate(REPO).sizes) == ["tokenizer.json"]


@pytest.mark.parametrize("status", [403, 404, 429, 503])
def test_a_mistyped_path_is_named_whatever_the_hub_says(hub, tmp_path, out, refused, monkeypatch, status):
    (tmp_path / "models" / "llama").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    hub.failure = (status, "")
    message = refused("models/lama", "--out", out)
    assert f"no folder models/lama in {tmp_path}. Did you mean 'models/llama'?" in message


def test_a_folder_is_listed_two_levels_down_but_for_what_is_large_hidden_or_broken(tmp_path, monkeypatch):
    listed = {"config.json", "1_Pooling/config.json", "step-5/fsdp/0.distcp"}
    for name in (*listed, "step-5/fsdp/deeper/x", ".git/HEAD", *(f"data/rows/{i}" for i in range(9))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("abc")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "lost+found").mkdir(mode=0)
    monkeypatch.setattr(location, "_MAX_ENTRIES", 8)
    assert location.locate(tmp_path).sizes == dict.fromkeys(listed, 3)
