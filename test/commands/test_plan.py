"""`torchtrain plan` as its user sees it, and the errors that point to it. Tests of one config share its traces."""

import json
import re
import signal
import sys

import pytest
import torch
from support.runs import ROOT, as_file, run, small

from torchtrain import load_config, train
from torchtrain.cli import main
from torchtrain.config.keys import KEYS
from torchtrain.config.model import FLAVORS
from torchtrain.launch.local import _status
from torchtrain.models import Llama
from torchtrain.pretrained.config_json import config_json
from torchtrain.runtime.program import program

CONFIGS = ROOT / "train_configs"
LLAMA_7B, LLAMA_70B = CONFIGS / "llama_7b.toml", CONFIGS / "llama_70b.toml"
A100 = ("--gpu-type", "a100-80gb")
GIB, PARAMETERS_7B = 2**30, 6_738_415_616


@pytest.fixture
def plan(capsys):
    """The rows of a plan; with `text=True`, what it prints for a person."""

    def call(*arguments, text=False):
        assert main(["plan", *map(str, arguments), *["--json"] * (not text)]) == 0
        output = capsys.readouterr().out
        return output if text else json.loads(output)

    return call


def marked(rows, key="configured"):
    (row,) = (row for row in rows if row[key])
    return row


@pytest.mark.slow
def test_a_plan_needs_no_files(tmp_path):
    status, output = run([sys.executable, "-m", "torchtrain", "plan", LLAMA_7B, "--gpus", 1, *A100], tmp_path)
    assert status == 0, output
    assert [path.name for path in tmp_path.iterdir()] == ["output.log"]
    for words in ("margin of 15%", "is an estimate", "never on a GPU", "training.compile", "chunks of 4096"):
        assert words in " ".join(output.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "gpus", "degrees"),
    [(LLAMA_7B, 160, [1, 2, 4, 8, 16, 32]), (LLAMA_70B, 160, [1, 2, 4, 8]), (LLAMA_70B, 6, [1, 2]), (LLAMA_7B, 1, [1])],
)
def test_there_is_a_row_for_each_valid_mesh_and_mode(plan, config, gpus, degrees):
    rows = plan(config, "--gpus", gpus, *A100)
    expected = {(gpus // tp, tp, mode) for tp in degrees for mode in ("none", "selective", "full")}
    assert {(row["dp"], row["tp"], row["activation_checkpoint"]) for row in rows} == expected
    assert all(row["fits"] == (row["peak_bytes"] <= 0.85 * 79 * GIB) for row in rows)


@pytest.mark.slow
def test_state_and_traffic_are_the_textbook_figures(plan):
    row = marked(plan(LLAMA_7B, "--gpus", 16, *A100, "--parallelism.data_parallel_replicate_degree", 2))
    shard = 4 * PARAMETERS_7B // 8
    assert [row[f"{part}_bytes"] for part in ("weights", "gradients", "moments")] == [shard, shard, 2 * shard]
    # Ten micro-batches, each with two 16-bit gathers and a 32-bit scatter. The two ends are gathered once.
    dp = 10 * (8 * PARAMETERS_7B - 2 * (2 * 32000 + 1) * 4096) * 7 // 8
    assert row["sent_bytes"] == {"tp": 0, "dp": dp, "replicas": shard}


@pytest.mark.parametrize(
    ("config", "gpus"),
    [
        pytest.param(LLAMA_7B, 160, marks=pytest.mark.slow),
        pytest.param(LLAMA_70B, 512, marks=pytest.mark.slow),
        (CONFIGS / "debug_2d.toml", 3),
    ],
)
def test_the_recommended_flags_give_the_recommended_row(plan, config, gpus):
    best = marked(plan(config, "--gpus", gpus, *A100), "recommended")
    assert best["fits"] and marked(plan(config, "--gpus", gpus, *A100, *best["flags"])) == best | {"configured": True}
    text = plan(config, "--gpus", gpus, *A100, text=True)
    (line,) = re.findall(r"^ ?>\*? +\d.*", text, re.MULTILINE)
    assert line.split()[1:4] == [str(best[key]) for key in ("dp", "tp", "replicas")]
    assert text.split()[-len(best["flags"]) :] == best["flags"]


@pytest.mark.slow
def test_flags_keep_a_batch_size_that_followed_the_micro_batch(plan):
    best = marked(plan("--gpus", 4, *A100, "--training.micro_batch_size", 3), "recommended")
    assert load_config(best["flags"]).training.global_batch_size == 12


@pytest.mark.slow
@pytest.mark.parametrize("node", [4, 8, 16])
def test_the_recommendation_gathers_weights_within_a_node(plan, node):
    best = marked(plan(LLAMA_7B, "--gpus", 160, *A100, "--gpus-per-node", node), "recommended")
    assert node % (160 // best["replicas"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [8, 160])  # below a rank's share of the batch, and above it
def test_the_largest_micro_batch_fits_and_one_more_does_not(plan, gpus):
    largest = marked(plan(LLAMA_7B, "--gpus", gpus, *A100))["largest_micro_batch"]
    for size in (largest, largest + 1):
        batch = size * gpus * (2 if size * gpus < 640 else 1)
        flags = ("--training.micro_batch_size", size, "--training.global_batch_size", batch)
        assert marked(plan(LLAMA_7B, "--gpus", gpus, *A100, *flags))["fits"] == (size == largest)


@pytest.mark.slow
def test_where_nothing_fits_it_names_the_fewest_gpus_that_would(plan):
    text = plan(LLAMA_70B, "--gpus", 8, "--gpu-type", "a100-40gb", text=True)
    fewest = int(re.search(r"Nothing fits.* on (\d+) GPUs", text)[1])
    assert fewest * 39 * GIB > 16 * 68_976_648_192
    for gpus in (fewest - 8, fewest):
        assert any(row["fits"] for row in plan(LLAMA_70B, "--gpus", gpus, "--gpu-memory", 39)) == (gpus == fewest)
    assert "training.seq_len" in plan(LLAMA_70B, "--gpus", 8, "--gpu-memory", 0.5, text=True).splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_a_shipped_config_fits_the_hardware_that_its_header_names(plan, config):
    header = config.read_text().partition("\n\n")[0]
    if not (named := re.search(r"sized for (\d+) or more (\d+) GB GPUs", header)):
        assert re.search("CPU|cores", config.read_text()) and "GB" not in header
        return
    for gpus in (int(named[1]), 2 * int(named[1]), 160, 512):
        assert marked(plan(config, "--gpus", gpus, "--gpu-type", f"a100-{named[2]}gb"))["fits"]


@pytest.mark.slow
def test_the_shape_comes_from_a_local_model_or_run_or_the_tokenizers_size(plan, tmp_path):
    def weights(*flags):
        return marked(plan("--gpus", 1, *A100, *flags))["weights_bytes"] // 4

    (tmp_path / "config.json").write_text(json.dumps(config_json(FLAVORS["llama3-1B"], 8192, "bfloat16")))
    assert weights("--model.init_from", tmp_path) == 1_235_814_400
    assert weights("--tokenizer.vocab_size", 1000) == 18_089_216 - 2 * 31000 * 256
    config = small(tmp_path / "run", training__steps=1, model__vocab_size=400)
    train(config)
    assert weights("--model.init_from", tmp_path / "run") == sum(
        p.numel() for p in Llama(config.model.shape()).parameters()
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--gpu-type h100", "required: --gpus"),
        ("--gpus 0 --gpu-type h100", "at least 1"),
        ("--gpus 8", "--gpu-type is missing"),
        ("--gpus 8 --gpu-type a100", "ambiguous. Use one of a100-40gb, a100-80gb, or"),
        ("--gpus 8 --gpu-type gtx-1080", "--gpu-memory GIB"),
        ("--gpus 8 --gpu-memory nan", "such as 48"),
        ("--gpus 8 --gpu-memory 85899345920", "in GiB"),
        ("--gpus 8 --gpu-type H100 --rank 1", "Add --simulate"),
        ("--gpus 8 --gpu-type h100 --simulate --rank 8", "0 to 7"),
        ("--gpus 7 --gpu-type h100 --simulate --parallelism.tensor_parallel_degree 2", "does not divide"),
        (
            "--gpus 8 --gpu-type h100 --simulate --parallelism.tensor_parallel_degree 8 --model.vocab_size 9",
            "too small",
        ),
        ("--gpus 8 --gpu-type h100 --model.init_from owner/name", "hf download"),
        ("--gpus 8 --gpu-type h100 --training.seq_length 5", "training.seq_len?"),
    ],
)
def test_bad_input_gets_one_message(capsys, arguments, expected):
    with pytest.raises(SystemExit) as ended:
        main(["plan", *arguments.split()])
    output, error = capsys.readouterr()
    assert ended.value.code == 2 and not output and error.count("\n") == 1 and expected in error


def assert_points_to_plan(message):
    keys = set(re.findall(r"(?:training|parallelism)\.\w+", message))
    assert "out of memory" in message and "torchtrain plan" in message and "Traceback" not in message
    assert {"training.micro_batch_size", "training.activation_checkpoint"} <= keys <= KEYS.keys()


def test_a_run_that_the_cpu_cannot_allocate_points_to_plan(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "")  # or the rank would be a child process
    config = small(tmp_path / "run", model__vocab_size=10**16)  # more bytes than there are addresses
    with pytest.raises(SystemExit) as ended:
        main(["train", str(as_file(config)), "--nproc", "1"])
    assert ended.value.code == 1
    assert_points_to_plan(capsys.readouterr().err)


def test_a_gpus_error_and_a_killed_rank_point_to_plan_and_other_errors_do_not(capsys):
    with pytest.raises(SystemExit), program():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert_points_to_plan(message := capsys.readouterr().err)
    assert "2.00 GiB" in message
    _status({1: -signal.SIGKILL})
    assert_points_to_plan(capsys.readouterr().err)
    _status({1: -signal.SIGSEGV})
    with pytest.raises(RuntimeError), program():
        raise RuntimeError("shapes differ")
    assert "plan" not in capsys.readouterr().err
