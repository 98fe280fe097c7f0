"""The parts of XLA's foreign function interface that Lamina reads, after `xla/ffi/api/c_api.h`."""

import functools
import re
from ctypes import Structure, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import jax
from llvmlite import ir

from lamina_ops.native.code import I8, I64, Pointer

KNOWN_VERSIONS = {(0, minor) for minor in range(3, 7)}


def struct(**fields: Any) -> Any:
    return type("Struct", (Structure,), {"_fields_": list(fields.items())})


_sized = functools.partial(struct, struct_size=c_size_t, extension_start=c_void_p)

Version = _sized(major=c_int, minor=c_int)
Api = _sized(version=Version)
Metadata = struct(struct_size=c_size_t, version=Version, traits=c_uint32)
MetadataExtension = struct(struct_size=c_size_t, type=c_int, next=c_void_p, metadata=c_void_p)
Buffer = _sized(dtype=c_int, data=c_void_p)
Array = struct(dtype=c_int, size=c_size_t, data=c_void_p)
Buffers = _sized(size=c_int64, types=c_void_p, buffers=c_void_p)
Attributes = _sized(size=c_int64, types=c_void_p, names=c_void_p, values=c_void_p)
CallFrame = _sized(api=c_void_p, context=c_void_p, stage=c_int, args=Buffers, rets=Buffers, attrs=Attributes)


def field(base: Pointer, member: Any, element: ir.Type = I64) -> Pointer:
    """A pointer to a member of the ctypes struct at `base`, such as `CallFrame.api`."""
    return (base.view(I8) + member.offset).view(element)


@functools.cache
def is_known() -> bool:
    """Whether the installed jaxlib lays these structs out as they stand here."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text(encoding="utf-8") if header.is_file() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text))) in KNOWN_VERSIONS
