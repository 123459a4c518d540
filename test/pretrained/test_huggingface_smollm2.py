"""A published model, downloaded by name, against transformers in float32."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support.hugging_face import logit_gap, their_model, their_tokenizer
from support.runs import ROOT, rows, train_or_error

from torchtrain import load_config
from torchtrain.commands.export import export
from torchtrain.commands.generate import generate
from torchtrain.models.sampling import Sampling

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = "Gravity is the force that, as Newton wrote in 1687,  draws a crème brûlée\n\ttowards the Earth, and"


@pytest.fixture(scope="module")
def reference():
    return their_model(NAME, dtype=torch.float32)


def test_logits_are_transformers_own(reference):
    assert logit_gap(NAME, reference, their_tokenizer(NAME)(TEXT, return_tensors="pt").input_ids) < 1e-3


def test_the_greedy_continuation_is_transformers_own(reference):
    tokenizer = their_tokenizer(NAME)
    ids = reference.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=20, do_sample=False)[0]
    pieces = generate(NAME, TEXT, Sampling(temperature=0), max_new_tokens=20, device="cpu", precision="float32")
    assert TEXT + "".join(pieces) == tokenizer.decode(ids)


def test_import_then_export_gives_back_the_same_tensors_and_ids(tmp_path):
    export(NAME, tmp_path / "out", dtype="bfloat16", shard_mb=100)
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) == 3
    exported = {name: tensor for shard in shards for name, tensor in shard.items()}
    torch.testing.assert_close(exported, load_file(hf_hub_download(NAME, "model.safetensors")), atol=0, rtol=0)
    assert their_tokenizer(tmp_path / "out")(TEXT) == their_tokenizer(NAME)(TEXT)
    config = their_model(tmp_path / "out").config
    assert (config.max_position_embeddings, config.rope_parameters["rope_theta"]) == (8192, 100000)


@pytest.mark.exhaustive
def test_the_shipped_configs_first_loss_is_the_same_on_one_process_dp_2_and_tp_3(ranks, tmp_path, reference):
    tokenizer, prompt, response = their_tokenizer(NAME), "Name a colour.", "Blue, like the sky on a clear day."
    asked = tokenizer(f"<|endoftext|>### Instruction:\n{prompt}\n\n### Response:\n").input_ids
    answered = tokenizer(f"{response}<|endoftext|>").input_ids
    with torch.no_grad():
        labels = torch.tensor([[-100] * len(asked) + answered])
        expected = reference(torch.tensor([asked + answered]), labels=labels).loss.item()

    (tmp_path / "data.jsonl").write_text(f'{{"instruction": "{prompt}", "output": "{response}"}}\n' * 3)
    for size, tp in ((1, 1), (2, 1), (3, 3)):
        keys = {
            "job.dump_folder": str(tmp_path / f"on-{size}"),
            "job.device": "cpu",
            "data.dataset": str(tmp_path / "data.jsonl"),
            "data.shuffle": False,
            "training.steps": 1,
            "training.seq_len": len(asked + answered),  # so that each sequence is one record
            "training.global_batch_size": 2,
            "training.precision": "float32",
            "parallelism.tensor_parallel_degree": tp,
            "validation.fraction": 0.0,
            "checkpoint.enable": False,
        }
        results = ranks(size)(train_or_error, load_config(ROOT / "train_configs/finetune_smollm2.toml", keys))
        ranks(size).close()  # these processes would keep their gigabytes
        assert all(result.finished for result in results)
        assert rows(tmp_path / f"on-{size}")[0]["loss"] == pytest.approx(expected, abs=1e-4)
