"""Writes a policy for other libraries: as a Hugging Face model, or as a PEFT adapter."""

import contextlib
import logging
from pathlib import Path

from vpo_jax import hosts
from vpo_jax.config.fields import CheckpointStep, Location
from vpo_jax.errors import UserError
from vpo_jax.files import check_renames, new_folder, read_json
from vpo_jax.model import hugging_face, peft
from vpo_jax.model.adapters import as_base, without_adapters
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Policy, not_finite
from vpo_jax.sampling.chat import write_stop_ids
from vpo_jax.store.checkpoints import Checkpoints
from vpo_jax.store.description import checkpoint_location, read_description
from vpo_jax.store.loading import BASE, ModelSource, dtype_name, load_policy
from vpo_jax.store.sharing import share_run


def export(
    run: Location | Policy,
    out: Location,
    *,
    dtype: str = "float32",
    mesh: str = "",
    step: CheckpointStep | None = None,
    adapter: bool = False,
) -> None:
    """Writes a policy as a Hugging Face folder, with any LoRA adapters merged, or only those for `peft`.

    Args:
      run: a run folder, or a policy itself, such as a trainer's.
      out: the new folder.
      dtype: of the weights, "float32" or "bfloat16". Adapters stay in float32.
      mesh: where a run's checkpoint is loaded, such as "fsdp=2,tp=2".
      step: which of a run's checkpoints to take: a step's number, or "best". The default is the last.
      adapter: write a PEFT adapter. A base that is no hub model or model folder is written too, into `out`/base.
    """
    target, dtype = Path(out).expanduser(), dtype_name(dtype, step)
    if isinstance(run, Policy):
        if mesh or step:
            raise UserError("mesh and step say how a run's checkpoint is loaded. Leave them out for a policy.")
        rank = run.spec.lora_rank
    else:
        share_run(run)
        if (description := read_description(Path(run).expanduser())) is None:
            raise UserError(f"{run} holds no run. Give --run the --out of a `vpo train`.")
        rank = description["config"]["lora_rank"]
    if adapter and not rank:
        raise UserError("This policy has no adapters. Leave out --adapter, or train with --lora_rank.")
    if hosts.on_first_host(lambda: target.is_file() or (target.exists() and any(target.iterdir()))):
        raise UserError(f"{target} exists and is not empty. Choose another --out, or remove it.")
    hosts.on_first_host(lambda: check_renames(target.parent, "Export to a local folder, and copy that."))
    if not isinstance(run, Policy):
        read_as = "float32" if rank else dtype
        run = _adapted(run, step, mesh) if adapter else load_policy(run, read_as, mesh=mesh, step=step, quantize="none")
    for name in not_finite(run) if adapter else ():
        raise UserError(f"The weight {name} holds NaN or infinity. Take an earlier checkpoint with --step.")
    source = run.origin.require()
    with new_folder(target) if hosts.is_first_host() else contextlib.nullcontext(target) as folder:
        _describe(source, folder, config=not adapter)
        if not adapter:
            hugging_face.write_weights(as_base(run, None, dtype), folder)
        else:
            wrapped = bool(run.origin.base) and read_json(source / "config.json").get("model_type") in (
                "gemma3",
                "mistral3",
            )
            peft.write_adapter(run, folder, run.origin.base or str(target.resolve() / BASE), wrapped=wrapped)
            if not run.origin.base:
                _describe(source, folder / BASE, config=True)
                hugging_face.write_weights(as_base(without_adapters(run), None, dtype), folder / BASE)
    if hosts.is_first_host():
        logging.getLogger(__name__).info("Wrote %s", hosts.place_of(target))


def _adapted(run: Location, step: CheckpointStep | None, mesh: str) -> Policy:
    source = ModelSource.find(run, step)
    assert source.run
    with Checkpoints(checkpoint_location(source.folder.parent, source.run["config"])) as checkpoints:
        return source.restore(checkpoints, source.step, ModelSpec(source.architecture, make_mesh(mesh)))


def _describe(source: Path, folder: Path, *, config: bool) -> None:
    """transformers would take a folder with a `config` for a whole model."""
    if hosts.is_first_host():
        hugging_face.copy_description(source, folder)
        write_stop_ids(folder)
        if not config:
            (folder / "config.json").unlink()
