"""`torchtrain generate`: text from a model, on one device."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

import torch
from torch import Tensor

from torchtrain.builder import allocate, new_model
from torchtrain.config.schema import Precision
from torchtrain.datasets import Tokenizer
from torchtrain.errors import UserError
from torchtrain.models import KVCache, Llama
from torchtrain.pretrained.model_source import ModelSource, open_source
from torchtrain.pretrained.tokenizer_files import opening_ids
from torchtrain.runtime.device import compute_dtype, device_type

_PROMPT_CHUNK = 512  # tokens read at once, since each gets a row of logits


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8  # 0 takes the likeliest token
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        for flag, value, fits, wanted in (
            ("temperature", self.temperature, 0 <= self.temperature < torch.inf, "at least 0, which is greedy"),
            ("top-k", self.top_k, self.top_k >= 0, "at least 1, or 0 for off"),
            ("top-p", self.top_p, 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", self.seed, 0 <= (self.seed or 0) < 2**63, "from 0 to 2**63 - 1"),
        ):
            if not fits:
                raise UserError(f"--{flag} {value} should be {wanted}.")

    def probabilities(self, logits: Tensor) -> Tensor:
        """Temperature, then top-k, then top-p, in transformers' order."""
        logits, order = logits.double().sort(descending=True, stable=True)
        kept = logits[: (self.top_k or None) if self.temperature else 1]
        shares = ((kept - kept[0]) / (self.temperature or 1)).softmax(0)
        shares = shares.where(shares.cumsum(0) - shares < self.top_p, 0)
        return torch.zeros_like(logits).scatter(0, order[: len(shares)], shares / shares.sum())


def generate(
    name: str,
    prompt: str,
    sampling: Sampling,
    *,
    max_new_tokens: int = 200,
    chat: bool = False,
    device: str = "auto",
    precision: Precision = "auto",
) -> Iterator[str]:
    """The text that follows `prompt`, piece by piece; with `chat`, the response to it as an instruction."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise UserError("--prompt is not valid UTF-8. Check the terminal's encoding.")
    kind = device_type(device, 1)
    source = open_source(name)
    tokenizer = source.tokenizer()
    stops = source.stop_ids(tokenizer)
    if chat:
        ids = tokenizer.encode_prompt(prompt)
    else:
        ids = opening_ids(tokenizer, source.tokenizer_path or source.folder) + tokenizer.encode(prompt)
    # With nothing else to go on from, a text begins where another has ended.
    if not (ids := ids or stops[:1]):
        raise UserError("the prompt has no tokens, and the tokenizer no BOS or EOS to start from. Give a --prompt.")
    model = load_model(source, kind, compute_dtype(precision, kind))
    tokens = islice(sample(model, ids, sampling, tokenizer.vocab_size), max_new_tokens)
    return stream_text(tokenizer, ids, takewhile(lambda token: token not in stops, tokens))


def load_model(source: ModelSource, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Llama:
    """The whole model on one device, from a source that was opened with no peers."""
    model = allocate(new_model(source.shape).to(dtype).requires_grad_(False), device).eval()
    source.load_into(model)
    return model


@torch.no_grad()
def sample(model: Llama, prompt: list[int], sampling: Sampling, n_pieces: int) -> Iterator[int]:
    """Tokens without end. The embedding may have more rows than the tokenizer's `n_pieces`; those are never drawn."""
    generator = torch.Generator()
    if sampling.seed is None:
        generator.seed()
    else:
        generator.manual_seed(sampling.seed)
    cache, unread = [KVCache() for _ in model.layers], prompt
    while True:
        for chunk in torch.tensor([unread], device=model.output.weight.device).split(_PROMPT_CHUNK, dim=1):
            logits = model(chunk, cache=cache)[0, -1, :n_pieces]
        logits = logits.cpu()  # so that a seed draws the same numbers on any device
        if not logits.isfinite().all():
            raise UserError(f"the model's logits are not finite in {logits.dtype}. Try --precision float32.")
        unread = [int(torch.multinomial(sampling.probabilities(logits), 1, generator=generator))]
        yield unread[0]


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Tokens are decoded with all before them, as one alone may lose its leading space or be a part of a character."""
    ids, text = list(prompt), tokenizer.decode(prompt)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        if not text.endswith("\ufffd"):
            yield text[shown:]
            shown = len(text)
    yield text[shown:]
