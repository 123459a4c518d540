"""The share of a device's peak that a run reaches."""

import json
from unittest import mock

import pytest
import torch
from support.runs import (
    logged,
    rows,
    saved_state,
    small,
)

from torchtrain import train
from torchtrain.metrics.hardware import peak_flops


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("AMD Instinct MI300X", 1307),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA GB200", 2500),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("cpu (2 threads)", None),
    ],
)
def test_a_devices_peak_is_known_or_absent_and_never_guessed(name, tflops):
    assert peak_flops(name, torch.bfloat16) == (tflops and tflops * 1e12)
    assert peak_flops(name, torch.float32) is None


def test_mfu_is_the_models_flops_over_the_peak(tmp_path):
    with mock.patch("torchtrain.training.reporter.peak_flops", return_value=1e9):
        _, log = logged(train, small(tmp_path / "run", training__steps=1))
    (row,) = rows(tmp_path / "run")
    weights = saved_state(tmp_path / "run/checkpoint/step-1")["model"]
    n_multiplied = sum(x.numel() for name, x in weights.items() if "embeddings" not in name)
    assert row["mfu"] == pytest.approx(row["wps"] * (6 * n_multiplied + 6 * 2 * 32 * 13) / 1e9)
    assert f"mfu: {row['mfu']:.1%}" in log


def test_mfu_counts_only_the_pairs_within_documents_and_the_head_on_targets(tmp_path):
    data, seen = tmp_path / "data.jsonl", []
    data.write_text("".join(json.dumps({"prompt": f"{n} a", "completion": "b"}) + "\n" for n in range(40)))

    def watched(run, batch):
        seen.append((batch, run.model))
        return run.model(batch.tokens, batch.targets, document_starts=batch.document_starts)

    with mock.patch("torchtrain.training.reporter.peak_flops", return_value=1e9):
        train(
            small(tmp_path / "run", data__dataset=str(data), training__seq_len=64, training__steps=1), objective=watched
        )
    (batch, model), (row,) = seen[0], rows(tmp_path / "run")
    head, lengths = model.output.weight.numel(), torch.from_numpy(batch.document_starts).diff()
    blocks = sum(p.numel() for p in model.parameters()) - 2 * head
    flops = 6 * blocks * 7 * 64 + 6 * head * (batch.targets != -100).sum() + 6 * 2 * 32 * lengths.square().sum()
    assert len(lengths) > 7 and row["mfu"] == pytest.approx(row["wps"] * flops.item() / (7 * 64) / 1e9)
