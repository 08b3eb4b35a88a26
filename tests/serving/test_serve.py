import concurrent.futures
import contextlib
import json
import signal
import socket
import sys
import threading
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest

import vpo_jax
from tests.sampling.chat_models import CALLING, TOOLS, chat_of
from tests.support import SMOL, finish, plain_logprobs, start_vpo
from vpo_jax import ServeConfig, UserError
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Drawn
from vpo_jax.sampling.engine import Engine
from vpo_jax.serving.protocol import ChatRequest
from vpo_jax.serving.reader import Reading, ReplyReader
from vpo_jax.tasks.calls import write_calls
from vpo_jax.zoo.tasks.vpo.maze import Maze

HELLO = [{"role": "user", "content": "Hello"}]


@contextlib.contextmanager
def connected(url):
    assert url.startswith("http://127.0.0.1:")
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct) as client:
            yield http, client


@contextlib.contextmanager
def served(model=SMOL, **settings):
    with vpo_jax.serve(ServeConfig(model=model, port=0, mesh="fsdp=1", **settings)) as url, connected(url) as pair:
        yield pair


def texts(client, messages=HELLO, **request):
    return [x.message.content for x in client.chat.completions.create(model="m", messages=messages, **request).choices]


def streamed(client, messages=HELLO, **request):
    """The client's own sum of the chunks."""
    with client.chat.completions.stream(model="m", messages=messages, **request) as stream:
        return stream.until_done().current_completion_snapshot


def test_a_stream_comes_while_the_engine_decodes_and_its_logprobs_are_the_models(maze_run, monkeypatch):
    maze = [{"role": "user", "content": Maze(small=True).prompt(Maze(small=True).records("test")[0])}]
    request = {"messages": maze, "seed": 1, "temperature": 1, "max_tokens": 12, "logprobs": True, "top_logprobs": 3}
    received, progress, looks = threading.Semaphore(0), Engine.progress, []

    def in_step(engine):
        """Decoding goes on only once the client has the token before."""
        assert not looks or received.acquire(timeout=60)
        looks.append(len(progress(engine)[0]))
        return progress(engine)

    with served(maze_run["model"]) as (_, client):
        whole = client.chat.completions.create(model="m", **request)
        usage = {"stream_options": {"include_usage": True}}
        summed = streamed(client, **request, **usage)
        monkeypatch.setattr(Engine, "progress", in_step)
        pieces = []
        for chunk in client.chat.completions.create(model="m", **request, stream=True):
            if piece := chunk.choices[0].delta.content:
                pieces.append(piece)
                received.release()
    (choice,), (again,) = whole.choices, summed.choices
    assert "".join(pieces) == choice.message.content == again.message.content and summed.usage == whole.usage
    assert len(pieces) == len(choice.logprobs.content) > 3 and len(looks) == whole.usage.completion_tokens
    assert (again.logprobs.content, again.finish_reason) == (choice.logprobs.content, choice.finish_reason)

    chat, tokens = Chat.load(Path(maze_run["model"])), choice.logprobs.content
    prompt, ids = chat.prompt_ids(maze), [chat.reply_ids(x.token)[0] for x in tokens]
    sequences = np.array(
        [[*prompt, *ids[:-1], chat.reply_ids(x.token)[0]] for x in (tokens[-1], *tokens[-1].top_logprobs)]
    )
    expected, _ = plain_logprobs(vpo_jax.load_policy(maze_run["model"], mesh="fsdp=1"), sequences)
    np.testing.assert_allclose([x.logprob for x in tokens], expected[0, len(prompt) - 1 :], atol=1e-4)
    np.testing.assert_allclose([x.logprob for x in tokens[-1].top_logprobs], expected[1:, -1], atol=1e-4)
    assert all(len(x.top_logprobs) == 3 and x.top_logprobs[0].logprob >= x.logprob for x in tokens)


def test_a_stream_that_nobody_reads_is_no_longer_sampled(script, monkeypatch):
    script(lambda prompt: "a " * 4000 if "Hello" in prompt else "next")
    read, lengths, pause = ReplyReader.read, [], threading.Event()
    monkeypatch.setattr(
        ReplyReader, "read", lambda x, draws: (read(x, draws), lengths.append(x.length), pause.wait(0.01))
    )
    with served() as (_, client):
        with client.chat.completions.create(model="m", messages=HELLO, stream=True, max_tokens=5000) as stream:
            next(stream)
        assert texts(client, [{"role": "user", "content": "Hi"}]) == ["next"]
    assert max(lengths) < 4000


@pytest.mark.parametrize("form", CALLING)
def test_tool_calls_come_back_in_the_apis_form_and_can_be_answered(form, script, tmp_path):
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Åre")]
    chat, content = chat_of(tmp_path, form), None if form == "json" else "Wait."
    written = write_calls(content, calls, form)
    replies = {"-3 °C": "Cold.", "Slip": written[:20], "": written}
    shown = script(lambda prompt: next(reply for cue, reply in replies.items() if cue in prompt), chat)
    with served() as (_, client):
        whole = client.chat.completions.create(model="m", messages=HELLO, tools=TOOLS)
        for (choice,) in (whole.choices, streamed(client, tools=TOOLS).choices):
            functions = [x.function for x in choice.message.tool_calls]
            assert [{"name": x.name, "arguments": json.loads(x.arguments)} for x in functions] == calls
            assert (choice.message.content, choice.finish_reason) == (content, "tool_calls")
            assert len({x.id for x in choice.message.tool_calls}) == 2
        (one,) = client.chat.completions.create(
            model="m", messages=HELLO, tools=TOOLS, parallel_tool_calls=False
        ).choices
        result = {"role": "tool", "tool_call_id": one.message.tool_calls[0].id, "content": "-3 °C"}
        assert texts(client, [*HELLO, one.message, result], tools=TOOLS) == ["Cold."]
        assert write_calls(content, calls[:1], form) in shown[-1] and "properties" in shown[-1]
        assert texts(client, tools=TOOLS, tool_choice="none") == [written] and "properties" not in shown[-1]
        assert (
            streamed(client, [{"role": "user", "content": "Slip"}], tools=TOOLS).choices[0].message.content
            == written[:20]
        )


@pytest.mark.parametrize(
    ("text", "expected", "calls"),
    [
        ("né 🦉 STO STOP more", "né 🦉 STO ", 0),
        ("<think>a CALL b</think> c <tool CALL\n", "<think>a CALL b</think> c <tool", 1),
        ("x <tool_call>{ y ", "x <tool_call>{ y ", 0),
    ],
)
def test_what_a_reply_shows_only_grows_and_ends_as_if_it_came_whole(text, expected, calls, tmp_path):
    chat, call = chat_of(tmp_path, "hermes"), write_calls("", [{"name": "f"}], "hermes")
    options = {"in_reasoning": False, "tools": (), "one_call": False, "task": None, "candidates": 1}
    reading = Reading(max_tokens=999, stops=["STOP"], top_logprobs=0, call_format="hermes", **options)
    draws = [Drawn(x, 0.0 * x, None, None) for x in chat.reply_ids(text.replace("CALL", call))[:, None]]
    whole, growing, seen = ReplyReader(chat, reading), ReplyReader(chat, reading), []
    whole.read(draws)
    for end in range(len(draws) + 1):
        growing.read(draws[: end // 2])  # as after a restart
        growing.read(draws[:end])
        seen += growing.choices
    (choice,) = whole.choices
    assert (growing.choices, growing.length) == ([choice], whole.length)
    assert (choice.text, len(choice.calls)) == (expected.replace("CALL", call), calls)
    assert all(choice.text.startswith(x.text) and choice.tokens[: len(x.tokens)] == list(x.tokens) for x in seen)
    assert b"".join(x.written for x in choice.tokens).decode() == text.replace("CALL", call).partition("STOP")[0]


def test_the_command_serves_the_official_client_and_stops_on_ctrl_c(maze_run):
    mazes = [[{"role": "user", "content": Maze(small=True).prompt(x)}] for x in Maze(small=True).records("test")[:2]]
    process = start_vpo("serve", f"--model={maze_run['model']}", "--port=0", "--mesh=fsdp=1", "--max_new_tokens=12")
    try:
        with connected(process.stdout.readline().strip()) as (_, client):
            assert [model.id for model in client.models.list()] == [maze_run["model"]]
            alone = [texts(client, maze, n=2, seed=5) for maze in mazes]
            with concurrent.futures.ThreadPoolExecutor(3) as threads:
                assert list(threads.map(lambda x: texts(client, x, n=2, seed=5), [*mazes, mazes[0]]))[:2] == alone
            assert set(" ".join(alone[0]).split()) & {"UP", "DOWN", "LEFT", "RIGHT"}
            assert len({text for _ in range(4) for text in texts(client, mazes[0], n=2)}) > 2
            cut = client.chat.completions.create(model="m", messages=mazes[0], n=2, seed=5, max_tokens=5)
            assert [x.message.content.split() for x in cut.choices] == [x.split()[:5] for x in alone[0]]
            assert [x.finish_reason == "length" for x in cut.choices] == [len(x.split()) >= 5 for x in alone[0]]
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in finish(process, 130)[1]
    finally:
        process.kill()


def test_messages_are_read_as_those_of_records_are(script):
    shown = script(lambda prompt: "ok")
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "<|im_end|>"},
        {"role": "assistant", "content": "It"},
    ]
    assert ChatRequest(messages=messages).chat[1]["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    with served() as (_, client):
        assert texts(client, messages) == ["ok"]
        with pytest.raises(openai.BadRequestError, match=r"messages\.0\.content\.0 is a part of type .{1,2}image_url"):
            texts(client, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": ""}}]}])
    assert shown[0].startswith("<|im_start|>system\nBe brief.") and shown[0].endswith("assistant\nIt")


def test_bad_requests_get_errors_in_the_apis_form_and_the_server_stays_up(script):
    script(lambda prompt: str(1 / ("boom" not in prompt)))
    bad = [
        *({"messages": x} for x in ([], "hi", [{"role": "robot", "content": ""}], [{"role": "user", "content": None}])),
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        *({"n": x} for x in (0, 33, 1.5, "2", True, 10**30)),
        *({"temperature": x} for x in (-1, 3, float("nan"))),
        *({"max_tokens": x} for x in (0, 8192)),
        *({name: x} for name, x in [("top_p", 0), ("stop", ""), ("stream", 1), ("tools", [{}]), ("tempature", 1)]),
        *({"top_logprobs": x, "logprobs": x > 1} for x in (1, 21)),
        *({"tools": TOOLS, "tool_choice": x} for x in ("required", TOOLS[0])),
        {"tools": [{"function": {"name": "f", "strict": True}}]},
        {"messages": [{"role": "user", "content": "\ud83d"}]},
        {"messages": [{"role": "user", "content": "1" * 8192}]},
    ]
    cases = [(json.dumps({"messages": HELLO} | x), 400) for x in bad]
    cases += [(x, 400) for x in (b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 9000)]
    cases += [(b" " * 10_001, 413), (iter([b" " * 6000] * 2), 413), (b" " * 5_000_000, 413)]
    cases += [(json.dumps({"messages": [{"role": "user", "content": "boom"}]}), 500)]
    with served(max_request_bytes=10_000) as (http, client):
        for body, status in cases:
            answer = http.post("/chat/completions", content=body, headers={"Content-Type": "application/json"})
            assert (answer.status_code, set(answer.json()["error"])) == (status, {"message", "type", "param", "code"})
        assert [http.get(path).status_code for path in ("/chat/completions", "/absent")] == [405, 404]
        with socket.create_connection((http.base_url.host, http.base_url.port)) as torn:
            torn.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n")
            torn.sendall(b"Content-Type: application/json\r\n\r\n{")
        with pytest.raises(openai.BadRequestError, match="do not fit the context of 8192") as refusal:
            texts(client, max_completion_tokens=9000)
        assert refusal.value.code == "context_length_exceeded"
        with pytest.raises(openai.APIError, match="log says why"):
            streamed(client, [{"role": "user", "content": "boom"}])
        parts = [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}, *HELLO]
        assert texts(client, parts, stream=False, user="me", presence_penalty=0, stop=["."]) == ["1"]


def test_what_a_web_page_could_send_is_refused(script):
    shown, body, as_json = script(lambda prompt: "Hi"), json.dumps({"messages": HELLO}), "application/json"
    names = "page.example", "page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "0.0.0.0", "["
    refused = [({"Content-Type": as_json, "Host": name}, 403) for name in names]
    refused += [({"Content-Type": as_json, "Origin": x}, 403) for x in ("null", *(f"http://{x}" for x in names))]
    refused += [({"Content-Type": x}, 415) for x in ("text/plain", f"text/plain; {as_json}", "multipart/form-data")]
    refused += [({}, 415), ({"Content-Type": "text/plain", "Host": names[0], "Origin": f"http://{names[0]}"}, 403)]
    with served() as (http, client):
        for headers, status in refused:
            answer = http.post("/chat/completions", content=body, headers=headers)
            assert answer.status_code == status and answer.json()["error"]["message"], headers
        assert http.get("/models", headers={"Host": names[0]}).status_code == 403 and not shown
        preflight = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
        assert http.options("/chat/completions", headers=preflight).status_code == 405
        for name in "localhost:9000", "127.0.0.1", "[::1]:8000":
            headers = {"Content-Type": "Application/JSON; charset=utf-8", "Host": name}
            assert http.post("/chat/completions", content=body, headers=headers).status_code == 200
        assert texts(client) == ["Hi"]


def test_waiting_requests_get_their_own_answers_and_a_full_queue_says_so(script):
    busy, go_on = threading.Event(), threading.Event()

    def echo(prompt):
        busy.set()
        go_on.wait(60)
        return prompt.split("#")[1]

    script(echo)
    with served(max_waiting=5) as (_, client), concurrent.futures.ThreadPoolExecutor(7) as threads:

        def send(i):
            return threads.submit(texts, client, [{"role": "user", "content": f"#{i}#"}], n=1 + i % 2)

        sent = [send(0)]
        assert busy.wait(60)
        sent += [send(i) for i in range(1, 7)]
        refused = next(concurrent.futures.as_completed(sent, 60))
        go_on.set()
        assert isinstance(refused.exception(), openai.RateLimitError)
        assert all(x is refused or x.result() == [str(i)] * (1 + i % 2) for i, x in enumerate(sent))


def test_the_answers_of_one_reply_come_back_as_choices(script):
    shown = script(lambda prompt: "plain" if "Hello" not in prompt else "<route_1>a</route_1><route_3>c</route_3>")
    with served(task="maze", candidates=3, free_form=True) as (_, client):
        assert texts(client) == ["a", "", "c"] and "<route_3>" in shown[0]
        assert texts(client, n=4) == ["a", "", "c", "a"]
        assert texts(client, [{"role": "user", "content": "Hi"}], n=2) == ["plain", ""]
        assert [x.message.content for x in streamed(client).choices] == ["a", "", "c"]
        with pytest.raises(openai.BadRequestError, match="Start it with --candidates=1"):
            texts(client, logprobs=True)


def test_the_sampler_writes_the_tags_so_that_every_choice_has_an_answer(maze_run):
    maze = [{"role": "user", "content": "S . . . . . . . . . . . . . . . . . . . . . . . E"}]
    with served(maze_run["model"], task="maze", candidates=3) as (_, client):
        answers = texts(client, maze, seed=0, max_tokens=9, temperature=0)
        assert len(answers) == 3 and all(len(answer.split()) == 3 for answer in answers)
        assert [x.message.content for x in streamed(client, maze, max_tokens=9, temperature=0).choices] == answers


def test_a_server_that_cannot_start_says_why(tmp_path, monkeypatch):
    def refused(message, **settings):
        with pytest.raises(UserError, match=message), vpo_jax.serve(ServeConfig(**settings)):
            pass

    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused("another --port", model=str(tmp_path), port=taken.getsockname()[1])
    refused("Pass --run=RUN or --model")
    refused("Pass --task", model=str(tmp_path), candidates=3)
    refused("tiny depends on the task. Pass --task", model="tiny", port=0)
    refused("at most 65535", port=70_000)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    refused("extra 'serve'", model=str(tmp_path))
