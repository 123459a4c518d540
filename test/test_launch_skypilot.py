"""skypilot/*.yaml: SkyPilot reads them, and their `run` text trains on two hosts that share only a bucket."""

import json
import os
import subprocess
from contextlib import contextmanager

import pytest
from bucket import mount_command
from hosts import ADDRESSES, ENDLESS, STEADY, TOOLS, assert_curve_of_one_process, need, two_hosts, until
from runs import ROOT, as_file, curve, small

PARSE = """
import json, sys, sky
def facts(task):
    mounts = {path: [storage.name, storage.mode.value] for path, storage in task.storage_mounts.items()}
    return {"run": task.run, "setup": task.setup, "envs": task.envs, "mounts": mounts}
print(json.dumps([facts(sky.Task.from_yaml(path)) for path in sys.argv[1:]]))
"""
NAMES = ["train.yaml", "train-rdzv.yaml"]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    need(TOOLS / "bin/sky")
    environment = {"HOME": str(tmp_path_factory.mktemp("home")), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    command = [TOOLS / "bin/python", "-P", "-c", PARSE, *(f"skypilot/{name}" for name in NAMES)]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)
    return dict(zip(NAMES, json.loads(output.splitlines()[-1]), strict=True))


@contextmanager
def launched(task, folder, bucket, gpus, **envs):
    """New machines, each with a home of its own, running the task as SkyPilot would."""
    home = folder / "home"
    home.mkdir(parents=True)
    variables = task["envs"] | envs
    variables |= {
        "HOME": str(home),
        "TORCHTRAIN_CACHE": str(home / "cache"),
        "SKYPILOT_NODE_IPS": "\n".join(ADDRESSES.values()),
        "SKYPILOT_NUM_NODES": "2",
        "SKYPILOT_NUM_GPUS_PER_NODE": str(gpus),
        "SKYPILOT_TASK_ID": "task-1",
    }
    with two_hosts(folder) as hosts:
        jobs = []
        for rank, host in enumerate(hosts):
            host.run("mount", "-t", "tmpfs", "tmpfs", home)
            host.run("mkdir", home / "bucket")
            host.run("cp", ROOT / "train.py", home)
            mount = host.start(mount_command(bucket, home / "bucket"), folder / f"mount{rank}.log")
            mount.wait_for(lambda host=host: f"{home}/bucket" in host.run("cat", "/proc/mounts"))
            variables["SKYPILOT_NODE_RANK"] = str(rank)
            jobs.append(host.start(["bash", "-c", task["run"]], folder / f"node{rank}.log", home, **variables))
        yield jobs


@pytest.mark.parametrize("name", NAMES)
def test_skypilot_reads_the_file_and_mounts_a_bucket(tasks, name):
    assert tasks[name]["mounts"] == {"~/bucket": ["torchtrain-checkpoints", "MOUNT"]}
    assert (ROOT / tasks[name]["envs"]["CONFIG_FILE"]).is_file()
    subprocess.run(["bash", "-n", "-c", tasks[name]["setup"]], check=True)


@pytest.mark.slow
def test_a_preempted_job_recovers_on_new_machines_from_its_bucket(tasks, tmp_path):
    (bucket := tmp_path / "bucket").mkdir()
    config = str(as_file(small(tmp_path / "run", **STEADY, **ENDLESS, checkpoint__interval=5)))

    def saved():
        return [int(path.parent.name.removeprefix("step-")) for path in bucket.glob("task-1/step-*/torchtrain.json")]

    with launched(tasks["train.yaml"], tmp_path / "first", bucket, gpus=0, CONFIG_FILE=config) as jobs:
        jobs[0].wait_for("saved ")
    assert "dp 2 x tp 1" in jobs[0].output
    last = max(until(saved))
    flags = f"--training.steps {last + 3}"
    with launched(tasks["train.yaml"], tmp_path / "next", bucket, gpus=0, CONFIG_FILE=config, FLAGS=flags) as jobs:
        assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert max(saved()) == last + 3
    assert_curve_of_one_process(curve(bucket / "task-1/outputs"), tmp_path / "alone", first_step=last + 1)


@pytest.mark.slow
def test_c10d_rendezvous_starts_a_rank_for_each_gpu(tasks, tmp_path):
    (bucket := tmp_path / "bucket").mkdir()
    config = as_file(small(tmp_path / "run", **STEADY, **ENDLESS, parallelism__tensor_parallel_degree=2))
    envs = {"CONFIG_FILE": str(config), "FLAGS": "--training.steps 3", "RUN_NAME": "mine"}
    with launched(tasks["train-rdzv.yaml"], tmp_path / "nodes", bucket, gpus=2, **envs) as jobs:
        assert [job.wait() for job in jobs] == [0, 0], jobs[0].output + jobs[1].output
    assert "dp 2 x tp 2" in jobs[0].output + jobs[1].output
    assert len(list(bucket.glob("mine/step-3/*.distcp"))) == 4
    assert_curve_of_one_process(curve(bucket / "mine/outputs"), tmp_path / "alone")
