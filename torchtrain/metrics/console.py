"""A row as one log line."""

from datetime import timedelta

from torchtrain.metrics.meter import Row

_CYAN, _GREEN, _YELLOW, _BLUE, _MAGENTA, _PLAIN = 36, 32, 33, 34, 35, 39


def format_row(row: Row, last_step: int, colour: bool) -> str:
    memory = next(value for tag, value in row.items() if tag.startswith("memory_peak/"))
    left = timedelta(seconds=round(row["step_seconds"] * (last_step - row["step"])))
    parts = [
        (_CYAN, f"step: {row['step']:>{len(str(last_step))}}"),
        (_GREEN, f"loss: {row['loss']:7.4f}"),
        (_YELLOW, f"grad_norm: {row['grad_norm']:.4f}  lr: {row['lr']:.4e}"),
        (_BLUE, f"tokens/s: {row['tokens_per_s']:,.0f}  mfu: {format(row['mfu'], '.1%') if 'mfu' in row else 'n/a'}"),
        (_MAGENTA, f"memory: {memory:.2f} GiB"),
        (_PLAIN, f"iter: {row['step_seconds']:.3f} s  data: {row['data_seconds']:.4f} s  left: {left}"),
    ]
    if "val_loss" in row:
        parts.append((_GREEN, f"val_loss: {row['val_loss']:.4f}  val_perplexity: {row['val_perplexity']:.2f}"))
    return "  ".join(f"\033[{code}m{text}\033[0m" if colour else text for code, text in parts)
