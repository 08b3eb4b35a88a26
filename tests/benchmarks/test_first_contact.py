import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks/first_contact.sh"


def test_the_rehearsal_passes_every_stage_without_datasets_and_keeps_its_results(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['datasets'] = sys.modules['torch'] = None")
    own = {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    out = tmp_path / "first contact"
    done = subprocess.run([SCRIPT, out], env=os.environ | own, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + "".join(log.read_text()[-2000:] for log in out.glob("*.log"))
    assert (out / "summary.txt").read_text().count("status 0") == 6
    assert json.loads((out / "learning.out").read_text())["learnt"]
    assert json.loads((out / "decode.out").read_text())["share_of_bandwidth"] > 0
    assert "dot" in (out / "step.out").read_text() and list(out.glob("profile/**/*.xplane.pb"))
    assert subprocess.run([SCRIPT, out], capture_output=True).returncode == 2
