"""A DLPack producer that belongs to no framework, made with ctypes."""

import ctypes as c

CPU, CUDA = 1, 2
READ_ONLY = 1
# Code, bits and lanes, from dlpack.h.
TYPES = {
    "int4": (0, 4, 1),
    "int8": (0, 8, 1),
    "int32": (0, 32, 1),
    "int64": (0, 64, 1),
    "uint4": (1, 4, 1),
    "uint8": (1, 8, 1),
    "fp16": (2, 16, 1),
    "fp32": (2, 32, 1),
    "fp64": (2, 64, 1),
    "bf16": (4, 16, 1),
    "complex64": (5, 64, 1),
    "complex128": (5, 128, 1),
    "e4m3": (10, 8, 1),
    "e5m2": (12, 8, 1),
    "e8m0": (14, 8, 1),
    "fp4": (17, 4, 1),
}

Deleter = c.CFUNCTYPE(None, c.c_void_p)


class Tensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = (("tensor", Tensor), ("context", c.c_void_p), ("deleter", Deleter))


class Versioned(c.Structure):
    _fields_ = (
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", Tensor),
    )


_new_capsule = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)(
    ("PyCapsule_New", c.pythonapi)
)
_exported = {}  # by address; never emptied, so that a second deletion is counted and does no harm


@Deleter
def _delete(address):
    record = _exported[address]
    record["deletions"] += 1
    record["owner"] = None


class Producer:
    """Strides count elements. `owner` stays alive until the consumer calls the deleter."""

    def __init__(
        self, owner, address, shape, strides, dtype, *, device=CPU, byte_offset=0, flags=0, major=1
    ):
        self.owner, self.device, self.flags, self.major = owner, (device, 0), flags, major
        self.exports, self.streams = [], []
        sizes = c.c_int64 * len(shape)
        self.tensor = Tensor(
            address - byte_offset,
            self.device,
            len(shape),
            *TYPES.get(dtype, dtype),
            sizes(*shape),
            None if strides is None else sizes(*strides),
            byte_offset,
        )

    @property
    def deletions(self):
        """How often the deleter of each capsule so far has run."""
        return [record["deletions"] for record in self.exports]

    def capsule(self, versioned=True):
        if versioned:
            managed = Versioned((self.major, 1), None, _delete, self.flags, self.tensor)
        else:
            managed = Legacy(self.tensor, None, _delete)
        record = {"managed": managed, "owner": self.owner, "deletions": 0}
        _exported[c.addressof(managed)] = record
        self.exports.append(record)
        name = b"dltensor_versioned" if versioned else b"dltensor"
        return _new_capsule(c.addressof(managed), name, None)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        self.streams.append(stream)
        return self.capsule(versioned=max_version is not None and max_version[0] >= 1)

    def __dlpack_device__(self):
        return self.device


class OldProducer(Producer):
    """From before `max_version`."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)
