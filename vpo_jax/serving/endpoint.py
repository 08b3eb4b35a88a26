"""The HTTP side of an OpenAI-compatible endpoint, over any backend. Needs the extra `serve`."""

import asyncio
import contextlib
import ipaddress
import json
import logging
import socket
import threading
import time
import urllib.parse
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future

import fastapi
import pydantic
import uvicorn
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vpo_jax.errors import UserError
from vpo_jax.serving.protocol import Answer, Backend, ChatRequest, Completion, RefusalError
from vpo_jax.serving.responses import Chunks, as_error, as_response
from vpo_jax.types import Json

_log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """Takes the port at once, so that a taken one is known before a model loads."""
    if not host.strip():
        raise UserError("--host is empty. Give an address, such as 127.0.0.1.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port} ({error}). Pass another --port or --host.") from None
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        _log.warning("There is no authentication: anyone who can reach %s can use the model.", host)
    return listener


@contextlib.contextmanager
def serving(listener: socket.socket, backend: Backend, *, name: str, max_request_bytes: int) -> Iterator[str]:
    """Answers requests in a thread of its own, and gives the base URL."""
    host, port = listener.getsockname()[:2]
    app = _make_app(backend, name, max_request_bytes, loopback=ipaddress.ip_address(host).is_loopback)
    settings = uvicorn.Config(app, log_config=None, log_level="error", lifespan="off", timeout_graceful_shutdown=2)
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="endpoint", daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    finally:
        server.should_exit = True
        thread.join()


def _make_app(backend: Backend, name: str, max_request_bytes: int, *, loopback: bool) -> fastapi.FastAPI:
    async def refuse_web_pages(request: fastapi.Request) -> None:
        """Any page in a browser can send requests here. If it points its own name at this address, it can read too."""
        headers = request.headers
        if loopback and not _is_loopback(f"//{headers.get('host', '')}"):
            raise RefusalError(403, "foreign_host", "This server answers only under the name localhost or 127.0.0.1.")
        if "origin" in headers and not _is_loopback(headers["origin"]):
            raise RefusalError(403, "foreign_origin", "This server does not answer web pages.")
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and media_type != "application/json":
            raise RefusalError(415, "invalid_request", "Send the header Content-Type: application/json.")

    app = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(refuse_web_pages)])
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "vpo_jax"}

    @app.get("/v1/models")
    async def models() -> JSONResponse:
        return JSONResponse({"object": "list", "data": [model]})

    @app.post("/v1/chat/completions")
    async def complete(request: fastapi.Request) -> fastapi.Response:
        try:
            asked = await run_in_threadpool(_parse, await _read_body(request, max_request_bytes))
            answer = await run_in_threadpool(backend, asked)
            if not asked.stream:
                return JSONResponse(as_response(await asyncio.wrap_future(answer), name))
            chunks = Chunks(name, usage=bool(asked.stream_options and asked.stream_options.include_usage))
            return StreamingResponse(_stream(answer, chunks), media_type="text/event-stream")
        except Exception as error:
            return await refused(request, error)

    @app.exception_handler(RefusalError)
    async def refused(request: fastapi.Request, error: Exception) -> JSONResponse:
        refusal = _as_refusal(error)
        return JSONResponse(as_error(refusal), refusal.status)

    @app.exception_handler(HTTPException)
    async def unknown(request: fastapi.Request, error: HTTPException) -> JSONResponse:
        message = f"{error.detail}. This server has POST /v1/chat/completions and GET /v1/models."
        return JSONResponse(as_error(RefusalError(error.status_code, "unknown_url", message)), error.status_code)

    return app


def _is_loopback(url: str) -> bool:
    try:
        host = urllib.parse.urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


async def _read_body(request: fastapi.Request, limit: int) -> bytes:
    """Counts what arrives, since a body need not state its length."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                fix = "Shorten it, or raise the server's --max_request_bytes."
                raise RefusalError(413, "request_too_large", f"The request is over {limit} bytes. {fix}")
    except ClientDisconnect:
        raise RefusalError(400, "invalid_request", "The connection closed before the request was whole.") from None
    return bytes(body)


def _parse(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except pydantic.ValidationError as error:
        fault = error.errors(include_input=False)[0]
        param = ".".join(map(str, fault["loc"][:3]))
        message = f"{param or 'The request'}: {fault['msg'].removeprefix('Value error, ')}."
        raise RefusalError(400, "invalid_request", message, param or None) from None


async def _stream(answer: Future[Completion], chunks: Chunks) -> AsyncIterator[str]:
    """Server-sent events. A slow reader gets larger chunks, and never holds up the backend."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            loop.call_soon_threadsafe(changed.set)

    answer.add_done_callback(wake)
    try:
        if isinstance(answer, Answer):
            answer.on_progress = wake
        while not answer.done():
            for chunk in chunks.since_last(answer.so_far) if isinstance(answer, Answer) else ():
                yield _event(chunk)
            await changed.wait()
            changed.clear()
        for chunk in chunks.closing(answer.result()):
            yield _event(chunk)
        yield "data: [DONE]\n\n"
    except Exception as error:  # The status has been sent.
        yield _event(as_error(_as_refusal(error)))
    finally:
        if isinstance(answer, Answer):
            answer.abandoned = True


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"


def _as_refusal(error: Exception) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    _log.warning("A request failed: %s: %s", type(error).__name__, error)
    return RefusalError(500, "server_error", "The request failed. The server's log says why.")
