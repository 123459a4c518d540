"""The `torchtrain` command: arguments in, one library call, exit status out. torch is imported only where needed."""

import argparse
import json
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torchtrain
from torchtrain.commands.plan.cluster import Cluster
from torchtrain.config import JobConfig, dump_config, load_config
from torchtrain.config.defaults import open_keys
from torchtrain.config.flags import parse_flags, take_operand
from torchtrain.config.reference import help_text
from torchtrain.errors import NeedsScript, UserError, printable
from torchtrain.launch.script import Script
from torchtrain.metrics.hardware import GPU_TYPES
from torchtrain.runtime.environment import launched
from torchtrain.runtime.logs import set_up_logging
from torchtrain.runtime.malloc import malloc_variables
from torchtrain.runtime.program import Parser, discard_output, program, term_as_interrupt

_DTYPES = ["float32", "bfloat16", "float16"]
_RUN = "a dump folder, a checkpoint, a Hugging Face folder or name"


def main(argv: Sequence[str] | None = None, own: Script | None = None) -> int:
    words, own = list(sys.argv[1:] if argv is None else argv), own or Script()
    with program():
        if own.keywords and _names_no_command(words):
            words = ["train", *words]
        # What the parser does not know is CONFIG and its flags, which the config reads itself.
        options, rest = _parser(own).parse_known_args(words)
        try:
            return options.run(options, rest)
        except NeedsScript as error:
            if own.model:
                raise
            raise UserError(f"{error} Run: python YOUR_SCRIPT.py {shlex.join(words)}") from None


def _names_no_command(words: list[str]) -> bool:
    """Launchers call a script as they call train.py, with only CONFIG and its flags."""
    if not words:
        return launched()
    return words[0] not in ("-h", "--help") and not words[0].isalpha()


def config_from_command_line() -> JobConfig:
    """For a script such as train.py: `[CONFIG] [flags]`, with `--help`."""
    return load_config(Parser(**_takes_config("%(prog)s")).parse_known_args()[1])


def _parser(own: Script) -> argparse.ArgumentParser:
    parser = Parser(prog=own.typed().replace("%", "%%"), description=torchtrain.__doc__)
    parser.set_defaults(own=own)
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
    train.add_argument("--launcher", choices=["torchrun", "monarch"], default="torchrun", help="what starts the ranks")
    train.add_argument("--default-config", metavar="CONFIG", help="use this if no CONFIG is given")
    config = add("config", _config, **_takes_config("torchtrain config"))
    config.add_argument("--schema", action="store_true", help="print the JSON Schema instead")
    prepare = add("prepare", _prepare, **_takes_config("torchtrain prepare"))
    prepare.add_argument("--show", type=_count, metavar="N", help="print the first N documents, decoded from the cache")
    prepare.add_argument(
        "--out", metavar="DIR", help="also write a folder, here or in a bucket, that trains on its own"
    )
    data = add("data", _data, **_takes_config("torchtrain data"))
    data.usage = "torchtrain data [CONFIG | RUN] [options] [--section.key VALUE ...]"
    data.add_argument("--step", type=_count, metavar="N", help="show that step's sequences, with their targets marked")
    data.add_argument("--json", action="store_true", help="print JSON, and no log")
    _add_comparing_commands(add)
    _add_model_commands(add)
    plan = add("plan", _plan, **_takes_config("torchtrain plan --gpus N --gpu-type T"))
    plan.add_argument("--gpus", type=_count, required=True, metavar="N", help="GPUs in the whole job")
    plan.add_argument("--gpu-type", metavar="T", help=", ".join(GPU_TYPES))
    plan.add_argument("--gpu-memory", type=float, metavar="GIB", help="memory of a GPU that is not listed")
    plan.add_argument("--gpus-per-node", type=_count, default=8, metavar="N", help="default: %(default)s")
    plan.add_argument("--json", action="store_true", help="print the rows as a JSON list")
    plan.add_argument("--simulate", action="store_true", help="also measure the config's real step, on fake tensors")
    plan.add_argument("--rank", type=int, metavar="R", help="the rank to simulate (default: 0, which holds the most)")
    plan.add_argument(
        "--network", type=float, metavar="GB/S", help="a GPU's bandwidth to other nodes (default: by type)"
    )
    check = add("check", _check, **_takes_config("torchtrain check"))
    check.add_argument(
        "--nproc", type=_count, metavar="N", help="ranks (default: the GPUs if there are several, else 4)"
    )
    check.add_argument("--gpus", type=_count, metavar="N", help="run CONFIG as one rank of a job on this many GPUs")
    check.add_argument("--only", action="append", default=[], metavar="TEXT", help="the parts with this in their name")
    check.add_argument("--json", action="store_true", help="print a JSON list of name, status and detail")
    return parser


def _add_comparing_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    sweep = add("sweep", _sweep, **_takes_config("torchtrain sweep --over KEY=A,B"))
    sweep.add_argument(
        "--over", action="extend", nargs="+", required=True, metavar="KEY=A,B", help="a key's values; may be repeated"
    )
    sweep.add_argument("--index", type=int, metavar="N", help="train only this run, counted from 0")
    sweep.add_argument("--nproc", type=_count, metavar="N", help="ranks of each run, as for train")
    sweep.add_argument("--script", help="run this on each rank, as for train")
    compare = add("compare", _compare)
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a dump folder, or a folder of them")
    compare.add_argument("--metric", metavar="NAME", help="default: val_loss if all runs have it, else loss")
    compare.add_argument("--x", choices=["step", "tokens", "time"], default="step", help="the curves' horizontal axis")
    compare.add_argument("--out", metavar="FILE", help="draw the curves, as .png or .svg")
    compare.add_argument("--json", action="store_true", help="print a JSON list, best first")


def _add_model_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    evaluate = add("eval", _eval, **_takes_config("torchtrain eval RUN"))
    generate, chat, export = add("generate", _generate), add("chat", _chat), add("export", _export)
    for command in (generate, chat, export):  # eval finds its own, as argparse would take a config flag's value for it
        command.add_argument("name", metavar="RUN", help=_RUN)
        command.add_argument(
            "--checkpoint.allow_changed_model",
            dest="allow_changed_model",
            action="store_true",
            help="load a checkpoint even if the code that trained it computed something else",
        )
    evaluate.add_argument("--nproc", type=_count, metavar="N", help="ranks (default: the fewest for the flags' mesh)")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object, and no log")
    evaluate.add_argument("--tasks", metavar="A,B", help="score these tasks of lm-evaluation-harness instead")
    evaluate.add_argument("--task-path", metavar="DIR", help="a folder with more tasks, as YAML files")
    evaluate.add_argument("--limit", type=_count, metavar="N", help="score only the first N documents of each task")
    evaluate.add_argument("--num-fewshot", type=int, metavar="N", help="examples in a prompt (default: the task's)")
    evaluate.add_argument("--chat", action="store_true", default=None, help="put the tasks in the chat template")
    generate.add_argument("--prompt", metavar="TEXT", help="the text to continue (default: standard input, if a pipe)")
    generate.add_argument("--chat", action="store_true", help="answer the prompt as an instruction, as in training")
    chat.add_argument("--system", metavar="TEXT", help="a system message to open the conversation with")
    for command, most in ((generate, 200), (chat, 1024)):
        command.add_argument("--tools", metavar="FILE", help="a JSON list of the tools that the model may call")
        command.add_argument("--max-new-tokens", type=_count, default=most, metavar="N", help="default: %(default)s")
        command.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
        command.add_argument("--top-k", type=int, default=0, metavar="K", help="draw from the K likeliest tokens")
        command.add_argument("--top-p", type=float, default=1.0, metavar="P", help="draw from the top P of probability")
        command.add_argument("--seed", type=int, help="repeat a sample (default: a new one each time)")
        command.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto", help="as job.device")
        command.add_argument("--precision", choices=["auto", *_DTYPES], default="auto", help="as training.precision")
    export.add_argument("--adapter", action="store_true", help="write LoRA's adapters for peft, not merged weights")
    export.add_argument("out", metavar="OUT", help="the folder to write")
    export.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: float32, which loses nothing")
    export.add_argument("--shard-mb", type=_count, default=2000, metavar="N", help="MB a file (default: %(default)s)")
    export.add_argument("--context-length", type=_count, metavar="N", help="state this as max_position_embeddings")
    export.add_argument("--average", type=_count, default=1, metavar="N", help="the mean of the last N checkpoints")
    export.add_argument("--text-only", action="store_true", help="leave out a vision tower and other untrained parts")
    export.add_argument("--plain", action="store_true", help="only tensors and tokenizer, for an edited model")
    export.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT")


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
        from torchtrain.launch.local import count_processes, launch_alone, launch_local

        n_processes = count_processes(config, options.nproc)
        command = partial(options.own.command, "train", options.script)
        if options.launcher == "monarch":
            from torchtrain.launch.monarch.job import launch

            return launch([f"--nproc-per-node={n_processes}", *command(), *rest])
        if options.script or n_processes > 1:
            return launch_local([*command(), *rest], n_processes)
        if malloc_variables() and options.own.program:  # only a new process can take them
            return launch_alone([*command(), *rest])
    torchtrain.train(config, **options.own.keywords)
    return 0


def _config(options: argparse.Namespace, rest: list[str]) -> int:
    """check a config, but not the files that it names, and print it resolved"""
    config = load_config(rest)
    if options.schema:
        print(json.dumps(JobConfig.model_json_schema(), indent=2))
    else:
        for note in config.notes:
            print(printable(f"# {note}"))
        if keys := open_keys(config):
            print(f"# chosen at the start, if model.init_from has published weights: {', '.join(keys)}")
        print(printable(dump_config(config)), end="")
    return 0


def _prepare(options: argparse.Namespace, rest: list[str]) -> int:
    """build the token cache ahead of training; the ranks of a launcher share the work"""
    from torchtrain.commands.prepare import prepare

    config = load_config(rest)
    set_up_logging()
    for document in prepare(config, show=options.show or 0, out=options.out):
        print(printable(document), end="\n\n")
    return 0


def _data(options: argparse.Namespace, rest: list[str]) -> int:
    """lengths, padding and what was left out of a config's or a run's data; or one step's sequences"""
    from torchtrain.commands.show_data import show_data

    if not options.json:
        set_up_logging()
    show_data(rest, options.step, as_json=options.json)
    return 0


def _sweep(options: argparse.Namespace, rest: list[str]) -> int:
    """train each combination of some keys' values, then compare the runs"""
    from torchtrain.commands.sweep import sweep

    set_up_logging()
    files = [word for word in options.over if word.endswith(".toml") and "=" not in word]  # CONFIG, after an --over
    over = [word for word in options.over if word not in files]
    command = options.own.command("train", options.script)
    return sweep([*files, *rest], over, index=options.index, n_processes=options.nproc, command=command)


def _compare(options: argparse.Namespace, rest: list[str]) -> int:
    """the keys in which runs differ, their last and best values, and their curves"""
    _refuse(rest, "compare")
    from torchtrain.commands.compare.comparison import compare

    compare(options.runs, options.metric, options.x, options.out, as_json=options.json)
    return 0


def _eval(options: argparse.Namespace, rest: list[str]) -> int:
    """loss and perplexity on --data.dataset or on what CONFIG or the run holds out; or task scores"""
    name, rest = take_operand(rest)
    if name is None:
        raise UserError(f"eval needs RUN: {_RUN}.")
    from torchtrain.commands.evaluate import eval_command

    for_tasks = {key: getattr(options, key) for key in ("tasks", "task_path", "limit", "num_fewshot", "chat")}
    return eval_command(name, rest, for_tasks, options.own, n_processes=options.nproc, as_json=options.json)


def _generate(options: argparse.Namespace, rest: list[str]) -> int:
    """continue a text, or answer an instruction"""
    _refuse(rest, "generate")
    from torchtrain.commands.generate import generate, piped_prompt

    settings = _for_sampling(options)
    prompt = piped_prompt() if options.prompt is None else options.prompt
    chat = options.chat or options.tools is not None
    text = generate(options.name, prompt, chat=chat, **settings)
    return _stream(chain([] if chat else [prompt], text, ["\n"]))


def _chat(options: argparse.Namespace, rest: list[str]) -> int:
    """hold a conversation: each line of standard input is a message, and Ctrl-D ends it"""
    _refuse(rest, "chat")
    from torchtrain.commands.generate import converse, typed_messages

    return _stream(converse(options.name, typed_messages(), system=options.system, **_for_sampling(options)))


def _for_sampling(options: argparse.Namespace) -> dict[str, Any]:
    from torchtrain.commands.generate import load_tools
    from torchtrain.models.sampling import Sampling

    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    tools = None if options.tools is None else load_tools(options.tools)
    settings = {key: getattr(options, key) for key in ("max_new_tokens", "device", "precision", "allow_changed_model")}
    return {"sampling": sampling, "tools": tools, "build": options.own.model, **settings}


def _stream(texts: Iterable[str]) -> int:
    try:
        for text in texts:
            print(printable(text), end="", flush=True)
    except BrokenPipeError:  # the reader, such as head, has had enough
        discard_output(sys.stdout)
    return 0


def _export(options: argparse.Namespace, rest: list[str]) -> int:
    """write a folder that transformers loads"""
    _refuse(rest, "export")
    from torchtrain.commands.export import export

    settings = {key: getattr(options, key) for key in ("dtype", "shard_mb", "context_length", "overwrite", "adapter")}
    settings |= {"plain": options.plain, "build": options.own.model, "allow_changed_model": options.allow_changed_model}
    with term_as_interrupt():
        source = export(options.name, options.out, average=options.average, text_only=options.text_only, **settings)
        mean = f"the mean of {options.average} checkpoints up to " if options.average > 1 else ""
        print(printable(f"exported {mean}{source} to {options.out}"))
    return 0


def _plan(options: argparse.Namespace, rest: list[str]) -> int:
    """memory and traffic of each mesh, and the flags of one that fits; needs no GPU, data or tokenizer"""
    from torchtrain.commands.plan.command import plan

    if options.rank is not None and not options.simulate:
        raise UserError("--rank names the rank to simulate. Add --simulate.")
    cluster = Cluster.of(options.gpus, options.gpus_per_node, options.gpu_type, options.gpu_memory, options.network)
    rank = (options.rank or 0) if options.simulate else None
    if options.own.objective or options.own.optimizers:
        print(
            "plan assumes the config's objective and optimizer, not your script's. check runs those.", file=sys.stderr
        )
    plan(load_config(rest), cluster, simulated_rank=rank, as_json=options.json, build=options.own.model)
    return 0


def _check(options: argparse.Namespace, rest: list[str]) -> int:
    """prove this machine, or under a launcher this allocation; with a CONFIG, also time a few of its steps"""
    from torchtrain.commands.check.checklist import check

    settings = {"gpus": options.gpus, "only": options.only, "as_json": options.json, "script": options.own}
    results = check(rest, n_processes=options.nproc, **settings)
    return int(any(result["status"] == "fail" for result in results))


def _refuse(rest: list[str], command: str) -> None:
    if rest:
        raise UserError(f"unknown arguments: {' '.join(rest)}. See torchtrain {command} --help.")
