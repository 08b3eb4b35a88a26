import os
import subprocess
import sys
from pathlib import Path

import pytest

BASE = Path(__file__).parents[1] / "stored" / "format-1" / "base"
PROGRAM = """
import sys
sys.modules["torch"] = None
import jax, vpo_jax
jax.numpy.ones(2) + 1  # The user's program has compiled before, and JAX has read its settings.
policy = vpo_jax.load_policy(sys.argv[1], mesh="fsdp=1")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
policy.logits([[1, 2]])
"""


@pytest.mark.parametrize("own", [False, True])
def test_the_python_api_keeps_compiled_programs_in_our_folder_unless_the_user_names_one(tmp_path, own):
    environment = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"VPO_CACHE": str(tmp_path / "ours")}
    environment |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "theirs")} if own else {}
    subprocess.run([sys.executable, "-c", PROGRAM, BASE], env=environment, check=True)
    assert [path.parent for path in tmp_path.rglob("*_logits*cache")] == [tmp_path / ("theirs" if own else "ours/xla")]
