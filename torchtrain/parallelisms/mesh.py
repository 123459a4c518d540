"""The device mesh."""

from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtrain.config.degrees import resolve_dp


@dataclass
class ParallelDims:
    """Degrees that fit the world size. `dp=-1` becomes all the ranks that tp leaves."""

    dp: int
    tp: int
    world_size: int

    def __post_init__(self) -> None:
        self.dp = resolve_dp(self.dp, self.tp, self.world_size)

    def build_mesh(self, device_type: str) -> DeviceMesh:
        """Axes ("dp", "tp"), also where one has size 1. tp is innermost, so that its traffic stays within a node."""
        return init_device_mesh(device_type, (self.dp, self.tp), mesh_dim_names=("dp", "tp"))


def data_rank_and_size(mesh: DeviceMesh, context_degree: int = 1) -> tuple[int, int]:
    """Which share of a batch's sequences this rank takes, and of how many. Its context and tp peers take the same."""
    dp = axis(mesh, "dp")
    return dp.get_local_rank() // context_degree, dp.size() // context_degree


def axis(mesh: DeviceMesh, name: str) -> DeviceMesh:
    """`mesh[name]`, unless the caller has taken the axis already."""
    if mesh.ndim > 1:
        return mesh[name]
    if mesh.mesh_dim_names in (("dp",), ("tp",)) and mesh.mesh_dim_names != (name,):
        raise ValueError(f'this needs the {name} axis: pass mesh["{name}"] or the whole mesh.')
    return mesh
