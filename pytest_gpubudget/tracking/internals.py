"""All of torch's private API that the package uses, so that a new torch breaks one file.

A name is torch's own without its underscore: `internals.has_storage` is `torch._C._has_storage`.
It is looked up at its first use, as some of torch's modules take seconds to import.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from pytest_gpubudget.system.patching import patched

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

#: Of the installed torch, as (2, 13).
RELEASE = tuple(int(part) for part in torch.__version__.split(".")[:2])

COMPILER = "torch._dynamo"

#: By the module or object that has them.
_NAMES = {
    "torch._C": """DisableTorchFunction DispatchKey DispatchKeySet _DisableAutocast
        _DisableTorchDispatch _EnableTorchFunction _ExcludeDispatchKeyGuard
        _SetExcludeDispatchKeyGuard
        _are_functorch_transforms_active _current_autograd_node _current_graph_task_id
        _disabled_torch_function_impl _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key
        _dispatch_kernel_for_dispatch_key_is_fallthrough _dispatch_tls_local_exclude_set
        _get_cudnn_allow_tf32 _get_cudnn_benchmark _get_cudnn_deterministic _get_cudnn_enabled
        _get_cublas_allow_tf32 _get_fp32_precision_getter
        _get_deterministic_algorithms _get_function_stack_at _get_mkldnn_enabled _has_storage
        _has_torch_function _is_any_autocast_enabled _len_torch_dispatch_stack
        _len_torch_function_stack _pop_torch_dispatch_stack _pop_torch_function_stack
        _push_on_torch_dispatch_stack _push_on_torch_function_stack _set_cudnn_benchmark
        _set_cudnn_allow_tf32 _set_cudnn_deterministic _set_cudnn_enabled _set_fp32_precision_setter
        _set_mkldnn_enabled _accelerator_resetPeakStats _cuda_clearCublasWorkspaces
        _cuda_get_conv_benchmark_empty_cache _cuda_hasPrimaryContext _cuda_memoryStats
        _cuda_resetPeakMemoryStats""",
    "torch._C:_autograd": "_get_sequence_nr _profiler_enabled",
    "torch._C:_distributed_c10d": """FakeProcessGroup FileStore HashStore PrefixStore Reducer
        TCPStore _create_work_from_future _register_process_group _resolve_process_group
        _unregister_all_process_groups""",
    "torch._C:_dynamo.eval_frame": "set_eval_frame",
    "torch._C:_dynamo.guards": "_empty_strided_cpu",
    "torch._C:_functions": "AccumulateGrad",
    "torch._C:_functorch": "get_unwrapped is_functorch_wrapped_tensor",
    "torch._C:_nn": "_parse_to",
    "torch._decomp.decompositions": """_fused_rms_norm_backward _replication_pad
        _upsample_linear_vec""",
    "torch._dynamo.callback:CompilationCallbackHandler": "install_callbacks",
    "torch._dynamo.eval_frame": "skip_code _maybe_set_eval_frame",
    "torch._dynamo.eval_frame:TorchPatcher": "patch",
    "torch._dynamo.output_graph:SubgraphTracer": "create_proxy",
    "torch._dynamo.source": "AttrSource SyntheticLocalSource",
    "torch._dynamo.trace_rules": "get_torch_obj_rule_map",
    "torch._dynamo.utils": "counters",
    "torch._dynamo.variables": "TensorVariable",
    "torch._dynamo.variables:TorchInGraphFunctionVariable": "_get_handlers",
    "torch._dynamo.variables.builder": "VariableBuilder",
    "torch._functorch.config": "decompose_custom_triton_ops",
    "torch._functorch.aot_autograd": "should_use_local_autograd_cache",
    "torch._higher_order_ops.flex_attention:": "math_attention sdpa_dense_backward",
    "torch._higher_order_ops.triton_kernel_wrap": """kernel_side_table
        triton_kernel_wrapper_mutation triton_kernel_wrapper_mutation_dense""",
    "torch._inductor": "config",
    "torch._inductor.codecache": "PyCodeCache",
    "torch._inductor.codegen.multi_kernel:MultiKernelCall": "benchmark_sub_kernels",
    "torch._inductor.compile_fx:": "_compile_fx_inner",
    "torch._inductor.graph": "SUPPORTED_MKLDNN_DEVICES",
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner": "bench",
    "torch._inductor.utils": "clone_preserve_strides",
    "torch._library.custom_ops": "CustomOpDef",
    "torch._ops": "HigherOrderOperator OpOverload",
    "torch._prims_common": "suggest_memory_format",
    "torch:": "_addmm_activation _GLOBAL_DEVICE_CONTEXT _pack_padded_sequence _pad_packed_sequence",
    "torch:Tensor": "_indices _is_view _is_zerotensor _make_wrapper_subclass _values",
    "torch:UntypedStorage": "_swap_data_ptr_",
    "torch.autograd": "_engine_run_backward",
    "torch.cuda": "_exchange_device _lazy_call _maybe_exchange_device",
    "torch.distributed:Reducer": "_rebuild_buckets",
    "torch.distributed.checkpoint.default_planner": "_validate_global_plan",
    "torch.distributed.checkpoint.utils": "_DistWrapper",
    "torch.distributed.distributed_c10d": """_World _world _backend _default_pg_init_method
        _group_count _new_process_group_helper _pg_backend_config _pg_group_ranks _pg_map
        _pg_names _pg_to_tag _tags_to_pg""",
    "torch.distributed.fsdp._common_utils:_FSDPDeviceHandle": "from_device",
    "torch.distributed.tensor:DTensor": "_op_dispatcher",
    "torch.distributed.tensor._random": "is_rng_supported_mesh",
    "torch.distributed.tensor._redistribute": "_gen_transform_infos",
    "torch.distributed.tensor._sharding_prop": "ShardingPropagator",
    "torch.distributed.tensor._sharding_prop:ShardingPropagator": """
        _propagate_tensor_meta_non_cached""",
    "torch.distributed.tensor.debug": "_clear_sharding_prop_cache",
    "torch.distributions:Distribution": "_validate_args",
    "torch.jit._builtins": "_get_builtin_table _register_builtin",
    "torch.library:Library": "_destroy",
    "torch.serialization:": "_load _save",
    "torch.nn:Module": "_wrapped_call_impl",
    "torch.nn.attention.flex_attention:": """flex_attention_hop _convert_mask_to_block_mask
        _validate_device""",
    "torch.nested._internal.sdpa": "_select_sdp_backend",
    "torch.nn.init": "_no_grad_trunc_normal_",
    "torch.nn.parallel.data_parallel:": "_get_available_device_type",
    "torch.nn.parallel.distributed": "_to_kwargs",
    "torch.nn.parallel:DistributedDataParallel": "_passing_sync_batchnorm_handle",
    "torch.optim:Adam": "_init_group",
    "torch.optim.optimizer:": """_get_capturable_supported_devices
        _default_to_fused_or_foreach _get_foreach_kernels_supported_devices""",
    "torch.serialization": "_get_restore_location _open_zipfile_writer",
    "torch.testing._internal.distributed.fake_pg": "FakeStore",
    "torch.utils._device": "DeviceContext _device_constructors",
    "torch.utils._foreach_utils": "_group_tensors_by_device_and_dtype",
    "torch.utils._python_dispatch": """TorchDispatchMode _get_current_dispatch_mode
        is_traceable_wrapper_subclass""",
    "torch.utils._pytree": "tree_leaves tree_map_only",
    "torch.utils._triton": "has_triton",
    "torch.utils.data._utils.pin_memory:": "pin_memory",
    "torch.utils.data.dataloader:": "_BaseDataLoaderIter",
    "torch.utils.data:DataLoader": "_get_iterator",
}
#: Attributes of objects, by one that has them. `internals.schema_of(func)` is `func._schema`.
_ATTRIBUTES = {
    "torch:Tensor": "_base _cdata _version",
    "torch:ops.aten.mm.default": "_dispatch_cache _op _op_dk _schema",
    "torch._C:_functions.CudnnRnnBackward0": "_saved_dropout_state _sequence_nr",
    "torch.distributed:ProcessGroup": "_get_backend",
}
#: What the package does without on an earlier torch.
_SINCE = {
    "accelerator_resetPeakStats": (2, 9),
    "clear_sharding_prop_cache": (2, 11),
    "compile_fx_inner": (2, 10),
    "cuda_get_conv_benchmark_empty_cache": (2, 13),
    "decompose_custom_triton_ops": (2, 10),
    "fused_rms_norm_backward": (2, 9),
    "get_fp32_precision_getter": (2, 9),
    "install_callbacks": (2, 7),
    "propagate_tensor_meta_non_cached": (2, 8),
    "set_fp32_precision_setter": (2, 9),
    "should_use_local_autograd_cache": (2, 10),
    "SUPPORTED_MKLDNN_DEVICES": (2, 10),
    "swap_data_ptr_": (2, 12),
    "validate_device": (2, 8),
}
_PLACES = {
    name.lstrip("_") + suffix: (owner, name)
    for table, suffix in ((_NAMES, ""), (_ATTRIBUTES, "_of"))
    for owner, names in table.items()
    for name in names.split()
}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    found = attrgetter(_PLACES[name][1]) if name.endswith("_of") else getattr(*place(name))
    return globals().setdefault(name, found)


def place(name: str) -> tuple[Any, str]:
    """The object that has it, and its name there."""
    owner, attribute = _PLACES[name]
    return pkgutil.resolve_name(owner), attribute


def find(name: str) -> Any:
    """What is there at this moment, even if it has been replaced; None if this torch lacks it."""
    return getattr(*place(name), None)


def is_imported(name: str) -> bool:
    """With the packages above it: an import that a signal cut short leaves only their parts."""
    parts = _PLACES[name][0].partition(":")[0].split(".")
    return all(".".join(parts[: n + 1]) in sys.modules for n in range(len(parts)))


def replaced(name: str, value: object) -> AbstractContextManager[None]:
    return patched(*place(name), value)


@contextmanager
def known_to_torchscript(stand_in: object, original: object) -> Iterator[None]:
    """It knows torch's functions by their identity, and would try to compile any other."""
    table = find("get_builtin_table")()
    if id(original) in table:
        table[id(stand_in)] = table[id(original)]
    try:
        yield
    finally:
        table.pop(id(stand_in), None)


def has_started_cuda() -> bool:
    """The truth, which a predicted GPU keeps from `torch.cuda.is_initialized()`."""
    return torch.backends.cuda.is_built() and torch.cuda._initialized


def load_compiler() -> None:
    """Imports what the first optimizer of a process would, so that no one test pays for it."""
    pkgutil.resolve_name(COMPILER)


def moved() -> Iterator[str]:
    """The names that this torch should have, and lacks."""
    for name, (owner, attribute) in _PLACES.items():
        is_for_cuda = name.startswith("cuda_") and not torch.backends.cuda.is_built()
        if not is_for_cuda and _SINCE.get(name, RELEASE) <= RELEASE:
            try:
                getattr(*place(name))
            except (AttributeError, ImportError):
                yield f"{owner.replace(':', '.').rstrip('.')}.{attribute}"
