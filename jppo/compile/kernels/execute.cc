// A call as tasks that can run at once: each run of a vmap, in parts of its samples.
#include <string_view>
#include <vector>

#include "helpers.h"
#include "kernel.h"

namespace jppo {

const Kernel* find_kernel(const char* text, Size length) {
  const std::string_view name(text, length);
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx512" && has_avx2 && __builtin_cpu_supports("avx512f")) return &avx512;
  if (name == "avx2" && has_avx2) return &avx2;
#elif defined(__aarch64__)
  if (name == "neon") return &neon;
#endif
  return name == "portable" ? &portable : nullptr;
}

void execute(const Kernel& kernel, const Plan& plan, const Size* settings, const Array* arrays,
             Size count) {
  // A run's first part writes the weights' gradient, and each further part a sum of its own.
  const Size size = plan.summed ? arrays[plan.summed].size / plan.runs : 0, others = plan.parts - 1;
  thread_local std::vector<float> kept;
  if (Size(kept.size()) < plan.runs * others * size + 16)
    kept.resize(plan.runs * others * size + 16);
  float* const sums = kept.data() + -reinterpret_cast<std::uintptr_t>(kept.data()) % 64 / 4;

  share(plan.runs * plan.parts, plan.threads, plan.is_long, [&](Size index) {
    const Size run = index / plan.parts, part = index % plan.parts;
    Task task = {settings, plan.samples, plan.samples * part / plan.parts};
    task.count = plan.samples * (part + 1) / plan.parts - task.first;
    for (Size i = 0; i < count; i++) {
      const Size each = arrays[i].size / plan.runs;
      task.arrays[i] = {each ? arrays[i].data + run * each : nullptr, each};
    }
    if (size && part) task.arrays[plan.summed].data = sums + (run * others + part - 1) * size;
    kernel.functions[plan.function](task);
  });

  // In a fixed order, so that the result does not depend on which thread did what.
  for (Size index = 0; size && index < plan.runs * others; index++) {
    float* __restrict total = arrays[plan.summed].data + index / others * size;
    for (Size i = 0; i < size; i++) total[i] += sums[index * size + i];
  }
}

}  // namespace jppo
