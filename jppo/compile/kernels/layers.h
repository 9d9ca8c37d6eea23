// Rows or images through a stack of dense layers, forward and backward. Each pass takes a tile of
// rows through all layers while that tile is in the L1 cache.
#pragma once

#include "products.h"

namespace jppo {
namespace {
namespace layers {

enum { kWeights, kInput, kOutput, kSaved, kOutputGrad, kWeightsGrad, kInputGrad };
// In the order of `KERNEL_ACTIVATIONS` in `layers.py`.
enum class Activation { tanh, relu, elu, gelu, swish };

constexpr Size kTileRows = 48;

// A pointer is null if the call has no use for it.
struct Layer {
  Size inputs, outputs;
  const float* weights;  // [inputs, outputs], or for a head [outputs, inputs]
  const float* bias;
  float* values;  // [rows, outputs], after the activation
  float* slopes;  // the activation's derivative, for gelu and swish, whose values don't tell it
  float* weights_grad;
  float* bias_grad;
};

// With a `side` above 0 the input is images, and each row is one square patch of them.
struct Patches {
  Size side, stride, height, width, channels;
};

// A task's arrays, taken apart. The weights have each layer's bias and then its matrix. `saved` has
// the values of each layer but the last, and then any slopes.
class Call {
  Scratch<Layer> own_;

 public:
  explicit Call(const Task& task)
      : own_(task.settings[7]),
        activation(Activation(task.settings[0])),
        has_head(task.settings[1]),
        patches{task.settings[2], task.settings[3], task.settings[4], task.settings[5],
                task.settings[6]},
        depth(task.settings[7]) {
    // Each hands out the next part of an array, or null if the array has no more.
    Size used[kInputGrad + 1] = {};
    const auto next = [&](int i, Size size) {
      used[i] += size;
      return used[i] > task.arrays[i].size ? nullptr : task.arrays[i].data + used[i] - size;
    };
    const auto next_samples = [&](int i, Size each) {
      float* all = next(i, task.samples * each);
      return all ? all + task.first * each : nullptr;
    };
    const Size *widths = task.settings + 8, each_input = task.arrays[kInput].size / task.samples;
    const Size each = task.arrays[kOutput].size / (task.samples * widths[depth]);
    for (Size i = 0; i < depth; i++) {
      const Size n = widths[i], m = widths[i + 1];
      Layer& layer = own_.data[i] = {n, m};
      layer.bias = next(kWeights, m), layer.weights = next(kWeights, n * m);
      layer.bias_grad = next(kWeightsGrad, m), layer.weights_grad = next(kWeightsGrad, n * m);
      layer.values = next_samples(i + 1 < depth ? kSaved : kOutput, each * m);
      if (m > widest) widest = m;
    }
    for (Size i = 0; i < depth; i++)
      own_.data[i].slopes = next_samples(kSaved, each * widths[i + 1]);
    if (patches.side && widths[0] > widest) widest = widths[0];
    rows = task.count * each, input_size = task.count * each_input;
    input = next_samples(kInput, each_input), input_grad = next_samples(kInputGrad, each_input);
    output_grad = next_samples(kOutputGrad, each * widths[depth]);
  }

  const Layer* const layers = own_.data;
  const Activation activation;
  const bool has_head;  // the last layer is linear
  const Patches patches;
  const Size depth;
  Size rows, input_size, widest = 0;  // the last is that of any row that a tile holds
  const float *input, *output_grad;
  float* input_grad;
};

bool is_head(const Call& call, Size layer) { return call.has_head && layer == call.depth - 1; }

// x * sigmoid(inner(x)), and if there is a place for them, its `slopes`.
template <class Inner, class InnerSlope>
void gate(Size count, float* x, float* slopes, Inner inner, InnerSlope inner_slope) {
  if (slopes) {
    map(count, x, x, slopes, [=](Vector z, Vector) {
      const Vector s = sigmoid(inner(z));
      return s + z * (s * (1 - s)) * inner_slope(z);
    });
  }
  map(count, x, x, x, [=](Vector z, Vector) { return z * sigmoid(inner(z)); });
}

void activate(Activation activation, Size count, float* x, float* slopes) {
  constexpr float kGelu = 1.5957691f, kCubic = 0.044715f;  // the first is 2 sqrt(2 / pi)
  switch (activation) {
    case Activation::tanh:
      return map(count, x, x, x, [](Vector z, Vector) { return tanh(z); });
    case Activation::relu:
      return map(count, x, x, x, [](Vector z, Vector) { return z < 0 ? 0 : z; });
    case Activation::elu:
      return map(count, x, x, x, [](Vector z, Vector) { return z > 0 ? z : expm1(z); });
    case Activation::gelu:  // JAX's form with tanh, since (1 + tanh(u)) / 2 = sigmoid(2 u)
      return gate(
          count, x, slopes, [](Vector z) { return kGelu * (z + kCubic * z * z * z); },
          [](Vector z) { return kGelu * (1 + 3 * kCubic * z * z); });
    case Activation::swish:
      return gate(count, x, slopes, [](Vector z) { return z; }, [](Vector) { return 1.f; });
  }
}

// From the gradient of a layer's values to that of its sums.
void deactivate(Activation activation, Size count, const float* saved, const float* grad,
                float* out) {
  switch (activation) {
    case Activation::tanh:
      return map(count, saved, grad, out, [](Vector y, Vector g) { return g * (1 - y * y); });
    case Activation::relu:
      return map(count, saved, grad, out, [](Vector y, Vector g) { return y > 0 ? g : 0; });
    case Activation::elu:
      return map(count, saved, grad, out,
                 [](Vector y, Vector g) { return y > 0 ? g : g * (y + 1); });
    default:
      return map(count, saved, grad, out, [](Vector slope, Vector g) { return g * slope; });
  }
}

// Calls `visit(offset in the images, offset in the tile, length)` for each line of each patch.
template <class Visit>
void for_each_line(const Patches& p, Size first, Size rows, Visit visit) {
  const Size down = (p.height - p.side) / p.stride + 1, across = (p.width - p.side) / p.stride + 1;
  const Size length = p.side * p.channels;
  Size image = first / (down * across), y = first / across % down, x = first % across;
  for (Size row = 0; row < rows; row++) {
    const Size corner = ((image * p.height + y * p.stride) * p.width + x * p.stride) * p.channels;
    for (Size line = 0; line < p.side; line++) {
      visit(corner + line * p.width * p.channels, (row * p.side + line) * length, length);
    }
    if (++x == across) x = 0, y++;
    if (y == down) y = 0, image++;
  }
}

// A tile of the first layer's input. Patches are copied to `buffer` for that.
const float* input_tile(const Call& call, Size first, Size rows, float* buffer) {
  if (!call.patches.side) return call.input + first * call.layers[0].inputs;
  const float* images = call.input;
  for_each_line(call.patches, first, rows, [=](Size from, Size to, Size length) {
    Size i = 0;
    for (; i + 4 <= length; i += 4) store<4>(buffer + to + i, load<4>(images + from + i));
    for (; i < length; i++) buffer[to + i] = images[from + i];
  });
  return buffer;
}

// The nonzero elements of a tile of wide inputs, such as the pixels of a board or one-hot codes.
//
// Skipping zeros is exact only if what they multiply is finite, which the caller checks.
class SparseTile {
 public:
  explicit SparseTile(const Call& call)
      : layer_(call.layers[0]),
        may_pay_(!call.patches.side && layer_.inputs >= 64 && layer_.outputs % kLanes == 0),
        positions_(may_pay_ ? (kTileRows / kAtMostOneIn + 2) * layer_.inputs : 0) {}

  // Whether few enough of the elements are nonzero. It gives up at the first sign that they aren't.
  bool find(const float* x, Size rows) {
    x_ = x, rows_ = rows;
    for (Size row = 0; may_pay_ && row < rows; row++) {
      const Size n = layer_.inputs;
      starts_[row + 1] =
          starts_[row] + find_nonzero(x + row * n, n, positions_.data + starts_[row]);
      if (starts_[row + 1] > (row + 1) * n / kAtMostOneIn) return false;
    }
    return may_pay_;
  }

  // sums = x @ weights + bias
  void forward(float* sums) const {
    for_each_block([&](Size row, Size column, auto& block) {
      constexpr Size kVectors = sizeof block / sizeof(Vector);
      for (Size j = 0; j < kVectors; j++) block[j] = load(layer_.bias + column + j * kLanes);
      for (Size at = starts_[row]; at < starts_[row + 1]; at++) {
        const Size k = positions_.data[at];
        const float x = x_[row * layer_.inputs + k], *weights = layer_.weights + k * layer_.outputs;
        for (Size j = 0; j < kVectors; j++) block[j] += x * load(weights + column + j * kLanes);
      }
      float* out = sums + row * layer_.outputs + column;
      for (Size j = 0; j < kVectors; j++) store(out + j * kLanes, block[j]);
    });
  }

  // weights_grad += x.T @ grad
  void backward(const float* grad) const {
    for_each_block([&](Size row, Size column, auto& block) {
      constexpr Size kVectors = sizeof block / sizeof(Vector);
      const Size width = layer_.outputs, end = starts_[row + 1];
      const float* inputs = x_ + row * layer_.inputs;
      const std::int32_t* positions = positions_.data;
      float* sums = layer_.weights_grad + column;
      for (Size j = 0; j < kVectors; j++) block[j] = load(grad + row * width + column + j * kLanes);
      for (Size at = starts_[row]; at < end; at++) {
        const float x = inputs[positions[at]];
        float* sum = sums + positions[at] * width;
        for (Size j = 0; j < kVectors; j++)
          store(sum + j * kLanes, load(sum + j * kLanes) + x * block[j]);
      }
    });
  }

 private:
  static constexpr Size kAtMostOneIn = 4;

  // Calls `visit(row, column, registers)` for each row's outputs, as many vectors at a time as fit.
  template <class Visit>
  void for_each_block(Visit visit) const {
    for (Size row = 0; row < rows_; row++) {
      Size column = 0;
      for (Vector block[8]; column + 8 * kLanes <= layer_.outputs; column += 8 * kLanes) {
        visit(row, column, block);
      }
      for (Vector block[4]; column + 4 * kLanes <= layer_.outputs; column += 4 * kLanes) {
        visit(row, column, block);
      }
      for (Vector block[1]; column < layer_.outputs; column += kLanes) visit(row, column, block);
    }
  }

  const Layer& layer_;
  const bool may_pay_;
  Scratch<std::int32_t> positions_;
  Size starts_[kTileRows + 1] = {}, rows_ = 0;
  const float* x_ = nullptr;
};

void forward(const Task& task) {
  const Call call(task);
  const Size tile_size = smaller(kTileRows, call.rows) * call.widest;
  Scratch<float> even(tile_size), odd(tile_size);
  SparseTile sparse(call);
  int has_finite_weights = -1;  // not known yet
  for (Size first = 0; first < call.rows; first += kTileRows) {
    const Size rows = smaller(kTileRows, call.rows - first);
    const float* x = input_tile(call, first, rows, odd.data);
    for (Size i = 0; i < call.depth; i++) {
      const Layer& layer = call.layers[i];
      const Size n = layer.inputs, m = layer.outputs;
      float* y = layer.values ? layer.values + first * m : i % 2 ? odd.data : even.data;
      if (is_head(call, i)) {
        for (Size row = 0; row < rows; row++) {
          for (Size j = 0; j < m; j++) {
            y[row * m + j] = dot(x + row * n, layer.weights + j * n, n) + layer.bias[j];
          }
        }
        break;
      }
      const bool is_sparse = i == 0 && sparse.find(x, rows);
      if (is_sparse && has_finite_weights < 0)
        has_finite_weights = all_finite(layer.weights, n * m);
      if (is_sparse && has_finite_weights) {
        sparse.forward(y);
      } else {
        multiply({rows, m, n, x, n, 1, layer.weights, layer.bias, 0, y});
      }
      activate(call.activation, rows * m, y, layer.slopes ? layer.slopes + first * m : nullptr);
      x = y;
    }
  }
}

// The weights as [outputs, inputs], for each layer whose input needs a gradient.
class Transposed {
 public:
  explicit Transposed(const Call& call) : of_layer_(call.depth), all_(total(call)) {
    float* next = all_.data;
    for (Size i = call.input_grad ? 0 : 1; i < call.depth; i++) {
      const Layer& layer = call.layers[i];
      of_layer_.data[i] = is_head(call, i) ? layer.weights : next;
      if (is_head(call, i)) break;
      transpose(layer.weights, layer.inputs, layer.outputs, next);
      next += layer.inputs * layer.outputs;
    }
  }

  const float* operator[](Size layer) const { return of_layer_.data[layer]; }

 private:
  static Size total(const Call& call) {
    Size count = 0;
    for (Size i = call.input_grad ? 0 : 1; i < call.depth; i++) {
      count += call.layers[i].inputs * call.layers[i].outputs;
    }
    return count;
  }

  Scratch<const float*> of_layer_;
  Scratch<float> all_;
};

void backward(const Task& task) {
  const Call call(task);
  clear(task.arrays[kWeightsGrad].data, task.arrays[kWeightsGrad].size);
  if (call.input_grad && call.patches.side) clear(call.input_grad, call.input_size);
  const Size tile_size = smaller(kTileRows, call.rows) * call.widest;
  Scratch<float> even(tile_size), odd(tile_size), patches(call.patches.side ? tile_size : 0);
  SparseTile sparse(call);
  const Transposed transposed(call);
  for (Size first = 0; first < call.rows; first += kTileRows) {
    const Size rows = smaller(kTileRows, call.rows - first);
    const float* grad = call.output_grad + first * call.layers[call.depth - 1].outputs;
    for (Size i = call.depth - 1; i >= 0; i--) {
      const Layer& layer = call.layers[i];
      const Size n = layer.inputs, m = layer.outputs;
      float *own = i % 2 ? odd.data : even.data, *below = i % 2 ? even.data : odd.data;
      const float* x =
          i ? call.layers[i - 1].values + first * n : input_tile(call, first, rows, patches.data);
      if (is_head(call, i)) {
        add_outer_products(grad, x, rows, m, n, layer.weights_grad);
      } else {
        const float* saved = (layer.slopes ? layer.slopes : layer.values) + first * m;
        deactivate(call.activation, rows * m, saved, grad, own);
        grad = own;
        if (i == 0 && sparse.find(x, rows) && all_finite(grad, rows * m)) {
          sparse.backward(grad);
        } else {
          add_outer_products(x, grad, rows, n, m, layer.weights_grad);
        }
      }
      add_rows(grad, rows, m, m, layer.bias_grad);
      if (i == 0 && !call.input_grad) break;
      if (i == 0 && !call.patches.side) below = call.input_grad + first * n;
      multiply({rows, n, m, grad, m, 1, transposed[i], nullptr, 0, below});
      grad = below;
    }
    if (call.input_grad && call.patches.side) {
      for_each_line(call.patches, first, rows, [&](Size to, Size from, Size length) {
        for (Size i = 0; i < length; i++) call.input_grad[to + i] += grad[from + i];
      });
    }
  }
}

}  // namespace layers
}  // namespace
}  // namespace jppo
