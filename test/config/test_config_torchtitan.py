"""torchtitan's TOML files. Expected shapes and rates are those that its releases 0.1.0 to 0.2.2 compute."""

import math
from operator import attrgetter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtrain import UserError, load_config
from torchtrain.cli import main
from torchtrain.config import dump_config
from torchtrain.config.foreign import RENAMED, SPELLINGS
from torchtrain.config.keys import KEYS
from torchtrain.config.shape import RopeScaling
from torchtrain.models import new_model
from torchtrain.optim.schedule import learning_rate

LLAMA3 = 'model.name = "llama3"\n'
C4_VALIDATION = "hf://datasets/allenai/c4/en/c4-validation.*"
FULL = """
model = {name = "llama3", flavor = "8B", hf_assets_path = "assets", converters = []}
job.print_config = true
profiling = {enable_profiling = true, profile_freq = 7, enable_memory_snapshot = false}
lr_scheduler = {warmup_steps = 11, decay_ratio = 0.25, decay_type = "sqrt", total_steps = 40}
debug.seed = 3
comm.train_timeout_seconds = 900
compile = {enable = true, components = ["model"]}
activation_checkpoint = {mode = "selective", selective_ac_option = "1"}
checkpoint = {enable = true, async_mode = "async_with_pinned_mem", load_step = -1, export_dtype = "float32"}
validation = {enable = true, freq = 20, steps = -1, seq_len = 2048}
[training]
local_batch_size = 3
global_batch_size = -1
steps = 40
dataset = "c4"
mixed_precision_param = "float32"
dataloader.num_workers = 2
[parallelism]
data_parallel_replicate_degree = 2
data_parallel_shard_degree = 4
tensor_parallel_degree = 2
pipeline_parallel_degree = 1
pipeline_parallel_schedule = "GPipe"
fsdp_reshard_after_forward = "never"
[quantize.linear.float8]
filter_fqns = ["output"]
[quantize.linear.mx]
"""
OURS = f"""
job.timeout_seconds = 900
model = {{flavor = "llama3-8B", vocab_size = 128256}}
tokenizer.path = "assets"
data = {{dataset = "c4", shuffle = false}}
profiling = {{enable = true, interval = 7, folder = "profile_traces"}}
lr_scheduler = {{warmup_steps = 10, decay_fraction = 0.25, decay_type = "sqrt"}}
checkpoint.keep_latest_k = 10
validation = {{dataset = "{C4_VALIDATION}", interval = 20}}
metrics.log_freq = 10
[training]
micro_batch_size = 3
steps = 40
seq_len = 2048
seed = 3
compile = true
precision = "float32"
activation_checkpoint = "full"
[parallelism]
data_parallel_degree = 8
data_parallel_replicate_degree = 2
tensor_parallel_degree = 2
reshard_after_forward = false
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("torchtitan") / "old.toml"


@pytest.fixture(scope="module")
def load(path):
    def load(text, flags=""):
        path.write_text(text)
        return load_config(path, flags.split())

    return load


def rates(config):
    steps = config.training.steps
    return [learning_rate(step, steps, 1.0, config.lr_scheduler) for step in range(1, steps + 1)]


def test_a_file_means_our_keys_and_is_printed_in_them(load, path, capsys):
    expected = load(OURS)
    assert load(FULL) == expected
    assert main(["config", str(path)]) == 0
    assert load(capsys.readouterr().out) == expected


@pytest.mark.parametrize("text", [LLAMA3, 'model.name = "llama2"', "training.gc_freq = 9"])
def test_where_a_file_is_silent_their_defaults_hold(load, text):
    config = load(text)
    training = config.training
    assert (training.steps, training.seq_len, training.micro_batch_size) == (10000, 2048, 8)
    assert (training.precision, training.activation_checkpoint) == ("bfloat16", "selective")
    assert (config.data.dataset, config.tokenizer.path) == ("tests/assets/c4_test", "./tests/assets/tokenizer")
    assert not (config.checkpoint.enable or config.checkpoint.async_save or config.validation.dataset)
    assert rates(config)[198:202] == pytest.approx([199 / 200, 1, 1, 9799 / 9800])
    assert load(dump_config(config)) == config


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("lr_scheduler.warmup_steps = 2", ""),
        ('training = {warmup_steps = 2, pipeline_parallel_degree = 1, checkpoint_folder = "checkpoint"}', ""),
        ('model.name = "llama"\nparallelism.context_parallel_degree = 1', ""),
        ("data.shuffle = true\nparallelism.context_parallel_degree = 1", ""),
        ("training.steps = 10", "--parallelism.data_parallel_shard_degree -1"),
    ],
)
def test_our_files_keep_our_defaults(load, text, flags):
    assert load(text, flags) == load_config()


@pytest.mark.parametrize(
    ("name", "flavor", "more", "parameters", "theta", "scaled"),
    [
        ("llama3", "debugmodel", "", 6_163_712, 5e5, True),
        ("llama3", "8B", "", 8_030_261_248, 5e5, True),
        ("llama3", "70B", "", 70_553_706_496, 5e5, True),
        ("llama3", "405B", "", 405_853_388_800, 5e5, True),
        ("llama3", "8B", "checkpoint.enable_checkpoint = false", 8_030_261_248, 5e5, False),
        ("llama2", "70B", "", 68_976_648_192, 1e4, False),
        ("llama2", "271M", "", 271_090_688, 1e4, False),
    ],
)
def test_the_name_decides_what_a_flavour_is(load, name, flavor, more, parameters, theta, scaled):
    shape = load(f'model = {{name = "{name}", flavor = "{flavor}"}}\n{more}').model.shape()
    assert (new_model(shape).n_parameters, shape.rope_theta) == (parameters, theta)
    assert shape.rope_scaling == (RopeScaling() if scaled else None)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("lr_scheduler.warmup_steps = 2", [1 / 2, 1, 1, 3 / 4, 2 / 4, 1 / 4]),
        ("lr_scheduler = {warmup_steps = 3, decay_ratio = 0.34}", [1 / 3, 2 / 3, 1, 1, 1, 1 / 2]),
        ("lr_scheduler = {warmup_steps = 0, lr_min = 0.4}", [1, 0.9, 0.8, 0.7, 0.6, 0.5]),
        ('lr_scheduler = {warmup_steps = 3, decay_type = "cosine"}', [1 / 3, 2 / 3, 1, 1, 3 / 4, 1 / 4]),
        ('lr_scheduler = {warmup_steps = 4, decay_type = "sqrt"}', [1 / 4, 2 / 4, 3 / 4, 1, 1, 1 - math.sqrt(0.5)]),
        ("", [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
        ("training.warmup_steps = 2", [1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4]),
    ],
)
def test_each_step_has_their_rate(load, schedule, expected):
    assert rates(load(LLAMA3 + schedule, "--training.steps 6")) == pytest.approx(expected)


@given(st.integers(2, 10**9), st.floats(0, 1, exclude_max=True))
def test_the_decay_takes_just_the_steps_after_the_warm_up(load, steps, share):
    warmup = max(1, int(steps * share))
    schedule = load(f"{LLAMA3}training.steps = {steps}\nlr_scheduler.warmup_steps = {warmup}").lr_scheduler
    ends = [learning_rate(step, steps, 1.0, schedule) for step in (1, warmup, warmup + 1, steps)]
    assert ends == pytest.approx([1 / warmup, 1, 1, 1 / (steps - warmup)], rel=1e-6)
    assert ends[1:3] == [1, 1]


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--training.micro_batch_size 5", "training.micro_batch_size", 5),
        ("--training.local-batch-size 5", "training.micro_batch_size", 5),
        ("--parallelism.data_parallel_degree 2", "parallelism.data_parallel_degree", 2),
        ("--parallelism.data_parallel_shard_degree 3", "parallelism.data_parallel_degree", 6),
        ("--parallelism.data_parallel_replicate_degree 1", "parallelism.data_parallel_degree", 4),
        ("--activation_checkpoint.selective_ac_option op", "training.activation_checkpoint", "selective"),
        ("--training.activation_checkpoint none", "training.activation_checkpoint", "none"),
        ("--compile.components loss", "training.compile", False),
        ("--model.converters quantize.linear.float8", "training.float8", True),
        ("--checkpoint.no-enable", "checkpoint.enable", False),
        ("--tokenizer.path none", "tokenizer.path", None),
        ("--model.flavor 70B", "model.flavor", "llama3-70B"),
        ("--model.flavor llama3-1B", "model.flavor", "llama3-1B"),
        ("--model.flavor debugmodel --model.n_layers 1", "model.n_layers", 1),
        ("--model.flavor 8B_varlen", "data.mask_documents", True),
        ("--training.dataset_path mine", "data.dataset", "mine"),
        ("--training.dataset c4_validation", "data.dataset", C4_VALIDATION),
        ("--validation.dataset_path mine", "validation.dataset", "mine"),
        ("--validation.enable false", "validation.dataset", None),
        ("--validation.fraction 0.1", "validation.dataset", None),
        ("--checkpoint.initial_load_in_hf", "model.init_from", "assets"),
        ("--checkpoint.initial_load_in_hf --checkpoint.initial_load_path hf", "model.init_from", "hf"),
        ("--checkpoint.initial_load_in_hf", "model.vocab_size", None),
    ],
)
def test_flags_in_either_spelling_beat_the_file(load, flags, key, value):
    assert attrgetter(key)(load(FULL, flags)) == value


def test_validation_is_off_until_it_is_asked_for(load):
    text = LLAMA3 + 'validation.dataset = "c4_test"'
    assert load(text).validation.dataset is None
    assert load(text, "--validation.enable").validation.dataset == "tests/assets/c4_test"
    assert load(text, "--validation.dataset mine").validation.dataset == "mine"


def test_a_clone_of_c4_gives_its_english_training_files(load, tmp_path):
    text = f"{LLAMA3}training = {{dataset = 'c4', dataset_path = '{tmp_path}'}}"
    assert load(text).data.dataset == str(tmp_path)
    (tmp_path / "en").mkdir()
    assert load(text).data.dataset == f"{tmp_path}/en/c4-train.*"
    assert load(text, "--training.dataset mine.txt").data.dataset == "mine.txt"


@pytest.mark.parametrize("section", ["parallelism", "experimental"])
@pytest.mark.parametrize(("shards", "dp"), [(3, 24), (-1, -1)])
def test_torchtitans_context_degree_is_an_axis_of_its_own_and_here_a_part_of_dp(load, section, shards, dp):
    flags = f"--parallelism.data_parallel_shard_degree {shards} --parallelism.data_parallel_replicate_degree 2"
    degrees = load(LLAMA3 + f"{section}.context_parallel_degree = 4", flags).parallelism
    assert (degrees.data_parallel_degree, degrees.context_parallel_degree) == (dp, 4)


def test_all_that_we_lack_is_refused_by_name_in_one_message(load, path):
    lines = [
        "parallelism.pipeline_parallel_degree = 2",
        "parallelism.expert_tensor_parallel_degree = 8",
        'model.converters = ["quantize.linear.mx"]',
        'training.dtype = "bfloat16"',
        'activation_checkpoint.mode = "memory_budget"',
        "lr_scheduler.total_steps = 5",
        'checkpoint.initial_load_path = "step-9"',
        "checkpoint.load_only = true",
        'model.flavor = "7B"',
    ]
    with pytest.raises(UserError) as error:
        load(LLAMA3 + "\n".join(["checkpoint.enable = true", *lines, "parallelism.pipeline_parallel_degre = 2"]))
    said = str(error.value).splitlines()
    assert sorted(line.split(": ")[1] for line in said if "unknown" not in line) == sorted(lines)
    assert f"{path}: unknown key parallelism.pipeline_parallel_degre. Did you mean {lines[0][:-4]}?" in said


@pytest.mark.parametrize("line", ['recipe_name = "rowwise"', 'filter_fqns = ["output", "wk"]'])
def test_float8_is_refused_in_a_form_that_we_lack(load, line):
    assert not load(f"{LLAMA3}quantize.linear.float8.{line}").training.float8
    with pytest.raises(UserError, match=f"quantize.linear.float8.{line.split()[0]}"):
        load(f'{LLAMA3}model.converters = ["quantize.linear.float8"]\nquantize.linear.float8.{line}')


def test_a_refused_key_is_accepted_where_it_has_no_effect(load):
    text = LLAMA3 + 'checkpoint = {load_only = true, initial_load_path = "x"}\ntraining.pipeline_parallel_degree = 2'
    assert load(text, "--parallelism.pipeline_parallel_degree 1") == load(LLAMA3)


def test_another_family_is_refused(load):
    with pytest.raises(UserError, match=r'model\.name = "llama4": should be one of llama, qwen2, qwen3'):
        load('model = {name = "llama4", flavor = "17bx16e"}')


def test_qwen3_is_torchtitans_only_beside_a_key_of_torchtitans(load):
    text = 'model = {name = "qwen3", flavor = "4B"}\n'
    ours, theirs = load(text), load(text + "training.local_batch_size = 4")
    assert (ours.training.steps, theirs.training.steps) == (10, 10000)
    assert ours.model.shape() == theirs.model.shape() and theirs.model.shape().family == "qwen3"


def test_a_file_with_expert_parallelism_means_the_same_here(load):
    degrees = "expert_parallel_degree = 4, expert_tensor_parallel_degree = 1, data_parallel_shard_degree = 8"
    for flavor, n_experts in (("30B-A3B", 128), ("debugmodel_moe", 64)):
        config = load(f'model = {{name = "qwen3", flavor = "{flavor}"}}\nparallelism = {{{degrees}}}')
        shape = config.model.shape()
        assert (shape.family, shape.n_experts, shape.experts_per_token, shape.expert_dim) == (
            "qwen3_moe",
            n_experts,
            8,
            768,
        )
        assert (config.parallelism.expert_parallel_degree, config.parallelism.dp_size(8)) == (4, 8)


def test_no_other_spelling_hides_a_key_of_ours():
    assert not {*RENAMED, *SPELLINGS} & KEYS.keys() and not RENAMED.keys() & SPELLINGS.keys()
    assert set(RENAMED.values()) <= {*KEYS, *SPELLINGS}


@pytest.mark.parametrize("value", ["true", "0", "-2", "1.5", '""', '"x"', "[[1]]", "{a = 1}"])
def test_any_value_of_their_keys_gives_a_config_or_a_message(load, value):
    for key in {*RENAMED, *(key for key in SPELLINGS if SPELLINGS[key].meaning), "model.flavor", "validation.dataset"}:
        try:
            load(f"{LLAMA3}{key} = {value}", "--validation.enable --checkpoint.enable")
        except UserError as error:
            assert key in str(error)


def test_a_file_that_says_when_to_save_saves_and_its_defaults_are_named(load, path, capsys):
    assert load(LLAMA3 + "checkpoint.interval = 5").checkpoint.enable
    assert not load(LLAMA3 + "checkpoint = {interval = 5, enable_checkpoint = false}").checkpoint.enable
    load(LLAMA3 + "training.steps = 5")
    main(["config", str(path)])
    note = capsys.readouterr().out.splitlines()[0]
    assert note.startswith("# ") and "data.shuffle = false" in note and "checkpoint.enable = false" in note
    assert "training.steps" not in note


def test_a_fused_norm_is_the_same_norm(load):
    assert load(LLAMA3 + 'model.norm_type = "fused_rmsnorm"') == load(LLAMA3)
    with pytest.raises(UserError, match="no other norm"):
        load(LLAMA3 + 'model.norm_type = "layernorm"')


@pytest.mark.parametrize("name", ["llama", "llama2"])
def test_an_empty_checkpoint_folder_turns_checkpoints_off_as_in_april_2024(load, name):
    text = f'model.name = "{name}"\ncheckpoint = {{interval = 500, folder = "", model_weights_only = false}}'
    assert not load(text).checkpoint.enable and "checkpoints are off" in load(text).notes[-1]
    for flags, folder in [("--checkpoint.enable", "checkpoint"), ("--checkpoint.folder here", "here")]:
        assert (load(text, flags).checkpoint.enable, load(text, flags).checkpoint.folder) == (True, folder)
    for ours, flags in [('checkpoint.folder = ""', ""), (text, "--checkpoint.folder=")]:
        with pytest.raises(UserError, match=r"checkpoint\.folder"):
            load(ours, flags)


def test_c4_mini_is_the_folder_in_their_checkout(load):
    assert load(LLAMA3 + 'training.dataset = "c4_mini"').data.dataset == "torchtitan/datasets/c4_mini"
