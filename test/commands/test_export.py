"""What export writes loads in transformers with no argument, and what was there before is safe."""

import itertools
import json
import resource
import shutil
import signal
import stat
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.crashes import crash_at
from support.hugging_face import (
    SCALING,
    edit_json,
    edit_weights,
    fine_tuning,
    logit_gap,
    save_random_llama,
    their_model,
    their_tokenizer,
)
from support.runs import saved_state, small
from support.texts import CODE, TEXTS

from torchtrain import TorchtrainError, UserError, train
from torchtrain.checkpoint.manifest import MANIFEST, read_manifest
from torchtrain.cli import main
from torchtrain.commands.export import export
from torchtrain.commands.generate import load_model
from torchtrain.datasets import load_tokenizer
from torchtrain.models import Llama, new_model
from torchtrain.pretrained.config_json import config_json
from torchtrain.pretrained.model_source import open_source
from torchtrain.pretrained.weight_files import write_weights

SAMPLING = {"eos_token_id": [1, 8, 9], "do_sample": True, "temperature": 0.6, "top_p": 0.9}  # like Llama 3.1 Instruct's


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run from scratch, with a tokenizer that it trained."""
    folder = tmp_path_factory.mktemp("export")
    (folder / "code.txt").write_text(CODE)
    keys = {"data__dataset": str(folder / "code.txt"), "tokenizer__vocab_size": 2000, "training__steps": 2}
    train(small(folder / "run", **keys, model__rope_theta=500.0, model__rope_scaling=SCALING))
    return folder / "run"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_command_writes_a_folder_that_transformers_loads_and_generates_from(run, tmp_path):
    assert main(["export", str(run), str(tmp_path / "new/out")]) == 0
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out"]
    assert len({stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new/out").iterdir()}) == 1
    model, tokenizer = their_model(tmp_path / "new/out"), their_tokenizer(tmp_path / "new/out")
    assert logit_gap(run, model) < 1e-4
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == 2
    assert model.generate(**tokenizer("def", return_tensors="pt"), max_new_tokens=2)[0, 0] == tokenizer.bos_token_id


def test_the_config_has_transformers_4s_spelling_too(run, tmp_path):
    export(str(run), tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config["torch_dtype"]) == (500, "float32")
    assert config["rope_scaling"] == {"rope_type": "llama3", **SCALING}


def test_a_tokenizer_that_we_trained_gives_our_ids_and_the_text_back(run, tmp_path):
    export(str(run), tmp_path / "out")
    ours, theirs = open_source(str(run)).tokenizer(), their_tokenizer(tmp_path / "out")
    ids = theirs(TEXTS).input_ids
    assert ids == [[ours.bos_id, *each] for each in ours.encode_batch(TEXTS)]
    assert theirs.batch_decode(ids, skip_special_tokens=True) == TEXTS
    assert load_tokenizer(tmp_path / "out").encode_batch(TEXTS) == ours.encode_batch(TEXTS)


def test_the_chat_template_asks_as_training_did(run, tmp_path):
    export(str(run), tmp_path / "out")
    theirs = their_tokenizer(tmp_path / "out")
    roles = ("system", "user", "assistant", "user")
    turns = [{"role": role, "content": content} for role, content in zip(roles, "ABCD", strict=True)]
    text = "<s>A\n\n### Instruction:\nB\n\n### Response:\nC</s>### Instruction:\nD\n\n### Response:\n"
    assert theirs.apply_chat_template(turns, add_generation_prompt=True, tokenize=False) == text
    ours = open_source(str(run)).tokenizer().encode_prompt(turns[:2])
    assert theirs.apply_chat_template(turns[:2], add_generation_prompt=True)["input_ids"] == ours
    assert load_tokenizer(tmp_path / "out").encode_prompt(turns[:2]) == ours


def test_a_fine_tuned_model_keeps_its_context_its_template_and_its_ends_without_its_source(tmp_path):
    save_random_llama(tmp_path / "llama")
    tokenizer = their_tokenizer(tmp_path / "llama")
    tokenizer.add_tokens(["<|end|>"], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "llama")
    edit_json(tmp_path / "llama/config.json", max_position_embeddings=48)  # short of its scaling's reach, as Llama 3.2
    edit_json(tmp_path / "llama/generation_config.json", **SAMPLING)
    train(fine_tuning(tmp_path / "run", tmp_path / "llama", training__steps=1))
    shutil.rmtree(tmp_path / "llama")
    train(fine_tuning(tmp_path / "run", tmp_path / "llama", training__steps=2))
    train(fine_tuning(tmp_path / "again", tmp_path / "run", training__steps=1))
    export(str(tmp_path / "again"), tmp_path / "out")
    model, ends = their_model(tmp_path / "out"), [1, 8, 9, tokenizer.convert_tokens_to_ids("<|end|>")]
    assert model.config.max_position_embeddings == 48
    assert model.generation_config.to_dict().items() >= (SAMPLING | {"eos_token_id": ends}).items()
    assert their_tokenizer(tmp_path / "out").chat_template == tokenizer.chat_template


def test_a_checkpoint_with_no_record_of_its_source_takes_the_tokenizers_context(tmp_path):
    save_random_llama(tmp_path / "llama")
    edit_json(tmp_path / "llama/tokenizer_config.json", model_max_length=4096)
    train(fine_tuning(tmp_path / "run", tmp_path / "llama", training__steps=1))
    checkpoint = tmp_path / "run/checkpoint/step-1"
    (checkpoint / MANIFEST).write_text(replace(read_manifest(checkpoint), inherited={}).to_json())
    assert open_source(str(checkpoint)).context_length == 4096


def test_a_published_model_keeps_its_ends_and_its_sampling(tmp_path):
    save_random_llama(tmp_path / "llama")
    edit_json(tmp_path / "llama/generation_config.json", **SAMPLING)
    export(str(tmp_path / "llama"), tmp_path / "out")
    assert their_model(tmp_path / "out").generation_config.to_dict().items() >= SAMPLING.items()


@pytest.mark.parametrize(("in_config", "to_generate", "expected"), [(7, 7, 7), (7, None, 7), (None, 8, 8)])
def test_a_fine_tuned_model_keeps_its_padding_token(tmp_path, in_config, to_generate, expected):
    save_random_llama(tmp_path / "llama")
    edit_json(tmp_path / "llama/config.json", pad_token_id=in_config)
    edit_json(tmp_path / "llama/generation_config.json", pad_token_id=to_generate)
    train(fine_tuning(tmp_path / "run", tmp_path / "llama", training__steps=1))
    export(str(tmp_path / "run"), tmp_path / "out")
    model = their_model(tmp_path / "out")
    assert (model.config.pad_token_id, model.generation_config.pad_token_id) == (in_config, expected)


@pytest.mark.parametrize("moment", ["_open", "write_json"], ids=["before it is opened", "once it is open"])
def test_an_export_succeeds_while_its_run_prunes(run, tmp_path, monkeypatch, moment):
    old, new = (tmp_path / f"run/checkpoint/step-{step}" for step in (1, 2))
    shutil.copytree(run / "checkpoint/step-2", old)
    module = sys.modules[(open_source if moment == "_open" else export).__module__]
    real = getattr(module, moment)

    def prune_first(*arguments):
        if old.exists():
            shutil.copytree(old, new)
            shutil.rmtree(old)
        return real(*arguments)

    monkeypatch.setattr(module, moment, prune_first)
    assert export(str(tmp_path / "run"), tmp_path / "out", shard_mb=0.1) == (new if moment == "_open" else old)
    export(str(run), tmp_path / "expected", shard_mb=0.1)
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")


def add_to_every_model(monkeypatch):
    """What a fork does that adds a tensor to the model."""
    plain = Llama.__init__

    def with_a_buffer(model, shape):
        plain(model, shape)
        model.norm.extra = torch.nn.Buffer(torch.empty(3, device="meta"))
        model.norm.init["extra"] = 2.5

    monkeypatch.setattr(Llama, "__init__", with_a_buffer)


def test_an_added_tensor_reaches_generate_and_is_never_dropped_or_made_up(run, tmp_path, monkeypatch):
    with monkeypatch.context() as fork:
        add_to_every_model(fork)
        train(small(tmp_path / "fork", training__steps=1))
        assert load_model(open_source(str(tmp_path / "fork"))).norm.extra.tolist() == [2.5] * 3
        with pytest.raises(UserError, match=r"has norm\.extra, which LlamaForCausalLM lacks"):
            export(str(tmp_path / "fork"), tmp_path / "out")
        with pytest.raises(UserError, match=r"lacks model\.norm\.extra"):
            load_model(open_source(str(run)))
    with pytest.raises(UserError, match=r"also has model\.norm\.extra"):
        load_model(open_source(str(tmp_path / "fork")))
    with pytest.raises(UserError, match=r"also has norm\.extra"):
        export(str(tmp_path / "fork"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_hugging_face_folder_fills_only_a_model_with_exactly_its_tensors(run, tmp_path):
    export(str(run), tmp_path / "out")
    source = open_source(str(tmp_path / "out"))
    model = Llama(source.shape)
    del model.norm.weight
    with pytest.raises(UserError, match=r"differ in norm\.weight"):
        source.load_into(model)


def test_a_switch_that_the_config_cannot_state_is_refused(run, tmp_path, monkeypatch):
    unscaled = {"rope_scaling": None, "rope_parameters": None}
    monkeypatch.setattr("torchtrain.commands.export.config_json", lambda *args: config_json(*args) | unscaled)
    with pytest.raises(UserError, match=r"cannot state model\.rope_scaling"):
        export(str(run), tmp_path / "out")


def test_the_flags_set_type_and_context(run, tmp_path):
    export(str(run), tmp_path / "plain")
    assert their_model(tmp_path / "plain").config.max_position_embeddings == 4 * 24  # what its RoPE scaling reaches
    main(["export", str(run), str(tmp_path / "half"), "--dtype=bfloat16", "--context-length=777"])
    plain, half = (load_file(tmp_path / name / "model.safetensors") for name in ("plain", "half"))
    torch.testing.assert_close(half, {name: tensor.bfloat16() for name, tensor in plain.items()}, atol=0, rtol=0)
    model = their_model(tmp_path / "half")
    assert (model.dtype, model.config.max_position_embeddings) == (torch.bfloat16, 777)


def test_only_one_shard_is_in_memory_at_a_time(run, tmp_path):
    source, alive, held = open_source(str(run)), weakref.WeakValueDictionary(), []

    def fill(tensors):
        source.read_whole(tensors)
        alive.update(tensors)
        held.append(sum(tensor.nbytes for tensor in alive.values()))

    (tmp_path / "config.json").touch()
    write_weights(tmp_path, source.shape, fill, torch.float32, 260_000)
    assert max(held) <= 260_000 and sum(held) == 4 * new_model(source.shape).n_parameters > 2 * 260_000


def test_an_earlier_export_is_replaced_only_when_asked_and_then_wholly(run, tmp_path):
    (tmp_path / "out").mkdir()  # an empty folder is no obstacle
    export(str(run), tmp_path / "out", shard_mb=0.1)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="--overwrite"):
        export(str(run), tmp_path / "out")
    assert contents(tmp_path) == before
    main(["export", str(run), str(tmp_path / "out"), "--overwrite"])
    assert [path.name for path in contents(tmp_path) if "safetensors" in path.name] == ["model.safetensors"]


@pytest.mark.parametrize(("out", "named"), [("notes", "holds README.md"), ("notes/README.md", "is a file")])
def test_overwrite_deletes_nothing_that_an_export_did_not_write(run, tmp_path, out, named):
    export(str(run), tmp_path / "notes")
    (tmp_path / "notes/README.md").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match=named):
        export(str(run), tmp_path / out, overwrite=True)
    assert contents(tmp_path) == before


def test_overwrite_keeps_a_users_copy_of_the_weights(run, tmp_path):
    export(str(run), tmp_path)
    (tmp_path / "model-fp8.safetensors").write_bytes(b"mine")
    with pytest.raises(UserError, match=r"holds model-fp8\.safetensors"):
        export(str(run), tmp_path, overwrite=True)


def test_a_full_disk_leaves_the_earlier_export_and_nothing_else(run, tmp_path):
    export(str(run), tmp_path / "out", dtype="bfloat16")
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))  # room for all but the weights
    try:
        with pytest.raises(TorchtrainError, match=r"cannot write .*out: .*too large"):
            export(str(run), tmp_path / "out", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 1


def test_a_stop_signal_leaves_no_folder(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "copymode", lambda *_: signal.raise_signal(signal.SIGTERM))  # after the first shard
    with pytest.raises(SystemExit):
        main(["export", str(run), str(tmp_path / "out")])
    assert not list(tmp_path.iterdir())


def test_two_exports_do_not_share_a_work_folder(run, tmp_path):
    (tmp_path / ".out.partial/new").mkdir(parents=True)
    with pytest.raises(UserError, match="another export"):
        export(str(run), tmp_path / "out")
    assert (tmp_path / ".out.partial/new").exists()


def test_an_export_is_refused_while_another_writes_the_same_folder(run, tmp_path, monkeypatch):
    def second_export(*_):
        with pytest.raises(UserError, match=r"another export to .*out is running\. Wait"):
            export(str(run), tmp_path / "out", overwrite=True)
        refused.append(True)

    refused = []
    monkeypatch.setattr(shutil, "copymode", second_export)
    export(str(run), tmp_path / "out")
    assert refused and [path.name for path in tmp_path.iterdir()] == ["out"]
    assert logit_gap(run, their_model(tmp_path / "out")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("how", "overwrite"), [("kill", False), ("kill", True), ("fail", False), ("fail", True)])
@pytest.mark.exhaustive(but=["kill-True"])
def test_after_a_crash_at_any_file_operation_the_same_export_succeeds(tmp_path, how, overwrite):
    save_random_llama(tmp_path / "llama")
    export(str(tmp_path / "llama"), tmp_path / "earlier", dtype="bfloat16")
    place = tmp_path / "place"

    def work():
        export(str(tmp_path / "llama"), place / "out", shard_mb=0.08, overwrite=overwrite)

    work()
    earlier, expected = contents(tmp_path / "earlier"), contents(place / "out")
    for n in itertools.count():
        shutil.rmtree(place)
        if overwrite:
            shutil.copytree(tmp_path / "earlier", place / "out")
        outcome = crash_at(n, how, work, place)
        if not outcome.operation:
            break
        assert isinstance(outcome.error, TorchtrainError | None), outcome.error
        left = contents(place / "out") or contents(place / ".out.partial/old")
        assert left in (expected, earlier if overwrite else {}), outcome.operation
        if outcome.killed or outcome.error:
            work()
            assert [path.name for path in place.iterdir()] == ["out"], outcome.operation
        assert contents(place / "out") == expected, outcome.operation
    assert n > 20 and outcome.error is None


def test_the_tokenizer_says_whether_a_space_goes_before_a_text(run, tmp_path):
    """llama.cpp reads tokenizer.model, and puts a space after BOS unless this key forbids it."""
    export(str(run), tmp_path / "out")
    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text())["add_prefix_space"] is False
    assert their_tokenizer(tmp_path / "out").tokenize("x") == ["x"]


def test_weights_beyond_float16_are_refused(tmp_path):
    save_random_llama(tmp_path / "llama")
    edit_weights(tmp_path / "llama", {"model.norm.weight": torch.full((32,), -1e5)})
    with pytest.raises(UserError, match=r"norm\.weight is not finite as torch\.float16"):
        export(str(tmp_path / "llama"), tmp_path / "out", dtype="float16")
    assert not (tmp_path / "out").exists()


def test_a_flipped_bit_in_the_checkpoint_is_not_exported(run, tmp_path):
    checkpoint = shutil.copytree(run / "checkpoint/step-2", tmp_path / "run/checkpoint/step-2")
    data = bytearray((checkpoint / "__0_0.distcp").read_bytes())
    weight = saved_state(checkpoint)["model"]["layers.1.attention.wo.weight"]  # the moments are not even read
    data[data.index(weight.numpy().tobytes()) + 100] ^= 1
    (checkpoint / "__0_0.distcp").write_bytes(data)
    with pytest.raises(UserError, match=r"damaged.*__0_0\.distcp"):
        export(str(checkpoint), tmp_path / "out")


def test_a_run_that_brings_yarn_states_the_context_that_it_reaches(tmp_path):
    save_random_llama(tmp_path / "llama")  # of 96 positions
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 80}
    train(fine_tuning(tmp_path / "run", tmp_path / "llama", model__rope_scaling=yarn, training__steps=1))
    main(["export", str(tmp_path / "run"), str(tmp_path / "out")])
    assert their_model(tmp_path / "out").config.max_position_embeddings == 320
