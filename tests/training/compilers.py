"""A compiler for tests. It traces as Inductor does, but runs the traced graphs with PyTorch's own operations."""

from contextlib import contextmanager
from functools import partial

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lm_lightning.step import acceleration


class Compiler:
    """Counts graphs, and imitates the memory of CUDA graphs: a new step overwrites the outputs of the last one.

    Attributes:
        held: For each backward pass, which of the forward graph's outputs were still in memory. torch records
            a backward graph for each such pattern.
    """

    def __init__(self, monkeypatch):
        self.graphs = 0
        self.options, self.names = [], []
        self.is_inside = False
        self.spoil = None  # a function that may change a graph's results
        self.held = []
        self._outputs, self._latest = [], []
        self._compile = torch.compile
        torch.compiler.reset()
        monkeypatch.setenv("CXX", "sh")  # this backend needs no compiler
        monkeypatch.setattr(acceleration, "GPUS", ("cpu",))
        monkeypatch.setattr(torch, "compile", self.compile)
        monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", self.overwrite)

    def compile(self, function, *, options, **arguments):
        assert options.keys() <= {name.replace("-", "_") for name in torch._inductor.list_options()}
        self.options.append(options)

        def lower(graph, _, is_backward=False):
            def run(*inputs):
                if is_backward:
                    self.held.append(tuple(torch._C._storage_Use_Count(each._cdata) > 1 for each in self._latest))
                with self.inside():
                    outputs = graph(*inputs)
                    if self.spoil:
                        self.spoil(function.__name__, outputs)
                if options.get("triton.cudagraphs"):
                    given = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, torch.Tensor)}
                    storages = [x.untyped_storage() for x in outputs if isinstance(x, torch.Tensor)]
                    self._latest = [storage for storage in storages if storage.data_ptr() not in given]
                    self._outputs += self._latest
                return outputs

            return make_boxed_func(run)

        def backend(graph, inputs):
            compilers = {"fw_compiler": lower, "bw_compiler": partial(lower, is_backward=True)}
            compiled = aot_autograd(**compilers, keep_inference_input_mutations=True)(graph, inputs)
            self.graphs += 1
            self.names.append(function.__name__)
            return compiled

        return self._compile(function, backend=backend, **arguments)

    @contextmanager
    def inside(self):
        self.is_inside = True
        try:
            yield
        finally:
            self.is_inside = False

    def overwrite(self):
        with self.inside():
            while self._outputs:
                self._outputs.pop().fill_(255)  # NaN in every float type


class OutsideOperations(TorchDispatchMode):
    """Lists the operations that run outside compiled graphs and would launch a kernel."""

    def __init__(self, compiler):
        super().__init__()
        self.compiler, self.names = compiler, []

    @classmethod
    def ignore_compile_internals(cls):  # otherwise torch would run compiled functions uncompiled
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        is_free = operation.is_view or operation.namespace == "profiler" or "empty" in str(operation)
        if not (self.compiler.is_inside or is_free) and any(torch.is_tensor(x) for x in tree_leaves((args, result))):
            self.names.append(str(operation))
        return result
