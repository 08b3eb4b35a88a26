import http.server
import json
import threading

import pytest

from vpo_jax.data.hub import dataset_rows
from vpo_jax.errors import UserError
from vpo_jax.model.hugging_face import find_model
from vpo_jax.zoo.tasks.vpo.classifier import Head

COMMIT = "0" * 40


def test_offline_a_cached_config_is_found(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for module in (datasets.config, huggingface_hub.constants):
        monkeypatch.setattr(module, "HF_HUB_OFFLINE", True)
    for config in ("main", "extra"):
        files = {split: tmp_path / f"{config}-{split}.jsonl" for split in ("train", "test")}
        for split, path in files.items():
            path.write_text(json.dumps({"prompt": f"{config} {split}"}))
        built = datasets.load_dataset_builder(
            "json", config, data_files=dict(zip(files, map(str, files.values()), strict=True))
        )
        built.dataset_name = built.info.dataset_name = "name"  # Its files are named after it.
        built.download_and_prepare(str(tmp_path / "cache" / "owner___name" / config / "0.0.0" / COMMIT))
        if config == "main":  # A lone word may be a split, as long as there is one config.
            assert next(dataset_rows("owner/name", ["test"], "train"))[1] == {"prompt": "main test"}
    for parts, split in [(["main"], "train"), (["extra"], "test"), (["extra", "train"], "train")]:
        assert [row for _, row in dataset_rows("owner/name", parts, split)] == [{"prompt": f"{parts[0]} {split}"}]


class Hub(http.server.BaseHTTPRequestHandler):
    """As the real one does, it lists a gated model's files and refuses their content."""

    def do_GET(self):
        files = [{"rfilename": "config.json", "path": "config.json", "type": "file", "size": 2, "oid": COMMIT}]
        body = json.dumps(files if "/tree/" in self.path else {"id": "a/b", "sha": COMMIT, "siblings": files}).encode()
        listed = self.path.startswith("/api/") and "/private" not in self.path
        self.send_response(200 if listed else 403 if "/unaccepted" in self.path else 401)
        if not listed:
            self.send_header("X-Error-Code", "RepoNotFound" if "/private" in self.path else "GatedRepo")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", "is gated, and you are not logged in.*licence.*hf auth login"),
        ("owner/unaccepted", "is gated, and your account has no access yet. Accept its licence"),
        ("owner/private", "Check the name. If it is private, log in"),
    ],
)
def test_a_refusal_of_the_hub_names_its_cause(hub, name, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        find_model(name, weights=False)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        Head.read(name, trust_remote_code=False)
