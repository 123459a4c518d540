"""Direct preference optimisation: widen the gap between a pair's two responses beyond that of a reference model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtrain.config.objective_section import ObjectiveSection
from torchtrain.models.lora import adapters_off
from torchtrain.models.loss import Losses
from torchtrain.objectives.batch import Batch
from torchtrain.objectives.pair_rows import PairObjective, Pairs, reports_pairs
from torchtrain.parallelisms.fsdp import evaluating
from torchtrain.parallelisms.reductions import all_reduce
from torchtrain.placement import onto

LogProbs = dict[bytes, list[float]]  # of each pair's two responses, by its digest


@dataclass(frozen=True)
class DPO(PairObjective):
    config: ObjectiveSection
    kept: LogProbs | None = None  # the reference's. With None, the reference is the model without its adapters
    share_prompts: bool = True
    sft_scale: Tensor | float = 0.0  # see `for_step`

    def for_step(self, batches: list[Batch], dp: DeviceMesh) -> Self:
        """The next-token term is a mean over the step's chosen tokens, but the trainer divides by its pairs."""
        if not self.config.sft_weight:
            return self
        n_chosen = np.concatenate([Pairs(batch).n_targets[:, 0] for batch in batches])
        pairs, tokens = all_reduce(onto(np.array([len(n_chosen), n_chosen.sum()]), batches[0].tokens.device), dp)
        return replace(self, sft_scale=self.config.sft_weight * pairs.double() / tokens.clamp(min=1))

    def losses(self, model: nn.Module, batch: Batch, grad_scale: Tensor | float = 1.0) -> Losses:
        pairs, device, beta = Pairs(batch), batch.tokens.device, self.config.beta
        if self.kept is None:
            with adapters_off(model), evaluating(model):
                reference = pairs.log_probs(model, share_prompts=self.share_prompts)
        else:
            reference = onto(np.array([self.kept[digest] for digest in pairs.digests()]).reshape(-1, 2), device)
        log_probs = pairs.log_probs(model, share_prompts=self.share_prompts)
        n_targets = onto(pairs.n_targets, device)

        ratios = log_probs - reference
        chosen, rejected = (ratios if self.config.loss == "sigmoid" else ratios / n_targets).unbind(1)
        if self.config.loss == "ipo":
            losses = (chosen - rejected - 1 / (2 * beta)) ** 2
        else:
            losses = -F.logsigmoid(beta * (chosen - rejected))
        chosen_loss = -log_probs[:, 0].sum()
        loss = losses.sum() + self.sft_scale * chosen_loss

        rewards = beta * ratios
        margins = rewards[:, 0] - rewards[:, 1]
        logged = {"loss": loss, "reward_margin": margins.sum(), "reward_accuracy": (margins > 0).sum()}
        logged["reward_chosen"] = rewards[:, 0].sum()
        if self.config.sft_weight:
            logged |= {"chosen_loss": chosen_loss, "chosen_tokens": n_targets[:, 0].sum()}
        return Losses(loss, {name: x.detach() * reports_pairs(model) for name, x in logged.items()})

    def means(self, sums: Mapping[str, float], count: int) -> dict[str, float]:
        means = super().means(sums, count)
        if self.config.sft_weight:  # outside a step, `sft_scale` is 0
            means["loss"] += self.config.sft_weight * sums["chosen_loss"] / sums["chosen_tokens"]
        return means
