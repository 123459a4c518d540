"""Every config key, declared once. Flags, `--help`, the JSON Schema and docs/config.md all come from here."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from torchtrain.config.data import DataSection, TokenizerSection, ValidationSection
from torchtrain.config.degrees import check_replicas, resolve_dp
from torchtrain.config.flavors import FLAVORS, LlamaConfig, RopeScaling
from torchtrain.config.section import NonEmptyStr, Section

if TYPE_CHECKING:
    Flavor = str
else:
    Flavor = Literal[*FLAVORS]
Precision = Literal["auto", "bfloat16", "float16", "float32"]
ActivationCheckpoint = Literal["none", "selective", "full"]

CONFIG_VERSION = 1
DEFAULT_BATCH_SIZE = 8


class JobSection(Section):
    """Where the job runs and writes."""

    dump_folder: NonEmptyStr = Field(default="outputs", description="Folder for all that the run writes.")
    description: str = Field(default="", description="A note, shown at the start.")
    device: Literal["auto", "cuda", "cpu"] = Field(
        default="auto", description="auto is CUDA on a machine with GPUs, where too few is an error, else the CPU."
    )
    timeout_seconds: float = Field(
        default=600.0, gt=0, le=1e7, description="How long a rank waits for a dead or frozen one before it gives up."
    )
    config_version: PositiveInt = Field(default=CONFIG_VERSION, description="Version of this file's format.")

    @field_validator("config_version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > CONFIG_VERSION:
            raise ValueError(f"this torchtrain reads configs up to version {CONFIG_VERSION}. Upgrade torchtrain")
        return version


class ModelSection(Section):
    """The model. The keys from `dim` on override the flavour where they are set."""

    name: Literal["llama"] = Field(default="llama", description="Model family.")
    flavor: Flavor = Field(
        default="debugmodel",
        description="A named shape. The llama3 ones scale RoPE as Llama 3.1 does; Llama 3.2's own 1B has factor 32.",
    )
    init_from: NonEmptyStr | None = Field(
        default=None,
        description="Take weights, shape and tokenizer from a run, a checkpoint, a Hugging Face folder or a hub name.",
    )
    dim: PositiveInt | None = Field(default=None, description="Width of the residual stream.")
    n_layers: PositiveInt | None = Field(default=None, description="Transformer blocks.")
    n_heads: PositiveInt | None = Field(default=None, description="Query heads.")
    n_kv_heads: PositiveInt | None = Field(default=None, description="Key and value heads; must divide n_heads.")
    hidden_dim: PositiveInt | None = Field(default=None, description="Width inside the feed-forward layers.")
    vocab_size: PositiveInt | None = Field(
        default=None, description="Rows of the embedding. Unset: the tokenizer's size. It cannot be smaller."
    )
    norm_eps: PositiveFloat | None = Field(default=None, description="Epsilon of RMSNorm.")
    rope_theta: PositiveFloat | None = Field(default=None, description="Base of the RoPE frequencies.")
    rope_scaling: bool | RopeScaling | None = Field(
        default=None,
        description="Llama 3.1's RoPE scaling: true, false, or a table of factor (8), low_freq_factor (1), "
        "high_freq_factor (4) and original_max_position_embeddings (8192).",
    )
    tie_embeddings: bool | None = Field(default=None, description="One matrix for the embedding and the output head.")
    depth_init: bool | None = Field(
        default=None, description="Scale a block's initial weights by its own depth, not by the model's."
    )

    def shape(self, base: LlamaConfig | None = None) -> LlamaConfig:
        """The flavour, or `base`, with this section's overrides."""
        values: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(LlamaConfig)}
        overrides = {name: value for name, value in values.items() if value is not None}
        if isinstance(self.rope_scaling, bool):
            overrides["rope_scaling"] = RopeScaling() if self.rope_scaling else None
        return replace(base or FLAVORS[self.flavor], **overrides)


class TrainingSection(Section):
    """The loop."""

    steps: PositiveInt = Field(default=10, description="Optimizer steps in the whole run.")
    seq_len: PositiveInt = Field(default=256, description="Tokens in a sequence.")
    global_batch_size: PositiveInt | None = Field(
        default=None,
        description="Sequences in one optimizer step, over all ranks. "
        f"Unset: micro_batch_size x dp at the run's start, or {DEFAULT_BATCH_SIZE} if that is unset too.",
    )
    micro_batch_size: PositiveInt | None = Field(
        default=None,
        description="Most sequences that a dp rank takes at once; accumulation makes up the rest. Unset: its share.",
    )
    max_norm: NonNegativeFloat = Field(default=1.0, description="Clip the gradient to this global norm; 0 is off.")
    seed: NonNegativeInt = Field(default=0, lt=2**63, description="Decides the initial weights and the data's order.")
    compile: bool = Field(default=False, description="Run each block through torch.compile.")
    deterministic: bool = Field(
        default=False,
        description="Use only kernels that repeat bit for bit. A CPU's do anyway; on a GPU this costs speed.",
    )
    precision: Precision = Field(
        default="auto",
        description="Type of the computation. auto is bfloat16 where the device has instructions for it, scaled "
        "float16 on older GPUs, else float32. Weights, moments and gradient reduction are always float32.",
    )
    activation_checkpoint: ActivationCheckpoint = Field(
        default="none",
        description="Recompute activations to save memory: selective keeps attention and the narrow matrix products, "
        "full only each block's input.",
    )
    max_skipped_steps: PositiveInt = Field(
        default=5, description="Stop with an error after this many non-finite gradients in a row."
    )

    def sequences_a_step(self, dp: int, saved: int | None = None) -> int:
        """The global batch size on `dp` ranks. Where it is unset, a resumed run keeps the `saved` one."""
        from_micro = self.micro_batch_size and self.micro_batch_size * dp
        return self.global_batch_size or saved or from_micro or DEFAULT_BATCH_SIZE


class OptimizerSection(Section):
    """The optimizer."""

    name: Literal["AdamW", "Adam"] = Field(default="AdamW", description="Adam adds the weight decay to the gradient.")
    lr: NonNegativeFloat = Field(default=8e-4, description="Peak learning rate.")
    beta1: float = Field(default=0.9, ge=0, lt=1, description="Decay of the first moment.")
    beta2: float = Field(default=0.95, ge=0, lt=1, description="Decay of the second moment.")
    eps: PositiveFloat = Field(default=1e-8, description="Added to the update's denominator.")
    weight_decay: NonNegativeFloat = Field(default=0.1, description="Norms and embeddings get none.")


class SchedulerSection(Section):
    """The learning rate: a linear warm-up, a plateau if `decay_fraction` leaves room for one, then a decay."""

    warmup_steps: NonNegativeInt = Field(default=2, description="Steps before the first one at the peak rate.")
    decay_type: Literal["linear", "cosine", "sqrt", "constant"] = Field(
        default="linear", description="Shape of the decay; sqrt is 1 - sqrt(progress)."
    )
    decay_fraction: float = Field(
        default=1.0, ge=0, le=1, description="The last share of all steps decays, but never the warm-up."
    )
    min_lr_factor: float = Field(default=0.0, ge=0, le=1, description="The decay heads for this share of the peak.")


class ParallelismSection(Section):
    """The (dp, tp) mesh. It changes speed and memory, not the losses."""

    data_parallel_degree: int = Field(default=-1, description="Ranks that share the batch; -1 is all that tp leaves.")
    data_parallel_replicate_degree: PositiveInt = Field(
        default=1,
        description="Copies of the model among the dp ranks; must divide dp. Each is sharded over a group of "
        "neighbouring ranks, so with one copy a node, weights are gathered only within nodes.",
    )
    tensor_parallel_degree: PositiveInt = Field(
        default=1, description="Ranks that split each matrix and each sequence; must divide the KV heads."
    )
    reshard_after_forward: bool = Field(
        default=True, description="Free a block's gathered weights until backward; false trades memory for traffic."
    )

    @field_validator("data_parallel_degree")
    @classmethod
    def _positive_or_rest(cls, degree: int) -> int:
        if degree < 1 and degree != -1:
            raise ValueError("should be at least 1, or -1 for all the ranks that tp leaves")
        return degree

    @model_validator(mode="after")
    def _replicas_fit(self) -> Self:
        if self.data_parallel_degree != -1:
            check_replicas(self.data_parallel_replicate_degree, self.data_parallel_degree)
        return self

    def dp_size(self, world_size: int) -> int:
        """The size of the dp axis, if all the degrees fit this many ranks."""
        dp = resolve_dp(self.data_parallel_degree, self.tensor_parallel_degree, world_size)
        check_replicas(self.data_parallel_replicate_degree, dp)
        return dp


class CheckpointSection(Section):
    """Saving and resuming."""

    enable: bool = Field(default=True, description="Save at intervals, on a signal and at the end, and resume.")
    folder: NonEmptyStr = Field(default="checkpoint", description="Folder of the checkpoints, in the dump folder.")
    interval: PositiveInt = Field(default=500, description="Steps or seconds between saves.")
    interval_type: Literal["steps", "seconds"] = Field(default="steps", description="Unit of the interval.")
    keep_latest_k: NonNegativeInt = Field(default=3, description="Checkpoints to keep; 0 keeps all.")
    async_save: bool = Field(default=True, description="Write in the background, from a copy in host memory.")
    load_step: PositiveInt | None = Field(
        default=None, description="Resume from this step and set later checkpoints aside. Unset: the newest."
    )

    @model_validator(mode="after")
    def _load_needs_enable(self) -> Self:
        if self.load_step is not None and not self.enable:
            raise ValueError(f"checkpoint.load_step = {self.load_step} needs checkpoint.enable = true")
        return self


class MetricsSection(Section):
    """What is logged. The console and metrics.jsonl are always on."""

    log_freq: PositiveInt = Field(default=1, description="Steps between log lines; the first and last have one too.")
    enable_tensorboard: bool = Field(default=False, description="Write TensorBoard events.")
    save_tb_folder: NonEmptyStr = Field(default="tb", description="Folder of the events, in the dump folder.")
    enable_wandb: bool = Field(default=False, description="Log to Weights & Biases, as its WANDB_* variables say.")


class ProfilingSection(Section):
    """PyTorch profiler traces, one for each rank."""

    enable: bool = Field(default=False, description="Write traces.")
    folder: NonEmptyStr = Field(default="profiling/traces", description="Folder of the traces, in the dump folder.")
    interval: PositiveInt = Field(default=10, description="Trace each step whose number is a multiple of this.")


class JobConfig(Section):
    """A whole run. The defaults are a debug run."""

    job: JobSection = Field(default_factory=JobSection)
    model: ModelSection = Field(default_factory=ModelSection)
    tokenizer: TokenizerSection = Field(default_factory=TokenizerSection)
    data: DataSection = Field(default_factory=DataSection)
    training: TrainingSection = Field(default_factory=TrainingSection)
    optimizer: OptimizerSection = Field(default_factory=OptimizerSection)
    lr_scheduler: SchedulerSection = Field(default_factory=SchedulerSection)
    parallelism: ParallelismSection = Field(default_factory=ParallelismSection)
    checkpoint: CheckpointSection = Field(default_factory=CheckpointSection)
    validation: ValidationSection = Field(default_factory=ValidationSection)
    metrics: MetricsSection = Field(default_factory=MetricsSection)
    profiling: ProfilingSection = Field(default_factory=ProfilingSection)
    extra: dict[str, JsonValue] = Field(default_factory=dict, description="Any keys, for your own code to read.")

    @model_validator(mode="after")
    def _model_fits_mesh(self) -> Self:
        if self.model.init_from is None:  # otherwise the shape is known only once its files are read
            self.model.shape().check_tensor_parallel_degree(self.parallelism.tensor_parallel_degree)
        return self

    @property
    def dump_folder(self) -> Path:
        return Path(self.job.dump_folder).expanduser()
