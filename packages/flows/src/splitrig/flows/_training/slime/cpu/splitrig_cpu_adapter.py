"""Lets unchanged slime and Megatron-LM train on a CPU.

It runs in every process of the job and of the conversion, in an interpreter that may lack splitrig.
Importing it does nothing, and ``install`` imports nothing: each patch waits for its own module.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

Patch = Callable[[Any], None]

# SGLang's requirements bring these. slime and Megatron try them, and expect only an ImportError.
_NEED_A_GPU = ("deep_ep", "flash_attn", "flash_mla", "flashinfer")
_FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like")
_HOPPER = 9

PATCHES: dict[str, Patch] = {}  # by the module whose import it follows


class MisfitError(Exception):
    """Raised when a patch does not fit the user's slime or Megatron-LM.

    It is no ``ImportError``, which both would take for a missing optional package.
    """


def after(module: str) -> Callable[[Patch], Patch]:
    """Return a decorator that registers a patch, to apply once ``module`` has been imported."""
    return lambda patch: PATCHES.setdefault(module, patch)


def replace(owner: Any, name: str, value: object) -> None:
    """Replace an attribute, and raise ``AttributeError`` if there is none of that name."""
    getattr(owner, name)
    setattr(owner, name, value)


def _nothing(*_args: Any, **_options: Any) -> None:
    """Take any arguments, and do nothing."""


class _Done:
    """A stand-in for a CUDA stream or event. On a CPU, work has ended when its call returns."""

    def __init__(self, *_args: Any, **_options: Any) -> None:
        pass

    def record_event(self) -> "_Done":
        return self

    record = synchronize = wait = wait_event = wait_stream = _nothing


@after("torch.distributed")
def meet_on_loopback(_distributed: Any) -> None:
    """Make torch's rendezvous listen on loopback only, if splitrig is installed here.

    By default it listens on every interface.
    """
    for point in importlib.metadata.entry_points(name="splitrig_loopback"):
        importlib.import_module(point.module).confine_stores()


@after("slime.utils.accelerator")
def register_the_cpu(registry: Any) -> None:
    """Register the CPU as an accelerator with slime, whose device code then needs no patch."""
    import psutil
    import torch

    class Cpu(registry.Accelerator):  # type: ignore[misc]
        """The CPU as one of slime's accelerators, with gloo for its collectives."""

        name = device_type = "cpu"
        communication_backend_name = "gloo"
        distributed_device_id = empty_cache = set_device = synchronize = _nothing
        current_stream = _Done

        def is_available(self) -> bool:
            return True

        def device(self, index: object = None) -> Any:
            return torch.device("cpu")

        def device_name(self, index: object = None) -> str:
            return "cpu"

        def device_count(self) -> int:
            return 1

        def resolve_visible_device_id(self, physical: object) -> int:
            return 0

        def memory_allocated(self, device: object = None) -> int:
            """Return this process's resident memory, in place of its GPU memory."""
            return int(psutil.Process().memory_info().rss)

        def mem_get_info(self, device: object = None) -> tuple[int, int]:
            memory = psutil.virtual_memory()
            return memory.available, memory.total

        current_device, memory_reserved = device_name, memory_allocated

    Cpu()  # fails here if a newer slime has more abstract methods
    registry.register_accelerator("cpu", Cpu, priority=sys.maxsize)


@after("megatron")
def send_cuda_to_the_cpu(_megatron: Any) -> None:
    """Patch torch, so that Megatron's explicit uses of CUDA land on the CPU.

    ``torch.cuda.is_available()`` stays false.
    """
    import torch

    importlib.import_module("torch._dynamo")  # first, as it would refuse the patched functions

    def on_the_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a tensor factory, so that it ignores pinning and makes CUDA tensors on the CPU."""

        @functools.wraps(factory)
        def make(*args: Any, pin_memory: bool = False, **options: Any) -> Any:
            """Call the factory, on the CPU in place of CUDA."""
            if str(options.get("device")).startswith("cuda"):
                options["device"] = "cpu"
            return factory(*args, **options)

        return make

    def stay(self: Any, *_args: Any, **_options: Any) -> Any:
        """Stand in for ``.cuda()``, and leave the tensor or module where it is."""
        return self

    for name in _FACTORIES:
        replace(torch, name, on_the_cpu(getattr(torch, name)))
    replace(torch.Tensor, "cuda", stay)
    replace(torch.nn.Module, "cuda", stay)
    state = torch.Generator().get_state()  # saved and restored; with no dropout, never drawn from
    for name, value in {
        "current_device": lambda: "cpu",
        "current_stream": _Done,
        "default_stream": _Done,
        "stream": contextlib.nullcontext,
        "synchronize": _nothing,
        "get_rng_state": lambda device=None: state.clone(),
        "set_rng_state": _nothing,
        "_lazy_call": _nothing,
    }.items():
        replace(torch.cuda, name, value)
    replace(torch.cuda.random, "get_rng_state", torch.cuda.get_rng_state)


@after("megatron.core.optimizer.optimizer")
def name_types_as_cuda(optimizer: Any) -> None:
    """Make ``Tensor.type()`` give CUDA type names to Megatron's code alone.

    Its optimizers sort parameters by comparing that name with "torch.cuda.BFloat16Tensor".
    """
    tensor = optimizer.torch.Tensor
    plain = tensor.type

    def type_(self: Any, *args: Any, **options: Any) -> Any:
        """Return the tensor's type, under its CUDA name if the caller is Megatron."""
        found = plain(self, *args, **options)
        if isinstance(found, str) and sys._getframe(1).f_globals["__name__"].startswith("megatron"):
            return found.replace("torch.", "torch.cuda.")
        return found

    replace(tensor, "type", type_)


@after("megatron.training.training")
def build_the_model_without_a_stream(training: Any) -> None:
    """Replace ``torch.cuda.Stream`` by a stand-in that does nothing.

    This is done late, since modules that are imported earlier use the class in annotations.
    """
    replace(training.torch.cuda, "Stream", _Done)


@after("megatron.training.arguments")
def answer_for_the_gpu_generation(arguments: Any) -> None:
    """Tell Megatron that the GPU is a Hopper, as it asks for tensor parallelism and experts."""
    replace(arguments, "get_device_arch_version", lambda: _HOPPER)
    replace(arguments.torch.cuda, "get_device_capability", lambda device=None: (_HOPPER, 0))


@after("megatron.core.models.gpt.gpt_layer_specs")
def stand_in_for_transformer_engine(specs: Any) -> None:
    """Give Megatron plain torch layers in place of Transformer Engine's, which need a GPU.

    Megatron's own layers would not do: they neither pack sequences nor have the names that slime
    exports.
    """
    layers = importlib.import_module("splitrig_cpu_layers")
    linear = importlib.import_module("megatron.core.tensor_parallel").ColumnParallelLinear
    experts = importlib.import_module("megatron.core.transformer.moe.experts")
    grouped = specs.MLPSubmodules(linear_fc1=layers.GroupedLinear, linear_fc2=layers.GroupedLinear)
    answers = {
        "grouped_mlp_modules": (experts.TEGroupedMLP, grouped),
        "fuse_layernorm_and_linear": True,
        "column_parallel_layer_norm_linear": layers.after_a_norm(linear),
        "layer_norm": layers.Norm,
        "core_attention": layers.PackedAttention,
    }
    provider = type("CpuSpecProvider", (specs.LocalSpecProvider,), {"__init__": _nothing})
    for name, answer in answers.items():
        replace(provider, name, lambda *_args, _answer=answer, **_options: _answer)
    provider.linear = provider.column_parallel_linear  # type: ignore[attr-defined]
    specs.TESpecProvider, specs.TENorm = provider, layers.Norm
    block = importlib.import_module("megatron.core.transformer.transformer_block")
    replace(block, "LayerNormImpl", layers.Norm)


@after("megatron.core.transformer.moe.moe_utils")
def route_without_transformer_engine(utils: Any) -> None:
    """Define a name that Megatron's router looks at, and that only Transformer Engine brings."""
    vars(utils).setdefault("te_general_gemm", None)


@after("megatron.core.transformer.moe.token_dispatcher")
def count_tokens_in_numpy(dispatcher: Any) -> None:
    """Give the all-to-all its sizes as arrays, which Megatron makes only of CUDA tensors."""

    def moved(tensor: Any, as_numpy: bool = False, **_options: Any) -> Any:
        return tensor.numpy() if as_numpy and dispatcher.torch.is_tensor(tensor) else tensor

    replace(dispatcher, "maybe_move_tensor_to_cpu", moved)


@after("megatron.core.transformer.multi_latent_attention")
def attend_without_transformer_engine(attention: Any) -> None:
    """Tell latent attention that Transformer Engine is absent: it finds Megatron's mocks of it."""
    replace(attention, "HAVE_TE", False)


@after("slime_plugins.models.qwen3_next")
@after("slime_plugins.models.qwen3_5")
def stand_in_for_linear_attention(model: Any) -> None:
    """Give slime's hybrid models plain torch in place of flash-linear-attention's kernels."""
    ours = importlib.import_module("splitrig_cpu_linear_attention")
    replace(model, "get_chunk_gated_delta_rule", lambda _backend: ours.gated_delta_rule)
    model.ShortConvolution, model.FusedRMSNormGated = ours.ShortConvolution, ours.GatedNorm
    for name in ("Qwen3NextAttention", "Qwen3NextRMSNorm"):  # its import of them follows fla's
        setattr(model, name, getattr(ours.hybrid, name))


@after("slime.backends.megatron_utils.initialize")
def accept_numpy_2(initialize: Any) -> None:
    """Get past slime's demand for numpy 1, which SGLang 0.5.23's requirements cannot use."""
    replace(initialize, "np", SimpleNamespace(**vars(initialize.np) | {"__version__": "1.x"}))


@after("slime.backends.sglang_utils.sglang_engine")
def accept_a_newer_sglang(engine: Any) -> None:
    """Let slime list the fields of ``ServerArgs``, which is no longer a dataclass."""
    if not dataclasses.is_dataclass(engine.ServerArgs):
        from msgspec.structs import fields

        replace(engine, "dataclasses", SimpleNamespace(**vars(dataclasses) | {"fields": fields}))


@after("slime.utils.reloadable_process_group")
def accept_a_newer_torch(groups: Any) -> None:
    """Teach slime's process group wrapper the collectives that torch has gained since."""
    wrapper = groups.ReloadableProcessGroup
    for name in dir(groups.dist.ProcessGroup):
        if name.endswith(("_single", "_single_coalesced")):
            setattr(wrapper, name, functools.partialmethod(wrapper._fwd, name))


@contextlib.contextmanager
def _blaming(module: str) -> Iterator[None]:
    """Turn an error in the block into a ``MisfitError`` that names the patch of this module."""
    try:
        yield
    except MisfitError:
        raise
    except Exception as error:
        raise MisfitError(
            f"splitrig's CPU patch {PATCHES[module].__name__} does not fit this {module}: {error}. "
            "Use the commits that docs/slime.md names"
        ) from error


def _require_modules(package: str, folders: Sequence[str]) -> None:
    """Raise ``MisfitError`` if the package lacks a module that a patch waits for.

    That patch would never run, and slime would fail far from the cause.
    """
    for module in PATCHES:
        if not module.startswith(f"{package}."):
            continue
        paths = [Path(folder, *module.split(".")[1:]) for folder in folders]
        with _blaming(module):
            if not any(path.is_dir() or path.with_suffix(".py").exists() for path in paths):
                raise LookupError("there is no such module")


class _Finder(importlib.abc.MetaPathFinder):
    """An import hook that gives each module with a patch a loader that applies the patch."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        """Find a module that has a patch, and wrap its loader. Leave all other modules alone."""
        if name in self._asking or name not in (*PATCHES, "slime"):
            return None
        self._asking.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking.remove(name)
        if spec and "." not in name:
            _require_modules(name, spec.submodule_search_locations)
        if spec and name in PATCHES:
            spec.loader = _Patching(spec.loader)
        return spec if spec else None


class _Patching(importlib.abc.Loader):
    """A loader that imports a module with its own loader, and then applies its patch."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: Any) -> None:
        """Run the module, and then its patch."""
        if self._loader:  # a namespace package has none
            module.__loader__ = module.__spec__.loader = self._loader
            self._loader.exec_module(module)
        with _blaming(module.__name__):
            PATCHES[module.__name__](module)


def install() -> None:
    """Set up this process for a CPU: hide the packages that need a GPU, and add the import hook."""
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # or torch.compile would need a C++ compiler
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # the ranks share cores with the engines
    hidden: dict[str, Any] = dict.fromkeys(_NEED_A_GPU)
    sys.modules.update(hidden)
    sys.meta_path.insert(0, _Finder())
