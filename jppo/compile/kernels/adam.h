// Adam's step on one vector of parameters, with the clipping before it and the guard around it.
#pragma once

#include <cfloat>

#include "vectors.h"

namespace jppo {
namespace {
namespace adam {

enum { kParams, kGrads, kMu, kNu, kNumbers, kNewParams, kNewMu, kNewNu, kNorm };
enum { kRate, kEps, kMaxNorm, kCount, kMayStep };

// In blocks, so that the rounding error does not grow with the size of the network.
float squared_norm(const float* x, Size count) {
  double total = 0;
  for (Size first = 0; first < count; first += 256) {
    total += dot(x + first, x + first, smaller(256, count - first));
  }
  return total;
}

void step(const Task& task) {
  const Array* arrays = task.arrays;
  const Size size = arrays[kParams].size;
  const float *params = arrays[kParams].data, *grads = arrays[kGrads].data;
  const float *mu = arrays[kMu].data, *nu = arrays[kNu].data, *numbers = arrays[kNumbers].data;
  float *new_params = arrays[kNewParams].data, *new_mu = arrays[kNewMu].data;
  float* new_nu = arrays[kNewNu].data;
  const float norm = *arrays[kNorm].data = __builtin_sqrtf(squared_norm(grads, size));
  if (!numbers[kMayStep] || !all_finite(&norm, 1)) {
    std::memmove(new_params, params, size * sizeof(float));
    std::memmove(new_mu, mu, size * sizeof(float));
    std::memmove(new_nu, nu, size * sizeof(float));
    return;
  }
  const bool clips = task.settings[0];
  const float most = numbers[kMaxNorm], scale = clips ? most / (norm > most ? norm : most) : 1;
  const float count = numbers[kCount] + 1, eps = numbers[kEps];
  const float rate = numbers[kRate] / (1 - __builtin_powf(0.9f, count));
  const float unbias = 1 / (1 - __builtin_powf(0.999f, count));
  each_vector(size, [=](auto at) {
    const Vector g = scale * at(grads);
    const Vector mean = 0.1f * g + 0.9f * at(mu), square = 0.001f * (g * g) + 0.999f * at(nu);
    at(new_params, at(params) - rate * (mean / (square_root(square * unbias + FLT_MIN) + eps)));
    at(new_mu, mean), at(new_nu, square);
  });
}

}  // namespace adam
}  // namespace
}  // namespace jppo
