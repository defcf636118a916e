import subprocess

import pytest

from lm_lightning.cli import options
from tests.runs import ROOT


@pytest.mark.parametrize(
    ("status", "variables", "requeued"),
    [
        (138, "SLURM_RESTART_COUNT=9", "requeue 7\n"),
        (143, "", "requeue 7\n"),
        (143, "SLURM_RESTART_COUNT=9 SECONDS=14000", "requeue 7\n"),
        (143, "SLURM_RESTART_COUNT=9", ""),
        (0, "", ""),
        (1, "", ""),
    ],
)
def test_the_job_file_starts_a_valid_fit_and_requeues_only_after_a_signal(status, variables, requeued):
    stand_ins = f'srun() {{ printf "%s\\n" "$@" >&2; return {status}; }}; scontrol() {{ echo "$@"; }}; SLURM_JOB_ID=7'
    script = f"{stand_ins} {variables}; source configs/trainer/slurm.sbatch --run_dir 'my run'"
    done = subprocess.run(["bash", "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, requeued)
    words = done.stderr.splitlines()
    assert options.parse(options.run_parser("fit", ""), words[words.index("fit") + 1 :]).run_dir == "my run"
