"""Requests to an OpenAI-compatible server, for a served model and for a judge. Needs the extra `openai`."""

import asyncio
import base64
import contextlib
import email.utils
import itertools
import os
import random
import re
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Self, TypeVar

from vpo_jax.errors import UserError, import_extra
from vpo_jax.types import Json, Value

if TYPE_CHECKING:
    from openai.types.chat import ChatCompletion

ENDPOINT_KEY = "VPO_ENDPOINT_KEY"  # Not OPENAI_API_KEY, which would go to whatever server is named.
MAX_PAUSE = 120.0  # seconds between two tries, whatever `Retry-After` asks for
_FIRST_BACKOFF, _MAX_BACKOFF = 0.5, 8.0  # seconds
_SERVER_GAVE_UP = re.compile("error|abort|cancel|insufficient_system_resource")  # in a `finish_reason`
_WORD = 8  # characters
_T = TypeVar("_T")


class RequestError(Exception):
    """A request has failed. The text goes on from the server's name, and holds no key."""

    def __init__(self, problem: str, status: int | None = None, param: object = None) -> None:
        super().__init__(problem)
        self.status, self.param = status, param


class OutageError(RequestError):
    """Every try met a rate limit, a timeout, a lost connection, a fault of the server or a broken answer."""

    timed_out = False


class RefusedError(RequestError):
    """The server does not take what this request holds."""


class Client:
    """Sends the given key to the given server, and nothing else of the environment's. It belongs to one event loop."""

    def __init__(self, url: str, key: str, timeout: float) -> None:
        openai, address = import_extra("openai", "openai"), urllib.parse.urlsplit(url)
        login, _, host = address.netloc.rpartition("@")  # A login goes in a header, since the HTTP library logs URLs.
        user, _, password = map(urllib.parse.unquote, login.partition(":"))
        basic = base64.b64encode(f"{user}:{password}".encode()).decode() if login else ""
        self._secrets, self._timeout = [x for x in (basic, key, password or user) if x], timeout
        headers = {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "vpo_jax"}
        headers["Authorization"] = f"Basic {basic}" if login else f"Bearer {key or 'none'}"

        class Isolated(openai.AsyncOpenAI):  # type: ignore[misc, name-defined]  # The module is an extra.
            default_headers = headers  # The client's own come from OPENAI_* variables, which are for another service.

        self._openai = Isolated(
            base_url=address._replace(netloc=host).geturl(),
            api_key=key or "none",
            timeout=None,  # The client's timeout is for each read, and its retries miss a broken answer.
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(
                event_hooks={"response": [_stay_on_host]},
                mounts=dict.fromkeys(("all://localhost", "all://127.0.0.1", "all://[::1]")),  # without a proxy
            ),
        )
        self._completions = self._openai.chat.completions  # The lookup imports much, so no try's timeout counts it.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._openai.close()

    async def models(self, retries: int) -> list[str]:
        async def ask() -> list[str]:
            return [str(model.id) for model in (await self._openai.models.list()).data or ()]

        return await self._retried(ask, retries)

    async def complete(self, body: Json, read: Callable[["ChatCompletion"], _T], retries: int) -> _T:
        """What `read` makes of a chat completion. If `read` cannot use it, the request is sent again."""

        async def ask() -> _T:
            completion = await self._completions.create(model=body["model"], messages=body["messages"], extra_body=body)
            if not getattr(completion, "choices", None):
                raise ValueError(getattr(completion, "error", None) or "it has no `choices`")
            if _SERVER_GAVE_UP.search(reason := str(completion.choices[0].finish_reason).lower()):
                raise OutageError(f"ended the reply with the finish_reason {reason!r:.50}", 200)
            if not completion.choices[0].message and "content_filter" not in reason:
                raise ValueError("it has no `message`")
            return read(completion)

        return await self._retried(ask, retries)

    def hidden(self, text: object, *, words: bool = True) -> str:
        """A server may repeat the key, and messages are stored. A local server's key may be a mere word, or a digit."""
        patterns = [re.escape(x) for x in self._secrets if len(x) > _WORD]
        patterns += [rf"(?<!\w){re.escape(x)}(?!\w)" for x in self._secrets if words and len(x) <= _WORD]
        return re.sub("|".join(patterns), "***", str(text)) if patterns else str(text)

    async def _retried(self, ask: Callable[[], Awaitable[_T]], retries: int) -> _T:
        """A request takes at most `retries + 1` timeouts and `retries` times `MAX_PAUSE`."""
        import openai

        for tries in itertools.count():
            pause = min(_FIRST_BACKOFF * 2**tries, _MAX_BACKOFF) * random.SystemRandom().uniform(0.75, 1)
            try:
                async with asyncio.timeout(self._timeout):
                    return await ask()
            except OutageError as error:
                outage = error
            except TimeoutError:
                outage = OutageError(f"gave no answer within {self._timeout:g} s")
                outage.timed_out = True
            except openai.APIConnectionError as error:
                outage = OutageError(f"cannot be reached ({self.hidden(error.__cause__ or error):.200})")
            except openai.APIStatusError as error:
                status, said = error.status_code, self.hidden(error.body or "")
                problem = f"answered with status {status}: {said[:500]!r}"
                if 300 <= status < 400:
                    problem = f"redirects to another server (status {status}), to which nothing is sent"
                if status < 500 and status not in (408, 409, 429):
                    kind = RefusedError if status in (400, 413, 422) else RequestError
                    raise kind(problem, status, error.param) from None
                outage, pause = OutageError(problem, status), _retry_after(error.response.headers) or pause
            except (openai.APIError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
                outage = OutageError(f"gave an answer that cannot be used ({self.hidden(error):.300})", 200)
            if tries == retries:
                break
            await asyncio.sleep(min(pause, MAX_PAUSE))
        raise outage from None


async def _stay_on_host(response: Value) -> None:
    """A redirect is followed only within the server, since it would take the prompts along."""
    if response.has_redirect_location:
        here, there = response.url, response.url.join(response.headers["Location"])
        if there.netloc != here.netloc or there.scheme not in (here.scheme, "https"):
            del response.headers["Location"]


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks for, which it may state as a date."""
    for name, unit in ("Retry-After-Ms", 0.001), ("Retry-After", 1):
        with contextlib.suppress(KeyError, ValueError):
            return max(0, float(headers[name]) * unit)
    with contextlib.suppress(KeyError, ValueError):
        return max(0, email.utils.parsedate_to_datetime(headers["Retry-After"]).timestamp() - time.time())
    return None


def key_in(variable: str) -> str:
    """The key that an environment variable holds, if any."""
    if not re.fullmatch(r"[ -~]*", key := os.environ.get(variable, "").strip()):
        raise UserError(f"{variable} holds a line break or a character that no key has. Set it to the key alone.")
    return key


def check_url(url: str, what: str, key_variable: str, *, stored: bool = True) -> None:
    """No message repeats the URL, since it may hold a key."""
    try:
        address = urllib.parse.urlsplit(url)
        valid = (
            address.scheme in ("http", "https") and address.hostname and address.port != 0 and not re.search(r"\s", url)
        )
    except ValueError:
        valid = False
    if not valid or address.path.rstrip("/").endswith("/completions"):
        raise UserError(f"{what} takes a server's base URL, as in http://127.0.0.1:8000/v1.")
    if address.query or address.fragment or (stored and "@" in address.netloc):
        banned = "is stored, so it may hold no user, password or query" if stored else "may hold no query"
        raise UserError(f"{what} {banned}. Put a key in the environment variable {key_variable}.")
