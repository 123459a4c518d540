"""What all of a job's layouts have in common: the model, the batch, and the few blocks that stand for all."""

import math
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn

from torchtrain.config import JobConfig
from torchtrain.config.model import ModelSection
from torchtrain.errors import UserError
from torchtrain.models import LanguageModel, new_model
from torchtrain.models.experts import stacked_parameters
from torchtrain.models.lora import named_by
from torchtrain.optim.muon import Muon
from torchtrain.startup.build import adapt
from torchtrain.startup.local_shape import local_shape
from torchtrain.startup.run import make_optimizer


class Workload:
    """`config` is a single stage with a definite precision. No weight of `model` takes memory."""

    def __init__(self, config: JobConfig, device: str, *, is_own: bool = False) -> None:
        self.config, self.device, self.shape = config, device, local_shape(config, own_model=is_own)
        self.model = self._whole_model()
        self.seq_len, self.vocab_size = config.training.seq_len, self.shape.vocab_size
        self.n_parameters = getattr(self.model, "n_parameters", sum(p.numel() for p in self.model.parameters()))
        self.n_experts = math.gcd(*map(len, stacked_parameters(self.model)))  # 0 in a dense model
        flops_per_token = getattr(self.model, "flops_per_token", lambda _: 6 * self.n_parameters)
        self.product_flops = flops_per_token(1)  # one token attends to next to nothing
        self.attention_flops = flops_per_token(self.seq_len) - self.product_flops

        optimizer = make_optimizer(self.model, self.config, torch.device("cpu"))
        muons = [each for each in optimizer.optimizers if isinstance(each, Muon)]
        self.muon_matrices = [p.shape for each in muons for p in each.matrices]
        moments = sum(x.nbytes for state in optimizer.state_dict()["state"].values() for x in state.values() if x.ndim)
        # A checkpoint leaves frozen weights to the model that it started from.
        saved = [p for p in self.model.parameters() if p.requires_grad or not config.model.init_from]
        self.checkpoint_bytes = moments + sum(p.nbytes for p in saved)
        self.largest_tensor_bytes = max(p.nbytes for p in saved)

        self._choose_stand_ins()
        self.frozen: Workload | None = None  # a teacher
        if name := config.objective.teacher:
            alone = JobConfig(model=ModelSection(init_from=name), training=config.training)
            self.frozen = Workload(alone, device)

    def _whole_model(self) -> Any:
        return adapt(new_model(self.shape), self.config, "cpu")

    def _choose_stand_ins(self) -> None:
        self.stand_ins = _stand_ins(_block_kinds(self.model))
        if self.shape.backend == "transformers":  # whose code goes by a block's place in the list
            self.stand_ins = list(range(len(self.stand_ins)))
        self.short_model = new_model(self.shape)
        for index in set(range(len(self.stand_ins))) - set(self.stand_ins):
            delattr(self.short_model.layers, str(index))  # unlike `del layers[index]`, this keeps the others' names

    def splits(self, dp: int, tp: int, cp: int) -> bool:
        try:
            self.check_mesh(dp, tp, cp)
        except UserError:
            return False
        return True

    def check_mesh(self, dp: int, tp: int, cp: int) -> None:
        self.model.check_mesh(dp, tp, cp)
        if self.frozen:
            self.frozen.check_mesh(dp, tp, cp)


def with_patterns_for(model: nn.Module, config: JobConfig) -> JobConfig:
    """Without the patterns that name only blocks that `model` lacks, which would be refused for matching nothing."""
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]

    def matching(patterns: list[str]) -> list[str]:
        return [pattern for pattern in patterns if named_by(model, names, pattern)]

    keys = {"model.freeze": matching(config.model.freeze), "lora.train_in_full": matching(config.lora.train_in_full)}
    if config.lora.targets:
        keys["lora.targets"] = matching(config.lora.targets)
    return config.replace(keys)


def _block_kinds(model: LanguageModel) -> list[str]:
    """Blocks are alike if their modules and parameters are. One before which nothing trains also keeps less."""
    trains = [any(p.requires_grad for p in part.parameters()) for part in (model.tok_embeddings, *model.layers)]
    kinds = []
    for block, follows_training in zip(model.layers, accumulate(trains, max), strict=False):
        parameters = [(p.shape, p.requires_grad) for p in block.parameters()]
        kinds.append(repr((list(map(type, block.modules())), parameters, follows_training)))
    return kinds


def _stand_ins(kinds: list[str]) -> list[int]:
    """For each block, the one that is simulated in its place: the first of its kind with like neighbours.

    The neighbours count since FSDP gathers the next block, and still reduces the last, while this one computes.
    """
    padded = [None, *kinds, None]
    surroundings = [padded[i : i + 3] for i in range(len(kinds))]
    stand_ins = [surroundings.index(each) for each in surroundings]
    kept = sorted(set(stand_ins))
    for before, after in pairwise(kept):
        # Keep more blocks, until the two that meet across the gap have the neighbours that they had.
        while kinds[before + 1] != kinds[after] or kinds[after - 1] != kinds[before]:
            before += 1
            stand_ins[before] = before
    return stand_ins
