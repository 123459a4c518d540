"""A user's own model in a plan. Only its function knows how it is sharded, so each layout builds it anew."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.commands.plan.workload import Workload
from torchtrain.config import JobConfig
from torchtrain.config.degrees import ParallelismSection
from torchtrain.errors import TorchtrainError, UserError, first_line
from torchtrain.models.language_model import blocks_of
from torchtrain.parallelisms import ParallelDims
from torchtrain.startup.honoured import precision_of
from torchtrain.startup.own_model import BuildModel, shard_own_model
from torchtrain.torch_private import fake_process_group


class OwnWorkload(Workload):
    def __init__(self, config: JobConfig, device: str, build: BuildModel) -> None:
        self.build = build
        self._refusals: dict[str, UserError | None] = {}
        with fake_process_group(0, 1):
            super().__init__(config, device, is_own=True)

    def _whole_model(self) -> nn.Module:
        alone = self.config.replace({"parallelism": ParallelismSection()})
        mesh = ParallelDims(1, 1, 1).build_mesh("cpu")
        try:
            return self.sharded(alone, mesh)
        except UserError:  # perhaps for a precision that it keeps to, where the plan has assumed another
            model = self.sharded(alone.replace({"training.precision": "auto"}), mesh)
            self.config = self.config.replace({"training.precision": precision_of(model)})
            return model

    def _choose_stand_ins(self) -> None:
        """Its blocks may be of any kind, and run in any order, so all are simulated."""
        self.stand_ins = list(range(len(blocks_of(self.model))))

    def sharded(self, config: JobConfig, mesh: DeviceMesh) -> nn.Module:
        config = config.replace({"training.compile": False, "training.float8": False})
        with self.simulating(), torch.device("meta"), torch.random.fork_rng(devices=[]):
            return shard_own_model(self.build, self.shape, config, mesh)

    @contextmanager
    def simulating(self) -> Iterator[None]:
        try:
            yield
        except TorchtrainError:
            raise
        except Exception as error:
            raise UserError(
                "to plan its memory, your model is built on the meta device, and computes the next-token loss on "
                "tensors that have no values. That failed: "
                f"{type(error).__name__}: {first_line(error)}."
            ) from error

    def check_mesh(self, dp: int, tp: int, cp: int) -> None:
        self.shape.check_tensor_parallel_degree(tp)
        degrees = ParallelismSection(tensor_parallel_degree=tp, context_parallel_degree=cp)
        if refusal := self.refusal(self.config.replace({"parallelism": degrees}), dp):
            raise refusal
        if self.frozen:
            self.frozen.check_mesh(dp, tp, cp)

    def refusal(self, config: JobConfig, dp: int) -> UserError | None:
        """What training would say to this layout. A function that takes some replicas is trusted with any number."""
        degrees, tp = config.parallelism, config.parallelism.tensor_parallel_degree
        has_replicas = degrees.data_parallel_replicate_degree > 1
        kind = repr((dict(degrees, data_parallel_replicate_degree=has_replicas), config.training.activation_checkpoint))
        if kind not in self._refusals:
            self._refusals[kind] = None
            try:
                with nullcontext() if dist.is_initialized() else fake_process_group(0, dp * tp):
                    self.sharded(config, ParallelDims(dp, tp, dp * tp).build_mesh("cpu"))
            except UserError as error:
                self._refusals[kind] = error
        return self._refusals[kind]
