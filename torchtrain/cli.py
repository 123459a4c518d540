"""The `torchtrain` command: arguments in, one library call, exit status out. torch is imported only where needed."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torchtrain
from torchtrain.config import JobConfig, dump_config, load_config
from torchtrain.config.flags import parse_flags
from torchtrain.config.reference import help_text
from torchtrain.errors import UserError
from torchtrain.runtime.environment import launched
from torchtrain.runtime.logs import set_up_logging
from torchtrain.runtime.program import program


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def main(argv: Sequence[str] | None = None) -> int:
    with program():
        # What the parser does not know is CONFIG and its flags, which the config reads itself.
        options, rest = _parser().parse_known_args(argv)
        return options.run(options, rest)


def config_from_command_line() -> JobConfig:
    """For a script such as train.py: `[CONFIG] [flags]`, with `--help`."""
    return load_config(_Parser(**_takes_config("%(prog)s")).parse_known_args()[1])


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torchtrain", description=torchtrain.__doc__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, run: Callable[[argparse.Namespace, list[str]], int], **settings: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, **settings)
        command.set_defaults(run=run)
        return command

    train = add("train", _train, **_takes_config("torchtrain train"))
    train.add_argument(
        "--nproc", type=_count, metavar="N", help="ranks (default: dp x tp if both are fixed, else the GPUs, else 2)"
    )
    train.add_argument("--script", help="run this on each rank, such as your own copy of train.py")
    train.add_argument("--default-config", metavar="CONFIG", help="use this if no CONFIG is given")
    config = add("config", _config, **_takes_config("torchtrain config"))
    config.add_argument("--schema", action="store_true", help="print the JSON Schema instead")
    prepare = add("prepare", _prepare, **_takes_config("torchtrain prepare"))
    prepare.add_argument("--show", type=_count, metavar="N", help="print the first N documents, decoded from the cache")
    return parser


def _takes_config(command: str) -> dict[str, Any]:
    return {
        "usage": f"{command} [CONFIG] [options] [--section.key VALUE ...]",
        "epilog": help_text().replace("%", "%%"),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, at least 1")
    return int(text)


def _train(options: argparse.Namespace, rest: list[str]) -> int:
    """train on this machine"""
    if options.default_config and parse_flags(rest)[0] is None:
        rest = [f"--job.config_file={options.default_config}", *rest]
    config = load_config(rest)
    if not launched():
        from torchtrain.launch.local import count_processes, launch_local

        n_processes = count_processes(config, options.nproc)
        if options.script or n_processes > 1:
            command = [options.script] if options.script else ["-m", "torchtrain", "train"]
            return launch_local([*command, *rest], n_processes)
    torchtrain.train(config)
    return 0


def _config(options: argparse.Namespace, rest: list[str]) -> int:
    """check a config, but not the files that it names, and print it resolved"""
    config = load_config(rest)
    sys.stdout.write(
        json.dumps(JobConfig.model_json_schema(), indent=2) + "\n" if options.schema else dump_config(config)
    )
    return 0


def _prepare(options: argparse.Namespace, rest: list[str]) -> int:
    """build the token cache ahead of training; the ranks of a launcher share the work"""
    from torchtrain.prepare import prepare

    config = load_config(rest)
    set_up_logging()
    for document in prepare(config, show=options.show or 0):
        print(document, end="\n\n")
    return 0
