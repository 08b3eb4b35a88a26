"""The HTTP side of an OpenAI-compatible endpoint, over any backend. Needs the extra `serve`."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import fastapi
import pydantic
import uvicorn
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vpo_jax.errors import UserError
from vpo_jax.serving.protocol import Backend, ChatRequest, Completion, RefusalError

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
    app = _make_app(backend, name, max_request_bytes)
    settings = uvicorn.Config(app, log_config=None, log_level="error", lifespan="off", timeout_graceful_shutdown=2)
    server = uvicorn.Server(settings)
    thread = threading.Thread(target=server.run, args=([listener],), name="endpoint", daemon=True)
    host, port = listener.getsockname()[:2]
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    finally:
        server.should_exit = True
        thread.join()


def _make_app(backend: Backend, name: str, max_request_bytes: int) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None)
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "vpo_jax"}

    @app.get("/v1/models")
    async def models() -> JSONResponse:
        return JSONResponse({"object": "list", "data": [model]})

    @app.post("/v1/chat/completions")
    async def complete(request: fastapi.Request) -> JSONResponse:
        try:
            body = await _read_body(request, max_request_bytes)
            answer = await run_in_threadpool(lambda: backend(_parse(body)))
            return JSONResponse(_as_response(await asyncio.wrap_future(answer), name))
        except RefusalError as refusal:
            return _as_error(refusal)
        except Exception as error:
            _log.warning("A request failed: %s: %s", type(error).__name__, error)
            return _as_error(RefusalError(500, "server_error", "The request failed. The server's log says why."))

    @app.exception_handler(HTTPException)
    async def unknown(request: fastapi.Request, error: HTTPException) -> JSONResponse:
        message = f"{error.detail}. This server has POST /v1/chat/completions and GET /v1/models."
        return _as_error(RefusalError(error.status_code, "unknown_url", message))

    return app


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
        place = ".".join(str(part) for part in fault["loc"][:3])
        message = f"{place or 'The request'}: {fault['msg'].removeprefix('Value error, ')}."
        raise RefusalError(400, "invalid_request", message, place or None) from None


def _as_response(completion: Completion, name: str) -> dict[str, object]:
    choices, prompt_tokens, completion_tokens = completion
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": name,
        "choices": [
            {"index": i, "message": {"role": "assistant", "content": text}, "logprobs": None, "finish_reason": reason}
            for i, (text, reason) in enumerate(choices)
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }


def _as_error(refusal: RefusalError) -> JSONResponse:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}
    return JSONResponse({"error": error}, refusal.status)
