"""Runs functions on real ranks. A pool of ranks is started once for each size, and takes many calls."""

import faulthandler
import multiprocessing
import os
import pickle
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

TIMEOUT = 300

# Ranks fork from one process that has imported torch, which saves each of them several seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torchtrain.training.loop", "torch._dynamo", "torch.utils.tensorboard", "pytest"])


class Pool:
    """`pool(function, *args)` gives each rank's result, in rank order."""

    def __init__(self, size, device, folder):
        self.size, self.device, self.folder = size, device, folder
        self.processes, self.pipes, self.starts = [], [], 0

    def __call__(self, function, *args, **kwargs):
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        results = {}
        try:
            while len(results) < self.size:
                ready = wait([pipe for pipe in self.pipes if pipe not in results], TIMEOUT)
                assert ready, f"the ranks gave no answer in {TIMEOUT} s"
                for pipe in ready:
                    ok, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert ok, f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()  # the other ranks may be waiting in a collective
            raise
        return [results[pipe] for pipe in self.pipes]

    def _start(self):
        self.starts += 1
        store = f"file://{self.folder}/store-{self.starts}"
        for rank in range(self.size):
            ours, theirs = _context.Pipe()
            arguments = (rank, self.size, self.device, store, dict(os.environ), theirs)
            self.processes.append(_context.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


def _serve(rank, size, device, store, environment, pipe):
    faulthandler.enable()
    os.environ.update(environment)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store, timedelta(seconds=TIMEOUT), size, rank)
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            answer = pickle.dumps((True, function(*args, **kwargs)))
        except BaseException:
            answer = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(answer)
