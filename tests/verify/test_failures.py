import contextlib
import http.server
import socket
import threading
import urllib.request

import httpx
import numpy as np
import pytest
import requests

from vpo_jax.errors import UserError
from vpo_jax.verify.failures import Watch, is_outage

CLIENTS = {
    "urllib": lambda url: urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url),
    "requests": lambda url: requests.get(url, proxies={"http": ""}).raise_for_status(),
    "httpx": lambda url: httpx.get(url, trust_env=False).raise_for_status(),
}


@pytest.fixture(scope="module")
def service():
    """Answers with the status that the path names."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(self.path[1:]))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("client", CLIENTS)
def test_a_service_that_is_down_or_busy_is_an_outage_and_one_that_refuses_the_answer_is_not(service, client):
    def excused(url):
        with pytest.raises((OSError, httpx.HTTPError)) as caught:
            CLIENTS[client](url)
        return is_outage(caught.value)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert excused(f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert [excused(f"{service}/{status}") for status in (400, 413, 429, 503)] == [False, False, True, True]


def test_errors_that_an_answer_can_cause_are_no_outage():
    assert not any(map(is_outage, [ValueError(), TimeoutError(), BrokenPipeError(), MemoryError(), OSError()]))


def answers_until_a_stop(watch, size, failing, unscored=0.0, most=20_000):
    rng, seen = np.random.default_rng(0), 0
    with contextlib.suppress(UserError):
        while (seen := seen + size) < most:
            failed, out, scored = rng.multinomial(size, [failing, unscored, 1 - failing - unscored])
            watch.add(scored, ["why"] * failed, ["why"] * out)
        return None
    return seen


@pytest.mark.parametrize("size", [2, 8, 256])
def test_only_a_verifier_that_nearly_always_fails_or_is_mostly_out_is_stopped(size):
    assert answers_until_a_stop(Watch(), size, 1) == max(16, size)
    assert answers_until_a_stop(Watch(), size, 0.97) <= 512
    assert answers_until_a_stop(Watch(), size, 0, unscored=0.7) <= 512
    assert answers_until_a_stop(Watch(), size, 0, unscored=0.3) is None
    assert answers_until_a_stop(watch := Watch(), size, 0.6) is None
    assert answers_until_a_stop(watch, size, 1) <= max(64, size)
