"""What a GPU can do, and how much of a device's memory is in use. `--help` imports this, and must not load torch."""

import resource
import sys
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

GIB = 2**30
# By the words of a device's name: dense 16-bit TFLOP/s, and for each size in GB the whole GiB that a program can have.
# The first entry whose words all occur counts.
_GPUS: dict[str, tuple[int | None, dict[int, int]]] = {
    "A100": (312, {40: 39, 80: 79}),
    "H100 NVL": (835, {}),
    "H100 PCIe": (756, {}),
    "H100": (989, {80: 79}),
    "H200 NVL": (None, {}),
    "H200": (989, {141: 139}),
    "B200": (2250, {180: 178}),
    "L4": (121, {24: 22}),
    "L40S": (362, {48: 44}),
    "MI300X": (1307, {192: 191}),
}
GPU_GIB = {f"{name.lower()}-{gb}gb": gib for name, (_, sizes) in _GPUS.items() for gb, gib in sizes.items()}


def peak_flops(device_name: str, dtype: "torch.dtype") -> float | None:
    """None where the peak is not known, as for float32 or a slice of a GPU: no MFU is better than a guess."""
    words = set(device_name.replace("-", " ").split())
    if dtype.itemsize > 2 or "MIG" in words:
        return None
    tflops = next((peak for name, (peak, _) in _GPUS.items() if words >= set(name.split())), None)
    return tflops and tflops * 1e12


def memory_figures(device: "torch.device") -> dict[str, float]:
    """This rank's memory, by TensorBoard tag. The first peak is the one that decides whether a run fits."""
    import torch

    if device.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        current = psutil.Process().memory_info().rss
        return {"memory_peak/resident_gib": max(peak, current) / GIB, "memory_current/resident_gib": current / GIB}
    stats = torch.cuda.memory_stats(device)
    figures = {
        f"memory_{when}/{kind}_gib": stats[f"{kind}_bytes.all.{when}"] / GIB
        for when in ("peak", "current")
        for kind in ("reserved", "allocated", "active")
    }
    return figures | {"memory_peak/retries": stats["num_alloc_retries"], "memory_peak/ooms": stats["num_ooms"]}
