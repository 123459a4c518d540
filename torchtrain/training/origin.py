"""Where a run starts: from its own checkpoint, from another run's, from a model's weights, or from the seed."""

import copy
import os
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Self

from torch import nn

from torchtrain.builder import fit_vocabulary, shape_of_source
from torchtrain.checkpoint.changes import refuse_other_run
from torchtrain.checkpoint.find import Found, verified
from torchtrain.checkpoint.manifest import TOKENIZER_FOLDER, Manifest, Progress
from torchtrain.checkpoint.named import checkpoint_at
from torchtrain.checkpoint.tensors import SavedTensors
from torchtrain.config import JobConfig
from torchtrain.config.reading import TokenizerSection
from torchtrain.datasets import Tokenizer
from torchtrain.errors import UserError
from torchtrain.models import LlamaConfig
from torchtrain.optim.update import Optimizer
from torchtrain.pretrained.model_source import ModelSource, open_source
from torchtrain.pretrained.starting_weights import resume_frozen, start_from, stored_state
from torchtrain.runtime.peers import Peers
from torchtrain.training.feed import Feed


@dataclass(frozen=True)
class Origin:
    config: JobConfig
    peers: Peers
    own_model: bool
    found: Found | None = None  # the checkpoint to go on from
    is_branch: bool = False  # whether that is another run's
    source: ModelSource | None = None  # `model.init_from`, for a new run

    @classmethod
    def of(cls, config: JobConfig, found: Found | None, peers: Peers, *, own_model: bool) -> Self:
        """`found` is the run's own checkpoint. Once there is one, `branch_from` and `init_from` are not read."""
        if is_branch := bool(config.checkpoint.branch_from and not found):
            found = _branch_point(config.checkpoint.branch_from or "", peers)
        if found:  # newer defaults do not apply to an old run
            config.job.config_version = min(config.job.config_version, found.manifest.config.job.config_version)
            return cls(config, peers, own_model, found, is_branch)
        name = config.model.init_from
        return cls(config, peers, own_model, source=open_source(name, peers, own_model=own_model) if name else None)

    def shape(self) -> LlamaConfig:
        """Its vocabulary is still to be fitted to the tokenizer."""
        section, found = self.config.model, self.found
        if found is None:
            return shape_of_source(section, self.source.shape) if self.source else section.shape()
        base = found.manifest.shape if self.own_model else found.manifest.llama_shape(found.path)
        shape = section.shape(base if section.init_from else None)
        self._refuse_other_run(found, replace(shape, vocab_size=section.vocab_size or base.vocab_size))
        return shape

    def tokenizer(self) -> TokenizerSection:
        section = self.config.tokenizer
        is_here = section.path and Path(section.path).expanduser().exists()
        # A tokenizer that was trained, downloaded or has since moved is taken from the checkpoint.
        if self.found and section == self.found.manifest.config.tokenizer and not is_here:
            return TokenizerSection(path=str(self.found.path / TOKENIZER_FOLDER))
        if self.source and section.path is None:
            if self.source.tokenizer_path is None:
                raise UserError(
                    f'model.init_from = "{self.config.model.init_from}" has no tokenizer. Set tokenizer.path.'
                )
            return section.model_copy(update={"path": str(self.source.tokenizer_path)})
        return section

    def manifest(self, shape: LlamaConfig, feed: Feed) -> Manifest:
        config, found = self.config, self.found
        shape = fit_vocabulary(shape, config.model, feed.corpus.tokenizer.vocab_size, len(config.tokenizer.add_tokens))
        if found is None:
            progress, inherited = Progress(_new_run_name(self.peers)), self.source.inherited if self.source else {}
        else:
            self._refuse_other_run(found, shape)
            progress, inherited = copy.deepcopy(found.manifest.progress), found.manifest.inherited
            if self.is_branch and config.training.steps <= progress.step:
                raise UserError(
                    f"{found.path} is at step {progress.step}, and a branch goes on from there. "
                    f"Raise {config.training.length_key}."
                )
        return Manifest(progress, config, shape, feed.fingerprints, inherited=inherited)

    def load(self, model: nn.Module, optimizer: Optimizer, manifest: Manifest, tokenizer: Tokenizer) -> Manifest:
        """Fill the model and the optimizer. Returns the manifest with what identifies any frozen weights."""
        if found := self.found:
            manifest = resume_frozen(model, found.path, manifest, self.peers)
            saved = SavedTensors(found.path, self.peers, found.manifest)
            optimizer.prepare_to_load(saved.names, found.manifest.optimizer)
            saved.read({"model": stored_state(model, found.manifest), "optimizer": optimizer.state_dict()})
        elif self.source:
            manifest = start_from(self.source, model, manifest, tokenizer)
        elif not self.own_model:
            model.init_weights(self.config.training.seed)  # type: ignore[operator]
        return manifest

    def _refuse_other_run(self, found: Found, shape: LlamaConfig) -> None:
        refuse_other_run(found.path, found.manifest, self.config, shape, branch=self.is_branch)
        now, before = self.config.optimizer.name, found.manifest.config.optimizer.name
        if now != before and "Muon" in (now, before):
            raise UserError(
                f'cannot go on from {found.path}: optimizer.name is "{now}", and was "{before}", which keeps other '
                f'state. Change that back, or start a new run from its weights with model.init_from = "{found.path}".'
            )


def refuse_branch_into_trunk(config: JobConfig, checkpoints: Path) -> None:
    """By the names alone: NFS would remember a look-up of a folder that rank 0 has yet to make."""
    if name := config.checkpoint.branch_from:
        trunk = Path(os.path.abspath(os.path.expanduser(name.removesuffix("@best"))))
        if trunk == Path(os.path.abspath(config.dump_folder)) or trunk.is_relative_to(os.path.abspath(checkpoints)):
            raise UserError(f'checkpoint.branch_from = "{name}" is this run. Give the branch its own job.dump_folder.')


def _branch_point(name: str, peers: Peers) -> Found:
    """The other run's checkpoint, as the start of a run with a name and metrics of its own."""
    path = None
    with peers.together(f"find {name}"):
        if peers.rank == 0 and not (path := checkpoint_at(Path(name).expanduser())):
            raise UserError(f'checkpoint.branch_from = "{name}" has no checkpoint. Name a dump folder or a checkpoint.')
    path = peers.from_first(path)
    assert path is not None
    manifest = verified(path, peers)
    progress = replace(manifest.progress, run_name=_new_run_name(peers), unwritten_row=None, last_row={}, peaks={})
    return Found(path, replace(manifest, progress=progress))


def _new_run_name(peers: Peers) -> str:
    return peers.from_first(datetime.now().strftime("%Y%m%d-%H%M%S-%f")[:-3])
