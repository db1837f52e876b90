"""The backward kernel of both attentions. Each element has one writer, so runs repeat exactly.

With P = exp(scores - lse) and delta = sum(grad * out): dv = Pᵀ·grad,
dS = scale * P * (grad·vᵀ - delta), dq = dS·k and dk = dSᵀ·q.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gazeops.ops.attention.triton_statistics import delta_of, softmax, statistics_of
from gazeops.ops.attention.triton_tiles import (
    elements,
    load,
    mask_of,
    product,
    scores,
    sequence_of,
    store,
    sum_so_far,
    tail_start,
    wide_product,
)


class _Job(NamedTuple):
    """One sequence of each tensor, and what holds for all of it."""

    q: Any
    k: Any
    v: Any
    grad: Any
    dq: Any
    dk: Any
    dv: Any
    earlier_dv: Any
    statistics: Any
    scale: Any
    columns: Any
    add: Any
    mask: Any


@triton.jit
def _weights(job, k_tile, q_tile, first_key, first_query, S: tl.constexpr):
    """Pᵀ. Keys are the rows, so P and dS reach the products for dv and dk in registers."""
    query, key = first_query + tl.arange(0, q_tile.shape[0]), first_key + tl.arange(0, k_tile.shape[0])
    found = scores(
        k_tile, q_tile, query[None, :], key[:, None], job.k.length, job.scale, job.columns, job.mask, S
    )
    return softmax(found, job.statistics, first_query, 0, q_tile.dtype, S)


@triton.jit
def _add_to_dq_and_dk(job, dk_sum, weights, dweights, q_tile, k_tile, start, dq_begun, S: tl.constexpr):
    delta = delta_of(job.statistics, start, S.queries, 0)
    dscores = (weights * (dweights - delta) * job.scale).to(q_tile.dtype)
    dk_sum = product(dscores, q_tile, dk_sum, S)
    if not S.dq_apart:
        dq_sum = sum_so_far(job.dq, start, 0, S.queries, S.width, dq_begun)
        store(job.dq, start, 0, product(tl.trans(dscores), k_tile, dq_sum, S))
    return dk_sum


@triton.jit
def _keys_holding_dv(job, k_tile, first_key, dq_begun, KEYS: tl.constexpr, S: tl.constexpr):
    v_tile = load(job.v, first_key, 0, KEYS, S.v_width)
    dk_sum = sum_so_far(job.dk, first_key, 0, KEYS, S.width, job.add)
    dv_sum = sum_so_far(job.earlier_dv, first_key, 0, KEYS, S.v_width, job.add)
    # Naming the stages has dq prefetched too. Addresses hoisted out of the loop would not fit the registers.
    for start in tl.range(0, job.q.length, S.queries, num_stages=S.stages, disable_licm=True):
        q_tile = load(job.q, start, 0, S.queries, S.width)
        grad_tile = load(job.grad, start, 0, S.queries, S.v_width)
        weights = _weights(job, k_tile, q_tile, first_key, start, S)
        # In the other order these two outgrow 128 registers, and ptxas then waits for every product.
        dv_sum = product(weights.to(q_tile.dtype), grad_tile, dv_sum, S)
        dweights = product(v_tile, tl.trans(grad_tile), None, S)
        dk_sum = _add_to_dq_and_dk(job, dk_sum, weights, dweights, q_tile, k_tile, start, dq_begun, S)
    store(job.dv, first_key, 0, dv_sum)
    return dk_sum


@triton.jit
def _keys_streaming_dv(job, k_tile, first_key, dq_begun, KEYS: tl.constexpr, S: tl.constexpr):
    """The weights of all the queries are computed once, and the slices of v and grad stream past them."""
    q_tile = load(job.q, 0, 0, S.queries, S.width)
    weights = _weights(job, k_tile, q_tile, first_key, 0, S).to(q_tile.dtype)
    dweights = tl.full(weights.shape, 0, tl.float32)
    for channel in tl.range(0, job.v.width, S.v_width, num_stages=S.stages):
        grad_slice = load(job.grad, 0, channel, S.queries, S.v_width)
        v_slice = load(job.v, first_key, channel, KEYS, S.v_width)
        dweights = product(v_slice, tl.trans(grad_slice), dweights, S)
        dv_slice = sum_so_far(job.earlier_dv, first_key, channel, KEYS, S.v_width, job.add)
        store(job.dv, first_key, channel, product(weights, grad_slice, dv_slice, S))
    dk_sum = sum_so_far(job.dk, first_key, 0, KEYS, S.width, job.add)
    return _add_to_dq_and_dk(job, dk_sum, weights, dweights, q_tile, k_tile, 0, dq_begun, S)


@triton.jit
def _keys_without_dv(job, k_tile, first_key, dq_begun, KEYS: tl.constexpr, S: tl.constexpr):
    dk_sum = sum_so_far(job.dk, first_key, 0, KEYS, S.width, job.add)
    for start in tl.range(0, job.q.length, S.queries, disable_licm=True):
        q_tile = load(job.q, start, 0, S.queries, S.width)
        dweights = wide_product(job.v, job.grad, first_key, start, KEYS, S.queries, S)
        weights = _weights(job, k_tile, q_tile, first_key, start, S)
        dk_sum = _add_to_dq_and_dk(job, dk_sum, weights, dweights, q_tile, k_tile, start, dq_begun, S)
    return dk_sum


@triton.jit
def _finish_keys(job, first_key, dq_begun, KEYS: tl.constexpr, S: tl.constexpr):
    """A tile of keys against every query: its dk and, unless they are apart, its dv and its part of dq."""
    k_tile = load(job.k, first_key, 0, KEYS, S.width)
    if S.dv == "held":
        dk_sum = _keys_holding_dv(job, k_tile, first_key, dq_begun, KEYS, S)
    elif S.dv == "streamed":
        dk_sum = _keys_streaming_dv(job, k_tile, first_key, dq_begun, KEYS, S)
    else:
        dk_sum = _keys_without_dv(job, k_tile, first_key, dq_begun, KEYS, S)
    store(job.dk, first_key, 0, dk_sum)


@triton.jit
def _walk_keys(job, share, shares, add_dq, S: tl.constexpr):
    """One of `shares` runs of key tiles: their dk, and their part of dq."""
    tiles = tl.cdiv(job.k.length, S.keys)
    first = share * tiles // shares * S.keys
    stop = tl.minimum((share + 1) * tiles // shares * S.keys, job.k.length)
    end = tail_start(stop, S.keys, S.key_tail)
    for start in tl.range(first, end, S.keys, disable_licm=True):
        _finish_keys(job, start, add_dq | (start > first), S.keys, S)
        tl.debug_barrier()  # the next tile of keys reads dq back
    if S.key_tail:  # noqa: SIM102 (the outer test is made at compile time)
        if end < stop:
            _finish_keys(job, end, add_dq | (end > first), S.key_tail, S)


@triton.jit
def _finish_queries(job, first, add_dq, S: tl.constexpr):
    """dq of one tile. It mirrors `_finish_keys`, so the two tile sizes change places."""
    q_tile = load(job.q, first, 0, S.keys, S.width)
    grad_tile = load(job.grad, first, 0, S.keys, S.v_width)
    query = first + tl.arange(0, S.keys)
    dq_sum = sum_so_far(job.dq, first, 0, S.keys, S.width, add_dq)
    for start in range(0, job.k.length, S.queries):
        k_tile = load(job.k, start, 0, S.queries, S.width)
        if S.dv == "held":
            dweights = product(grad_tile, tl.trans(load(job.v, start, 0, S.queries, S.v_width)), None, S)
        else:
            dweights = wide_product(job.grad, job.v, first, start, S.keys, S.queries, S)
        key = start + tl.arange(0, S.queries)
        found = scores(
            q_tile, k_tile, query[:, None], key[None, :], job.k.length, job.scale, job.columns, job.mask, S
        )
        weights = softmax(found, job.statistics, first, 1, q_tile.dtype, S)
        delta = delta_of(job.statistics, first, S.keys, 1)
        dscores = (weights * (dweights - delta) * job.scale).to(q_tile.dtype)
        dq_sum = product(dscores, k_tile, dq_sum, S)
    store(job.dq, first, 0, dq_sum)


@triton.jit
def _finish_values(job, first_key, channel, S: tl.constexpr):
    """dv of one tile of keys and one slice of channels."""
    k_tile = load(job.k, first_key, 0, S.keys, S.width)
    dv_sum = sum_so_far(job.earlier_dv, first_key, channel, S.keys, S.dv_width, job.add)
    for start in range(0, job.q.length, S.queries):
        grad_slice = load(job.grad, start, channel, S.queries, S.dv_width)
        weights = _weights(job, k_tile, load(job.q, start, 0, S.queries, S.width), first_key, start, S)
        dv_sum = product(weights.to(k_tile.dtype), grad_slice, dv_sum, S)
    store(job.dv, first_key, channel, dv_sum)


@triton.jit(do_not_specialize=["lines", "queries", "keys", "columns", "add", "add_dq", "shares", "team"])
def backward(
    q, k, dq, dk, earlier_dv, v, grad, dv, statistics, mask,
    scale, lines, queries, keys, width, v_width, columns, add, add_dq, shares, team, S: tl.constexpr
):  # fmt: skip
    """A sequence has a `team` of programs, which are neighbours, so that they meet its tensors in L2.

    The first `shares` divide the keys. Unless `S.dq_apart`, each writes its own dq, and `dq` holds these one
    batch after another. The rest take the tiles of dq, then those of dv, as far as these are apart.
    `add` adds to `dk` and `earlier_dv`, and `add_dq` to `dq`.
    """
    index, member = tl.program_id(0) // team, tl.program_id(0) % team
    dq_index = index if S.dq_apart else member * (tl.num_programs(0) // team) + index
    job = _Job(
        sequence_of(q, index, lines, queries, width),
        sequence_of(k, index, lines, keys, width),
        sequence_of(v, index, lines, keys, v_width, S.planar),
        sequence_of(grad, index, lines, queries, v_width, S.planar),
        sequence_of(dq, dq_index, lines, queries, width),
        sequence_of(dk, index, lines, keys, width),
        sequence_of(dv, index, lines, keys, v_width, S.planar),
        sequence_of(earlier_dv, index, lines, keys, v_width),
        statistics_of(statistics, index, queries, q.data.dtype.element_ty, S),
        scale, columns != 0, add != 0, mask_of(mask, index, lines, queries, keys, S),
    )  # fmt: skip
    first_of_dv = shares
    if S.dq_apart:
        first_of_dv += tl.cdiv(queries, S.keys)
        if member < shares:
            _finish_keys(job, member * S.keys, False, S.keys, S)
        elif member < first_of_dv:
            _finish_queries(job, (member - shares) * S.keys, add_dq != 0, S)
    elif S.dv == "streamed":
        _finish_keys(job, member * S.keys, add_dq != 0, S.keys, S)
    elif member < shares:
        _walk_keys(job, member, shares, add_dq != 0, S)
    if S.dv == "apart":  # noqa: SIM102 (the outer test is made at compile time)
        if member >= first_of_dv:
            tile, slices = member - first_of_dv, tl.cdiv(elements(v_width, v), S.dv_width)
            _finish_values(job, tile // slices * S.keys, tile % slices * S.dv_width, S)
