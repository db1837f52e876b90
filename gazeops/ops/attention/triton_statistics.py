"""What backward needs to know of each query: its log-sum-exp, and delta = sum(grad * out).

The two share one 64-bit word. A line's words are contiguous and padded with a zero to an even number, so that
they load as vectors. In float32, and under a mask, as many follow with the rest of the log-sum-exp; otherwise
16 bits round away far more than that.
"""

# Triton gives annotations a meaning of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from gazeops.ops.attention.triton_tiles import exp, load, low_half, pair, product, sequence_of, split, store


@triton.constexpr_function
def words_per_query(bits, masked):
    return 2 if bits == 32 or masked else 1


@triton.jit
def statistics_of(statistics, index, length, dtype: tl.constexpr, S: tl.constexpr):
    """A line's first word, and its padded length."""
    padded = (length + 1) // 2 * 2
    return statistics + index.to(tl.int64) * padded * words_per_query(
        dtype.primitive_bitwidth, S.masked
    ), padded


@triton.jit
def _store_words(statistics, index, position, length, words, exists, dtype: tl.constexpr, S: tl.constexpr):
    first, padded = statistics_of(statistics, index, length, dtype, S)
    for which in tl.static_range(words_per_query(dtype.primitive_bitwidth, S.masked)):
        pointers = first + which * padded + position
        tl.store(pointers, words[which], exists)
        tl.store(pointers + 1, 0, exists & (position == length - 1) & (length < padded))


@triton.jit(
    do_not_specialize=["runs", "run", "lines", "length", "cross"], do_not_specialize_on_alignment=["lse"]
)
def prepare(
    staged_grad, grad, out, lse, by_row, by_column, runs, run, lines, length, v_width, cross, S: tl.constexpr
):
    """Fill the rows' statistics and, with `cross`, the columns'. One program per tile of queries.

    A sample's queries are read in `runs` of `run`: line by line or, if they lie evenly, all in one.
    An NCHW gradient is transposed into `staged_grad` on the way.
    """
    tiles = tl.cdiv(run, S.queries)
    index, start = tl.program_id(0) // tiles, tl.program_id(0) % tiles * S.queries
    grads = sequence_of(grad, index, runs, run, v_width, S.planar)
    outs = sequence_of(out, index, runs, run, v_width, S.planar)
    # delta is the diagonal of a product like grad·vᵀ. It then rounds as that does, and the two cancel exactly
    # where one key has all the weight.
    products = tl.full((S.queries, S.queries), 0, tl.float32)
    for channel in range(0, outs.width, S.v_width):
        out_slice = load(outs, start, channel, S.queries, S.v_width)
        grad_slice = load(grads, start, channel, S.queries, S.v_width)
        products = product(out_slice, tl.trans(grad_slice), products, S)
        if S.planar:
            store(sequence_of(staged_grad, index, runs, run, v_width), start, channel, grad_slice)
    query = start + tl.arange(0, S.queries)
    delta = tl.sum(tl.where(query[:, None] == query[None, :], products, 0.0), 1)
    stored = tl.load(lse + index.to(tl.int64) * run + query, query < run, other=0.0)
    if S.masked:  # forward has kept the two terms apart
        both = stored.to(tl.int64, bitcast=True)
        nearest, rest = low_half(both), low_half(both >> 32)
    else:
        nearest, rest = split(stored)
    words = pair(nearest, delta), rest.to(tl.uint32, bitcast=True).to(tl.int64)
    row, position = index * (run // length) + query // length, query % length
    _store_words(by_row, row, position, length, words, query < run, out.data.dtype.element_ty, S)
    if cross != 0:
        column = row // lines * length + position
        _store_words(by_column, column, row % lines, lines, words, query < run, out.data.dtype.element_ty, S)


@triton.jit
def _words(statistics, start, which, QUERIES: tl.constexpr, AXIS: tl.constexpr):
    first, padded = statistics
    query = tl.arange(0, QUERIES)
    words = tl.load(first + (which * padded + start) + query, query < padded - start, other=0)
    return tl.expand_dims(words, AXIS)


@triton.jit
def delta_of(statistics, start, QUERIES: tl.constexpr, AXIS: tl.constexpr):
    """Shaped to broadcast along AXIS, where the keys lie."""
    return low_half(_words(statistics, start, 0, QUERIES, AXIS) >> 32)


@triton.jit
def softmax(found, statistics, start, AXIS: tl.constexpr, dtype: tl.constexpr, S: tl.constexpr):
    """The weights of a tile of scores whose keys lie along AXIS."""
    for which in tl.static_range(words_per_query(dtype.primitive_bitwidth, S.masked)):
        found -= low_half(_words(statistics, start, which, found.shape[1 - AXIS], AXIS))
    return exp(found)
