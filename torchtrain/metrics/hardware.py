"""What the device can do, and how much of its memory is in use."""

import resource
import sys

import psutil
import torch

_GIB = 2**30
# Dense 16-bit TFLOP/s, by the words of a device's name. The first entry whose words all occur counts.
_PEAK_TFLOPS = {
    "A100": 312,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H200 NVL": None,
    "H200": 989,
    "B200": 2250,
    "L40S": 362,
    "L4": 121,
    "MI300X": 1307,
}


def peak_flops(device_name: str, dtype: torch.dtype) -> float | None:
    """None where the peak is not known, as for float32 or a slice of a GPU: no MFU is better than a guess."""
    words = set(device_name.replace("-", " ").split())
    if dtype == torch.float32 or "MIG" in words:
        return None
    tflops = next((peak for name, peak in _PEAK_TFLOPS.items() if words >= set(name.split())), None)
    return tflops and tflops * 1e12


def memory_figures(device: torch.device) -> dict[str, float]:
    """This rank's memory, by TensorBoard tag. The first peak is the one that decides whether a run fits."""
    if device.type == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        current = psutil.Process().memory_info().rss
        return {"memory_peak/resident_gib": max(peak, current) / _GIB, "memory_current/resident_gib": current / _GIB}
    stats = torch.cuda.memory_stats(device)
    figures = {
        f"memory_{when}/{kind}_gib": stats[f"{kind}_bytes.all.{when}"] / _GIB
        for when in ("peak", "current")
        for kind in ("reserved", "allocated", "active")
    }
    return figures | {"memory_peak/retries": stats["num_alloc_retries"], "memory_peak/ooms": stats["num_ooms"]}
