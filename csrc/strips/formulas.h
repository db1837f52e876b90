// What the strip kernels compute at one element, for the CPU (V is a vector) and for CUDA (V is float).
// `m` holds the element of each map; `row` and `col` are those of the two strips that cross there.
#pragma once

#ifdef __CUDACC__
#define GAZEOPS_FORMULA template <typename Device, typename V> static __device__ __forceinline__
#else
#define GAZEOPS_FORMULA template <typename Device, typename V> static inline __attribute__((always_inline))
#endif

namespace gazeops::strips {

// `Sigmoid`: the formula sees its strips only through sigmoid_of_sum, so a device may hand them over in another form.
template <int Maps, bool Strips, bool Sigmoid = false>
struct Reads {
  static constexpr int kMaps = Maps;
  static constexpr bool kStrips = Strips, kSigmoid = Sigmoid;
};

// Formulas to spread: the value goes into a map.

struct Zero : Reads<0, false> {
  GAZEOPS_FORMULA V at(const V*, V, V, float) { return V{}; }
};

struct SumGate : Reads<1, true, true> {
  GAZEOPS_FORMULA V at(const V* m, V row, V col, float skip) {
    return m[0] * (Device::sigmoid_of_sum(row, col) + skip);
  }
};

struct ProductGate : Reads<1, true> {
  GAZEOPS_FORMULA V at(const V* m, V row, V col, float skip) { return m[0] * (row * col + skip); }
};

struct Relu : Reads<0, true> {
  GAZEOPS_FORMULA V at(const V*, V row, V col, float) { return row + col < 0.f ? V{} : row + col; }
};

struct MapGate : Reads<2, false> {
  GAZEOPS_FORMULA V at(const V* m, V, V, float) { return m[0] * Device::sigmoid(m[1]); }
};

struct MapGateGradient : Reads<3, false> {
  GAZEOPS_FORMULA V at(const V* m, V, V, float) {
    const V gate = Device::sigmoid(m[2]);
    return m[0] * m[1] * (gate * (1.f - gate));
  }
};

// Formulas to reduce: one term goes into the sum of the element's row, and one into that of its column.
// Where the maps are padded with zeros, both terms are zero.

template <typename V>
struct Terms {
  V row, col;
};

struct Pool : Reads<1, false> {
  GAZEOPS_FORMULA Terms<V> at(const V* m, V, V) { return {m[0], m[0]}; }
};

struct SumGateGradient : Reads<2, true, true> {
  GAZEOPS_FORMULA Terms<V> at(const V* m, V row, V col) {
    const V gate = Device::sigmoid_of_sum(row, col);
    const V term = m[0] * m[1] * (gate * (1.f - gate));
    return {term, term};
  }
};

struct ProductGateGradient : Reads<2, true> {
  GAZEOPS_FORMULA Terms<V> at(const V* m, V row, V col) { return {m[0] * m[1] * col, m[0] * m[1] * row}; }
};

struct ReluGradient : Reads<1, true> {
  GAZEOPS_FORMULA Terms<V> at(const V* m, V row, V col) {
    const V term = row + col <= 0.f ? V{} : m[0];
    return {term, term};
  }
};

}  // namespace gazeops::strips
