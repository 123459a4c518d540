"""DPO's reference. Unless it is the model without its adapters, its log-probabilities are computed once and kept.

They go by a digest of each pair's tokens, and lie in the run's checkpoints. So no mesh, order or stage bears on them.
"""

import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import islice

import numpy as np
import torch
from torch import nn

from torchtrain.checkpoint.manifest import BASE, DamagedCheckpoint, read_verified
from torchtrain.config.degrees import ceil_div
from torchtrain.datasets import MicroBatch, Samples
from torchtrain.errors import UserError
from torchtrain.objectives.batch import Batch, prefetch
from torchtrain.objectives.dpo import LogProbs
from torchtrain.objectives.pair_rows import Pairs
from torchtrain.parallelisms import data_rank_and_size
from torchtrain.parallelisms.fsdp import evaluating
from torchtrain.pretrained.frozen_base import BaseRecord
from torchtrain.pretrained.model_source import open_base
from torchtrain.pretrained.saved_adapters import STARTED_AS_BASE, token_rows_of
from torchtrain.runtime.peers import Peers
from torchtrain.startup.build import build_model
from torchtrain.startup.frozen_models import Setting, load_frozen
from torchtrain.startup.run import Run
from torchtrain.startup.weights import load_source

logger = logging.getLogger(__name__)

FILE = "reference.bin"  # in a checkpoint
_ROW = np.dtype([("digest", "V16"), ("log_probs", "<f8", 2)])
_START = "start"  # in a manifest's `inherited`: the record of `model.init_from`, where BASE is not that
_SECONDS_A_LINE = 60


def reference_of_run(run: Run) -> LogProbs | None:
    """For all pairs that the run has yet to train or validate on. None if it needs none. All ranks call this."""
    config, manifest, source = run.config, run.manifest, run.origin.source
    name = config.objective.reference
    if name is None and config.lora.rank and manifest.inherited.get(STARTED_AS_BASE):
        return None
    if source and name is None:
        record = BaseRecord.new(str(config.model.init_from), source.folder, source.fingerprint(), source.shape.backend)
        manifest.inherited[_START] = asdict(record)
    with closing(prefetch(_batches_to_come(run), run.device, manifest.shape.vocab_size)) as steps:
        kept = reference_log_probs(Setting.of(run), steps, untrained=None if run.origin.found else run.model)
    run.saver.files[FILE] = np.array(list(kept.items()), _ROW).tobytes()
    return kept


def reference_log_probs(setting: Setting, steps: Iterable[list[Batch]], untrained: nn.Module | None = None) -> LogProbs:
    """Those in the checkpoint, and of any other pairs in `steps`. `untrained` is the starting model, if at hand."""

    def load() -> nn.Module:
        if setting.config.objective.reference:
            return load_frozen(setting, "reference")
        return _starting_model(setting) if untrained is None else untrained

    kept = _saved(setting)
    _complete(kept, steps, load, setting.peers, share_prompts=not setting.has_own_model)
    return kept


def _saved(setting: Setting) -> LogProbs:
    found = setting.found
    if found is None or found.manifest.config.objective.reference != setting.config.objective.reference:
        return {}
    try:
        rows = np.frombuffer(read_verified(found.path, found.manifest, FILE), _ROW)
    except (DamagedCheckpoint, OSError):  # it has none, or its run has pruned it by now
        rows = np.zeros(0, _ROW)
    if "reference" in found.manifest.fingerprints:
        setting.fingerprints["reference"] = found.manifest.fingerprints["reference"]
    if setting.peers.any(not len(rows))[0]:
        return {}
    return dict(zip(rows["digest"].tolist(), rows["log_probs"].tolist(), strict=True))


def _complete(
    kept: LogProbs, steps: Iterable[list[Batch]], load: Callable[[], nn.Module], peers: Peers, *, share_prompts: bool
) -> None:
    """Add what `kept` lacks of all ranks' pairs. The reference is loaded only if it lacks any, and freed again."""
    model, before, last_line = None, len(kept), time.monotonic()
    with ExitStack() as stack:
        for batches in steps:
            all_pairs = [Pairs(batch) for batch in batches]
            is_new = peers.any(*(any(digest not in kept for digest in each.digests()) for each in all_pairs))
            if not any(is_new):
                continue
            if model is None:
                logger.info("computing the reference's log-probabilities, once for each pair")
                model = load()
                stack.enter_context(evaluating(model))
            new = [pairs for pairs, is_needed in zip(all_pairs, is_new, strict=True) if is_needed]
            values = torch.cat([pairs.log_probs(model, share_prompts=share_prompts) for pairs in new]).tolist()
            digests = [digest for pairs in new for digest in pairs.digests()]
            for theirs in peers.gather(dict(zip(digests, values, strict=True))):
                kept |= {digest: value for digest, value in theirs.items() if digest not in kept}
            if time.monotonic() - last_line > _SECONDS_A_LINE:
                logger.info(f"the reference has read {len(kept) - before:,} pairs")
                last_line = time.monotonic()
    if model is not None:
        del model
        gc.collect()  # its hooks refer to it


def _starting_model(setting: Setting) -> nn.Module:
    """The model that the checkpoint's run had before its first step."""
    found = setting.found
    if found is None or found.manifest.config.objective.name != "dpo" or found.manifest.config.objective.reference:
        raise UserError("DPO's rewards are measured against another model. Name it in objective.reference.")
    manifest, run = found.manifest, found.manifest.config
    problem = f"{found.path} lacks the reference's log-probabilities of some of these pairs"
    fix = "or set objective.reference to that model"
    if manifest.own_model:
        raise UserError(f"{problem}, and it started from a user's own model. Keep to the run's first pairs, {fix}.")
    keys = {"model": run.model, "lora": run.lora, "tokenizer": run.tokenizer, "training.seed": run.training.seed}
    config, source = setting.config.replace(keys), None
    if recorded := manifest.inherited.get(_START) or manifest.inherited.get(BASE):
        try:
            source = open_base(found.path, BaseRecord(**recorded), setting.peers)
        except UserError:
            gone = f"the model that it started from is gone from {recorded['folder']}, or has changed"
            raise UserError(f"{problem}, and {gone}. Put it back, {fix}.") from None
    elif run.model.init_from:
        raise UserError(f"{problem}, and its starting model is not on record. Keep to your own objective, {fix}.")
    model = build_model(manifest.shape, config, setting.mesh, setting.device, token_rows_of(manifest))
    if source:
        load_source(source, model, config, setting.tokenizer, token_rows_of(manifest))
    else:
        model.init_weights(run.training.seed)
    setting.peers.limit_waits(setting.mesh, model)
    return model


def _batches_to_come(run: Run) -> Iterator[list[MicroBatch]]:
    """First as training and validation will batch them, so that the first margins are 0 in any precision."""
    loader, step = run.loader, run.progress.step + 1
    rank, size = data_rank_and_size(run.mesh, run.config.parallelism.context_parallel_degree)

    def in_order(samples: Samples, source: int, steps: int | None = None) -> Iterator[list[MicroBatch]]:
        return loader.validation_batches(samples, step, source=source, steps=steps, rank=rank, size=size)

    steps, corpus = run.config.validation.steps, loader.corpus
    for samples in [] if corpus.validation is None else [corpus.validation, *corpus.also_held_out]:
        for source in range(len(samples.streams)):
            yield from in_order(samples, source, steps)
            if steps and len(samples.streams) > 1:  # as for a small source that they pass by
                yield from islice(in_order(samples, source), steps)
    # Each later step would repeat pairs, unless it is of a later stage or the sources have weights.
    an_epoch = ceil_div(len(loader.leg(step).samples), loader.batch_size(min(step, loader.steps)))
    with closing(loader.batches(rank, size)) as batches:
        yield from islice(batches, an_epoch)
    if step + an_epoch <= loader.steps:
        for leg in loader.legs:
            if loader.leg(step).from_step <= leg.from_step <= loader.steps:
                for source in range(len(leg.samples.streams)):
                    yield from in_order(leg.samples, source)
