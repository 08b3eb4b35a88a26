import json
import os
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
# A kernel that has imported numpy, and sees only its own environment's packages.
LIVE_KERNEL = """
import importlib.metadata, json, sys
import numpy
sys.path.append(sys.argv[1])
import pexpect, stack_data  # IPython would import these later.
from IPython import InteractiveShell
shell = InteractiveShell.instance()
sys.path.remove(sys.argv[1])
error = shell.run_cell(sys.stdin.read()).error_in_exec
print(json.dumps({x.name: x.version for x in importlib.metadata.distributions()} | {"error": str(error or "")}))
"""


@pytest.mark.parametrize(  # The slow ones train, as other tests do.
    "path", [pytest.param(x, id=x.stem, marks=[pytest.mark.slow] * (x.name[0] not in "14")) for x in NOTEBOOKS]
)
def test_a_notebook_runs_at_a_reduced_size_and_plots(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert "SOURCE = " in notebook.cells[1].source

    monkeypatch.setenv("VPO_NOTEBOOK_SCALE", "0.01")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", os.path.join(os.environ["VPO_CACHE"], "xla"))
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import sys; sys.modules['torch'] = None"))  # None needs it.
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))


def wheel(folder, name, version, *requirements):
    """A package that has only its version and its requirements."""
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: cuda12"]
    fields += ["Provides-Extra: tpu", *(f"Requires-Dist: {x}" for x in requirements)]
    files = {
        f"{name.replace('-', '_')}.py": f"__version__ = {version!r}",
        f"{stem}.dist-info/METADATA": "\n".join(fields),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as archive:
        for file, text in files.items():
            archive.writestr(file, text)
        record = f"{stem}.dist-info/RECORD"
        archive.writestr(record, "".join(f"{file},,\n" for file in [*files, record]))
    return path


@pytest.mark.parametrize(
    ("numpy", "plugin"), [("2.1.3", "jax-cuda12-plugin"), ("2.1.3", "libtpu"), ("1.26.4", "libtpu")]
)
def test_the_first_cell_keeps_a_preloaded_numpy_and_upgrades_the_plugin_with_jax(tmp_path, numpy, plugin):
    pip = pytest.importorskip("pip")
    (cell,) = {nbformat.read(path, as_version=4).cells[1].source for path in NOTEBOOKS}
    venv.create(own := tmp_path / "own", symlinks=True)
    site = next(own.glob("lib/*/site-packages"))
    (site / "pip").symlink_to(Path(pip.__file__).parent)
    (index := tmp_path / "the index").mkdir()
    for name, version in {"numpy": numpy, "jax": "0.7", plugin: "0.7"}.items():
        with zipfile.ZipFile(wheel(index, name, version)) as archive:
            archive.extractall(site)
    wheel(index, "numpy", "2.5")
    for version, needed in {"0.11": "2.1", "0.12": "2.2"}.items():
        extras = f"jax-cuda12-plugin=={version}; extra == 'cuda12'", f"libtpu=={version}; extra == 'tpu'"
        wheel(index, "jax", version, f"numpy>={needed}", *extras)
        wheel(index, plugin, version)
    source = wheel(index, "vpo_jax", "1", "jax>=0.10", "numpy>=2")

    offline = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": index.as_uri(), "HOME": tmp_path}
    command = [own / "bin" / "python", "-c", LIVE_KERNEL, sysconfig.get_path("purelib")]
    cell = cell.replace('SOURCE = ".."', f'SOURCE = "{source}"')
    said = subprocess.check_output(command, input=cell, text=True, env=offline, cwd=tmp_path)
    found = json.loads(said.splitlines()[-1])
    if numpy.startswith("2."):
        assert found == {"vpo_jax": "1", "numpy": numpy, "jax": "0.11", plugin: "0.11", "error": ""}, said
    else:
        assert found["numpy"] == "2.5" and "Restart" in found["error"], said
