import shlex
import subprocess

import pytest

from vpo_jax.cli import flags
from vpo_jax.cli.commands import COMMANDS
from vpo_jax.cli.flagfile import expand_flagfiles
from vpo_jax.errors import UserError


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        (tmp_path / "x.flags").write_bytes(content if isinstance(content, bytes) else content.encode())
        return expand_flagfiles(["--flagfile=x.flags"], ["out", "steps"], arguments=False)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "--out=runs/a --steps=3",
        "--out=runs/a  # it's a note",
        "--out=runs/a \\\n  --steps=3 \\\n--resume",
        "--out=runs/\\\na",
        '--out="runs/my run"',
        "--out='runs/#1 of $2' # note",
        "--out=runs/a#1 --steps 3",
        "--out runs/a\t--steps -3",
        "--out=runs/my\\ run",
        '"--out=runs/my run"',
        '--task_options=protocol="my file.toml",size=3',
    ],
)
def test_a_line_is_read_as_the_shell_reads_it(read, text):
    assert read(text) == subprocess.check_output(["sh", "-c", f"printf '%s\\n' {text}"], text=True).splitlines()


@pytest.mark.parametrize("line", ["--out=runs/bob's", r"--data=C:\data\x.csv", "--out=runs/#1", "--out=runs/my run"])
def test_a_line_that_absl_reads_rightly_is_read_the_same(read, line, caplog):
    assert read(f"// note\n  # note \\\n\n {line} \n--out\nmy runs\n") == [line, "--out", "my runs"]
    assert ("line 4: all of 'runs/my run' is read as one value" in caplog.text) == (" " in line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_utf8_with_any_line_end(read, encoding, end):
    assert read(f"--out=café \\{end}--steps=3{end}".encode(encoding)) == ["--out=café", "--steps=3"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('--out="runs/a', "quote is not closed"),
        ("--out=runs/my run --steps=3", "'run' is no flag"),
        ("--out=runs/a // note", "'//' is no flag"),
        ("steps=3", "is no flag"),
        ("--out=a –steps=3", "is no flag"),
        ("--out=$HOME/runs", "not expanded"),
        ("--out=“runs/a”", "typographic"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_line(read, line, message):
    with pytest.raises(UserError, match=f"x.flags, line 2: .*{message}"):
        read(f"--steps=3\n{line}\n")


def test_flagfiles_nest_and_later_flags_win(read, tmp_path, caplog):
    (tmp_path / "my base.flags").write_text("--out=base.html --flagfile=x.flags\n")
    assert read("--flagfile 'my base.flags'\n--steps=3") == ["--out=base.html", "--steps=3"]
    assert "includes itself" in caplog.text
    (tmp_path / "x.flags").write_text("runs/a\n--out=a.html\n")
    (report,), runs = flags.parse("report", COMMANDS["report"].flags, shlex.split("runs/b --flagfile x.flags --out=b"))
    assert (report.out, runs) == ("b", ["runs/b", "runs/a"])
