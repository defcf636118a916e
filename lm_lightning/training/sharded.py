"""FSDP2, applied from outside the model, with checkpoints in the same single file as any other run's."""

from collections.abc import Mapping
from typing import Any, cast

import lightning as L
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch.utils._pytree import tree_map_only

from lm_lightning.models import LanguageModel
from lm_lightning.optim.gradients import shard_like, whole


class Sharded(ModelParallelStrategy):
    """Shards weights, gradients and optimiser state over all devices, a block at a time.

    Args:
        gather_bfloat16: At `bf16-mixed`, gather the weights in bfloat16, which halves their traffic. The optimiser's
            weights and the sum of the gradients stay in float32.
    """

    def __init__(self, gather_bfloat16: bool = True) -> None:
        self.gather_bfloat16 = gather_bfloat16
        super().__init__(tensor_parallel_size=1, save_distributed_checkpoint=False)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    def setup(self, trainer: L.Trainer) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        model = cast(LanguageModel, self.precision_plugin.convert_module(trainer.lightning_module))
        policy = MixedPrecisionPolicy()
        if self.gather_bfloat16 and trainer.precision == "bf16-mixed":  # inputs such as rotary angles keep their dtype
            policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*model.blocks, model):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=policy)
        for method in ("training_step", "validation_step", "test_step", "predict_step"):  # none calls `forward`
            register_fsdp_forward_method(model, method)
        Strategy.setup(self, trainer)  # our parent class expects the model to shard itself, in `configure_model`

    # The weights are loaded before sharding. The optimiser state is loaded whole, and split afterwards.
    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True
    load_checkpoint = Strategy.load_checkpoint
    load_model_state_dict = Strategy.load_model_state_dict

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,), (saved,) = self.optimizers, checkpoint["optimizer_states"]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for index, state in saved["state"].items():
            for name, value in state.items():
                if name != "step":
                    state[name] = shard_like(value.to(self.root_device), parameters[index])
        optimizer.load_state_dict(saved)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self._gathered(self.lightning_module.state_dict())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return self._gathered(optimizer.state_dict())

    def _gathered(self, state: dict[str, Any]) -> dict[str, Any]:
        def gather(tensor: torch.Tensor) -> torch.Tensor | None:
            tensor = whole(tensor)  # every rank takes part, and one keeps the result
            return tensor.cpu() if self.is_global_zero else None

        return tree_map_only(torch.Tensor, gather, state)
