"""The GPUs that a job is planned for."""

from dataclasses import dataclass
from typing import Self

from torchtrain.errors import UserError
from torchtrain.metrics.hardware import GIB, GPU_GIB

# Left for what is not a tensor: the CUDA context, NCCL's buffers, kernels' workspaces and the allocator's gaps.
MARGIN = 0.15


@dataclass(frozen=True)
class Cluster:
    gpus: int
    gpus_per_node: int
    gpu_type: str
    gib: float

    @classmethod
    def of(cls, gpus: int, gpus_per_node: int, gpu_type: str | None, gib: float | None) -> Self:
        """A type that comes in one size may be named without it."""
        if gib is None:
            names = [name for name in GPU_GIB if (gpu_type or "").lower() in (name, name.partition("-")[0])]
            if len(names) != 1:
                fault = f"--gpu-type {gpu_type} is {'ambiguous' if names else 'not listed'}"
                raise UserError(
                    f"{fault if gpu_type else '--gpu-type is missing'}. "
                    f"Use one of {', '.join(names or GPU_GIB)}, or give the size with --gpu-memory GIB."
                )
            gpu_type, gib = names[0], GPU_GIB[names[0]]
        if not 0 < gib < 2**20:
            raise UserError(f"--gpu-memory {gib:g} should be one GPU's memory in GiB, such as 48.")
        return cls(gpus, gpus_per_node, gpu_type or "GPU", gib)

    @property
    def usable_bytes(self) -> int:
        return int(self.gib * GIB * (1 - MARGIN))

    def within_a_node(self, span: int) -> bool:
        """Whether every group of `span` neighbouring ranks is on one node."""
        return self.gpus <= self.gpus_per_node or self.gpus_per_node % span == 0
