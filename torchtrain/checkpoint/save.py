"""Saving: write aside, flush, publish by one rename when every rank is done, and only then prune."""

import copy
import logging
import shutil
import time
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from torchtrain.checkpoint.manifest import MANIFEST, TOKENIZER_FOLDER, Manifest, describe_file
from torchtrain.checkpoint.store import Store
from torchtrain.checkpoint.tensors import State, host_copy, write_tensors
from torchtrain.config.saving import CheckpointSection
from torchtrain.errors import TorchtrainError
from torchtrain.files import flush, replace_text
from torchtrain.runtime.peers import Peers
from torchtrain.threads import in_background

logger = logging.getLogger(__name__)


class Saveable(Protocol):
    def save(self, folder: Path) -> object: ...


class Saver:
    """Writes one checkpoint at a time. Every rank makes the same calls."""

    def __init__(self, config: CheckpointSection, store: Store, tokenizer: Saveable, peers: Peers) -> None:
        self.config, self.store, self.tokenizer = config, store, tokenizer
        self.peers = Peers(peers.timeout)  # the background thread's collectives must not mingle with the loop's
        self._writing: Future[object] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, TorchtrainError):  # all ranks are here, so the save can finish
            self.wait()

    def save(self, state: State, manifest: Manifest, *, wait: bool = False) -> None:
        self.wait()
        manifest = copy.deepcopy(manifest)
        if wait or not self.config.async_save:
            self._write(state, manifest)
        else:
            staged = host_copy(state)
            self._writing = in_background(lambda: self._write(staged, manifest))

    @property
    def failed(self) -> bool:
        """Whether the background save has ended in an error, which `wait` will raise."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, state: State, manifest: Manifest) -> None:
        started, step, first = time.perf_counter(), manifest.progress.step, self.peers.rank == 0
        partial = self.store.partial(step)
        task = f"write the checkpoint {partial}"
        try:
            with self.peers.together(task):
                if first:
                    (partial / TOKENIZER_FOLDER).mkdir(parents=True)
                    self.tokenizer.save(partial / TOKENIZER_FOLDER)
            write_tensors(state, partial, self.peers)
            with self.peers.together(task):
                own = list(partial.glob(f"__{self.peers.rank}_*.distcp"))
                if first:
                    own += [partial / ".metadata", *(partial / TOKENIZER_FOLDER).iterdir()]
                    for path in (*own, partial / TOKENIZER_FOLDER):
                        flush(path)
                files = {path.relative_to(partial).as_posix(): describe_file(path) for path in own}
            files = {name: facts for part in self.peers.gather(files) for name, facts in part.items()}
            with self.peers.together(task, patient=True):  # deleting a large checkpoint can take minutes
                if first:
                    replace_text(partial / MANIFEST, replace(manifest, files=files).to_json())
                    self.store.publish(step)
                    self.store.prune(self.config.keep_latest_k)
        except TorchtrainError as error:
            if first:
                shutil.rmtree(partial, ignore_errors=True)
            raise TorchtrainError(f"{error}. Earlier checkpoints are intact: mend this, and run again.") from error
        logger.info(f"saved {self.store.path(step)} in {time.perf_counter() - started:.1f} s")
