"""`torchtrain check` passes a working machine, and names the faults that are planted in its ranks."""

import json
import os
import signal
import sys
import time
import traceback
from functools import partial, wraps

import psutil
import pytest
import torch
from support.hugging_face import save_random_llama
from support.runs import ROOT, TORCHRUN, run

from examples import gpt2
from torchtrain import UserError, load_config, token_log_probs, train
from torchtrain.commands.check import health
from torchtrain.commands.check.checklist import check
from torchtrain.commands.check.process_pool import Failed, ProcessPool
from torchtrain.launch.script import Script
from torchtrain.models import attention, loss
from torchtrain.models.backend.wrapper import TransformersModel
from torchtrain.models.delta import GatedDeltaNet
from torchtrain.models.experts import Routes
from torchtrain.objectives import DPO, Distill
from torchtrain.optim.update import Optimizer
from torchtrain.pretrained.config_json import config_json
from torchtrain.runtime.control import Control

SMALL = ["--model.dim=32", "--model.n_heads=2", "--model.hidden_dim=48", "--model.vocab_size=300"]


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """The results by name. `plant` runs in each rank before its work."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLIBC_TUNABLES", "")  # or check would leave its own in this process
    unplanted = ProcessPool.run

    def call(*only, plant=None, flags=(), n_processes=2, device="cpu", **options):
        def planted(pool, function, *args, **kwargs):
            return unplanted(pool, partial(after_planting, plant, function), *args, **kwargs)

        monkeypatch.setattr(ProcessPool, "run", planted if plant else unplanted)
        results = check([f"--job.device={device}", *flags], only=only, n_processes=n_processes, **options)
        assert not list(tmp_path.iterdir())
        return {result["name"]: f"{result['status']}: {result['detail']}" for result in results}

    return call


def after_planting(plant, function, *args):
    plant(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return function(*args)


def wrap(owner, name, wrapper):
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


def wrong_kernels(rank, size):
    wrap(attention.F, "scaled_dot_product_attention", lambda real, *args, **kwargs: real(*args, **kwargs) * 1.05)
    loss.token_losses = lambda log_sum, target_logit: log_sum - 0.9 * target_logit


def test_a_wrong_kernel_is_named(checked):
    parts = ("causal attention", "50,257")
    assert [result[:4] for result in checked(*parts).values()] == ["pass", "pass"]
    results = checked(*parts, plant=wrong_kernels)
    assert results["kernels: causal attention"].startswith("fail: differs from float32 in the output by 0.05")
    assert results["kernels: loss at 50,257 rows"].startswith("fail: differs from float32 in the input's gradient")


def only_math_attention(rank, size):
    torch.backends.cuda.enable_flash_sdp(False)


def test_the_attention_kernel_that_runs_is_named(checked):
    assert "flash_attention_for_cpu" in checked("attention kernel")["setting: attention kernel"]
    result = checked("attention kernel", plant=only_math_attention)["setting: attention kernel"]
    assert result.startswith("fail: causal: the math kernel")


def slow_second_rank(rank, size):
    if rank == 1:
        wrap(torch, "mm", lambda real, *args, **kwargs: (time.sleep(0.02), real(*args, **kwargs))[1])


@pytest.mark.slow
def test_a_slow_rank_is_named_but_not_ranks_that_only_wait_for_a_core(checked):
    crowded = min(3 * os.cpu_count(), 12)
    assert checked("matrix speed", n_processes=crowded)["health: matrix speed"].startswith("pass")
    assert checked("matrix speed", plant=slow_second_rank)["health: matrix speed"].startswith("fail: slow: rank 1 on")


def one_wrong_entry(rank, size):
    if rank == 0:
        wrap(
            torch,
            "mm",
            lambda real, a, b: real(a, b).index_put_((torch.tensor(3), torch.tensor(5)), a.new_ones(()) * 99),
        )


def other_rounding(rank, size):
    if rank == 0:
        wrap(torch, "mm", lambda real, a, b: real(a.double(), b.double()).to(a.dtype))


@pytest.mark.parametrize(("plant", "n_ranks"), [(one_wrong_entry, 2), (other_rounding, 3)])
def test_a_rank_that_computes_differently_is_named(checked, plant, n_ranks):
    result = checked("arithmetic", plant=plant, n_processes=n_ranks)["health: arithmetic"]
    assert result.startswith("fail: rank 0 on") and "computes differently" in result


def hangs_before_the_all_reduce(rank, size):
    def stalled(real, tensor, *args, **kwargs):
        if rank == 1 and not args:
            time.sleep(3600)
        return real(tensor, *args, **kwargs)

    wrap(torch.distributed, "all_reduce", stalled)


@pytest.mark.slow
def test_a_hang_is_named_and_loses_only_its_part(checked, capsys):
    before = set(psutil.Process().children(recursive=True))
    options = {"plant": hangs_before_the_all_reduce, "flags": ["--job.timeout_seconds=8"], "n_processes": 3}
    results = checked("ranks connect", "arithmetic", **options)
    first = results["setting: ranks connect"].split(";")[0]
    assert first.startswith("fail: timed out") and "rank 1 on" in first and "in stalled (test_check.py" in first
    assert results["health: arithmetic"].startswith("pass")
    assert capsys.readouterr().out.endswith("1 passed, 0 skipped, 1 failed\n  setting: ranks connect\n")
    left = set(psutil.Process().children(recursive=True)) - before
    assert not [process for process in left if process.ppid() != os.getpid()]  # the fork server stays


def dies(rank, size):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_that_dies_is_named_and_the_others_do_not_wait(checked):
    result = checked("ranks connect", plant=dies)["setting: ranks connect"]
    assert result.startswith("fail: rank 1 on") and "killed by signal 9" in result


def reads_back(rank, size):
    step = Optimizer.step
    Optimizer.step = lambda *args, **kwargs: torch.tensor(step(*args, **kwargs).item())


@pytest.mark.slow
def test_a_host_sync_is_named(checked):
    assert checked("host sync", plant=reads_back)["kernels: no host sync"].endswith("in _local_scalar_dense")


def gradient_too_large_on_a_mesh(rank, size):
    if size > 1:
        wrap(torch.autograd, "backward", lambda real, x, *args, **kwargs: real(x * 1.01, *args, **kwargs))


def deaf(rank, size):
    Control._note = lambda *_: None


@pytest.mark.slow
def test_a_broken_promise_is_named(checked):
    result = checked("promise: replicas", plant=gradient_too_large_on_a_mesh)["promise: replicas"]
    assert result.startswith("fail: grad_norm is") and "at step 1," in result
    result = checked("signal", plant=deaf, n_processes=1)["promise: background save and signal"]
    assert result.startswith("fail: the run went on to its end")


def test_a_slow_node_is_named_by_its_own_links(tmp_path):
    pool = ProcessPool("cpu", 6, tmp_path)
    pool.hosts = dict(enumerate("aabbcc"))
    speeds = {"all-reduce over dp 3": [1e9] * 6, "best link to a dp neighbour": [9e9, 8e9, 1e9, 1e9, 9e9, 7e9]}
    with pytest.raises(Failed, match=r"slow: node b \(ranks 2-3\), with 1 GB/s"):
        health.judge_links(speeds, pool, strict=True)


@pytest.mark.slow
def test_a_save_that_the_host_and_disk_cannot_hold_fails(checked):
    results = checked(
        "host memory", "disk space", flags=["--model.dim=65536", "--model.n_layers=200", "--model.hidden_dim=500000"]
    )
    assert results["setting: host memory"].startswith("fail") and "--mem=0" in results["setting: host memory"]
    assert results["setting: disk space"].startswith("fail") and "4 x " in results["setting: disk space"]


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "expected"), [(None, "dp 2 x tp 1, 2 of its 32"), (64, "as rank 0 of 64")])
def test_a_config_takes_real_steps_with_none_of_its_data(checked, gpus, expected):
    flags = [*SMALL, "--data.dataset=absent.txt", "--training.global_batch_size=64", "--training.micro_batch_size=1"]
    result = checked("real steps", flags=flags, gpus=gpus)["config: real steps"]
    assert result.startswith("pass") and all(words in result for words in (expected, "tokens/s", "MFU", "plan has"))


def test_a_mesh_that_training_refuses_does_not_pass_as_a_smaller_one(checked):
    result = checked("real steps", flags=[*SMALL, "--parallelism.context_parallel_degree=4"], gpus=4)
    assert "fail: parallelism.context_parallel_degree = 4 is more than the 2" in result["config: real steps"]


@pytest.mark.slow
def test_a_config_that_starts_from_a_model_needs_only_its_shape(checked, tmp_path_factory):
    shape = load_config([*SMALL, "--model.name=gemma3", "--model.sliding_window=9"]).model.shape()
    (folder := tmp_path_factory.mktemp("model")).joinpath("config.json").write_text(
        json.dumps(config_json(shape, 256, "float32"))
    )
    flags = [f"--model.init_from={folder}", "--lora.rank=2", "--training.seq_len=32"]
    assert checked("real steps", flags=flags, n_processes=1)["config: real steps"].startswith("pass")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A Llama of 96 positions, with a text beside it."""
    folder = tmp_path_factory.mktemp("published") / "llama"
    save_random_llama(folder)
    return folder


@pytest.mark.slow
def test_a_fine_tuning_is_checked_with_the_values_that_its_run_chooses(checked, published):
    flags = [f"--model.init_from={published}", f"--data.dataset={published.parent / 'text.txt'}"]
    chosen = []
    config = load_config([*flags, "--job.device=cpu", f"--job.dump_folder={published.parent / 'run'}"])
    train(config, after_step=lambda run, _: chosen.append(run.config.training))
    result = checked("real steps", flags=flags, n_processes=1)["config: real steps"]
    for key in ("seq_len", "global_batch_size", "micro_batch_size", "activation_checkpoint"):
        assert f"training.{key} = {getattr(chosen[0], key)}" in result
    assert result.startswith("pass") and "assumed" not in result and chosen[0].seq_len != config.training.seq_len
    result = checked("real steps", flags=[flags[0], "--data.dataset=absent.txt"], n_processes=1)["config: real steps"]
    assert result.startswith("pass") and "a large text is assumed" in result and "absent.txt" in result


EXPERTS = ["--model.n_experts=4", "--model.experts_per_token=2", "--model.expert_dim=16"]
HYBRID = ["--model.mixer_pattern=DA", "--model.delta_key_heads=2", "--model.delta_value_heads=2"]
NF4 = ["--lora.rank=2", "--lora.base_precision=nf4"]
SHORT = ["--training.seq_len=16", "--training.global_batch_size=4"]


def spy(owner, name, path, rank, size):
    """Notes that a step, not a simulation of one, has called this."""
    real = getattr(owner, name)

    @wraps(real)
    def noting(*args, **kwargs):
        if any(frame.name == "_steps" for frame in traceback.extract_stack()):
            path.touch()
        return real(*args, **kwargs)

    setattr(owner, name, noting)


def halved(run, batch):
    return -token_log_probs(run.model, batch).sum() / 2


def sgd(model, config):
    return [torch.optim.SGD(model.parameters(), lr=config.optimizer.lr)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "options", "called"),
    [
        ([*SMALL, *EXPERTS, *HYBRID, "--parallelism.expert_parallel_degree=2"], {}, (GatedDeltaNet, "forward")),
        ([*SMALL, *EXPERTS, "--parallelism.expert_parallel_degree=4"], {"gpus": 8}, (Routes, "spread")),
        (["--model.init_from={}", "--objective.name=dpo"], {}, (DPO, "losses")),
        (["--model.init_from={}", "--objective.name=dpo", *NF4], {"gpus": 4}, (DPO, "losses")),
        (
            [*SMALL[:3], "--model.vocab_size=283", "--objective.name=distill", "--objective.teacher={}"],
            {},
            (Distill, "losses"),
        ),
        (["--model.init_from={}", "--model.backend=transformers", *NF4], {}, (TransformersModel, "forward")),
        (SMALL, {"script": Script(gpt2.build, halved, sgd)}, (gpt2.GPT2, "forward")),
    ],
    ids=["hybrid-ep", "ep-of-8", "dpo", "dpo-nf4-of-4", "teacher", "transformers-nf4", "own"],
)
def test_the_real_steps_are_those_of_the_configs_model_and_objective(checked, published, flags, options, called):
    note, flags = published.parent / "called", [*(flag.format(published) for flag in flags), *SHORT]
    note.unlink(missing_ok=True)
    result = checked("real steps", flags=flags, plant=partial(spy, *called, note), **options)["config: real steps"]
    assert result.startswith("pass") and "plan has" in result and note.exists(), result


@pytest.mark.slow
def test_a_script_checks_its_own_model(tmp_path):
    flags = [*SMALL, *SHORT, "--job.device=cpu", "--only=real steps", "--only=disk", "--data.mask_documents"]
    status, output = run([sys.executable, ROOT / "examples/gpt2.py", "check", "--nproc=1", *flags], tmp_path)
    assert "pass  setting: disk space" in output
    assert status == 1 and "real steps: this model cannot mask documents" in output, output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus": 8}, "Name one"),
        ({"only": ["speeed"]}, "matrix speed;"),
        ({"script": Script(lambda: None)}, "top level"),
    ],
)
def test_bad_options_are_refused(options, message, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "")
    with pytest.raises(UserError, match=message):
        check(["--job.device=cpu"], **options)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_part_passes_on_this_gpu(checked):
    """With NCCL started as the trainer starts it, bfloat16 through Inductor, FSDP, tp and the background save."""
    results = checked(device="cuda", n_processes=4)
    assert not {name: result for name, result in results.items() if result.startswith("fail")}
    assert all(result.startswith("pass") for name, result in results.items() if name.startswith(("promise", "kernels")))


@pytest.mark.slow
def test_the_command_proves_a_machine_that_has_few_packages(tmp_path):
    (absent := tmp_path / "absent").mkdir()
    for name in ("sentencepiece", "tensorboard", "safetensors", "tokenizers", "transformers", "pytest", "hypothesis"):
        (absent / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}', name='{name}')")
    command = [sys.executable, "-m", "torchtrain", "check", "--job.device=cpu"]
    status, output = run(command, tmp_path, PYTHONPATH=f"{absent}{os.pathsep}{ROOT}")
    assert status == 0, output
    assert [line.split(":")[0] for line in output.splitlines() if line.startswith("skip")] == ["skip  config"]


@pytest.mark.slow
def test_under_a_launcher_rank_0_reports_for_all_and_a_failure_is_the_exit_status(tmp_path):
    only = [f"--only={name}" for name in ("versions", "disk space", "shared folder", "bandwidth")]
    huge = ["--model.dim=65536", "--model.n_layers=200", "--model.hidden_dim=500000", "--job.device=cpu"]
    status, output = run(
        [*TORCHRUN, "--nproc-per-node=2", "-m", "torchtrain", "check", "--json", *only, *huge], tmp_path
    )
    results, _ = json.JSONDecoder().raw_decode(output[output.index("[\n  {") :])
    assert status == 1 and output.count("pass  setting: versions") == 1, output
    assert [result["status"] for result in results] == ["pass", "fail", "pass", "pass"]
    assert all(result.keys() == {"name", "status", "detail"} for result in results) and "2 rank" in results[0]["detail"]
