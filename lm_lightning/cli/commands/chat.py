"""`chat`: talk to a model in the terminal."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import suppress

from lm_lightning.cli.decoding import decoding_parser, model_and_sampling, print_stream
from lm_lightning.errors import UserError, printable, require

HELP = "Type a message and press Enter. /new starts again, Ctrl-C stops an answer, and /exit or Ctrl-D ends."


def main(argv: list[str]) -> None:
    parser = decoding_parser("chat", "Talk to a model. Each line of standard input is a turn.", max_new_tokens=512)
    parser.add_argument("--system", help="the system message (default: the template's own, if any)")
    parser.add_argument("--prompt", help="answer this one message and exit; standard output is the answer alone")
    args = parser.parse_args(argv)
    require(args.prompt is None or args.prompt.strip(), "--prompt is empty: give a message, or leave it out to chat")

    from lm_lightning.inference.chat import Assistant
    from lm_lightning.tokenization.chat import Conversation

    model, sampling = model_and_sampling(args)
    assistant = Assistant(model)
    opening = [] if args.system is None else [{"role": "system", "content": args.system}]
    history, is_interactive = opening, args.prompt is None and sys.stdin.isatty()
    for line in _lines(is_interactive) if args.prompt is None else [args.prompt]:
        if args.prompt is None and line.strip() == "/new":
            history = opening
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            answer = print_stream(assistant.stream(Conversation(asked), sampling))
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
        while (line := input("\n> " * is_interactive)).strip() != "/exit":
            if line.strip():
                yield line
