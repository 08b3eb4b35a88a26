"""What the real `openai` client sends and waits for, against servers on loopback."""

import asyncio
import base64
import email.utils
import http.server
import json
import logging
import threading
import time

import pytest

from vpo_jax.client import MAX_PAUSE, Client, OutageError, RequestError

COMPLETION = json.dumps({"choices": [{"message": {"content": "4"}, "finish_reason": "stop"}], "data": []})
SECRET = "for-another-service"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, self.headers))
        status, headers, body = self.server.script.pop(0) if self.server.script else (200, {}, COMPLETION)
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        while body is None:  # A blank now and then keeps a connection open, until the client hangs up.
            self.wfile.write(b" ")
            time.sleep(0.01)
        self.wfile.write(body.encode())

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(request, monkeypatch):
    """Starts a server that gives the script's (status, headers, body), and then completions."""
    monkeypatch.setattr("vpo_jax.client._FIRST_BACKOFF", 0.001)

    def start(*script):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.script, server.seen, server.url = list(script), [], f"http://127.0.0.1:{server.server_port}/v1"
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        request.addfinalizer(server.server_close)
        request.addfinalizer(server.shutdown)
        return server

    return start


def ask(url, key="", *, retries=0, timeout=60, models=False):
    async def run():
        async with Client(url, key, timeout) as client:
            if models:
                return await client.models(retries)
            return await client.complete(
                {"model": "m", "messages": []}, lambda x: x.choices[0].message.content, retries
            )

    return asyncio.run(run())


@pytest.mark.parametrize("key", ["", "mine"])
def test_nothing_of_the_environments_is_sent_and_nothing_goes_elsewhere(serve, monkeypatch, key):
    server, other = serve(), serve()
    for name in "API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET":
        monkeypatch.setenv(f"OPENAI_{name}", SECRET)
    names = "X-Gateway-Key", "Authorization", "authorization", "User-Agent", "Host", "Cookie"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(f"{name}: {SECRET}" for name in names))
    for name in "OPENAI_BASE_URL", "http_proxy", "all_proxy":
        monkeypatch.setenv(name, other.url)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    assert (ask(server.url, key), ask(server.url, key, models=True)) == ("4", [])
    assert [headers.get_all("Authorization") for _, headers in server.seen] == [[f"Bearer {key or 'none'}"]] * 2
    assert not any(SECRET in str(headers) for _, headers in server.seen) and not other.seen


def test_a_redirect_is_followed_only_within_the_server(serve):
    other = serve()
    server = serve((307, {"Location": f"{other.url}/chat/completions"}, ""), (303, {"Location": "/result"}, ""))
    with pytest.raises(RequestError, match="redirects to another server"):
        ask(server.url, retries=2)
    assert ask(server.url) == "4" and server.seen[-1][0] == "/result" and not other.seen


def test_a_login_in_the_url_reaches_the_server_and_no_log_or_message(serve, caplog):
    basic = base64.b64encode(f"me:{SECRET}/".encode()).decode()
    server = serve((401, {}, json.dumps({"error": f"{SECRET}/ in Basic {basic} is wrong"})))
    with caplog.at_level(logging.DEBUG), pytest.raises(RequestError, match=r"\*\*\* in Basic \*\*\* is wrong"):
        ask(server.url.replace("//", f"//me:{SECRET}%2F@"))
    assert server.seen[0][1]["Authorization"] == f"Basic {basic}"
    assert server.url in caplog.text and SECRET not in caplog.text and basic not in caplog.text


def test_pauses_follow_retry_after_up_to_the_limit_that_deadlines_count_on(serve, monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: (pauses.append(seconds), sleep(0))[1])
    hints = [{"Retry-After": x} for x in ("100", "9999", "inf", email.utils.formatdate(2**32), "soon", "nan", "-1")]
    server = serve(*((429, x, "") for x in [{"Retry-After-Ms": "1500"}, *hints]))
    assert ask(server.url, retries=8) == "4"
    pauses = [pause for pause in pauses if pause]
    assert pauses[:5] == [1.5, 100, *[MAX_PAUSE] * 3] and len(pauses) == 8 and max(pauses[5:]) < 1


def test_a_body_that_is_empty_torn_or_endless_is_an_outage_and_is_asked_for_again(serve):
    broken = [({}, ""), ({}, COMPLETION[:20]), ({"Content-Length": "999"}, COMPLETION), ({}, "null"), ({}, "[" * 9999)]
    server = serve(*((200, *x) for x in broken))
    assert ask(server.url, retries=len(broken)) == "4" and len(server.seen) == len(broken) + 1
    with pytest.raises(OutageError, match=r"no answer within 0\.2 s"):
        ask(serve((200, {}, None)).url, timeout=0.2)
