"""The command: read the runs, print them, and draw them."""

import sys
from collections.abc import Sequence
from pathlib import Path

from torchtrain.commands.compare.ranking import rank_runs
from torchtrain.errors import UserError, import_extra, printable


def compare(names: Sequence[str], metric: str | None, x: str, out: str | None, *, as_json: bool) -> None:
    if out is not None:
        if Path(out).suffix.lower() not in (".png", ".svg"):
            raise UserError(f"--out {out} should end in .png or .svg.")
        import_extra("matplotlib", "plot", "--out")
    ranking = rank_runs(names, metric, x)
    print(ranking.to_json() if as_json else ranking.table(), flush=True)
    if caveat := ranking.caveat():
        print(f"warning: {caveat}", file=sys.stderr)
    if out is not None:
        from torchtrain.commands.compare.picture import draw

        draw(ranking, x, Path(out).expanduser())
        print(printable(f"drew {out}"), file=sys.stderr)
