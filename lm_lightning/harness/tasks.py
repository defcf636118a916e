"""Find the harness's tasks by name and run them, with clear errors."""

import difflib
import logging
from pathlib import Path
from typing import Any

from lm_eval import evaluator
from lm_eval.loggers.utils import get_commit_from_path
from lm_eval.tasks import TaskManager

from lm_lightning.errors import UserError, explained, require
from lm_lightning.harness.adapter import HarnessLM

log = logging.getLogger(__name__)


def run_tasks(model: HarnessLM, names: list[str], include_path: Path | None, **options: Any) -> Any:
    """Return the results of `simple_evaluate`, which also takes the options."""
    # The harness runs git for the commit, which prints "fatal:" outside a repository. Use its own quiet fallback.
    evaluator.get_git_commit_hash = lambda: get_commit_from_path(Path.cwd())
    options |= {"batch_size": model.batch_size, "device": str(model.device), "log_samples": False}
    return evaluator.simple_evaluate(model, tasks=names, task_manager=find_tasks(names, include_path), **options)


class _Tasks(TaskManager):
    def load(self, task_list: Any) -> Any:
        # A task runs its own templates and functions, which can raise anything.
        with explained(f"cannot load {','.join(task_list)} (check the task's file and its data)", Exception):
            return super().load(task_list)


def find_tasks(names: list[str], include_path: Path | None) -> TaskManager:
    """Return an index that has all of these names. The thousands of built-in tasks are read only when needed."""
    require(names, "--tasks is empty: give names such as lambada_openai,piqa")
    require(include_path is None or include_path.is_dir(), f"--include_path {include_path} is not a folder")
    tasks = _Tasks(include_path=include_path, include_defaults=False)
    if not set(names) <= set(tasks.all_subtasks):
        log.info("Reading the harness's list of tasks")
        tasks = _Tasks(include_path=include_path)
    for name in names:
        if name not in tasks.all_tasks:
            similar = difflib.get_close_matches(name, tasks.all_tasks)
            hint = f"Did you mean {' or '.join(similar)}?" if similar else "`lm-eval ls tasks` lists the harness's."
            raise UserError(f"there is no task {name!r}. {hint} For your own, give their folder as --include_path")
    return tasks
