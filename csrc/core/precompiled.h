// Others' headers that most files need. Reading them takes longer than compiling a kernel, so setup.py does it once.
// Files still include what they use.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>
