"""Triton's kernels on a CPU, through its interpreter, whether or not Triton was told to use it."""

import __future__

import ast
import functools
import inspect
import itertools
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MethodType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from transformer_conformance.libraries.block_pointers import with_block_pointers
from transformer_conformance.libraries.launches import Launches, OutOfBounds, Unsupported
from transformer_conformance.libraries.triton_memory import Memory
from transformer_conformance.records.exceptions import Uninformative

_BUILDER = interpreter.interpreter_builder
_EXACT = (tl.float16, tl.float32, tl.float64)
"""The interpreter keeps other floats as integers, and adds and multiplies them as such."""
_LANGUAGE = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
_OPTIONS = replace(_BUILDER.options, sanitize_overflow=False)
"""Outside Triton's debugging mode that check reports nothing, and takes 40% of the time."""
_HAS_BLOCK_POINTERS = "boundary_check" in inspect.signature(tl.load).parameters
_KERNELS = (JITFunction, interpreter.InterpretedFunction)
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


class Refused(ValueError):
    """Triton's compiler would not take these arguments either."""


@contextmanager
def interpreting(launches: Launches) -> Iterator[None]:
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        if not warmup:
            _launch(launches, kernel, grid, args, keywords)

    def tune(tuner: Any, *args: Any, **keywords: Any) -> None:
        _run_any_configuration(launches, tuner, args, keywords)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Autotuner, "run", tune))
        for kind in _KERNELS:
            stack.enter_context(patch.object(kind, "run", run))
        yield


def _run_any_configuration(
    launches: Launches, tuner: Any, args: Any, keywords: dict[str, Any]
) -> None:
    """On some GPU each may be the fastest. As in tuning, one that is refused is passed over."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    configs = list(tuner.prune_configs(keywords) if len(tuner.configs) > 1 else tuner.configs)
    # The numbers of warps and of stages make no difference here.
    configs = list({repr(config.kwargs): config for config in configs}.values())
    launches.configurations = max(launches.configurations, len(configs))
    for tried in range(len(configs)):
        tuner.best_config = config = configs[(launches.seed + tried) % len(configs)]
        if config.pre_hook:
            config.pre_hook({**tuner.nargs, **keywords, **config.all_kwargs()})
        try:
            tuner.fn.run(*args, **keywords, **config.all_kwargs())
        except Refused:
            if tried == len(configs) - 1:
                raise
        else:
            return


def _launch(launches: Launches, kernel: Any, grid: Any, args: Any, keywords: Any) -> None:
    function, names = _in_python(kernel.fn), kernel.arg_names
    executor = interpreter.GridExecutor(function, names, grid)
    keywords = {name: value for name, value in keywords.items() if name in names}
    on_host, keywords_on_host = executor._init_args_hst(args, keywords)
    given = inspect.getcallargs(function, *on_host, **keywords_on_host)
    sizes = [*map(int, grid(given) if callable(grid) else grid), 1, 1][:3]
    launches.count += 1
    launches.integers |= {value for value in given.values() if type(value) is int}
    guard = _Guard(launches, Memory(given, function.__code__.co_filename))
    with _as_python(guard):
        values = {n: x if n in executor.constexprs else _typed(x) for n, x in given.items()}
        _BUILDER.set_grid_dim(*sizes)
        axes = [_sampled(size) if launches.is_sampled else range(size) for size in sizes]
        for number, place in enumerate(itertools.product(*axes)):
            guard.program = number
            _BUILDER.set_grid_idx(*place)
            function(**values)
            sys.settrace(None)  # One program shows which functions run, and tracing is slow.
    launches.has_atomics |= guard.has_atomics
    # A kernel with atomic operations may hold a lock around its plain stores.
    launches.race = launches.race or ("" if guard.has_atomics else guard.race)
    executor._restore_args_dev(args, on_host, keywords, keywords_on_host)


def _sampled(size: int) -> list[int]:
    return sorted({0, size // 2, size - 2, size - 1} & set(range(size)))


def _typed(value: Any) -> Any:
    """The compiler makes a number float32. The interpreter would leave it as Python's."""
    if isinstance(value, float):
        handle = interpreter.TensorHandle(np.array([value], np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)
    return interpreter._implicit_cvt(value)


@contextmanager
def _as_python(guard: "_Guard") -> Iterator[None]:
    def call(kernel: Any, *args: Any, **keywords: Any) -> Any:
        return _in_python(kernel.fn)(*args, **keywords)

    def as_method(kernel: Any, instance: Any, owner: Any = None) -> Any:
        return kernel if instance is None else MethodType(kernel, instance)

    with ExitStack() as stack:
        stack.callback(sys.settrace, sys.gettrace())
        stack.callback(interpreter._patch_lang(_LANGUAGE).restore)
        # That of Triton 3.6 fails under NumPy 2.4.
        stack.enter_context(
            patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.item()))
        )
        if not _HAS_BLOCK_POINTERS:
            stack.enter_context(
                patch.multiple(tl, create=True, **with_block_pointers(tl.load, tl.store))
            )
        stack.enter_context(patch.dict("os.environ", TRITON_INTERPRET="1"))
        stack.enter_context(patch.dict(vars(_BUILDER), guard.operations(), options=_OPTIONS))
        stack.enter_context(patch.object(JITFunction, "__get__", as_method, create=True))
        for kind in _KERNELS:
            stack.enter_context(patch.object(kind, "__call__", call))
        try:
            yield
        except (OutOfBounds, Uninformative, Unsupported):
            raise
        except (AssertionError, ValueError) as error:
            raise Refused(f"Triton does not take it: {error}") from error
        except Exception as error:  # The interpreter lacks some of the language.
            raise Unsupported(
                f"the interpreter of Triton {triton.__version__} cannot run it: {error!r}"
            ) from error


@functools.cache
def _in_python(function: Any) -> Any:
    """As the interpreter rewrites it, but at its own lines, and leaving its module as it is."""
    lines, first = inspect.getsourcelines(function)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    node = tree.body[0]
    assert isinstance(node, ast.FunctionDef)
    node.decorator_list = [
        ast.copy_location(ast.Name("_same", ast.Load()), d) for d in node.decorator_list
    ]
    tree = ast.fix_missing_locations(interpreter.ASTTransformer().visit(tree))
    names = {n: x for n, x in vars(interpreter).items() if n.startswith(("_I", "interpreter_"))}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    names |= {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}
    made: dict[str, Any] = {"_same": lambda same: same}
    exec(compile(tree, function.__code__.co_filename, "exec", _LAZY_ANNOTATIONS), names, made)
    return made[node.name]


class _Guard:
    """Stands between a launch and the interpreter's operations on memory and on dtypes."""

    def __init__(self, launches: Launches, memory: Memory) -> None:
        self._launches, self._memory = launches, memory
        self.program, self.has_atomics, self.race = 0, False, ""
        self._plain = type(_BUILDER)

    def operations(self) -> dict[str, Callable[..., Any]]:
        return {
            "create_masked_load": self._load,
            "create_masked_store": self._store,
            "create_atomic_rmw": self._update,
            "create_atomic_cas": self._swap,
            "create_int_to_ptr": self._make_pointer,
            "cast_impl": functools.partial(self._cast, self._plain.cast_impl),
            "create_fp_to_fp": functools.partial(self._cast, self._plain.create_fp_to_fp),
        }

    def _addresses(self, pointers: Any, mask: Any, verb: str) -> Any:
        _require_exact(element := pointers.get_element_ty())
        addresses = pointers.data[np.broadcast_to(mask, pointers.data.shape).astype(bool)]
        self._memory.require_inside(addresses, max(1, element.primitive_bitwidth // 8), verb)
        return addresses

    def _load(self, pointers: Any, mask: Any, *rest: Any) -> Any:
        self._addresses(pointers, mask.data, "reads")
        return self._plain.create_masked_load(_BUILDER, pointers, mask, *rest)

    def _store(self, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        addresses = self._addresses(pointers, mask.data, "writes")
        if self._launches.finds_races and not self.race:
            new = values.data[mask.data.astype(bool)]
            old = interpreter._interpreter.load(addresses, np.ones(new.shape, bool), new, new.dtype)
            changed = (old != new) & ~(np.isnan(old) & np.isnan(new))
            self.race = self._memory.conflict(addresses, changed, self.program)
        return self._plain.create_masked_store(_BUILDER, pointers, values, mask, *rest)

    def _update(self, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        self._addresses(pointers, mask.data, "writes")
        self.has_atomics = True
        return self._plain.create_atomic_rmw(_BUILDER, operation, pointers, values, mask, *rest)

    def _swap(self, pointers: Any, *rest: Any) -> Any:
        self._addresses(pointers, True, "writes")
        self.has_atomics = True
        return self._plain.create_atomic_cas(_BUILDER, pointers, *rest)

    def _make_pointer(self, *_: Any) -> Any:
        raise Unsupported("it makes pointers from integers, so its buffers cannot be guarded")

    def _cast(self, cast: Any, values: Any, dtype: Any, *rest: Any) -> Any:
        _require_exact(dtype.scalar)
        self._launches.rounds_to_half |= dtype.scalar == tl.float16
        return cast(_BUILDER, values, dtype, *rest)


def _require_exact(dtype: Any) -> None:
    if dtype.is_floating() and dtype not in _EXACT:
        name = "bfloat16" if dtype == tl.bfloat16 else dtype
        raise Uninformative(f"Triton's interpreter computes wrongly in {name}, which needs a GPU")
