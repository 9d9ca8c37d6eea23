// What the kernel is asked to do. The Python file of each operation's name defines the result.
#pragma once

#include <cstdint>

namespace jppo {

using Size = std::int64_t;

// Row-major, and null if it is empty.
struct Array {
  float* data;
  Size size;
};

constexpr Size kMostArrays = 15;

// Some of the samples of one run of a vmap. A sample is a row, an image or a sequence.
//
//   forward:   (weights, inputs...) -> (outputs..., saved)
//   backward:  (all of those, the outputs' gradients) -> (the weights' gradient, the inputs')
//
// A result that nobody wants is empty. The weights' gradient is the sum over this task's samples.
struct Task {
  const Size* settings;  // the operation's own
  Size samples, first, count;
  Array arrays[kMostArrays];
};

// The functions are in the order of `_FUNCTIONS` in `primitives.py`.
struct Kernel {
  void (*functions[5])(const Task&);
};

// `kernel.cc` is compiled once for each of these that the architecture has.
extern const Kernel portable, avx2, avx512, neon;

// The kernel of that name, if this CPU can run it.
const Kernel* find_kernel(const char* name, Size length);

// How `primitives.py` has divided a call. `summed` is the array of the weights' gradient, or 0.
struct Plan {
  Size function, runs, samples, parts, summed, threads, is_long;
};

// One whole call, whose `arrays` start with the axes of the vmaps, if there are any.
void execute(const Kernel& kernel, const Plan& plan, const Size* settings, const Array* arrays,
             Size count);

}  // namespace jppo
