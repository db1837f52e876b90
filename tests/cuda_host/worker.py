"""Serves kernel calls from the libraries named on the command line, in a process under AddressSanitizer.

It never imports gazeops, whose CPU kernels would take the same places in torch's dispatcher.
"""

import ctypes
import os
import pickle
import sys

import torch


def pack(x):
    """The bytes from a tensor's first element to its last, and how the tensor lies in them."""
    span = x.numel() and 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    data = x.detach().as_strided((span,), (1,)).view(torch.uint8).numpy()
    return {
        "data": data,
        "dtype": x.dtype,
        "shape": x.shape,
        "strides": x.stride(),
        "skew": x.data_ptr() % 16,
    }


def unpack(data, dtype, shape, strides, skew):
    """The tensor again, as misaligned as it was, in an allocation that ends where it does."""
    memory = torch.empty(skew + len(data), dtype=torch.uint8)
    memory.numpy()[skew:] = data
    return memory.view(dtype).as_strided(shape, strides, skew // dtype.itemsize)


def call(name, packed):
    kernel = getattr(torch.ops.gazeops_kernels, name).default
    tensors = {id(x): unpack(**x) for x in packed if isinstance(x, dict)}
    arguments = [tensors.get(id(x), x) for x in packed]
    launches = ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[-1]), "cuda_host_launches")
    launches.value = 0
    kernel(*arguments)
    pairs = enumerate(zip(arguments, kernel._schema.arguments, strict=True))
    written = {i: pack(x) for i, (x, declared) in pairs if declared.is_write and x is not None}
    return written, launches.value


def send(reply):
    pickle.dump(reply, sys.stdout.buffer)
    sys.stdout.flush()


def serve():
    while sys.stdin.buffer.peek():
        try:
            send(call(*pickle.load(sys.stdin.buffer)))
        except RuntimeError as error:
            send(error)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for library in sys.argv[1:]:
        torch.ops.load_library(library)
    # A fault ends only a fork, which spares the next call the slow import of torch.
    while os.fork():
        if os.wait()[1] == 0:
            sys.exit()
        send(None)
    serve()
