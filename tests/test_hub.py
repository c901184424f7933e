"""Downloads into an empty cache, from a local HTTP server that implements part of the Hub API."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

CONTENT_BY_SUFFIX = {"config.json": b'{"model_type": "served"}', ".jsonl": b'{"text": "served"}\n'}
COMMIT = "c" * 40


class HubRequestHandler(http.server.BaseHTTPRequestHandler):
    """Closes each connection, so that every request opens a new one and applies its timeout."""

    def get_response_body(self):
        path = self.path.partition("?")[0]
        if "/resolve/" in path:
            return next((body for suffix, body in CONTENT_BY_SUFFIX.items() if path.endswith(suffix)), None)
        name = "config.json" if "/models/" in path else "train.jsonl"
        entries = [{"type": "file", "path": name, "size": 1, "oid": COMMIT}]
        if "/paths-info/" in path or path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            return json.dumps(entries).encode()
        info = {"id": "owner/name", "sha": COMMIT, "siblings": [{"rfilename": name}]}
        return None if "/tree/" in path else json.dumps(info).encode()

    def send_reply(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = self.get_response_body()
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", len(body or b""))
        self.send_header(*(("ETag", hashlib.sha1(body).hexdigest()) if body else ("X-Error-Code", "EntryNotFound")))
        self.end_headers()
        if body and self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = send_reply


@pytest.fixture
def hub_endpoint():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), HubRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("module", "download_expression"),
    [
        ("models.checkpoint", "Checkpoint('owner/name').read_config()"),
        ("mimir_io.hub", "download_hub_file('the_pile_c4', 'train', '', None).read_text()"),
        ("data.rows", "_read_dataset('owner/name').__next__()"),
    ],
)
@pytest.mark.slow
def test_download_succeeds_when_hub_timeouts_are_set_to_decades(hub_endpoint, tmp_path, module, download_expression):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": hub_endpoint,
        "HF_HOME": str(tmp_path),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_DOWNLOAD_TIMEOUT": "1500000000",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }
    program = f"import mimir_dlm_plugin.{module} as module; print(module.{download_expression})"
    completed = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False
    )
    assert "served" in completed.stdout, completed.stderr
