// The instructions of compute capability 8.0 that have no function in CUDA C++. Shared memory goes by 32-bit address.
#pragma once

#include "core/launch.cuh"

namespace gazeops::cuda::ptx {

__device__ __forceinline__ uint32_t shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return __cvta_generic_to_shared(memory);
}

template <typename V>
__device__ __forceinline__ V& shared(uint32_t address) {
  return *static_cast<V*>(__cvta_shared_to_generic(address));
}

// Starts a copy of 8 or 16 bytes into shared memory, or of zeros if the source does not exist.
template <int Bytes>
__device__ __forceinline__ void start_copy(uint32_t to, const void* from, bool exists) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(exists ? 8 : 0) : "memory");
  }
}

__device__ __forceinline__ void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, but for its latest `Pending` groups.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four 8×8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the rows of matrix i, and lane l gets elements
// 2(l % 4) and the next of each one's row l / 4, or of that column.
template <bool Transposed>
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], uint32_t row) {
#define GAZEOPS_LOAD(form) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory")
  if constexpr (Transposed) {
    GAZEOPS_LOAD(".trans");
  } else {
    GAZEOPS_LOAD("");
  }
#undef GAZEOPS_LOAD
}

// sums [16×8] += a [16×16] · b [16×8], on the tensor cores.
template <typename T>
__device__ __forceinline__ void multiply(float* sums, const uint32_t* a, const uint32_t* b) {
#define GAZEOPS_MULTIPLY(type) \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, BFloat16>) {
    GAZEOPS_MULTIPLY("bf16");
  } else {
    GAZEOPS_MULTIPLY("f16");
  }
#undef GAZEOPS_MULTIPLY
}

template <typename T>
__device__ __forceinline__ uint32_t round_two(float low, float high) {
  uint32_t word = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm volatile("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm volatile("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// One instruction, where exp2f adds three for results too small to matter.
__device__ __forceinline__ float power_of_two(float x) {
  asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace gazeops::cuda::ptx
