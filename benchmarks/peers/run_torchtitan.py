"""torchtitan's own trainer on random tokens, with what it needs to run on a CPU. Takes the JSON of compare.py."""

import collections
import dataclasses
import importlib.util
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # before the adapter, so that torch itself never sees the stand-in device
import torch.distributed as dist
from handover import job, start_training
from torch.distributed.fsdp import FSDPModule

for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}.items():
    os.environ.setdefault(name, str(value))  # one process needs no torchrun, and should not pay for its start


def adapt_to_cpu() -> None:
    if importlib.util.find_spec("triton") is None:  # only its mixture-of-experts kernels import it
        sys.modules["torchtitan.models.moe.kernels"] = mock.Mock()
    cpu = mock.Mock(
        get_device_name=lambda _: "cpu",
        get_device_properties=lambda _: SimpleNamespace(total_memory=1),
        memory_stats=lambda _: collections.defaultdict(int),
    )
    with mock.patch.multiple(torch._utils, _get_available_device_type=lambda: "cpu", _get_device_module=lambda _: cpu):
        importlib.import_module("torchtitan.tools.utils")
    barrier, set_divide_factor = dist.barrier, FSDPModule.set_gradient_divide_factor
    dist.barrier = lambda group=None, device_ids=None: barrier(group)

    def set_divide_factor_for_gloo(module: FSDPModule, factor: float) -> None:
        set_divide_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_divide_factor_for_gloo


class RandomTokens:
    def __init__(self, **_: object) -> None:
        pass

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)  # tp peers must get the same
        while True:
            tokens = torch.randint(
                job["vocab_size"], (job["batch"] // job["dp"], job["seq_len"] + 1), generator=generator
            )
            yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()


def parallelize_for_compiled_tp(model, *arguments):
    """On torch 2.13 its backward fails if the first compiled block is handed a collective that is still in flight."""
    from torchtitan.models.llama3 import parallelize_llama

    model = parallelize_llama(model, *arguments)
    model.tok_embeddings.register_forward_hook(lambda module, tokens, x: x.clone())
    return model


def train_on_random_tokens() -> None:
    from torchtitan import train
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec

    class Model(llama3.Transformer):
        def init_weights(self, *arguments, **options) -> None:
            super().init_weights(*arguments, **options)
            if job["tie_embeddings"]:  # its Llama cannot tie, and tied any earlier they would come apart
                assert job["dp"] * job["tp"] == 1, "a sharded model cannot be tied this late"
                self.tok_embeddings.weight = self.output.weight
            start_training(self)

    sizes = {key: job[key] for key in ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size")}
    # It rounds 8/3 x dim up to a multiple of this, which gives hidden_dim itself.
    shape = llama3.TransformerModelArgs(**sizes, multiple_of=job["hidden_dim"])
    changes = {"build_dataloader_fn": RandomTokens, "build_tokenizer_fn": None, "state_dict_adapter": None}
    changes["model_cls"] = Model
    if job["tp"] > 1 and job["compile"]:
        changes["parallelize_fn"] = parallelize_for_compiled_tp
    register_train_spec("peer", dataclasses.replace(llama3.get_train_spec(), model_args={"peer": shape}, **changes))
    train.main(train.Trainer)


def command_line() -> list[str]:
    flags = {
        "job.dump_folder": job["folder"],
        "model.name": "peer",
        "model.flavor": "peer",
        "model.hf_assets_path": job["folder"],
        "training.steps": job["steps"],
        "training.seq_len": job["seq_len"],
        "training.local_batch_size": job["batch"] // job["dp"],
        "training.mixed_precision_param": job["precision"],
        # It has no mixed precision with tp alone. Keeping its weights in 16 bits as well errs in its favour.
        "training.dtype": job["precision"] if job["tp"] > 1 and job["dp"] == 1 else "float32",
        "lr_scheduler.warmup_steps": 1,
        "parallelism.tensor_parallel_degree": job["tp"],
        "parallelism.fsdp_reshard_after_forward": "never",
        "activation_checkpoint.mode": "none",
        "metrics.log_freq": 1,
    }
    switches = ["--metrics.disable_color_printing", *["--compile.enable"] * job["compile"]]
    return [*(f"--{key}={value}" for key, value in flags.items()), *switches]


sys.argv[1:] = command_line()  # it reads them when it is imported
if job["device"] == "cpu":
    adapt_to_cpu()
train_on_random_tokens()
