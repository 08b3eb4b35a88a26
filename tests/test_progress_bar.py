import re

from vpo_jax import progress_bar as progress


def test_without_a_terminal_progress_is_an_occasional_plain_line(capsys, monkeypatch):
    monkeypatch.delitem(progress.sys.modules, "ipykernel", raising=False)
    now = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.progress_bar("grpo", 100, done=20) as advance:
        for _ in range(80):
            now[0] += 1
            advance(1, reward=0.25, loss=None)
    assert re.split("[\r\n]", capsys.readouterr().err) == [
        "grpo: 50/100 steps [00:30<00:50, reward=0.25]",
        "grpo: 80/100 steps [01:00<00:20, reward=0.25]",
        "grpo: 100/100 steps [01:20<00:00, reward=0.25]",
        "",
    ]
