"""The calls that data/tuning.json was tuned for. Between them they use each word of its keys.

Their arrays have no memory, which neither planning nor tuning touches.
"""

import math

from support.dlpack import CUDA, Producer


def array(dtype, *shape, strides=None, offset=0):
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return dtype, shape, strides or dense, offset


def layer(m, n, k, dtype="bf16", weights=None, **options):
    a, b = array(dtype, m, k), array(weights or dtype, n, k)
    return {"a": a, "b": b, "transpose_b": True, **options}


CALLS = [
    layer(300, 4096, 4096),
    layer(72, 4096, 14336, "fp16", bias=array("fp16", 4096), epilogue="gelu"),
    layer(160, 6144, 4096, alpha=0.5, addend=array("bf16", 160, 6144)),
    layer(200, 2048, 4096, epilogue="swiglu", scale_out=2.0, batch_invariant=True),
    layer(12, 3584, 18944),
    layer(4, 896, 4864, bias=array("fp32", 896), epilogue="silu"),
    layer(24, 4096, 4096, weights="int8", scale_b=array("bf16", 4096)),
    layer(48, 6144, 4096, weights="e4m3", scale_b=array("fp32", 48, 32)),
    layer(40, 4096, 4096, weights="fp4", scale_b=array("e4m3", 4096, 256), dq_scale=array("fp32")),
    layer(64, 4096, 14336, "e4m3", scale_a=array("fp32"), scale_b=array("fp32"), precision="fast"),
    layer(96, 4096, 4096, "e4m3", scale_a=array("fp32", 96, 32), scale_b=array("fp32", 32, 32)),
    layer(160, 4096, 4096, "int8", scale_a=array("fp32", 160, 1), scale_out=array("fp32")),
    layer(
        100, 1024, 1024, "fp32", precision="tf32", out=array("fp32", 100, 1024, strides=(1, 100))
    ),
    {"a": array("fp16", 3, 100, 4096), "b": array("fp16", 4096, 2048)},
    {"a": array("fp16", 4, 72, 2048), "b": array("fp16", 4, 2048, 1024)},
    {"a": array("fp16", 2048, 136), "b": array("fp16", 2048, 4096), "transpose_a": True},
    {"a": array("fp16", 3, 72, 2048, strides=(0, 2056, 1)), "b": array("fp16", 3, 2048, 1024)},
    {**layer(136, 2048, 4096), "a": array("bf16", 136, 4096, strides=(8192, 2), offset=2)},
    {**layer(136, 4096, 4096), "out": "a"},
]


def arguments(call):
    """The call's arguments, with each array in a pretended allocation of its own."""
    made = dict(call)
    for index, (name, value) in enumerate(call.items(), 1):
        if isinstance(value, tuple):
            dtype, shape, strides, offset = value
            made[name] = Producer(None, (index << 40) + offset, shape, strides, dtype, device=CUDA)
    return {**made, "out": made["a"]} if call.get("out") == "a" else made
