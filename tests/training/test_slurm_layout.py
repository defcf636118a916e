"""Under SLURM, a run uses the devices that it is given, or says why it cannot."""

import pytest

from lm_lightning import UserError
from lm_lightning.cli import building, options
from lm_lightning.training.trainer import build_trainer


@pytest.fixture
def trainer_in_job(monkeypatch):
    """Builds a trainer in the first task of a job whose nodes each have four devices."""
    monkeypatch.setattr("lightning.pytorch.accelerators.CPUAccelerator.auto_device_count", staticmethod(lambda: 4))

    def build(*flags, **job):
        for name, value in ({"PROCID": 0, "LOCALID": 0, "NODEID": 0, "NNODES": 1, "NTASKS": 1} | job).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        parser = options.run_parser("fit", "")
        config = options.parse(parser, ["--trainer.accelerator", "cpu", *flags])
        return build_trainer(building.trainer_options(parser, config), [])

    return build


@pytest.mark.parametrize("job", [{}, {"NTASKS_PER_NODE": 1}])
@pytest.mark.parametrize(("devices", "ranks"), [("auto", 4), ("2", 2)])
def test_a_job_of_one_task_starts_a_rank_for_each_device(trainer_in_job, job, devices, ranks):
    trainer = trainer_in_job("--trainer.devices", devices, **job)
    assert trainer.world_size == ranks and not trainer.strategy.cluster_environment.creates_processes_externally


def test_tasks_that_do_not_match_the_devices_are_named(trainer_in_job, caplog):
    with pytest.raises(UserError, match="--ntasks-per-node"):
        trainer_in_job("--trainer.num_nodes", "2")
    two_nodes = {"NNODES": 2, "NTASKS": 2, "NTASKS_PER_NODE": 1}
    with pytest.raises(UserError, match="--ntasks-per-node=1"):
        trainer_in_job("--trainer.devices", "4", "--trainer.num_nodes", "2", **two_nodes)
    assert trainer_in_job(**two_nodes).world_size == 2 and "uses 1 of each node's 4 devices" in caplog.text
