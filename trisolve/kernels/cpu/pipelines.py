"""Numba's compiler, without the work that these kernels do not need. That halves its time.

Numba optimises each function in full and makes machine code of it, and does so again in every
caller. Here a helper is only simplified, and stays as LLVM IR until a kernel takes it in.
"""

import gc
import logging
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

from numba.core import codegen, compiler, typed_passes, types, untyped_passes
from numba.core.registry import cpu_target
from numba.extending import models, register_model

log = logging.getLogger("trisolve.compile")

# They serve closures, array expressions and the freeing of memory, none of which a kernel has.
_UNUSED_PASSES = (
    untyped_passes.InlineClosureLikes,
    typed_passes.NopythonRewrites,
    typed_passes.IRLegalization,
)
_WRAPPER = "wrapper"  # Numba's name for its module.


class _KernelLibrary(codegen.JITCodeLibrary):
    """The wrapper that Python calls only unpacks the arguments, so it is left unoptimised."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if module.name == _WRAPPER and not function.is_declaration:
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        if module.name != _WRAPPER:
            super()._optimize_functions(module)


class _HelperLibrary(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        """The kernel's own optimisation reaches it."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Function(types.Function):
    """Numba searches all of an operator's overloads at each use, several times. Here, only once."""

    @cache  # noqa: B019
    def _signature(self, arguments: tuple[Any, ...]) -> Any:
        return super().get_call_type(cpu_target.typing_context, arguments, {})

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        assert not keywords, "kernels pass arguments by position"
        return self._signature(tuple(arguments))


register_model(_Function)(models.OpaqueModel)


class _Typing:
    """Numba's typing context, with ``_Function`` for its functions."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_value_type(self, value: Any) -> Any:
        found = cpu_target.typing_context.resolve_value_type(value)
        return _Function(found.templates) if type(found) is types.Function else found


class _Pipeline(compiler.Compiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)  # It makes the target's context a copy.
        self.state.typingctx = self.state.targetctx.typing_context = _Typing()

    def define_pipelines(self) -> list[Any]:
        (passes,) = super().define_pipelines()
        passes.passes[:] = (step for step in passes.passes if step[0] not in _UNUSED_PASSES)
        passes.finalize()
        return [passes]


class KernelPipeline(_Pipeline):
    """The ``pipeline_class`` of a kernel. It runs under the compiler's lock."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        name, start, collects = function.__name__, perf_counter(), gc.isenabled()
        log.info("compiling %s for the CPU", name)
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), name)
        self.state.library.enable_object_caching()
        try:
            gc.disable()  # Numba's many objects would make Python walk the whole heap repeatedly.
            return super().compile_extra(function)
        finally:
            if collects:
                gc.enable()
            log.debug("%s%s took %.2f s", name, self.state.args, perf_counter() - start)


def compile_helper(function: Callable[..., Any], kinds: tuple[Any, ...]) -> Any:
    """Numba's result for arguments of these types. It can only be inlined into a kernel."""
    flags, context = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"
    library = _HelperLibrary(context.codegen(), function.__name__)
    pipeline = _Pipeline(cpu_target.typing_context, context, library, kinds, None, flags, {})
    return pipeline.compile_extra(function)
