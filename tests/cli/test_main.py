import json
import subprocess
import sys

import pytest

from tests.support import read_lines
from vpo_jax import EvalConfig, TrainConfig
from vpo_jax.cli import flags
from vpo_jax.cli.commands import COMMANDS
from vpo_jax.cli.main import main
from vpo_jax.config.fields import defaults_of
from vpo_jax.methods.base import METHODS
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.zoo.studies.run import STUDIES


@pytest.fixture
def vpo(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()[status != 0]

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task=mase", "Unknown task 'mase'. Choose one of: maze, maze_hard, courier, musique"),
        ("--method=ppo2", "Choose one of: sft, grpo"),
        ("--group_size=1", "a group of one has no gradient"),
        ("--method=vpo_pool --k=8", "needs k under group_size"),
        ("--method=grpo --candidates=3", "takes one answer"),
        ("--method=vpr", "credits an environment's turns"),
        ("--task=fileops --method=vpr", "'fileops' has none"),
        ("--task=sudoku --method=goal_cond", "one action a turn"),
        ("--mesh=fsdp=4,tp=4", "needs 16 devices, but JAX sees 4"),
        ("--mesh=dp=2", "Write it like --mesh=fsdp=2,tp=2"),
        ("--temperature=0", "Temperature 0"),
        ("--top_p=0.9", "Unknown flag --top_p"),
        ("--step=3", "Did you mean --steps?"),
        ("--steps=many", "--steps=many"),
        ("--steps=0", "steps is 0. Make it at least 1"),
        ("--learning_rate=nan", "finite number"),
        ("--alpha=1,2", "completion, gold, diamond, avoid_lava"),
        ("--task_options=size", "Write it like size=7"),
        ("--max_new_tokens=9000", "do not fit a context of 8192"),
        ("--flagfile=missing.flags", "missing.flags"),
        ("--data=missing.jsonl", "missing.jsonl"),
        ("--data=bad.jsonl --model=./absent", "bad.jsonl, line 2: field 'budget'"),
        ("--model=./absent", "does not exist"),
        ("--model=gpt", "Unsupported model type 'gpt2'"),
        ("--out=gpt", "holds config.json, but no run"),
        ("--out=bad.jsonl", "is a file"),
        ("--out=gs://bucket/run", "--checkpoint_dir=gs://bucket/run"),
        ("--process_id=1", "together"),
        ("stray", "Unexpected argument"),
    ],
)
def test_bad_input_gets_one_message_and_nothing_is_written(vpo, tmp_path, flags, message):
    (tmp_path / "bad.jsonl").write_text('{"grid": ["S.E"], "budget": 2}\n{"grid": ["S.E"]}\n')
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt" / "config.json").write_text('{"model_type": "gpt2"}')
    before = sorted(tmp_path.rglob("*"))
    options = "--task_options=train_size=5" * ("--task" not in flags)
    error = vpo(f"train --task=maze {options} --out=run {flags}", 2)
    assert message in error and error.count("\n") == 1
    assert sorted(tmp_path.rglob("*")) == before


def test_flags_become_the_config():
    line = "--alpha=0.5,2 --final_alpha=3 --alpha_steps=4 --sobol --nothinking --kl_coef=0 --task_options=a=1,b=x=y"
    expected = {"alpha": (0.5, 2.0), "final_alpha": 3.0, "alpha_steps": 4, "sobol": True, "thinking": False}
    config = TrainConfig(**expected, kl_coef=0.0, task_options={"a": "1", "b": "x=y"})
    assert flags.parse("train", [TrainConfig], line.split()) == ([config], [])


def test_help_lists_the_methods_and_that_of_eval_loads_no_jax(vpo):
    assert set(METHODS) <= set(vpo("train --help").split())
    assert set(STUDIES) <= set(vpo("study --help").split())
    assert set(COMMANDS) <= set(vpo("--help").split())
    script = "import sys; from vpo_jax.cli.main import main; main(['eval', '-h']); sys.exit('jax' in sys.modules)"
    assert (
        "--top_p" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize(
    ("name", "file", "count"),
    [
        ("musique", "musique", 48),
        ("tool", "toolrl", 60),
        ("code", "humaneval", 50),
        ("code", "mbpp", 50),
        ("math", "math500", 50),
    ],
)
def test_gold_answers_get_full_reward(vpo, tmp_path, data_dir, name, file, count):
    task, path = make_task(name), data_dir / f"{file}.jsonl"
    gold = [{"index": i, "completion": task.example(x, None)} for i, x in enumerate(read_records(task, path))]
    (tmp_path / "gold.jsonl").write_text("".join(json.dumps(line) + "\n" for line in gold))
    lines = map(json.loads, vpo(f"score --task={name} --data={path} --completions=gold.jsonl").splitlines())
    assert [(line["index"], set(*line["rewards"])) for line in lines] == [(i, {1.0}) for i in range(count)]


def test_verdicts_on_model_answers_agree_with_their_published_labels(vpo, tmp_path, data_dir):
    published = enumerate(read_lines(data_dir / "gsm8k_model_solutions.jsonl"))
    answers = [(i, x) for i, line in published for x in line.values() if isinstance(x, dict)]
    lines = [json.dumps({"index": i, "completion": x["solution"]}) for i, x in answers]
    (tmp_path / "answers.jsonl").write_text("\n".join(lines))
    scored = vpo(f"score --task=math --data={data_dir}/gsm8k.jsonl --completions=answers.jsonl").splitlines()
    assert [json.loads(line)["rewards"] == [[1]] for line in scored] == [x["is_correct"] for _, x in answers]
    assert len(answers) == 200


def test_train_eval_diagnose_report_and_export(vpo, maze_run, tmp_path):
    machine = "--mesh=fsdp=1 --workers=1"
    training = f"--task=maze --method=grpo --model={maze_run['model']} --prompts_per_step=4 --kl_coef=0.01"
    assert vpo(f"train {training} {machine} --steps=1 --out=run") == ""
    assert "weighted_best@8" in vpo(f"eval --run=run --prompts=4 --pool=8 {machine}")
    assert "verdict" in json.loads(vpo("diagnose --table=run/eval/candidates.jsonl --json"))
    vpo("report run --out=page.html")
    assert "data:image/png" in (tmp_path / "page.html").read_text()
    vpo("export --run=run --step=1 --out=model")
    assert (tmp_path / "model" / "model.safetensors").exists()


def test_every_flag_has_help_in_whole_sentences():
    for config in {config for command in COMMANDS.values() for config in command.flags}:
        found = flags.flags_of(config)
        assert found.keys() >= defaults_of(config).keys()
        assert all(x.help.endswith(".") or "one of these:" in x.help for x in found.values())


def test_flags_take_lists_steps_and_options():
    line = "--log_to=tensorboard,wandb --method=a.py:b --method_options=power=2 --callbacks=a.py:c --optimizer=a,b.py:d"
    expected = {"log_to": ("tensorboard", "wandb"), "method_options": {"power": "2"}, "callbacks": ("a.py:c",)}
    assert flags.parse("train", [TrainConfig], line.split())[0] == [
        TrainConfig(**expected, method="a.py:b", optimizer="a,b.py:d")
    ]
    assert flags.parse("train", [TrainConfig], ["--log_to="])[0][0].log_to == ()
    assert [flags.parse("eval", [EvalConfig], [f"--step={x}"])[0][0].step for x in ("7", "best")] == [7, "best"]
