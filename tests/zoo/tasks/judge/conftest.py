import http.server
import json
import threading

import pytest


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request |= {"case": json.loads(request["messages"][-1]["content"]), "key": self.headers["Authorization"]}
        self.server.requests.append(request)
        reply = self.server.script.pop(0) if self.server.script else self.server.judge(request["case"])
        if reply == "hang":
            self.rfile.read(1)  # until the client gives up
            return
        if reply == "hang up":
            return
        status, body = reply if isinstance(reply, tuple) else (200, self.server.completion(reply))
        self.send_response(status if self.path == "/v1/chat/completions" else 404)
        self.send_header("Content-Type", "text/html" if isinstance(body, str) else "application/json")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


class Endpoint(http.server.ThreadingHTTPServer):
    """Gives the replies in `script`, then those of `judge(case)`: scores, text, (status, body), "hang" or "hang up"."""

    request_queue_size = 128

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}/v1"

    @staticmethod
    def completion(reply, finish_reason="stop"):
        content = json.dumps({"reason": "So.", "scores": reply}) if isinstance(reply, dict) else reply
        return {"choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}]}


@pytest.fixture(scope="session")
def _endpoint():
    with Endpoint(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def endpoint(_endpoint, monkeypatch):
    monkeypatch.setattr("vpo_jax.client._FIRST_BACKOFF", 0.001)
    monkeypatch.delenv("JUDGE_API_KEY", raising=False)
    _endpoint.requests, _endpoint.script, _endpoint.judge = [], [], lambda case: {"clear": 10, "right": 5}
    return _endpoint
