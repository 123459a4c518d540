"""The samples that `validation.prompts` asks for, during a run."""

import json
import logging
from itertools import islice, takewhile

from torchtrain.errors import UserError
from torchtrain.evaluation.generation import for_generation, share_out
from torchtrain.models.sampling import Sampling, sample
from torchtrain.pretrained.tokenizer_files import prompt_ids, stop_ids
from torchtrain.startup.run import Run

logger = logging.getLogger(__name__)

_SAMPLE_TOKENS = 64  # each takes a whole forward pass, with all its collectives


def log_samples(run: Run) -> None:
    """Log the greedy text for each of `validation.prompts`. All ranks call this. It changes no state."""
    if not (prompts := run.config.validation.prompts):
        return
    model = for_generation(run.model, run.config.training.seq_len, is_own=bool(run.manifest.own_model))
    tokenizer = run.tokenizer
    stops = stop_ids(tokenizer, run.manifest.inherited.get("generation", {}))
    chat = any(stream.has_examples for stream in run.loader.corpus.at_step(run.progress.step).train.streams)

    def text_after(prompt: str) -> str:
        try:
            ids = prompt_ids(tokenizer, prompt, chat=chat)
            drawn = islice(sample(model, ids, Sampling(temperature=0), tokenizer.vocab_size), _SAMPLE_TOKENS)
            new = list(takewhile(lambda token: token not in stops, drawn))
        except UserError as error:  # a sample is no reason to end a run
            return f"(none: {error})"
        return tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :]

    texts = share_out(text_after, prompts, model, run.mesh, run.peers)
    for prompt, text in zip(prompts, texts, strict=True):
        # As JSON, so that each is one line, and no control character reaches the terminal.
        shown = (json.dumps(each, ensure_ascii=False) for each in (prompt, text))
        logger.info(f"step {run.progress.step} sample: {' -> '.join(shown)}")
