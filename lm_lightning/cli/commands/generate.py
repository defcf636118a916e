"""`generate` continues a prompt or a file of prompts, and `chat` talks to a model in the terminal."""

import argparse
import importlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from lm_lightning.cli.model_options import load_model, model_parser
from lm_lightning.errors import UserError, printable, require, require_positive

if TYPE_CHECKING:
    from lm_lightning.inference.generation import Sampling

HELP = "Type a message and press Enter. /new starts again, Ctrl-C stops an answer, and /exit or Ctrl-D ends."
FILE_OPTIONS = ("num_samples", "output", "prompt_column", "response_column", "encoding")


def generate(argv: list[str]) -> None:
    parser = _parser("generate", "Continue a prompt, or each prompt of a file.", max_new_tokens=200)
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", default="", help="the text to continue (default: the start of a document)")
    prompts.add_argument("--prompts", metavar="FILE", help="a prompt on each line, or any file of conversations")
    parser.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="answer a prompt as a user's message (default: only if the model is a chat model)",
    )
    group = parser.add_argument_group("with --prompts")
    group.add_argument("--num_samples", type=int, help="texts for each prompt (default: 1)")
    group.add_argument("--output", metavar="FILE.jsonl", help="default: standard output")
    group.add_argument("--batch_size", type=int, default=32, help="default: %(default)s")
    group.add_argument("--prompt_column", help="default: found by name")
    group.add_argument("--response_column", help="the reference answers, for exact match (default: found by name)")
    group.add_argument("--encoding", help="of a file that is not UTF-8")
    purpose = "report the exact match, with a mark, even on rows that the checkpoint was trained on"
    group.add_argument("--allow_trained_text", nargs="?", const="true", choices=["true", "false"], help=purpose)
    args = parser.parse_args(argv)
    require_positive(**{"--num_samples": args.num_samples, "--batch_size": args.batch_size})
    for name in FILE_OPTIONS:
        require(args.prompts or getattr(args, name) is None, f"--{name} needs a file of prompts: pass --prompts FILE")

    from lm_lightning.cli import prompt_files
    from lm_lightning.cli.outputs import check_output
    from lm_lightning.inference import generation
    from lm_lightning.inference.chat import Assistant
    from lm_lightning.inference.tokens import tokenizer_of
    from lm_lightning.tokenization.chat import ChatTemplate, Conversation

    sampling = _sampling(args)
    if args.prompts is not None:  # before the model is loaded, so that a mistake shows at once
        rows = prompt_files.read(args.prompts, (args.prompt_column, args.response_column), args.encoding)
        check_output(args.output, "texts", [args.prompts], "the prompts")
    model, checkpoint = load_model(args)
    tokenizer = tokenizer_of(model)
    if args.chat is None:
        args.chat = bool(tokenizer.chat_template or (args.name and ChatTemplate(tokenizer).own))
    assistant = Assistant(model) if args.chat else None

    if args.prompts is not None:
        samples = args.num_samples or 1
        matches = prompt_files.write_texts(model, assistant, rows, sampling, args.batch_size, samples, args.output)
        prompt_files.report_matches(rows, matches, checkpoint, allow=args.allow_trained_text == "true")
    elif assistant and args.prompt:
        answer = assistant.stream(Conversation([{"role": "user", "content": args.prompt}]), sampling)
        _print_stream(itertools.chain([f"{args.prompt}\n"], answer))
    else:
        _print_stream(itertools.chain([args.prompt], generation.generate(model, args.prompt, **vars(sampling))))


def chat(argv: list[str]) -> None:
    parser = _parser("chat", "Talk to a model. Each line of standard input is a turn.", max_new_tokens=512)
    parser.add_argument("--system", help="the system message (default: the template's own, if any)")
    parser.add_argument("--prompt", help="answer this one message and exit; standard output is the answer alone")
    args = parser.parse_args(argv)
    require(args.prompt is None or args.prompt.strip(), "--prompt is empty: give a message, or leave it out to chat")

    from lm_lightning.inference.chat import Assistant
    from lm_lightning.tokenization.chat import Conversation

    sampling = _sampling(args)
    assistant = Assistant(load_model(args)[0])
    opening = [] if args.system is None else [{"role": "system", "content": args.system}]
    history = opening
    is_interactive = args.prompt is None and sys.stdin.isatty()
    for line in _lines(is_interactive) if args.prompt is None else [args.prompt]:
        if args.prompt is None and line.strip() == "/new":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            answer = _print_stream(assistant.stream(Conversation(asked), sampling))
        except (KeyboardInterrupt, UserError) as stop:
            if not is_interactive:
                raise
            print(printable(f"\n({str(stop) or 'Stopped'}. This turn is not kept.)"), file=sys.stderr)
        else:
            history = [*asked, assistant.message(answer)]


def _lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with suppress(ImportError):  # Windows has none, and edits lines by itself
            importlib.import_module("readline")
        print(HELP, file=sys.stderr)
    with suppress(EOFError):
        while True:
            line = input("\n> " if is_interactive else "")
            if line.strip() == "/exit":
                return
            if line.strip():
                yield line


def _parser(command: str, description: str, max_new_tokens: int) -> argparse.ArgumentParser:
    parser = model_parser(command, description)
    parser.add_argument("--max_new_tokens", type=int, default=max_new_tokens, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--top_k", type=int, help="sample among this many likeliest tokens")
    parser.add_argument("--top_p", type=float, default=1.0, help="sample among the likeliest tokens up to this share")
    parser.add_argument("--seed", type=int, help="makes the text repeatable")
    return parser


def _sampling(args: argparse.Namespace) -> "Sampling":
    from lm_lightning.inference.generation import Sampling

    return Sampling(args.max_new_tokens, args.temperature, args.top_k, args.top_p, args.seed)


def _print_stream(pieces: Iterable[str]) -> str:
    """Print each piece as it comes, and return the whole text."""
    import torch

    text = ""
    with torch.inference_mode():  # not inside `generate`, since tensors cached in this mode cannot be trained on
        for piece in pieces:
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
            text += piece
    print(flush=True)
    return text
