"""`harness`: run lm-evaluation-harness."""

import json
import os
from pathlib import Path

from lm_lightning.cli.model_options import load_model, model_parser
from lm_lightning.errors import import_extra, require, require_positive


def main(argv: list[str]) -> None:
    parser = model_parser("harness", "Score a model on tasks of lm-evaluation-harness.")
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
    require(not (args.output and args.output.exists()), f"{args.output} already exists: give another --output")

    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # else `datasets` reports even a local file to its server
    import_extra("lm_eval", "harness")
    from lm_eval.utils import handle_non_serializable, make_table

    from lm_lightning import storage
    from lm_lightning.harness.adapter import HarnessLM
    from lm_lightning.harness.tasks import run_tasks

    adapter = HarnessLM(load_model(args, args.device)[0], args.batch_size, args.max_length)
    names = [name.strip() for name in args.tasks.split(",") if name.strip()]
    results = run_tasks(adapter, names, args.include_path, num_fewshot=args.num_fewshot, limit=args.limit)
    print(make_table(results))
    if args.output:
        results["config"] |= {"model": args.ckpt_path or args.name, "max_length": adapter.max_length}
        storage.write_text(args.output, json.dumps(results, indent=2, default=handle_non_serializable) + "\n")
        print(f"Wrote {args.output}")
