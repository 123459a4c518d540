"""Which device, precision, threads and memory a rank takes."""

import os
from unittest import mock

import pytest
import torch

from torchtrain import UserError
from torchtrain.runtime import device as devices
from torchtrain.runtime.environment import Ranks, free_memory


def test_too_few_gpus_is_an_error_and_not_a_fallback():
    with mock.patch("torch.cuda.device_count", return_value=2):
        assert (devices.device_type("auto", 2), devices.device_type("cpu", 4)) == ("cuda", "cpu")
        with pytest.raises(UserError, match="4 ranks on this machine need a GPU each, but it has 2"):
            devices.device_type("auto", 4)
    with mock.patch("torch.cuda.device_count", return_value=0), pytest.raises(UserError, match="no GPU"):
        devices.device_type("cuda", 1)


def test_a_driver_that_is_too_old_gets_one_message(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=RuntimeError("The driver is too old.\nMore")))
    with pytest.raises(UserError, match=r"cannot start GPU 0 \(The driver is too old\.\)\. Install a torch"):
        devices.set_up_device("auto", Ranks())


@pytest.mark.parametrize(
    ("environment", "calls"),
    [
        ({"OMP_NUM_THREADS": "1"}, [mock.call(4)]),  # as torchrun leaves it
        ({"OMP_NUM_THREADS": "3"}, []),
        ({"OMP_NUM_THREADS": "1", "TORCHTRAIN_KEEP_THREADS": "1"}, []),
    ],
)
def test_local_ranks_share_the_cores_unless_the_user_chose(environment, calls):
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(devices, "usable_cores", return_value=16),
        mock.patch("torch.set_num_threads") as set_threads,
    ):
        devices.set_up_device("cpu", Ranks(rank=1, size=8, local_rank=1, local_size=4))
    assert set_threads.call_args_list == calls


@pytest.mark.parametrize(("feature", "dtype"), [("avx2", torch.float32), ("avx512_bf16", torch.bfloat16)])
def test_auto_precision_follows_the_cpus_instructions(feature, dtype):
    with mock.patch("torch.cpu.get_capabilities", return_value={feature: True, "amx_bf16": False}):
        assert devices.compute_dtype("auto", "cpu") == dtype


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {"job/memory.max": "1000", "job/memory.stat": "anon 300\nfile 600", "job/step/memory.max": "max"},
        ),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "1000", "memory/job/memory.stat": "total_rss 300"}),
    ],
)
def test_free_memory_is_within_the_jobs_control_group(tmp_path, line, files):
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": line}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == 700
