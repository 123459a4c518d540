"""The update, for any torch optimizers: clipping, the loss scale, the skip of a bad step, and their state."""

import copy
import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtrain.config.schema import OptimizerSection
from torchtrain.errors import UserError
from torchtrain.optim.balance import Balancer
from torchtrain.optim.built_in import built_in_optimizers
from torchtrain.optim.describe import describe_groups
from torchtrain.optim.stability import LossScale, NormLevel, complete_gradients
from torchtrain.parallelisms.reductions import global_norm
from torchtrain.placement import local


class Optimizer:
    """Clips by the global norm, and skips the update on all ranks if that norm is not finite, or is a spike."""

    def __init__(
        self,
        model: nn.Module,
        config: OptimizerSection,
        *,
        max_norm: float,
        scale_loss: bool,
        spike_factor: float | None = None,
        dtype: torch.dtype = torch.float32,
        optimizers: Sequence[torch.optim.Optimizer] | None = None,
        balancer: Balancer | None = None,
    ) -> None:
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.optimizers = built_in_optimizers(model, config, dtype) if optimizers is None else list(optimizers)
        self.is_built_in = optimizers is None
        self.description = describe_groups(self.optimizers, self.parameters)
        self.max_norm, self.scale_loss, self.balancer = max_norm, scale_loss, balancer
        for optimizer in self.optimizers:
            optimizer.param_groups[:] = [part for group in optimizer.param_groups for part in _by_mesh(group)]
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._settings: list[dict[str, Any]] = [copy.deepcopy(group | {"params": None}) for group in self._groups]
        self._check_each_is_updated_once()
        self.peak_lr = config.lr if self.is_built_in else max(float(group["lr"]) for group in self._groups)
        device = next(model.parameters()).device
        self._scale, self._level = LossScale(device), NormLevel(spike_factor, device)
        self._one = torch.ones((), device=device)
        self.measure_layers = False  # whether the next update's metrics include each layer's norms
        self.last_update: dict[str, Tensor] = {}  # its metrics, on the device
        self.state_copied: torch.cuda.Event | None = None  # the end of a background save's copy of the state

    @property
    def loss_scale(self) -> Tensor:
        return self._scale.value if self.scale_loss else self._one

    @torch.no_grad()
    def step(self, lr: float, has_targets: Tensor | bool = True, gradient_factor: int = 1) -> Tensor:
        """Update the weights and drop the gradients. Returns their norm before clipping.

        `lr` is what the schedule has made of `peak_lr`. Each group keeps its proportion to that.
        `gradient_factor` multiplies float16's gradients, which are in float32 by now.
        """
        if self.state_copied is not None:
            self.state_copied.wait()  # the GPU waits, and the host goes on
            self.state_copied = None
        for p in self.parameters.values():
            # Such as the partial sums that torch's SequenceParallel leaves where there is no FSDP.
            if isinstance(p, DTensor) and isinstance(p.grad, DTensor) and p.grad.placements != p.placements:
                p.grad = p.grad.redistribute(placements=p.placements)
        if self.scale_loss:
            complete_gradients([local(p.grad) for p in self.parameters.values() if p.grad is not None], gradient_factor)
        norm = global_norm(p.grad for p in self.parameters.values() if p.grad is not None) / self.loss_scale
        usable = norm.isfinite() & has_targets
        spike = self._level.judge(norm, usable)
        self.last_update = {"spike": spike}
        if self.measure_layers:
            self.last_update |= self._layer_norms()
        clip = ((norm + 1e-6) / self.max_norm).clamp(min=1.0) if self.max_norm else self._one
        for group, settings in zip(self._groups, self._settings, strict=True):
            group["lr"] = lr * (float(settings["lr"]) / self.peak_lr if self.peak_lr else 1.0)
        skip = ~usable | (spike > 0)
        for optimizer in self.optimizers:
            _update(optimizer, self.loss_scale * clip, skip)
            optimizer.zero_grad()
        if self.balancer:
            self.last_update |= self.balancer.update(skip)
        if self.scale_loss:
            self._scale.update(overflow=~norm.isfinite())
        return norm

    def _layer_norms(self) -> dict[str, Tensor]:
        """Of each block, such as layers.3, and of each module outside the blocks, before clipping and the update."""
        layers: dict[str, list[Tensor]] = {}
        for name, p in self.parameters.items():
            layers.setdefault(re.sub(r"(?<=\d)\..*|\.[^.]*$", "", name, count=1), []).append(p)
        norms = {f"weight_norm/{name}": global_norm(members) for name, members in layers.items()}
        for name, members in layers.items():
            if gradients := [p.grad for p in members if p.grad is not None]:
                norms[f"grad_norm/{name}"] = global_norm(gradients) / self.loss_scale
        return norms

    def state_dict(self) -> dict[str, Any]:
        """The live tensors, to save or to load into. Settings such as the rate always come from the config."""
        state = {name: _tensors_in(values, self.parameters[name]) for name, values in self._states().items()}
        shared = {place: _tensors_in(values) for place, values in self._shared_states().items()}
        scale = {"loss_scale": self._scale.value, "steps_at_loss_scale": self._scale.steps_at_value}
        loads = {"expert_loads": self.balancer.loads} if self.balancer else {}
        return {"state": state, **_filled({"shared": _filled(shared)}), **scale, **loads}

    def plain_state(self) -> dict[str, Any]:
        """The state that is no tensor, as JSON: counters, and what an optimizer has written into its groups."""
        groups = {  # by each parameter's name, since the groups depend on the mesh
            name: {key: value for key, value in group.items() if key not in ("params", "lr") and value != was.get(key)}
            for group, was in zip(self._groups, self._settings, strict=True)
            for name in self._names_in(group)
        }
        plain = {"state": _no_tensors(self._states()), "shared": _no_tensors(self._shared_states())}
        try:
            return json.loads(json.dumps(plain | {"groups": _filled(groups), "norm_level": self._level.state.tolist()}))
        except TypeError as error:
            raise UserError(f"cannot save the optimizer's state: {error}. Keep it in tensors or numbers.") from None

    def prepare_to_load(self, saved_names: Collection[str], plain_state: dict[str, Any]) -> None:
        """Make the state that a checkpoint with these tensors has. Afterwards, load the weights as well as the state.

        Most optimizers make their state in the first step, and only they know its shapes and placements. So they take
        a step on gradients of zero.
        """
        self._level.state.copy_(torch.tensor(plain_state.get("norm_level", [0, 0])))
        states, plain = self._states(), plain_state.get("state", {})
        owners = {name[:i] for name in saved_names for i, character in enumerate(name) if character == "."}
        lacking = {p for name, p in self.parameters.items() if f"optimizer.state.{name}" in owners or name in plain}
        lacking -= {self.parameters[name] for name in states}
        for p in lacking:
            p.grad = torch.zeros_like(p)
        for optimizer in self.optimizers if lacking else []:
            optimizer.step()
            optimizer.zero_grad()
        for name, values in self._states().items():
            values.update(plain.get(name, {}))
        for place, optimizer in enumerate(self.optimizers):
            optimizer.state.update(plain_state.get("shared", {}).get(str(place), {}))
        for group in self._groups:
            for name in self._names_in(group):
                group.update(plain_state.get("groups", {}).get(name, {}))

    def _names_in(self, group: dict[str, Any]) -> list[str]:
        members = set(group["params"])
        return [name for name, p in self.parameters.items() if p in members]

    def _states(self) -> dict[str, dict[str, Any]]:
        states = {p: values for optimizer in self.optimizers for p, values in optimizer.state.items()}
        return {name: states[p] for name, p in self.parameters.items() if states.get(p)}

    def _shared_states(self) -> dict[str, dict[Any, Any]]:
        """What each optimizer keeps under a name and not under a parameter, such as one count of steps for all."""
        return {
            str(place): {key: value for key, value in optimizer.state.items() if isinstance(key, str)}
            for place, optimizer in enumerate(self.optimizers)
        }

    def _check_each_is_updated_once(self) -> None:
        counts = Counter(p for group in self._groups for p in group["params"] if p.requires_grad)
        for name, p in self.parameters.items():
            count = counts.pop(p, 0)
            if count != 1:
                raise UserError(f"{name} is in {count} of the optimizers. Put it in one, or set requires_grad = False.")
        if counts or not self.parameters:
            raise UserError("the optimizers must hold trainable parameters of the model that they were given, alone.")


def _update(optimizer: torch.optim.Optimizer, divisor: Tensor, skip: Tensor) -> None:
    groups = optimizer.param_groups
    is_fused_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(group["fused"] for group in groups)
    if getattr(optimizer, "takes_grad_scale", is_fused_adam):
        # These divide by grad_scale and do nothing on found_inf, which saves a host sync.
        vars(optimizer).update(grad_scale=divisor, found_inf=skip.float())
        optimizer.step()
    elif not skip:
        for gradient in (p.grad for group in groups for p in group["params"] if p.grad is not None):
            local(gradient).div_(divisor)
        optimizer.step()


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    """One fused or foreach call cannot mix parameters that are split over tp with those that are not."""
    parts: dict[Any, list[Tensor]] = {}
    for p in group["params"]:
        parts.setdefault(getattr(p, "device_mesh", None), []).append(p)
    return [group | {"params": part} for part in parts.values()] if "foreach" in group and len(parts) > 1 else [group]


def _tensors_in(values: dict[Any, Any], p: Tensor | None = None) -> dict[str, Any]:
    """The tensors in a parameter's state, also those in its lists and dictionaries."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, list | tuple | dict):
            found |= _filled({str(key): _tensors_in(value if isinstance(value, dict) else dict(enumerate(value)), p)})
        elif isinstance(p, DTensor) and type(value) is Tensor and value.shape == local(p).shape:
            # The optimizer works on its shard. Saved as a plain tensor, one rank's would stand for all.
            found[str(key)] = DTensor.from_local(value, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())
        elif isinstance(value, Tensor):
            found[str(key)] = value
    return found


def _no_tensors(states: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return _filled(
        {name: {k: x for k, x in values.items() if not _tensors_in({k: x})} for name, values in states.items()}
    )


def _filled(tables: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {name: table for name, table in tables.items() if table}
