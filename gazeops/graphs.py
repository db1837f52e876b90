"""Records CUDA graphs, each on a stream that no other living graph was recorded on.

A graph holds the address of its stream's cuBLAS workspace, and dropping any graph of that stream frees the
workspace (github.com/pytorch/pytorch/issues/193402). `torch.cuda.Stream()` is no way out: it hands out the
same 32 streams over and over.
"""

import weakref
from collections.abc import Callable

import torch

_POOL = 32

# Every stream that we have used, with the graph that has it now. Using one again reuses its cached memory.
_streams: dict[torch.cuda.Stream, weakref.ref[torch.cuda.CUDAGraph]] = {}


def _stream_for(graph: torch.cuda.CUDAGraph, device: torch.device) -> torch.cuda.Stream:
    known = [stream for stream in _streams if stream.device == device]
    for stream in (*known, *(torch.cuda.Stream(device) for _ in range(_POOL))):
        if stream not in _streams or _streams[stream]() is None:
            _streams[stream] = weakref.ref(graph)
            return stream
    raise RuntimeError(f"{_POOL} CUDA graphs are alive, and there is no stream for another")


def record[Result](call: Callable[[], Result], device: torch.device) -> tuple[Callable[[], None], Result]:
    """Run `call` once, then record it. Gives the graph's replay, and the results that each replay refills."""
    with torch.cuda.device(device):
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        stream = _stream_for(graph, outer.device)
        stream.wait_stream(outer)
        torch.cuda.empty_cache()  # blocks cached for one stream cannot serve another
        with torch.cuda.stream(stream):
            call()  # libraries set up their workspaces for a stream at its first use
            # "thread_local" lets a loader's thread go on pinning memory.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                results = call()
        outer.wait_stream(stream)
    return graph.replay, results
