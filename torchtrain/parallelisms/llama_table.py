"""Where each of Llama's modules goes on the tp axis."""

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle

from torchtrain.errors import UserError
from torchtrain.models import Llama
from torchtrain.parallelisms import tensor_parallel as tp


def llama_tp_plan() -> dict[str, ParallelStyle]:
    """Between the matrix products, activations are [batch, sequence / tp, dim].

    They stay DTensors, which know their whole shape. With plain tensors uneven sizes fail, and torch.compile silently
    drops the embedding's gradient.
    """
    return {
        "tok_embeddings": tp.VocabParallelEmbedding(),
        "layers.*.*_norm": tp.Replicated(),
        "layers.*.attention": tp.GatherSequence(),
        "layers.*.attention.w[qkv]": ColwiseParallel(use_local_output=False),
        "layers.*.attention.[qk]_norm": tp.GatherFeatures(),
        "layers.*.attention.heads": tp.OwnHeads(),
        "layers.*.attention.[qk]_head_norm": tp.OnOwnHeads(),
        "layers.*.attention.wo": tp.ScatterSequence(),
        "layers.*.feed_forward": tp.GatherSequence(),
        "layers.*.feed_forward.w[13]": ColwiseParallel(use_local_output=False),
        "layers.*.feed_forward.w2": tp.ScatterSequence(),
        "norm": tp.Replicated(),
        "output": tp.VocabParallelHead(),
    }


def apply_llama_table(model: Llama, mesh: DeviceMesh) -> None:
    """A parameter that the table misses is refused on any mesh, so that a laptop shows it."""
    plan = llama_tp_plan()
    placing = [pattern for pattern, style in plan.items() if not isinstance(style, tp.GatherSequence)]
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and not any(tp.matches(name.rpartition(".")[0], pattern) for pattern in placing):
            raise UserError(f"the tensor-parallel table does not place {name}. Add its module to llama_tp_plan.")
    tp.apply_tensor_parallel(model, mesh, plan)
    if mesh["tp"].size() > 1:
        for part in (*model.layers, *model.children()):  # outside the compiled code, and inside FSDP's gathering
            part.register_forward_pre_hook(tp.sum_replicated_gradients)
