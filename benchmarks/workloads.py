"""What is measured, and the command that runs it on each trainer."""

import json
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from torchtrain.config.flavors import FLAVORS
from torchtrain.config.shape import DELTA_FIELDS, LlamaConfig
from torchtrain.pretrained.config_json import config_json
from torchtrain.runtime import malloc

HERE = Path(__file__).parent
_OTHER_SIZES = ("head_dim", "n_experts", "experts_per_token", "expert_dim", *DELTA_FIELDS)  # of other families


@dataclass(frozen=True)
class Workload:
    shape: LlamaConfig
    batch: int
    seq_len: int
    dp: int = 1
    tp: int = 1


_A = Workload(FLAVORS["debugmodel"], batch=8, seq_len=2048)
WORKLOADS = {
    "A": _A,
    "B": Workload(LlamaConfig(dim=768, n_layers=12, n_heads=12, hidden_dim=2048, vocab_size=32000), 4, 1024),
    "C-dp": replace(_A, dp=2),
    "C-tp": replace(_A, tp=2),
    "GPU": Workload(FLAVORS["llama3-1B"], batch=4, seq_len=4096),
    # For rehearsing that one on a CPU.
    "toy": Workload(replace(FLAVORS["debugmodel"], dim=64, n_heads=4, n_kv_heads=2, tie_embeddings=True), 2, 64),
}


@dataclass(frozen=True)
class Job:
    trainer: str
    compile: bool
    workload: Workload
    steps: int
    device: str
    precision: str
    options: tuple[tuple[str, str], ...] = ()  # config keys for torchtrain, or those that a peer's script reads

    @property
    def n_processes(self) -> int:
        return self.workload.dp * self.workload.tp

    def command(self, folder: Path, peers_python: Path | None = None) -> list[str]:
        work, shape = self.workload, self.workload.shape
        names = ("dim", "n_layers", "n_heads", "hidden_dim", "vocab_size", "tie_embeddings")
        sizes = {name: getattr(shape, name) for name in names} | {"n_kv_heads": shape.kv_heads}
        if self.trainer == "torchtrain":
            others = set(_OTHER_SIZES) - set(shape.unused_fields()) if shape.family != "llama" else ()
            sizes |= {"name": shape.family} | {name: getattr(shape, name) for name in others}
            flags = {f"model.{name}": value for name, value in sizes.items()} | {
                "job.dump_folder": folder,
                "job.device": self.device,
                "tokenizer.vocab_size": 32000,
                "training.steps": self.steps,
                "training.seq_len": work.seq_len,
                "training.global_batch_size": work.batch,
                "training.precision": self.precision,
                "training.compile": self.compile,
                "parallelism.tensor_parallel_degree": work.tp,
                "parallelism.reshard_after_forward": False,
                "checkpoint.enable": False,
                **dict(self.options),
            }
            train = [sys.executable, "-m", "torchtrain", "train", f"--nproc={self.n_processes}"]
            return [*train, *(f"--{key}={value}" for key, value in flags.items())]
        job = sizes | {name: getattr(work, name) for name in ("batch", "seq_len", "dp", "tp")}
        job |= {name: getattr(self, name) for name in ("compile", "steps", "device", "precision")}
        job |= {"config": config_json(shape, work.seq_len, "float32"), **dict(self.options)}
        tuned = self.device == "cpu" and platform.libc_ver()[0] == "glibc"
        job["mallopt"] = list(malloc._TRAINING.items()) * tuned
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*torchrun, f"--nproc-per-node={self.n_processes}"] if self.n_processes > 1 else []
        script = HERE / "peers" / f"run_{self.trainer}.py"
        return [str(peers_python), *launcher, str(script), json.dumps(job | {"folder": str(folder)})]
