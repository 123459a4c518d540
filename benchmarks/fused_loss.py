"""What the loss costs outside its three matrix products, eagerly and compiled: python -m benchmarks.fused_loss"""

import re
import time

import torch
from torch._inductor.utils import run_and_get_code

from torchtrain.models.loss import CHUNK_TOKENS, linear_cross_entropy
from torchtrain.models.softmax import CompiledSoftmax, Softmax

VOCABULARY = 32000  # a multiple of every vector's length, so that no loop has a second copy for its tail
SIZES = {"at::BFloat16": 2, "float": 4}


def bytes_a_logit() -> tuple[int, list[str]]:
    """In bfloat16: the loads and stores along a row in the generated C++, and torch's operators that see a chunk."""
    hidden, weight = (torch.randn(n, 16, dtype=torch.bfloat16, requires_grad=True) for n in (24, VOCABULARY))
    arguments = hidden, weight, torch.arange(24)
    _, sources = run_and_get_code(linear_cross_entropy, *arguments, compile_backend="inductor")
    total = 0
    for kernel in (kernel for source in sources for kernel in source.split('extern "C"')[1:]):
        types = {name: kind for kind, name in re.findall(r"([\w:]+)\* (\w+_ptr\d+)", kernel)}
        accesses = re.findall(rf"(\w+_ptr\d+)(?: \+ |\[)static_cast<int64_t>\(x1 \+ {VOCABULARY}L\*x0\)", kernel)
        total += sum(SIZES[types[name]] for name in accesses)
    assert total, "this torch writes its kernels in another form"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        linear_cross_entropy(*arguments, compile_backend="inductor")
    seen = {event.name for event in profile.events() if [24, VOCABULARY] in event.input_shapes}
    return total, sorted(name.removeprefix("aten::") for name in seen if name.startswith("aten::"))


def nanoseconds_a_logit(device: str, dtype: torch.dtype, rounds: int = 9) -> list[float]:
    """Eagerly and compiled: the best of interleaved rounds."""
    values = torch.randn(CHUNK_TOKENS[device], VOCABULARY, device=device).to(dtype)
    logits, ones = values.clone(), torch.ones(len(values), 1, device=device)
    forms, best = (Softmax(logits.float()), CompiledSoftmax("inductor")), [float("inf")] * 2
    for _ in range(rounds):
        for i, softmax in enumerate(forms):
            logits.copy_(values)[0, 0].item()
            started = time.perf_counter()
            softmax.log_sum(logits)
            softmax.to_gradient(logits, ones, ones.long(), -ones)
            logits[0, 0].item()
            best[i] = min(best[i], (time.perf_counter() - started) * 1e9 / logits.numel())
    return best


if __name__ == "__main__":
    size, operators = bytes_a_logit()
    print(f"compiled, in bfloat16: {size} bytes a logit. Other operators on a chunk: {', '.join(operators)}")
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    for precision in (torch.bfloat16, torch.float32):
        eager, compiled = nanoseconds_a_logit(kind, precision)
        print(f"{kind}, {precision}: {eager:.3f} ns a logit eagerly, {compiled:.3f} compiled")
