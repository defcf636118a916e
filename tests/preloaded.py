"""What the fork server imports once, so that the many processes that it starts need not."""

import gc
from importlib import import_module

MODULES = [
    "lm_lightning.cli.commands.fit",
    "tests.training.parsed_source",
    "datasets",
    "pyarrow.parquet",
    "tensorboard.plugins.hparams.summary_v2",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.utils.tensorboard",
]
# These may start CUDA, which a forked process then could not use.
WITHOUT_A_GPU = ["torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"]

gc.disable()
for name in MODULES:
    import_module(name)
if not import_module("torch").cuda.device_count():
    for name in WITHOUT_A_GPU:
        import_module(name)
gc.freeze()  # otherwise a child's first collection would copy most of the server's memory
gc.enable()
