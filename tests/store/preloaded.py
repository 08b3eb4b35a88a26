"""What a run imports. It starts no JAX back end, so the process can still fork."""

import importlib
import sys

sys.modules["torch"] = None  # No policy needs it, and transformers would take seconds to import it.
for name in ("vpo_jax.cli.main", "vpo_jax.training.train", "orbax.checkpoint", "tensorboardX"):
    importlib.import_module(name)
for name in ("AutoConfig", "AutoTokenizer", "LlamaConfig", "PreTrainedTokenizerFast"):
    getattr(importlib.import_module("transformers"), name)
