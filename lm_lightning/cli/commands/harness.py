"""Score a checkpoint or a Hugging Face model on tasks of lm-evaluation-harness."""

import argparse
import json
import os
from pathlib import Path

from lm_lightning.errors import UserError, import_extra, require, require_positive


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("lm-lightning harness", description=__doc__)
    weights = parser.add_mutually_exclusive_group(required=True)
    weights.add_argument("--ckpt_path", metavar="CKPT", help="the checkpoint to score")
    weights.add_argument("--model.name", dest="name", metavar="ID", help="or a Hugging Face model, by Hub id or folder")
    parser.add_argument("--model", metavar="CLASS", help="the checkpoint's class, such as my.Net, if it is your own")
    parser.add_argument("--tasks", required=True, metavar="NAME,...", help="tasks, groups or tags")
    parser.add_argument("--include_path", type=Path, metavar="FOLDER", help="a folder of your own task files")
    parser.add_argument("--num_fewshot", type=int, metavar="N", help="examples in each prompt (default: the task's)")
    parser.add_argument("--limit", type=int, metavar="N", help="score only the first N examples of each task")
    parser.add_argument("--batch_size", type=int, default=8, metavar="N", help="sequences in one pass (default: 8)")
    parser.add_argument("--max_length", type=int, metavar="N", help="tokens read at once (default: the model's)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: an accelerator if there is one)")
    parser.add_argument("--output", type=Path, metavar="FILE.json", help="a new file for the harness's results")
    args = parser.parse_args(argv)
    require_positive(limit=args.limit, batch_size=args.batch_size, max_length=args.max_length)
    require((args.num_fewshot or 0) >= 0, f"num_fewshot must be 0 or more, not {args.num_fewshot}")
    require(not (args.name and args.model), "--model names the class of a checkpoint: leave it out with --model.name")
    require(not (args.output and args.output.exists()), f"{args.output} already exists: give another --output")

    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # else `datasets` reports even a local file to its server
    lm_eval = import_extra("lm_eval", "harness")
    import torch
    from lm_eval import evaluator
    from lm_eval.loggers.utils import get_commit_from_path
    from lm_eval.utils import handle_non_serializable, make_table

    from lm_lightning import checkpoint, storage
    from lm_lightning.harness import HarnessLM
    from lm_lightning.harness.tasks import find_tasks
    from lm_lightning.models import Pretrained

    model = checkpoint.load(args.ckpt_path, args.model) if args.ckpt_path else Pretrained(name=args.name)
    try:
        model.to(args.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot move the model to --device {args.device}: {str(error).splitlines()[0]}") from error
    adapter = HarnessLM(model, args.batch_size, args.max_length)
    names = [name.strip() for name in args.tasks.split(",") if name.strip()]
    # The harness runs git for the commit, which prints "fatal:" outside a repository. Use its own quiet fallback.
    evaluator.get_git_commit_hash = lambda: get_commit_from_path(Path.cwd())
    results = lm_eval.simple_evaluate(
        adapter,
        tasks=names,
        task_manager=find_tasks(names, args.include_path),
        num_fewshot=args.num_fewshot,
        limit=args.limit,
        batch_size=args.batch_size,
        device=str(model.device),
        log_samples=False,
    )
    print(make_table(results))
    if args.output:
        results["config"] |= {"model": args.ckpt_path or args.name, "max_length": adapter.max_length}
        storage.write_text(args.output, json.dumps(results, indent=2, default=handle_non_serializable) + "\n")
        print(f"Wrote {args.output}")
