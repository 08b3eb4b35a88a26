"""A model without its weights."""

import dataclasses

from jax.sharding import Mesh

from vpo_jax.model.architecture import Architecture

# Marks what `remat="attention"` keeps for the backward pass: the results of projections and attention.
COSTLY = "costly"


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """Everything about a model but its weights. Compiled functions are keyed on it."""

    architecture: Architecture
    mesh: Mesh
    dtype: str = "float32"  # of the arithmetic
    remat: str = "attention"
    attention: str = "auto"
    lora_rank: int = 0
    lora_alpha: float = 0.0
    quantize: str | None = None  # how the projections are stored: "int8" or "nf4"
    frozen_rank: int = 0  # of adapters that are part of a quantized or bfloat16 base

    @property
    def platform(self) -> str:
        """One of "cpu", "gpu" and "tpu"."""
        return str(self.mesh.devices.flat[0].platform)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def gpu_generation(self) -> int:
        """The compute capability's major number: 7 for a T4, 8 for an A100 or L4, 9 for an H100. Otherwise 0."""
        device = self.mesh.devices.flat[0] if isinstance(self.mesh, Mesh) else None
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        return int(major) if major.isdigit() else 0

    @property
    def factor_dtype(self) -> str:
        """In which the projections multiply. Before Ampere, a GPU's tensor cores have float16 and no bfloat16."""
        return "float16" if self.dtype == "bfloat16" and 0 < self.gpu_generation < 8 else self.dtype
