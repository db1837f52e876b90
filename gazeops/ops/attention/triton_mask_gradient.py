"""The gradient of an additive mask: P * (grad·vᵀ - delta), summed over the axes on which it is broadcast."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from gazeops.ops.attention.triton_statistics import delta_of, softmax, statistics_of
from gazeops.ops.attention.triton_tiles import (
    Sequence,
    addends,
    load,
    mask_of,
    product,
    sequence_of,
    store,
    wide_product,
)


@triton.jit(
    do_not_specialize=[
        "lines", "queries", "keys", "slices", "slice_step", "terms", "term_step", "run", "over_queries"
    ]
)  # fmt: skip
def mask_gradient(
    q, k, v, grad, statistics, mask, sums, scale, lines, queries, keys, width, v_width,
    slices, slice_step, terms, term_step, run, over_queries, S: tl.constexpr
):  # fmt: skip
    """One program per tile of one of the mask's [query, key] `slices`, and `run` of its `terms`.

    A slice's terms are the sequences that it is added to: slice * slice_step + term * term_step.
    `sums` is a dense [run, slice, query, key]. With `over_queries`, it has a row for each tile of queries.
    """
    query_tiles, key_tiles = tl.cdiv(queries, S.queries), tl.cdiv(keys, S.keys)
    program = tl.program_id(0)
    first_key, query_tile = program % key_tiles * S.keys, program // key_tiles % query_tiles
    first_query, place = query_tile * S.queries, program // key_tiles // query_tiles
    first_index, first_term = place % slices * slice_step, place // slices * run
    query, key = first_query + tl.arange(0, S.queries), first_key + tl.arange(0, S.keys)
    added = addends(mask_of(mask, first_index, lines, queries, keys, S), query[:, None], key[None, :])
    total = tl.full((S.queries, S.keys), 0, tl.float32)
    for term in tl.range(first_term, tl.minimum(first_term + run, terms), disable_licm=True):
        index = first_index + term * term_step
        q_tile = load(sequence_of(q, index, lines, queries, width), first_query, 0, S.queries, S.width)
        k_tile = load(sequence_of(k, index, lines, keys, width), first_key, 0, S.keys, S.width)
        grads, values = (
            sequence_of(grad, index, lines, queries, v_width),
            sequence_of(v, index, lines, keys, v_width),
        )
        if S.dv == "held":  # one tile holds all channels, so the next term's are prefetched
            grad_tile = load(grads, first_query, 0, S.queries, S.v_width)
            dweights = product(grad_tile, tl.trans(load(values, first_key, 0, S.keys, S.v_width)), None, S)
        else:
            dweights = wide_product(grads, values, first_query, first_key, S.queries, S.keys, S)
        known = statistics_of(statistics, index, queries, q_tile.dtype, S)
        found = product(q_tile, tl.trans(k_tile), None, S) * scale + added
        weights = softmax(found, known, first_query, 1, q_tile.dtype, S)
        total += weights * (dweights - delta_of(known, first_query, S.queries, 1))
    if over_queries != 0:
        row = sums + (place.to(tl.int64) * query_tiles + query_tile) * keys
        tl.store(row + key, tl.sum(total, 0), key < keys)
    else:
        first = sums + place.to(tl.int64) * queries * keys
        store(Sequence(first, keys, 1, queries, keys), first_query, first_key, total)
