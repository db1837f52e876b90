"""The forward kernel of both attentions: an online softmax over many short, strided sequences."""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from gazeops.ops.attention.triton_tiles import (
    elements,
    exp,
    load,
    mask_of,
    pair,
    product,
    scores,
    sequence_of,
    split,
    store,
    sum_so_far,
    tail_start,
)

LOWEST = tl.constexpr(-3.4028234663852886e38)  # of float32, which many masks hold in place of -inf


@triton.jit
def _add_keys(state, held, start, KEYS: tl.constexpr, S: tl.constexpr):
    top, total, weighted = state
    q_tile, query, k, v, channel, scale, columns, mask = held
    k_tile = load(k, start, 0, KEYS, S.width)
    v_tile = load(v, start, channel, KEYS, S.v_width)
    key = start + tl.arange(0, KEYS)
    found = scores(q_tile, k_tile, query[:, None], key[None, :], k.length, scale, columns, mask, S)
    new_top = tl.maximum(top, tl.max(found, 1))
    weights = exp(found - new_top[:, None])
    decay = exp(top - new_top)
    weighted = product(weights.to(v_tile.dtype), v_tile, weighted * decay[:, None], S)
    return new_top, total * decay + tl.sum(weights, 1), weighted


@triton.jit
def _attend(job, first_query, QUERIES: tl.constexpr, S: tl.constexpr):
    q, k, v, out, earlier, lse, earlier_lse, step, channel, scale, columns, resume, mask = job
    query = first_query + tl.arange(0, QUERIES)
    held = load(q, first_query, 0, QUERIES, S.width), query, k, v, channel, scale, columns, mask
    offsets, exists = query.to(tl.int64) * step, query < q.length

    # An earlier result acts as one more key: its score is its log-sum-exp, and its value is its output.
    # Without one, that key has no weight, and a finite score so that a first tile of -inf gives no NaN.
    if S.masked:
        top, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.full((QUERIES,), 0, tl.float32)
        weighted = tl.full((QUERIES, S.v_width), 0, tl.float32)
    else:
        top, rest = split(tl.load(earlier_lse + offsets, exists & resume, other=-(2.0**127)))
        total = tl.where(resume, exp(rest), 0.0)
        weighted = sum_so_far(earlier, first_query, channel, QUERIES, S.v_width, resume) * total[:, None]
    state = top, total, weighted

    end = tail_start(k.length, S.keys, S.key_tail)
    for start in range(0, end, S.keys):
        state = _add_keys(state, held, start, S.keys, S)
    if S.key_tail:  # noqa: SIM102 (the outer test is made at compile time)
        if end < k.length:
            state = _add_keys(state, held, end, S.key_tail, S)
    top, total, weighted = state
    if S.masked:
        total = tl.where(total == 0, 1.0, total)  # a query that sees no key gives zeros
    store(out, first_query, channel, weighted * (1 / total)[:, None])
    if S.masked:  # the two terms stay apart: beside a huge negative top, their sum would lose the second
        tl.store(
            lse + offsets, pair(top, tl.log(total)).to(tl.float64, bitcast=True), exists & (channel == 0)
        )
    else:
        tl.store(lse + offsets, top.to(tl.float64) + tl.log(total), exists & (channel == 0))


@triton.jit(
    do_not_specialize=["lines", "queries", "keys", "columns", "resume"],
    do_not_specialize_on_alignment=["lse", "earlier_lse"],
)
def forward(
    q, k, earlier, v, out, lse, earlier_lse, mask,
    scale, lines, queries, keys, width, v_width, columns, resume, S: tl.constexpr
):  # fmt: skip
    """One program per sequence, tile of queries and slice of v's channels.

    `columns` hides the diagonal. `resume` merges with the result that `earlier` and `earlier_lse` hold.
    """
    # Programs that read the same keys are neighbours, so all but the first find them in L2.
    slices, tiles = tl.cdiv(elements(v_width, v), S.v_width), tl.cdiv(queries, S.queries)
    program = tl.program_id(0)
    start = program // slices % tiles * S.queries
    index = program // slices // tiles
    # lse is a dense [sample, row, column].
    pixel = (index // lines).to(tl.int64) * lines * queries
    pixel += (index % lines).to(tl.int64) * tl.where(columns != 0, 1, queries)
    step = tl.where(columns != 0, lines, 1)
    job = (
        sequence_of(q, index, lines, queries, width),
        sequence_of(k, index, lines, keys, width),
        sequence_of(v, index, lines, keys, v_width, S.planar),
        sequence_of(out, index, lines, queries, v_width, S.planar),
        sequence_of(earlier, index, lines, queries, v_width),
        lse + pixel, earlier_lse + pixel, step,
        program % slices * S.v_width, scale, columns != 0, resume != 0,
        mask_of(mask, index, lines, queries, keys, S),
    )  # fmt: skip
    if S.query_tail:
        if queries - start <= S.query_tail:
            _attend(job, start, S.query_tail, S)
        else:
            _attend(job, start, S.queries, S)
    else:
        _attend(job, start, S.queries, S)
