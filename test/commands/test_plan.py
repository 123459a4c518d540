"""`torchtrain plan` as its user sees it, and the errors that point to it."""

import json
import re
import signal
from contextlib import redirect_stdout
from functools import cache
from io import StringIO

import numpy as np
import pytest
import torch
from support.runs import ROOT, as_file, small
from torch.utils.flop_counter import FlopCounterMode

from torchtrain import load_config
from torchtrain.cli import main
from torchtrain.commands.plan.candidate import Candidate
from torchtrain.commands.plan.cluster import Cluster
from torchtrain.commands.plan.speed import muon_cost, step_seconds
from torchtrain.commands.plan.usage import scaled
from torchtrain.config.flavors import FLAVORS
from torchtrain.config.keys import KEYS
from torchtrain.launch.local import _status
from torchtrain.optim import muon
from torchtrain.pretrained.config_json import config_json
from torchtrain.runtime.program import program

CONFIGS = ROOT / "train_configs"
A100, H100 = ("--gpu-type", "a100-80gb"), ("--gpu-type", "h100")
GIB, PARAMETERS_70B = 2**30, 68_976_648_192
TINY = {"model.dim": 32, "model.n_heads": 1, "model.hidden_dim": 48, "model.vocab_size": 100, "training.seq_len": 16}
BLOCK, ENDS = 4 * 32 * 32 + 3 * 32 * 48 + 2 * 32, 2 * 100 * 32 + 32  # its parameters


@cache
def printed(*arguments):
    with redirect_stdout(StringIO()) as output:
        assert main(["plan", *map(str, arguments)]) == 0
    return output.getvalue()


def plan(*arguments):
    return json.loads(printed(*arguments, "--json"))


def plan_70b():
    batch = ("--training.global_batch_size=1024", "--training.micro_batch_size=1", "--training.tokens=2T")
    mesh = ("--parallelism.tensor_parallel_degree=1", "--parallelism.data_parallel_replicate_degree=2")
    return plan(CONFIGS / "llama_70b.toml", "--gpus=512", *H100, *mesh, *batch)


def marked(rows, key="configured"):
    (row,) = (row for row in rows if row[key])
    return row


@pytest.mark.slow
@pytest.mark.exhaustive
def test_each_mesh_and_mode_gets_a_micro_batch_of_its_own_and_wide_sharding_is_not_advised():
    rows = plan_70b()
    expected = {(512 // tp, tp, mode) for tp in (1, 2, 4, 8) for mode in ("none", "selective", "full")}
    assert {(row["dp"], row["tp"], row["activation_checkpoint"]) for row in rows} == expected
    for row in rows:
        assert row["fits"] == (row["peak_bytes"] <= 0.85 * 79 * GIB)
        assert row["fits"] == (row["largest_micro_batch"] >= row["micro_batch"])
    assert all(row["micro_batch"] > 1 for row in rows if row["tp"] == 8)
    best = marked(rows, "recommended")
    assert best["fits"] and best["dp"] // best["replicas"] <= 128


@pytest.mark.slow
def test_state_traffic_and_disk_are_the_textbook_figures():
    row, shard = marked(plan_70b()), 4 * PARAMETERS_70B // 256
    assert [row[f"{part}_bytes"] for part in ("weights", "gradients", "moments")] == [shard, shard, 2 * shard]
    # Two micro-batches, each with two 16-bit gathers and a 32-bit scatter. The two ends are gathered once.
    dp = 2 * (8 * PARAMETERS_70B - 2 * 2 * 32000 * 8192) * 255 / 256
    assert row["sent_bytes"] == pytest.approx({"tp": 0, "dp": dp, "replicas": shard}, rel=1e-3)
    assert 0 <= row["tokens"] - 2e12 < 1024 * 4096
    assert row["estimated_days"] == pytest.approx(row["tokens"] / row["estimated_tokens_per_s"] / 86400)
    assert row["token_disk_bytes"] == pytest.approx(2 * 2e12, rel=0.1)
    assert row["checkpoint_bytes"] == 12 * PARAMETERS_70B and row["checkpoint_disk_bytes"] == 4 * 12 * PARAMETERS_70B
    assert row["save_host_bytes"] == pytest.approx(12 * PARAMETERS_70B / 64)


@pytest.mark.slow
def test_the_printed_flags_give_the_recommended_row_and_a_simulation_of_every_block_agrees():
    job = ("--gpus=3", *A100, "--training.micro_batch_size=4", "--model.n_layers=4", "--model.vocab_size=1000")
    flags = printed(*job).splitlines()[-1].split()
    assert load_config(flags).training.global_batch_size == 12  # which would have followed the micro-batch
    text = printed(*job, *flags, "--simulate", "--rank=2")
    assert re.search(r"^ *>\* +3 +1 ", text, re.MULTILINE) and "as rank 2 of 3" in text
    gaps = [float(gap) for gap in re.findall(r"([-+][\d.]+)%", text)]
    assert gaps and max(map(abs, gaps)) < 2


@pytest.mark.slow
def test_a_sequence_that_fits_no_gpu_is_split_and_the_largest_stage_is_planned(tmp_path):
    (staged := tmp_path / "staged.toml").write_text("[[stages]]\nfrom_step = 7\nseq_len = 65536\nglobal_batch_size = 1")
    best = marked(plan(staged, "--gpus=2", "--gpus-per-node=1", "--gpu-memory=40", "--model.n_layers=1"), "recommended")
    assert best["cp"] == 2 and best["sent_bytes"]["cp"] > 0 and best["estimated_days"] is None
    assert best["tokens"] == 6 * 8 * 256 + 4 * 65536
    assert load_config(staged, best["flags"]).training.global_batch_size == 8


@pytest.mark.slow
@pytest.mark.exhaustive
def test_where_nothing_fits_it_names_the_fewest_gpus_that_would():
    job = ("--model.flavor=7B", "--model.n_layers=8", "--gpu-memory=16", "--gpus-per-node=1")
    fewest = int(re.search(r"Nothing fits.* on (\d+) GPUs", printed(*job, "--gpus=1"))[1])
    assert fewest in (3, 4)  # the state alone is 28 GiB
    assert marked(plan(*job, f"--gpus={fewest}"), "recommended")["fits"]


@pytest.mark.slow
def test_the_expert_degree_is_searched_and_keeps_the_experts_from_being_gathered():
    job = ("--gpus=4", *H100, "--model.flavor=qwen3_moe-30B-A3B", "--model.n_layers=1", "--model.vocab_size=1000")
    rows = plan(*job, "--model.n_heads=1", "--model.n_kv_heads=1", "--training.seq_len=1024")
    assert {row["ep"] for row in rows} == {1, 2, 4}
    best, experts = marked(rows, "recommended"), 128 * 3 * 2048 * 768
    assert best["ep"] == 4 and load_config(best["flags"]).parallelism.expert_parallel_degree == 4
    # A token's 8 copies go out and come back, in forward and in backward. A quarter of them stay on this rank.
    assert best["sent_bytes"]["ep"] == pytest.approx(2 * 1024 * 8 * 2048 * 2 * 4 * 3 / 4, rel=0.01)
    assert best["sent_bytes"]["dp"] < experts / 10 and "ep_shard" not in best["sent_bytes"]
    assert marked(rows)["sent_bytes"]["dp"] > (2 + 4) * experts * 3 / 4  # a 16-bit gather and a 32-bit scatter


def tokens_per_s(gpu_type, gpus, flavor, seq_len, rows, mode, tp=1, replicas=1):
    """On each GPU."""
    keys = {"model.flavor": flavor, "training.seq_len": seq_len, "training.activation_checkpoint": mode}
    keys |= {"parallelism.tensor_parallel_degree": tp, "parallelism.data_parallel_replicate_degree": replicas}
    candidate = Candidate.of(load_config(overrides=keys), gpus).with_batch(1, rows)
    return rows * seq_len / tp / step_seconds(candidate, scaled(candidate).sent, Cluster.of(gpus, 8, gpu_type, None))


# The estimate was fitted to none of these. docs/performance.md has their sources.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("published", "run"),
    [
        (10_643, ("h100", 8, "7B", 2048, 6, "none")),
        (4_800, ("h100", 64, "13B", 2048, 2, "none")),
        (3_760, ("a100-80gb", 128, "7B", 4096, 2, "none", 1, 16)),
        (380, ("a100-80gb", 128, "70B", 4096, 6, "full")),
        (323, ("a100-80gb", 64, "llama3-70B", 8192, 1, "full")),
    ],
)
def test_the_speed_is_within_a_quarter_of_a_published_run(published, run):
    print(speed := tokens_per_s(*run))
    assert speed == pytest.approx(published, rel=0.25)


@pytest.mark.slow
def test_70b_with_tensor_parallelism_is_to_8b_as_torchtitan_published():
    large = tokens_per_s("h100", 256, "llama3-70B", 8192, 16, "full", tp=8)
    print(large, ratio := large / tokens_per_s("h100", 8, "llama3-8B", 8192, 2, "selective"))
    assert ratio == pytest.approx(597 / 6667, rel=0.25)


def tiny(gpus=1, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return Candidate.of(load_config(overrides=TINY | keys), gpus)


@pytest.mark.parametrize(
    ("keys", "trained"),
    [
        ({"model__freeze": [f"layers.{i}" for i in range(6)]}, 2 * BLOCK + ENDS),
        ({"lora__rank": 2, "lora__targets": [f"layers.{i}.*.wq" for i in range(8)]}, 8 * 2 * (32 + 32)),
    ],
)
def test_a_pattern_may_name_a_block_that_is_not_simulated(keys, trained):
    assert scaled(tiny(model__n_layers=8, **keys)).gradients == 4 * trained


def test_a_checkpoint_counts_frozen_weights_unless_a_base_has_them(tmp_path):
    scratch = tiny(model__freeze=["layers"]).workload
    (tmp_path / "config.json").write_text(json.dumps(config_json(scratch.shape, 16, "float32")))
    assert scratch.checkpoint_bytes == 12 * ENDS + 2 * 2 * BLOCK
    assert tiny(model__freeze=["layers"], model__init_from=str(tmp_path)).workload.checkpoint_bytes == 12 * ENDS


@pytest.mark.parametrize(("gpus", "replicas"), [(4, 1), (4, 4)])
def test_muons_exchange_and_products_are_those_of_its_first_rank(monkeypatch, gpus, replicas):
    sent, shards = [], gpus // replicas
    monkeypatch.setattr(torch.distributed, "all_to_all_single", lambda _, x, __, sizes: sent.append(sum(sizes[1:])))
    shapes = [(48, 32)] * 6 + [(32, 32)] * 8
    with FlopCounterMode(display=False) as counter:
        for some in (shapes[i : i + gpus] for i in range(0, len(shapes), gpus)):
            boxes = [[(rank % shards * n // shards, 0, n // shards, m) for n, m in some] for rank in range(gpus)]
            own = [torch.zeros(n // shards, m) for n, m in some]
            exchange = muon._Round(own, np.array(boxes), 0)
            exchange._shape = some[0]
            exchange.scatter(muon.orthogonalised(exchange.gather(own), torch.float32))
    keys = {"parallelism__data_parallel_replicate_degree": replicas}
    assert muon_cost(tiny(gpus, optimizer__name="Muon", **keys))[:2] == (counter.get_total_flops(), 2 * sum(sent))


def test_a_hub_models_shape_is_read_from_the_clients_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repo, commit = tmp_path / "models--owner--name", "a" * 40
    config = json.dumps(config_json(FLAVORS["qwen3-0.6B"], 16, "bfloat16"))
    for path, text in {repo / "refs/main": commit, repo / f"snapshots/{commit}/config.json": config}.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
    shape = Candidate.of(load_config(overrides={"model.init_from": "owner/name"}), 1).workload.shape
    assert (shape.family, shape.n_layers) == ("qwen3", 28)


def test_the_vocabulary_is_the_tokenizers_size():
    workload = Candidate.of(load_config(overrides={"tokenizer.vocab_size": 1000}), 1).workload
    assert workload.model.n_parameters == 18_089_216 - 2 * 31000 * 256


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
        ("--gpus 8 --gpu-type h100 --network 0", "in GB/s"),
        ("--gpus 8 --gpu-type H100 --rank 1", "Add --simulate"),
        ("--gpus 8 --gpu-type h100 --simulate --rank 8", "0 to 7"),
        ("--gpus 7 --gpu-type h100 --simulate --parallelism.tensor_parallel_degree 2", "does not divide"),
        (
            "--gpus 8 --gpu-type h100 --simulate --parallelism.tensor_parallel_degree 8 --model.vocab_size 9",
            "too small",
        ),
        ("--gpus 32 --gpu-type h100 --simulate --parallelism.context_parallel_degree 32", "the 16 attention heads"),
        ("--gpus 8 --gpu-type h100 --simulate --parallelism.expert_parallel_degree 2", "has no experts"),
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
    sizes = dict(model__vocab_size=2**24, model__dim=2**18, model__hidden_dim=2**20, model__n_layers=48)
    config = small(tmp_path / "run", model__n_heads=2**11, **sizes)  # more bytes than there are addresses
    with pytest.raises(SystemExit) as ended:
        main(["train", str(as_file(config)), "--nproc", "1"])
    assert ended.value.code == 1
    assert_points_to_plan(capsys.readouterr().err)


def test_a_gpus_error_and_a_killed_rank_point_to_plan_and_other_errors_do_not(capsys):
    with pytest.raises(SystemExit), program():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    assert_points_to_plan(message := capsys.readouterr().err)
    assert "2.00 GiB" in message
    _status({0: -signal.SIGTERM, 1: -signal.SIGKILL})  # torchrun has ended the first because the second died
    assert_points_to_plan(capsys.readouterr().err)
    _status({1: -signal.SIGSEGV})
    with pytest.raises(RuntimeError), program():
        raise RuntimeError("shapes differ")
    assert "plan" not in capsys.readouterr().err
