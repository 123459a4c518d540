"""Saving: write aside, flush, publish by one rename when every rank is done, and only then prune."""

import copy
import logging
import threading
import time
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from torchtrain.checkpoint.keeping import is_milestone, would_be_among_best
from torchtrain.checkpoint.manifest import TOKENIZER_FOLDER, Manifest, Progress, describe_file, write_described
from torchtrain.checkpoint.staging import HostCopier
from torchtrain.checkpoint.store import Store
from torchtrain.checkpoint.tensors import OwnShards, SaveAbandoned, State, TensorWriter
from torchtrain.config.saving import CheckpointSection
from torchtrain.datasets import Tokenizer
from torchtrain.errors import TorchtrainError
from torchtrain.files import flush
from torchtrain.runtime.peers import Peers
from torchtrain.threads import in_background

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 30.0  # for a background save, when the run's last one waits. A scheduler may allow no more


class Saver:
    """Writes one checkpoint at a time. Every rank makes the same calls."""

    def __init__(self, config: CheckpointSection, store: Store, tokenizer: Tokenizer, peers: Peers) -> None:
        self.config, self.store, self.tokenizer = config, store, tokenizer
        self.peers = Peers(peers.timeout)  # the background thread's collectives must not mingle with the loop's
        self._tensors, self._copier = TensorWriter(self.peers), HostCopier()
        self._writing: futures.Future[object] | None = None
        self._abandon = threading.Event()
        self._may_abandon, self._best_step = False, 0
        self.files: dict[str, bytes] = {}  # further files for each checkpoint, by name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, TorchtrainError):  # all ranks are here, so the save can finish
            self.wait()

    def save(self, state: State, manifest: Manifest, *, wait: bool = False) -> torch.cuda.Event | None:
        """`wait` is for a run's last save, which a slow one before it must not delay beyond the job's time limit.

        If this returns an event, a GPU is still copying `state["optimizer"]`, and the next update must wait for it.
        """
        shards = OwnShards.of(state, self.peers)
        if wait and self._writing and self._may_abandon:
            futures.wait([self._writing], _SECONDS_TO_FINISH)
            if not self._writing.done():
                self._abandon.set()
        try:
            self.wait()
        except TorchtrainError:  # the run ends, but the fault may have passed, and the weights are good
            self._abandon.clear()
            with suppress(TorchtrainError):
                self._write(shards, manifest)
            raise
        self._abandon.clear()
        manifest, step = copy.deepcopy(manifest), manifest.progress.step
        if wait or not self.config.async_save:
            self._write(shards, manifest)
            return None
        # A forward may change a model's buffers, and even its weights. So those are copied before it.
        overlapped = {name for name in shards.tensors if name.startswith("optimizer.")}
        staged = replace(shards, tensors=self._copier.copy(shards.tensors, overlapped), wait=self._copier.wait)
        self._may_abandon = step != self._best_step and not is_milestone(step, self.config)
        self._writing = in_background(lambda: self._write(staged, manifest))
        return self._copier.copied

    def is_among_best(self, progress: Progress) -> bool:
        """Whether `checkpoint.keep_best` wants this step saved, once its row has been written."""
        is_validated = "val_loss" in progress.last_row and progress.last_row["step"] == progress.step
        if not (self.config.enable and self.config.keep_best and is_validated):
            return False
        futures.wait([self._writing] if self._writing else [])  # any error is left for the save that follows it
        with self.peers.together(f"list {self.store.folder}", patient=True):
            is_better = self.peers.rank == 0 and would_be_among_best(self.store.saved(), progress, self.config)
        (is_better,) = self.peers.any(is_better)
        if is_better:
            self._best_step = progress.step
        return is_better

    def forget_step_0(self) -> None:
        """For a new run. An earlier one that never saved a trained step may have left its first weights."""
        with self.peers.together(f"write to {self.store.folder}", patient=True):
            if self.peers.rank == 0 and self.config.enable and not self.store.steps():
                self.store.sweep()
                if 0 in self.store.saved():
                    self.store.delete(0, "this run starts afresh")

    def note_validation(self, progress: Progress) -> None:
        """Give the checkpoint that the run resumed from the validation that a signal had cut short."""
        self.wait()
        with self.peers.together(f"write to {self.store.path(progress.step)}", patient=True):
            manifest = self.store.saved().get(progress.step) if self.peers.rank == 0 else None
            if manifest:
                self.store.amend(replace(manifest, progress=progress))

    @property
    def failed(self) -> bool:
        """Whether the background save has ended in an error, which `wait` will raise."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, shards: OwnShards, manifest: Manifest) -> None:
        started, step, first = time.perf_counter(), manifest.progress.step, self.peers.rank == 0
        partial = self.store.partial(step)
        task = f"write the checkpoint {partial}"
        try:
            own = self.peers.at_own_pace(task, lambda: self._begin(partial) if first else {})
            own |= self._tensors.write(shards, partial, self._abandon)
            files = {name: facts for part in self.peers.gather(own) for name, facts in part.items()}
            with self.peers.together(task, patient=True):  # deleting a large checkpoint can take minutes
                if first:
                    self.store.publish(replace(manifest, files=files))
                    logger.info(f"saved {self.store.path(step)} in {time.perf_counter() - started:.1f} s")
                    self.store.prune(self.config)
        except SaveAbandoned:
            logger.warning(f"gave up the slow save of step {step}, to save the run's last step sooner")
            if first:
                self.store.sweep()
        except TorchtrainError as error:
            if first:
                self.store.sweep()
            raise TorchtrainError(f"{error}. Earlier checkpoints are intact: fix this, and run again.") from error

    def _begin(self, partial: Path) -> dict[str, dict[str, int]]:
        folder = partial / TOKENIZER_FOLDER
        folder.mkdir(parents=True)
        self.tokenizer.save(folder)
        files = [path for path in folder.rglob("*") if path.is_file()]
        for path in (*files, folder):
            flush(path)
        further = {name: write_described(partial / name, content) for name, content in self.files.items()}
        return further | {path.relative_to(partial).as_posix(): describe_file(path) for path in files}
