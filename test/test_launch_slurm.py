"""multinode_trainer.slurm, on a real Slurm with two nodes."""

import json
import re

import pytest
from hosts import ENDLESS, STEADY, assert_curve_of_one_process
from runs import as_file, curve, small
from slurm import slurm_cluster

from torchtrain.launch.slurm import ranks_on_node


@pytest.fixture(scope="module")
def cpu_cluster():
    with slurm_cluster() as started:
        yield started


@pytest.fixture
def cluster(cpu_cluster):
    yield cpu_cluster
    cpu_cluster("scancel", "--user=root")


def last_step(job):
    return max(map(int, re.findall(r"step:? +(\d+)\S* +loss", job.output)), default=0)


def saves(job):
    return [int(step) for step in re.findall(r"stopped and saved at step (\d+)", job.output)]


@pytest.mark.slow
def test_a_rank_for_each_gpu_trains_and_writes_its_trace_to_one_folder(tmp_path):
    keys = {"parallelism__tensor_parallel_degree": 2, "profiling__enable": True, "profiling__interval": 3}
    config = small(tmp_path / "run", **STEADY, **ENDLESS, **keys)
    with slurm_cluster(gpus=2) as cluster:
        job = cluster.submit(tmp_path / "log", as_file(config), "--training.steps", "4")
        assert job.final_state() == "COMPLETED", job.output
    assert "dp 2 x tp 2" in job.output
    assert f"meet on n1, at 10.77.0.1:{20000 + int(job.number)}" in job.output
    traces = sorted((config.dump_folder / "profiling/traces/iteration_3").iterdir())
    assert [json.loads(trace.read_text())["distributedInfo"]["rank"] for trace in traces] == [0, 1, 2, 3]
    assert_curve_of_one_process(curve(config.dump_folder), tmp_path / "alone")


@pytest.mark.slow
def test_a_job_outlives_a_warning_a_requeue_and_a_preemption_but_not_scancel(cluster, tmp_path):
    config = small(tmp_path / "run", **STEADY, **ENDLESS, checkpoint__interval=10**6)
    job = cluster.submit(tmp_path / "log", as_file(config))
    interruptions = [
        ["scancel", "--batch", "--signal=USR1", job.number],  # what Slurm sends before the time limit
        ["scontrol", "requeue", job.number],
        ["sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"],
        ["scancel", job.number],
    ]
    for done, interruption in enumerate(interruptions):
        job.wait_for(lambda: last_step(job) > max(saves(job), default=0))
        cluster(*interruption)
        job.wait_for(lambda done=done: len(saves(job)) > done)
    assert job.final_state() == "CANCELLED"
    assert job.field("Restarts") == "3"
    assert re.findall(r"resumed from \S+step-(\d+)", job.output) == [str(step) for step in saves(job)[:3]]
    assert curve(config.dump_folder)[-1]["step"] == saves(job)[-1]
    assert_curve_of_one_process(curve(config.dump_folder), tmp_path / "alone")


@pytest.mark.slow
def test_a_job_without_checkpoints_is_not_requeued_to_start_again(cluster, tmp_path):
    config = small(tmp_path / "run", **STEADY, **ENDLESS, checkpoint__enable=False)
    job = cluster.submit(tmp_path / "log", as_file(config), options=["--nodes=1"])
    job.wait_for(lambda: last_step(job))
    cluster("scancel", "--batch", "--signal=USR1", job.number)
    assert (job.final_state(), job.field("Restarts")) == ("COMPLETED", "0")
    assert "dp 1 x tp 1" in job.output and "Not requeued" in job.output


@pytest.mark.slow
def test_a_crash_on_one_node_ends_the_job_and_is_in_the_log(cluster, tmp_path):
    job = cluster.submit(tmp_path / "log", as_file(small(tmp_path / "run", **ENDLESS)))
    # Before the ranks have met, when the other would wait ten minutes for this one.
    job.wait_for(cluster.hosts[1].ranks)[0].kill()
    assert (job.final_state(), job.field("Restarts")) == ("FAILED", "0")
    assert "rank 1 was killed by SIGKILL" in job.output
    assert not cluster.hosts[0].ranks()


def test_a_mistake_in_the_config_is_told_once(cluster, tmp_path):
    job = cluster.submit(tmp_path / "log", "--training.stepz", "3")
    assert (job.final_state(), job.field("ExitCode")) == ("FAILED", "2:0")
    assert job.output.count("Did you mean") == 1


@pytest.mark.parametrize(
    ("environment", "dp", "expected"),
    [
        ({"SLURM_GPUS_ON_NODE": "8"}, -1, 8),
        ({"SLURM_GPUS_ON_NODE": "8", "SLURM_GPUS_PER_NODE": "h100:4"}, -1, 4),
        ({"SLURM_GPUS_ON_NODE": "8", "NGPU": "6"}, -1, 6),
        ({}, -1, 2),
        ({}, 6, 4),
    ],
)
def test_ranks_on_each_of_three_nodes_with_tp_2(environment, dp, expected, monkeypatch, tmp_path):
    monkeypatch.setattr("os.environ", environment)
    config = small(tmp_path / "run", parallelism__data_parallel_degree=dp, parallelism__tensor_parallel_degree=2)
    assert ranks_on_node(config, n_nodes=3) == expected
