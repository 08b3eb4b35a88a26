"""`--endpoint`: a real server gives what its model gives locally, and a faulty one is retried or named."""

import http.server
import json
import socket
import threading
from pathlib import Path

import pytest

import vpo_jax
from vpo_jax import EvalConfig, SearchConfig, UserError
from vpo_jax.cli.main import main
from vpo_jax.config.plan import Sampling
from vpo_jax.sampling.protocol import Request
from vpo_jax.sampling.served import Endpoint, ServedChat, connect

FILEOPS = Path(__file__).parents[1] / "methods" / "recorded" / "fileops"
KEY = "sk-not-to-be-stored"
TASK = vpo_jax.task(lambda record, answer: {"right": float(answer.endswith("4")), "short": 1 / (1 + len(answer))})
QUESTIONS = [{"prompt": f"Question {i}"} for i in range(3)]


def test_a_real_server_plays_the_same_episodes_as_its_model_does_here(tmp_path):
    """Greedy, so that each reply tells whether the server was given the whole chat so far."""
    settings = {"task": "fileops", "prompts": 2, "pool": 1, "temperature": 0, "workers": 1}
    local = vpo_jax.evaluate(EvalConfig(model=FILEOPS, task_options={"turns": 3}, mesh="fsdp=1", **settings))
    with vpo_jax.serve(vpo_jax.ServeConfig(model=FILEOPS, port=0, mesh="fsdp=1")) as url:
        small = {"turns": 3, "small": True}
        served = vpo_jax.evaluate(EvalConfig(endpoint=url, task_options=small, out=tmp_path, **settings))
    assert [(x.turns, x.tokens) for x in served.candidates] == [(x.turns, x.tokens) for x in local.candidates]
    assert len({turn["reply"] for row in served.candidates for turn in row.turns}) > 1
    stored = json.loads((tmp_path / "results.json").read_text())
    assert (stored["endpoint"], stored["model"]) == (url, str(FILEOPS))


def completion(content="4", finish="stop", tokens=3, logprobs=None, **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": content, **message}}
    return {"choices": [choice | {"logprobs": logprobs}], "usage": {"completion_tokens": tokens}}


def refusal(message, status=400):
    return status, {"error": {"message": message}}


class Server(http.server.ThreadingHTTPServer):
    """For what no real server does on demand. `answer(body)` gives a completion, or a status with its content."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.bodies, self.keys = f"http://127.0.0.1:{self.server_port}/v1", [], set()
        self.answer, self.models, self.over = lambda body: completion(), ["one"], threading.Event()

    def handle_error(self, *_):
        """A client that has given up is expected."""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send({"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        self.server.keys.add(self.headers["Authorization"])
        self.server.bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send(self.server.answer(body))

    def send(self, answer):
        status, content = answer if isinstance(answer, tuple) else (200, answer)
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if isinstance(content, str) else "application/json")
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in ("sampling.chat.Chat.load", "store.loading.ModelSource.find"):
        monkeypatch.setattr(f"vpo_jax.{name}", lambda *_, **__: pytest.fail("It looked for a local model."))
    monkeypatch.setattr("vpo_jax.client._FIRST_BACKOFF", 0.001)
    with Server() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield running
        running.over.set()
        running.shutdown()


def evaluate(server, **settings):
    shared = {"endpoint": server.url, "task": TASK, "data": QUESTIONS, "pool": 2, "workers": 1}
    return vpo_jax.evaluate(EvalConfig(**shared | settings))


def search(server, **settings):
    return vpo_jax.run_search(SearchConfig(endpoint=server.url, task=TASK, data=QUESTIONS[:1], workers=1, **settings))


def is_trial(body):
    return not body["messages"][0]["content"].startswith("Question")


def test_requests_go_out_together_up_to_the_limit_and_failed_ones_are_sent_again(server):
    together, slots, seen, over = threading.Barrier(3, timeout=60), threading.Semaphore(3), [], []

    def answer(body):
        if is_trial(body):
            return completion()
        seen.append(body["seed"])
        if (tries := seen.count(body["seed"])) < 3:
            return refusal("busy", (429, 503)[tries - 1])
        over.append(not slots.acquire(blocking=False))
        together.wait()
        slots.release()
        return completion(f"{body['messages'][0]['content']} {body['seed']}")

    server.answer = answer
    rows = evaluate(server, endpoint_requests=3).candidates
    assert [row.text.split()[1] for row in rows] == [row.prompt_id for row in rows] == list("001122")
    assert len({row.text.split()[2] for row in rows}) == 6 and len(seen) == 18 and not any(over)


def test_a_reply_has_the_seed_of_its_record_and_the_asked_distribution(server):
    server.answer = lambda body: completion(str(body["seed"]))
    first, fewer, other = (
        [row.text for row in evaluate(server, **settings).candidates]
        for settings in ({}, {"prompts": 1, "endpoint_requests": 1}, {"seed": 1, "top_k": 5, "thinking": True})
    )
    assert first[:2] == fewer and not {*first} & {*other}
    sent = {"model": "one", "temperature": 0.7, "top_p": 1, "top_k": -1, "min_p": 0, "max_tokens": 512}
    assert (
        server.bodies[1].items() > sent.items() and server.bodies[1]["chat_template_kwargs"]["enable_thinking"] is False
    )
    assert (server.bodies[-1]["top_k"], server.bodies[-1]["chat_template_kwargs"]) == (5, {"enable_thinking": True})


def test_a_strict_server_is_sent_only_what_it_takes_and_the_rest_is_named(server, caplog):
    def answer(body):
        unknown = sorted(body.keys() - {"model", "messages", "temperature", "top_p", "seed", "max_completion_tokens"})
        return refusal(f"Unrecognized request argument supplied: {unknown[0]}") if unknown else completion()

    server.answer = answer
    assert evaluate(server, max_new_tokens=9).metrics["reward/right"] == 1
    assert server.bodies[-1]["max_completion_tokens"] == 9
    assert "refuses the fields chat_template_kwargs, min_p, repetition_penalty, top_k, so" in caplog.text
    for name, value in ("top_k", 5), ("thinking", True):
        with pytest.raises(UserError, match=f"--{name} needs it"):
            evaluate(server, **{name: value})


def test_a_mistral_tokenizer_is_sent_no_template_arguments(server):
    refused = refusal("chat_template is not supported for Mistral tokenizers.")
    server.answer = lambda body: refused if "chat_template_kwargs" in body else completion()
    assert evaluate(server).metrics["reward/right"] == 1
    with pytest.raises(UserError, match="--thinking needs it"):
        evaluate(server, thinking=True)


def test_a_reasoning_model_is_evaluated_only_at_the_temperature_that_it_has(server, tmp_path):
    def answer(body):
        for name in sorted(body.keys() - {"model", "messages", "seed", "max_completion_tokens"}):
            return 400, {"error": {"message": "Unsupported parameter.", "param": name}}
        short = is_trial(body) or question(body) == 0
        return refusal("... because max_tokens or model output limit was reached.") if short else completion()

    server.answer = answer
    with pytest.raises(UserError, match=r"--temperature=0\.7 needs it\. Pass --temperature=1"):
        evaluate(server)
    with pytest.raises(UserError, match="Pass --top_p=1"):
        evaluate(server, temperature=1, top_p=0.9)
    rows = evaluate(server, temperature=1, pool=1, out=tmp_path).candidates
    assert [(row.text, row.tokens) for row in rows] == [("", 512), ("4", 3), ("4", 3)]
    assert json.loads((tmp_path / "results.json").read_text())["temperature"] == 1


def test_reasoning_that_the_server_split_off_is_put_back(server):
    replies = [
        completion(reasoning_content="hm"),
        completion(None, "length", 9, reasoning="is it 4?"),
        completion(None),
    ]
    server.answer = lambda body: completion() if is_trial(body) else replies[int(body["messages"][0]["content"][-1])]
    rows = evaluate(server, pool=1).candidates
    assert [(x.text, x.tokens) for x in rows] == [("<think>hm</think>4", 3), ("<think>is it 4?", 9), ("", 3)]
    server.answer = lambda body: completion("is it 4", "length")
    assert evaluate(server, pool=1, thinking=True).candidates[0].text == "<think>is it 4"


def test_search_revises_and_takes_confidence_from_the_top_logprobs(server):
    def answer(body):
        text = "second" if "first" in body["messages"][0]["content"] else "first"
        tops = [{"logprob": -x * (1 + (text == "second"))} for x in (1, 2, 3)]
        return completion(text, logprobs={"content": [{"top_logprobs": tops}]} if body.get("top_logprobs") else None)

    server.answer = answer
    rows = search(server, strategy="revise", stop="confidence").candidates
    assert [(row.text, row.selected) for row in rows] == [("first", False), ("second", True)]
    server.answer = lambda body: completion()
    with pytest.raises(UserError, match="`top_logprobs`, and --stop=confidence"):
        search(server, stop="vote")


def test_diagnose_takes_an_endpoint(server, capsys):
    assert main(f"diagnose --endpoint={server.url} --task=maze --prompts=2 --pool=2 --workers=1 --json".split()) == 0
    assert json.loads(capsys.readouterr().out)["prompts"] == 2 and len(server.bodies) == 5


def test_the_key_goes_to_the_server_and_nowhere_else(server, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "for-another-host")
    monkeypatch.setenv("VPO_ENDPOINT_KEY", f"{KEY}\n")
    evaluate(server, out=tmp_path)
    assert server.keys == {f"Bearer {KEY}"} and KEY not in "".join(x.read_text() for x in tmp_path.iterdir())
    server.answer = lambda body: refusal(f"Incorrect key: {KEY}", 401)
    with pytest.raises(UserError, match=r"status 401.*VPO_ENDPOINT_KEY") as caught:
        evaluate(server)
    assert KEY not in str(caught.value) and caught.value.__suppress_context__
    monkeypatch.delenv("VPO_ENDPOINT_KEY")
    with pytest.raises(UserError):
        evaluate(server)
    assert server.keys == {f"Bearer {KEY}", "Bearer none"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (refusal("no such model", 404), "Check --model"),
        (refusal("slow down", 429), "Lower --endpoint_requests"),
        (refusal("the context is full"), "the context is full.*more context"),
        ("<html>", "base URL"),
        ({"choices": []}, "has no `choices`.*base URL"),
        (refusal("bad role"), "bad role.*Change the setting"),
        (completion() | {"usage": None}, "gives no `usage`"),
        (completion(tokens=200), "ignores the limit"),
    ],
)
def test_what_a_server_cannot_give_is_named_at_the_first_request(server, answer, message):
    server.answer = lambda body: answer
    with pytest.raises(UserError, match=message):
        evaluate(server)
    assert all(map(is_trial, server.bodies))


BROKEN = [completion("no", "error"), completion("no", "abort"), "", {}, {"choices": [{}]}, completion() | {"usage": {}}]


def question(body):
    return int(body["messages"][0]["content"].split()[1])


def test_a_reply_that_the_server_aborts_or_garbles_is_asked_for_again(server):
    faults = list(BROKEN)
    server.answer = lambda body: faults.pop() if faults and not is_trial(body) else completion()
    result = evaluate(server, pool=1, endpoint_requests=1)
    assert [row.text for row in result.candidates] == ["4"] * 3 and len(server.bodies) == 1 + len(BROKEN) + 3


def test_a_request_that_keeps_failing_leaves_only_its_reply_unscored(server, tmp_path):
    faults = [*BROKEN, refusal("down", 500), refusal("the context is full"), refusal("flagged", 403)]
    server.answer = lambda body: completion() if is_trial(body) or question(body) >= 9 else faults[question(body)]
    data = [{"prompt": f"Question {i}"} for i in range(20)]
    result = evaluate(server, data=data, pool=1, endpoint_requests=1, out=tmp_path)
    assert [row.prompt_id for row in result.candidates] == [str(i) for i in range(9, 20)]
    assert result.metrics["reward/right"] == 1 and (tmp_path / "results.json").exists()


@pytest.mark.parametrize("fault", [refusal("down", 503), refusal("the key has expired", 401)])
def test_a_server_that_dies_is_given_up_and_what_it_wrote_is_kept(server, fault, tmp_path, caplog):
    server.answer = lambda body: completion() if len(server.bodies) <= 1 + 10 else fault
    result = evaluate(server, pool=100, endpoint_requests=1, out=tmp_path)
    assert [row.prompt_id for row in result.candidates] == ["0"] * 10 and result.metrics["reward/right"] == 1
    assert len((tmp_path / "candidates.jsonl").read_text().splitlines()) == 10
    assert len(server.bodies) <= 11 + 7 + 3 and "No more requests are sent" in caplog.text


def test_a_search_counts_no_missing_reply_as_a_wrong_answer(server):
    task = vpo_jax.task(lambda record, answer: float(answer == "4"))
    settings = {"strategy": "best_of_n", "stop": "oracle", "budget": 32, "endpoint_requests": 1, "workers": 1}
    server.answer = lambda body: completion() if len(server.bodies) in (1, 9, 10) else refusal("down", 503)
    result = vpo_jax.run_search(SearchConfig(endpoint=server.url, task=task, data=QUESTIONS, **settings))
    assert (result.metrics["score@1"], result.metrics["score@32"], result.replies.unscored) == (1, 1, 95)


def test_a_server_that_gives_no_reply_at_all_is_an_error(server):
    server.answer = lambda body: completion() if is_trial(body) else refusal("over the maximum context length")
    with pytest.raises(UserError, match="more context, or lower --max_new_tokens"):
        evaluate(server)


def test_a_chat_that_the_model_made_too_long_is_not_left_out(server):
    def answer(body):
        return refusal("over the maximum context length") if len(body["messages"]) > 2 else completion("Hm.")

    server.answer = answer
    settings = {"task": "fileops", "task_options": {"turns": 2}, "data": None, "prompts": 2, "pool": 1}
    assert [[x["reply"] for x in row.turns] for row in evaluate(server, **settings).candidates] == [["Hm.", ""]] * 2


def test_leaving_cancels_the_requests_that_are_under_way(server):
    server.answer = lambda body: completion() if is_trial(body) or question(body) == 1 or server.over.wait() else None
    endpoint, chat = Endpoint(url=server.url, model="one", thinking=False, requests=2, timeout=600), ServedChat()
    prompts = [chat.prompt_ids([{"role": "user", "content": record["prompt"]}]) for record in QUESTIONS]
    with connect(endpoint, chat, Sampling(temperature=1, max_new_tokens=9)) as sampler:
        sampler.submit([Request(i, i, prompt, [0, 0]) for i, prompt in enumerate(prompts)])
        assert list(next(filter(None, sampler.results()))) == [1]


def test_a_server_that_is_silent_absent_or_has_several_models_is_named(server, monkeypatch):
    monkeypatch.setattr("vpo_jax.sampling.served._FIRST_RETRIES", 0)
    server.answer, server.models = lambda body: server.over.wait(), ["a", "b"]
    with pytest.raises(UserError, match=r"no answer within 0\.1 s. Raise --endpoint_timeout"):
        evaluate(server, model="a", endpoint_timeout=0.1)
    with pytest.raises(UserError, match=r"lists these models: a, b\. Name one with --model"):
        evaluate(server)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot be reached"):
            evaluate(server, endpoint=f"http://127.0.0.1:{unused.getsockname()[1]}/v1")


def test_what_no_endpoint_can_give_is_refused_before_any_request(server):
    begun = [{"prompt": [{"role": "user", "content": "2 + 2"}, {"role": "assistant", "content": "It is"}]}]
    for settings, message in [
        ({"run": "runs/a"}, "--run does not go with --endpoint"),
        ({"max_prompt_tokens": 9}, "only the server can count"),
        ({"dtype": "bfloat16"}, "--dtype does not go"),
        ({"endpoint": ""}, "takes a server's base URL"),
        ({"endpoint": server.url.removeprefix("http://")}, "takes a server's base URL"),
        ({"endpoint": f"{server.url}/chat/completions"}, "takes a server's base URL"),
        ({"endpoint": f"{server.url}?key={KEY}"}, "may hold no user, password or query"),
        ({"endpoint": server.url.replace("//", f"//me:{KEY}@")}, "may hold no user, password or query"),
        ({"endpoint": None, "model": server.url}, "Give a server's URL to --endpoint"),
        ({"data": begun}, "Record 0: The prompt ends with words of the assistant's"),
    ]:
        with pytest.raises(UserError, match=message) as caught:
            evaluate(server, **settings)
        assert KEY not in str(caught.value) and not server.bodies
