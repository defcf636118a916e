"""Find the harness's tasks by name, with clear errors."""

import difflib
import logging
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from lm_lightning.errors import UserError, require

log = logging.getLogger(__name__)


class _Tasks(TaskManager):
    def load(self, task_list: Any) -> Any:
        try:
            return super().load(task_list)
        except Exception as error:  # a task runs its own templates and functions, which can raise anything
            reason = f"{type(error).__name__}: {error}".splitlines()[0][:300]
            raise UserError(
                f"cannot load {','.join(task_list)} ({reason}). Check the task's file, and that its data can be reached"
            ) from error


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
