"""`torchtrain sweep`. The quick tests train each run in this process, in place of a launcher's."""

import re
import signal
import sys

import pytest
from support.runs import Job, as_file, contents, curve, rows, run, small, train_or_error, write_text

from torchtrain import load_config, train
from torchtrain.cli import main
from torchtrain.commands import sweep

KEYS = {"training.steps": 4, "training.max_skipped_steps": 1}


@pytest.fixture
def swept(tmp_path, monkeypatch):
    """Returns the exit status, and the folders of the runs that were started."""
    config, started = as_file(small(tmp_path / "sweep", **KEYS)), []

    def launch(command):
        config = load_config(command[3:])
        started.append(config.dump_folder.name)
        return getattr(train_or_error(config), "exit_status", 0)

    def outcome(*arguments):
        started.clear()
        try:
            return main(["sweep", str(config), "--nproc=1", *arguments]), started
        except SystemExit as error:
            return error.code, started

    monkeypatch.setattr(sweep, "launch_alone", launch)
    monkeypatch.chdir(tmp_path)
    return outcome


def test_a_run_is_the_one_started_by_hand_and_is_trained_once_even_if_it_diverges(swept, tmp_path, capsys):
    assert swept("--over", "optimizer.lr=1e30,1e-2") == (0, ["optimizer.lr=1e+30", "optimizer.lr=0.01"])
    assert re.search(r"\n\S+ +finished +4 .* 0.01\n\S+ +diverged .* 1e\+30\n", capsys.readouterr().out)
    train(small(tmp_path / "by-hand", **KEYS, optimizer__lr=0.01))
    assert curve(tmp_path / "sweep/optimizer.lr=0.01") == curve(tmp_path / "by-hand")
    assert swept("--over", "optimizer.lr=0.010,0.02,1e30") == (0, ["optimizer.lr=0.02"])
    assert swept("--over", "optimizer.lr=0.01", "--training.steps=5") == (0, ["optimizer.lr=0.01"])
    assert rows(tmp_path / "sweep/optimizer.lr=0.01")[-1]["step"] == 5


def test_an_index_counts_from_zero_with_the_last_key_fastest(swept):
    over = ["--over", "training.seed=1,2", "optimizer.lr=0.1,0.2,0.3"]
    assert swept(*over, "--index=3") == (0, ["optimizer.lr=0.1,training.seed=2"])


def test_a_failed_run_ends_no_other_and_is_tried_again(swept, tmp_path):
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/training.seed=1").write_text("in the way")
    assert swept("--over", "training.seed=1,2") == (1, ["training.seed=1", "training.seed=2"])
    assert swept("--over", "training.seed=1,2") == (1, ["training.seed=1"])


def test_lists_keep_their_commas_and_paths_stay_inside_the_sweeps_folder(swept, tmp_path):
    other = write_text(tmp_path / "b.txt", seed=1)
    status, started = swept("--over", f'data.dataset=["text.txt", "b.txt"],{other}')
    datasets = [load_config(tmp_path / "sweep" / name / "config.toml").data.dataset for name in started]
    assert status == 0 and datasets == [["text.txt", "b.txt"], str(other)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--over optimizer.lrr=1,2", "Did you mean optimizer.lr?"),
        ("--over optimizer.lr=1,-1", "optimizer.lr = -1"),
        ("--over optimizer.lr=1,", "should be a key and its values"),
        ("--over optimizer.lr=1e-3,0.001", "gives the same run as optimizer.lr=0.001"),
        ("--over optimizer.lr=1 --over optimizer.lr=2", "optimizer.lr is given twice"),
        ("--over optimizer.lr=1,2 --optimizer.lr 3", "optimizer.lr is given twice"),
        ("--over optimizer.lr=1,2 --index 2", "numbered 0 to 1"),
        ("--over optimizer.lr=1,2 --checkpoint.folder ../all", "all runs would save to one place"),
        ("--over job.dump_folder=a,b", "cannot vary job.dump_folder"),
        ("--over parallelism.tensor_parallel_degree=1,2", "tensor_parallel_degree"),
        ("--over data.dataset=text.txt,missing.txt", "missing.txt"),
    ],
)
def test_mistakes_are_found_before_the_first_run(swept, capsys, arguments, message):
    assert swept(*arguments.split()) == (2, [])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_signal_ends_the_whole_sweep_and_the_same_command_goes_on_with_real_ranks(tmp_path):
    config = as_file(small(tmp_path / "sweep", training__steps=10**6, training__max_skipped_steps=1))
    command = [sys.executable, "-m", "torchtrain", "sweep", config, "--over", "optimizer.lr=0.001,1e30"]
    with Job([*command, "--nproc=1"], tmp_path / "first.log") as job:
        job.wait_for("loss:")
        job.process.send_signal(signal.SIGTERM)
        assert job.wait() == 0 and "the sweep has stopped" in job.output
    assert [path.name for path in (tmp_path / "sweep").iterdir()] == ["optimizer.lr=0.001"]
    steps = rows(tmp_path / "sweep/optimizer.lr=0.001")[-1]["step"] + 4
    command.append(f"--training.steps={steps}")
    status, output = run([*command, "--nproc=2"], tmp_path)
    assert status == 0 and "resumed from" in output, output
    assert re.search(rf"finished +{steps} .*\n.* diverged ", output), output
    before = contents(tmp_path / "sweep")
    status, output = run([*command, "--nproc=1"], tmp_path)
    assert status == 0 and output.count("skipped, as it has") == 2 and contents(tmp_path / "sweep") == before
