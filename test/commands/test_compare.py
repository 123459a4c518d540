"""`torchtrain compare`, on folders that are written here by hand, and on real runs."""

import json
import math
import sys
from xml.etree import ElementTree

import pytest
from PIL import Image
from support.runs import rows, run, small, train_or_error

from torchtrain import train
from torchtrain.cli import main


def logged_run(folder, config="", **metrics):
    """A row for each step from 1. `...` leaves a metric out of its row."""
    folder.mkdir(parents=True)
    (folder / "config.toml").write_text(f'job.dump_folder = "{len(str(folder))}"\ntraining.steps = 3\n{config}')
    with (folder / "metrics.jsonl").open("w") as file:
        for step, values in enumerate(zip(*metrics.values(), strict=True), 1):
            row = {name: value for name, value in zip(metrics, values, strict=True) if value is not ...}
            print(json.dumps({"step": step, "tokens": 1000 * step, "step_seconds": 100.0, **row}), file=file)
    return folder


@pytest.fixture
def compared(capsys):
    def output(*arguments):
        capsys.readouterr()
        assert main(["compare", *map(str, arguments)]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if "--json" in arguments else text

    return output


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]


def test_runs_come_best_first_with_only_the_keys_that_differ(tmp_path, compared):
    a = logged_run(tmp_path / "a", "optimizer.lr = 0.1", loss=[1, 1, 1], val_loss=[5, ..., 4])
    b = logged_run(tmp_path / "bb", "extra.mine.depth = 2", loss=[2, 2], val_loss=[3, 4.5])
    assert compared(a, b, a, "--json") == [
        {"run": str(b), "settings": {"optimizer.lr": 8e-4, "extra.mine.depth": 2}, "step": 2}
        | {"last": 4.5, "best": 3, "state": "unfinished"},
        {"run": str(a), "settings": {"optimizer.lr": 0.1, "extra.mine.depth": None}, "step": 3}
        | {"last": 4, "best": 4, "state": "finished"},
    ]
    _, _, first, second = compared(tmp_path).splitlines()
    assert first.split() == ["bb", "unfinished", "2", "4.5000", "3.0000", "1", "0.0008", "2"]
    assert second.split() == ["a", "finished", "3", "4.0000", "4.0000", "3", "0.1", "unset"]


def test_the_metric_is_the_loss_unless_all_validate_and_a_higher_speed_is_better(tmp_path, compared):
    logged_run(tmp_path / "a", loss=[3, 2], val_loss=[1, 1], tokens_per_s=[10, 30])
    logged_run(tmp_path / "b", loss=[3, 1.5], tokens_per_s=[20, 20])
    assert [each["best"] for each in compared(tmp_path, "--json")] == [1.5, 2]
    assert [each["best"] for each in compared(tmp_path, "--json", "--metric", "tokens_per_s")] == [30, 20]
    assert [each["best"] for each in compared(tmp_path, "--json", "--metric", "val_loss")] == [1, None]


def test_live_runs_may_have_half_a_row_or_none_and_values_that_were_not_finite(tmp_path, compared):
    logged_run(tmp_path / "empty")
    logged_run(tmp_path / "null", loss=[None])
    with (logged_run(tmp_path / "writing", loss=[3, 2, None]) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 0.1')
    results = compared(tmp_path, "--json", "--x", "tokens", "--out", tmp_path / "curves.png")
    assert [(r["step"], r["last"], r["best"]) for r in results] == [(3, None, 2), (0, None, None), (1, None, None)]
    assert len(Image.open(tmp_path / "curves.png").getcolors(1 << 24)) > 100


def test_a_sweep_over_a_number_is_drawn_against_it_on_a_scale_that_a_blow_up_does_not_set(tmp_path, compared):
    for dim in (64, 128):
        for lr, last in ((0.001, 3), (0.01, 2), (0.1, 9000)):
            logged_run(tmp_path / f"{dim}-{lr}", f"optimizer.lr = {lr}\nmodel.dim = {dim}", loss=[5, 4, last])
    compared(tmp_path, "--x", "time", "--out", tmp_path / "curves.svg")
    drawn = texts(tmp_path / "curves.svg")
    assert {"optimizer.lr", "lowest loss", "dim=64", "dim=128, lr=0.01", "training time (min)"} <= set(drawn)
    assert max(float(text) for text in drawn if text.replace(".", "").isdecimal()) == 5  # minutes, and the first loss


def test_runs_that_differ_in_many_keys_go_by_their_names_in_one_panel(tmp_path, compared):
    for n in (1, 2, 3):
        keys = "".join(f'extra.key{i} = "value {n}"\n' for i in range(20))
        logged_run(tmp_path / f"run{n}", f"optimizer.lr = 0.{n}\n{keys}", loss=[5, 4, n])
    compared(tmp_path, "--out", tmp_path / "curves.svg")
    drawn = texts(tmp_path / "curves.svg")
    assert {"run1", "run2", "run3"} <= set(drawn) and not any("key" in text or "lr" in text for text in drawn)


def test_names_stay_text(tmp_path, compared):
    logged_run(tmp_path / "a\x1b[2J", r'job.description = "$\\frac{1$ <b> \u001b[31m\n"', loss=[1])
    logged_run(tmp_path / "b", 'job.description = "007"', loss=[2])
    table = compared(tmp_path, "--out", tmp_path / "curves.svg")
    assert "\x1b" not in table and len(table.splitlines()) == 4 and table.endswith(" 007\n")
    assert r"description=$\frac{1$ <b> \x1b[31m\n" in texts(tmp_path / "curves.svg")


def test_losses_of_other_tokens_get_a_warning(tmp_path, capsys):
    logged_run(tmp_path / "a", "tokenizer.vocab_size = 300", loss=[1])
    logged_run(tmp_path / "b", loss=[2])
    main(["compare", str(tmp_path)])
    assert "warning: these runs differ in tokenizer.vocab_size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a missing", "missing is not a folder"),
        ("a empty", "empty has no metrics.jsonl"),
        ("a --metric los", "--metric los: none of these runs has logged it. They have loss, step, "),
        ("a --out curves.txt", "should end in .png or .svg"),
        ("a --out a/config.toml/curves.png", "cannot write a/config.toml/curves.png"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(logged_run(tmp_path / "a", loss=[1]).parent)
    (tmp_path / "empty").mkdir()
    with pytest.raises(SystemExit, match="2"):
        main(["compare", *arguments.split()])
    assert message in capsys.readouterr().err


def test_it_imports_no_torch(tmp_path):
    logged_run(tmp_path / "a", loss=[1])
    code = "import sys, torchtrain.cli as c; c.main(['compare', 'a']); sys.exit('torch' in sys.modules)"
    status, output = run([sys.executable, "-c", code], tmp_path)
    assert status == 0 and "1.0000" in output


def test_real_runs_show_their_stages_restarts_and_divergence(tmp_path, compared):
    def poison(run, step):
        if step == 2:
            next(run.model.parameters()).detach().fill_(math.nan)

    keys = {"stages": [{"from_step": 2, "global_batch_size": 3}], "training.max_skipped_steps": 1}
    for steps in (2, 4):
        train(small(tmp_path / "good", **keys, training__steps=steps))
    bad = small(tmp_path / "bad", **keys, training__epochs=0.5)
    assert "not finite" in str(train_or_error(bad, after_step=poison))
    results = {r["state"]: r for r in compared(tmp_path, "--json", "--out", tmp_path / "curves.svg")}
    assert results["finished"]["last"] == rows(tmp_path / "good")[-1]["loss"]
    assert (results["diverged"]["step"], results["diverged"]["last"]) == (2, None)
    assert {"new stage", "restart", "diverged"} <= set(texts(tmp_path / "curves.svg"))
    train(bad)
    assert [r["state"] for r in compared(tmp_path, "--json")] == ["finished", "finished"]


def test_a_sweep_in_an_earlier_runs_folder_is_shown_beside_that_run(tmp_path, capsys):
    for folder, loss in (("a", 1.25), ("a/first", 2.25), ("a/second", 3.25)):
        logged_run(tmp_path / folder, loss=[loss])
    for named in (tmp_path / "a", tmp_path):
        main(["compare", str(named)])
        shown = capsys.readouterr().out
        assert all(loss in shown for loss in ("1.25", "2.25", "3.25"))
