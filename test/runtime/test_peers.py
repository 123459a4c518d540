"""Joining a job and agreeing within it, at a cost that a large job can bear."""

import os
import signal
import socket
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.checkpoints import saved_steps, stopped
from support.runs import curve, logged, small

from torchtrain import TorchtrainError, TrainResult, train
from torchtrain.config.saving import CheckpointSection
from torchtrain.runtime import control, peers
from torchtrain.runtime.environment import Ranks
from torchtrain.runtime.peers import Peers, join_job

CPU = torch.device("cpu")


def test_a_hang_up_on_one_rank_saves_on_all(ranks, tmp_path):
    config = small(tmp_path / "run", model__n_layers=1)
    assert ranks(2)(stopped, config, 2, 1, signal.SIGHUP) == [TrainResult(2, finished=False)] * 2
    assert saved_steps(config) == [2]


def as_a_large_job(function, *arguments):
    with mock.patch.object(control, "_RANKS_TO_WAIT_FOR", 1):
        return function(*arguments)


def test_a_large_job_stops_a_step_after_a_signal_and_resumes_on_its_curve(ranks, tmp_path):
    whole, config = (small(tmp_path / name, model__n_layers=1, training__steps=4) for name in ("whole", "run"))
    assert ranks(2)(as_a_large_job, stopped, config, 2, 1) == [TrainResult(3, finished=False)] * 2
    for each in (whole, config):
        ranks(2)(as_a_large_job, train, each)
    assert saved_steps(config) == [3, 4] and curve(config.dump_folder) == curve(whole.dump_folder)


def decisions_with_rank_1_a_step_behind():
    """Rank 1 reaches each step only once rank 0 has left it. It fails in step 4, and its clock jumps in step 2."""
    now, decisions = [0.0], []
    with mock.patch.object(control, "time", mock.Mock(monotonic=lambda: now[0])):
        agreeing = control.Control(CheckpointSection(interval=60, interval_type="seconds"), 9, Peers(timedelta(0, 60)))
        for step in range(1, 6):
            if behind := dist.get_rank() == 1:
                dist.barrier()
                now[0] += 100 * (step == 2)
            decisions.append(tuple(agreeing.agree(step, failing=behind and step >= 4)))
            if not behind:
                dist.barrier()
    return decisions


def test_no_rank_of_a_large_job_waits_for_another_to_reach_its_step(ranks):
    go_on, save, stop = (False, False), (True, False), (True, True)
    assert ranks(2)(as_a_large_job, decisions_with_rank_1_a_step_behind) == [[go_on, go_on, save, go_on, stop]] * 2


def sockets_opened_by_a_group():
    def count():
        return sum(os.path.realpath(entry).count("socket:") for entry in os.scandir("/proc/self/fd"))

    dist.barrier()
    before, group = count(), Peers(timedelta(seconds=60))
    group.any(False)
    return count() - before


@pytest.mark.slow
def test_a_rank_looks_up_and_connects_to_its_neighbours_only(ranks):
    assert max(ranks(6)(sockets_opened_by_a_group)) <= 3  # and one that listens


def test_a_rank_that_never_joins_is_given_up_after_the_jobs_timeout(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "RANK": 0, "WORLD_SIZE": 2}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(peers, "_LEAST_TIME_TO_START", timedelta(0))
    with pytest.raises(TorchtrainError, match="waited 1 s, and not all 2 ranks joined"):
        join_job(CPU, Ranks(0, 2, 0, 2), 1).__enter__()


def test_nccls_dumps_go_to_the_dump_folder_unless_the_user_has_a_place(tmp_path, monkeypatch):
    with join_job(CPU, Ranks(), 60, tmp_path):
        assert os.environ["TORCH_FR_DUMP_TEMP_FILE"] == f"{tmp_path}/nccl_trace_rank_"
    monkeypatch.setenv("TORCH_NCCL_DEBUG_INFO_TEMP_FILE", "mine")
    with join_job(CPU, Ranks(), 60, tmp_path):
        assert "TORCH_FR_DUMP_TEMP_FILE" not in os.environ


def test_a_run_goes_on_where_debugging_keeps_timeouts_from_being_set(tmp_path):
    refusal = RuntimeError("Backend gloo does not support setting timeout")  # as torch 2.11's wrapper of a group
    with (
        mock.patch.object(dist.ProcessGroup, "set_timeout", side_effect=refusal),
        mock.patch.object(dist, "get_debug_level", return_value=dist.DebugLevel.DETAIL),
    ):
        result, log = logged(train, small(tmp_path / "run", training__steps=1, model__n_layers=1))
    assert result.finished and log.count("cannot change a group's timeout") == 1
