"""``torch_npu``, the chip's other Python packages, and the compiled parts of vllm-ascend."""

import importlib
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from ascend_patches_testbed.npu import attention, experts, layers, memory, operators, sleep, streams
from ascend_patches_testbed.npu.modules import needs_a_chip, provide, provide_version
from ascend_patches_testbed.npu.transfers import TransferEngine

CANN_VERSION = "8.5.0"
CHIPS_IN_A_HOST = 8


def install(chip):
    _provide_torch_npu(chip)
    _provide_others()
    provide("vllm_ascend._build_info", __device_type__=chip.build_family)
    provide("vllm_ascend.vllm_ascend_C", **_by_name(sleep.EXTENSION))
    provide("vllm_ascend.meta_registration")  # shapes of the compiled operators, for graphs
    torch.ops._C_ascend.npu_apply_top_k_top_p = operators.npu_top_k_top_p
    for module in (layers, experts):
        vars(torch.ops._C_ascend).update(_by_name(module.VLLM_ASCEND_OPERATORS))
    # A worker registers these for debugging, and never calls them.
    torch.library.define("_C_ascend::device_print", "(str text) -> ()")
    torch.library.define("_C_ascend::device_print_tensor", "(Tensor tensor) -> ()")
    # On a real host, importing torch loads torch_npu, which adds `torch.npu`.
    torch.npu = importlib.import_module("torch_npu.npu")
    for name in ("npu.utils", "npu.streams", "npu.memory", "profiler", "_C._distributed_c10d"):
        importlib.import_module(f"torch_npu.{name}")


def _by_name(functions):
    return {function.__name__: function for function in functions}


def _unmocked(*names):
    return {name: needs_a_chip(name) for name in names}


def _types(*names):
    return {name: type(name, (), {}) for name in names}


def _provide_torch_npu(chip):
    version = torch.__version__.partition("+")[0]
    provide_version("torch-npu", version)
    provide(
        "torch_npu",
        __version__=version,
        npu_top_k_top_p=operators.npu_top_k_top_p,
        npu_mrope=operators.npu_mrope,
        npu_apply_rotary_pos_emb=operators.npu_apply_rotary_pos_emb,
        **_by_name(attention.OPERATORS + layers.OPERATORS + experts.OPERATORS),
        **_unmocked("npu_fusion_attention"),
        **{dtype: object() for dtype in ("float4_e2m1fn_x2", "float8_e8m0fnu", "hifloat8")},
    )
    _provide_runtime(chip)
    provide("torch_npu.npu.streams", Stream=streams.Stream, Event=streams.Event)
    provide("torch_npu.npu.utils", get_cann_version=lambda module="CANN": CANN_VERSION)
    provide("torch_npu.profiler", dynamic_profile=None)
    provide("torch_npu._inductor")
    provide("torch_npu._C", **_types("_NPUTaskGroupHandle"))
    hccl = type("ProcessGroupHCCL", (), _types("Options"))
    provide("torch_npu._C._distributed_c10d", ProcessGroupHCCL=hccl)
    provide("torch_npu.op_plugin")
    provide("torch_npu.op_plugin.atb")
    provide("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=lambda: None)


def _provide_runtime(chip):
    """`torch.npu`. As in the real one, most questions to the chip initialise it."""
    state = SimpleNamespace(initialised=False)
    properties = SimpleNamespace(
        name=chip.name,
        total_memory=chip.memory,
        cube_core_num=chip.cube_cores,
        vector_core_num=chip.vector_cores,
    )

    def from_chip(answer):
        def ask(device=None):
            state.initialised = True
            return answer

        return ask

    def get_device_name(device_name=None):
        state.initialised |= device_name is None  # it then asks for the current device
        return chip.name

    counters = memory.counters(chip.memory)
    provide("torch_npu.npu.memory", **counters, **_by_name(sleep.ALLOCATOR))
    # torch_npu is torch's accelerator, and vLLM asks by that name too.
    vars(torch.accelerator).update(
        counters,
        get_memory_info=counters["mem_get_info"],
        synchronize=streams.synchronize,
        set_stream=streams.set_stream,
        current_stream=streams.current_stream,
    )
    torch.Stream, torch.Event = streams.Stream, streams.Event
    provide(
        "torch_npu.npu",
        is_available=lambda: True,
        device_count=lambda: CHIPS_IN_A_HOST,
        is_initialized=lambda: state.initialised,
        set_device=from_chip(None),
        current_device=from_chip(0),
        get_soc_version=from_chip(chip.soc_version),
        get_device_name=get_device_name,
        get_device_properties=from_chip(properties),
        device=lambda device: nullcontext(),
        manual_seed_all=lambda seed: None,
        is_current_stream_capturing=lambda: False,
        config=SimpleNamespace(allow_internal_format=False),
        set_compile_mode=lambda jit_compile=False: None,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.stream,
        set_stream=streams.set_stream,
        current_stream=streams.current_stream,
        default_stream=streams.default_stream,
        synchronize=streams.synchronize,
        **_types("NPUGraph", "ExternalEvent"),
        **_unmocked("graph", "graph_pool_handle"),
        **counters,
    )


def _provide_others():
    provide("acl")
    provide("acl.rt", memcpy=sleep.memcpy)
    provide("mooncake")
    provide("mooncake.engine", TransferEngine=TransferEngine)
    provide("fla_npu")
    provide("fla_npu.ops")
    provide(
        "fla_npu.ops.ascendc",
        **_unmocked("causal_conv1d_fn", "causal_conv1d_update", "recurrent_gated_delta_rule"),
        **_unmocked("chunk_kda_fwd", "recurrent_kda"),
    )
    provide("torchair")
    provide("torchair.core")
    provide("torchair.core._concrete_graph", **_unmocked("_is_symlist"))
    provide("torchair.fx_summary")
    provide(
        "torchair.npu_fx_compiler", **_unmocked("_unpack_meta_list"), **_types("_NpuGraphConverter")
    )
    importlib.import_module("torchair.fx_summary")
