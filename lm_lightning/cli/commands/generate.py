"""`generate`: continue a prompt, or each prompt of a file."""

import argparse
import itertools

from lm_lightning.cli.decoding import decoding_parser, model_and_sampling, print_stream
from lm_lightning.errors import require, require_positive

FILE_OPTIONS = ("num_samples", "output", "prompt_column", "response_column", "encoding")


def main(argv: list[str]) -> None:
    parser = decoding_parser("generate", "Continue a prompt, or each prompt of a file.", max_new_tokens=200)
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
    for name in FILE_OPTIONS if args.prompts is None else ():
        require(getattr(args, name) is None, f"--{name} needs a file of prompts: pass --prompts FILE")

    from lm_lightning import storage
    from lm_lightning.cli import prompt_files
    from lm_lightning.cli.outputs import check_output
    from lm_lightning.inference.chat import Assistant
    from lm_lightning.inference.generation import generate
    from lm_lightning.inference.tokens import tokenizer_of
    from lm_lightning.tokenization.chat import ChatTemplate, Conversation

    if args.prompts is not None:  # before the model is loaded, so that a mistake shows at once
        rows = prompt_files.read(args.prompts, (args.prompt_column, args.response_column), args.encoding)
        check_output(args.output, "texts", [args.prompts], "the prompts")
    saved = storage.read_checkpoint(args.ckpt_path) if args.name is None else {}
    model, sampling = model_and_sampling(args, saved)
    if args.chat is None:
        args.chat = bool(tokenizer_of(model).chat_template or (args.name and ChatTemplate(model.tokenizer).own))
    assistant = Assistant(model) if args.chat else None

    if args.prompts is not None:
        samples = args.num_samples or 1
        matches = prompt_files.complete(model, assistant, rows, sampling, args.batch_size, samples, args.output)
        prompt_files.report_matches(rows, matches, saved, allow=args.allow_trained_text == "true")
    elif assistant and args.prompt:
        answer = assistant.stream(Conversation([{"role": "user", "content": args.prompt}]), sampling)
        print_stream(itertools.chain([f"{args.prompt}\n"], answer))
    else:
        print_stream(itertools.chain([args.prompt], generate(model, args.prompt, **vars(sampling))))
