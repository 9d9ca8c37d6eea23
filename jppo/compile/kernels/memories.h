// Whole sequences through an LSTM, a GRU or a minGRU, forward and backward.
#pragma once

#include "products.h"

namespace jppo {
namespace {
namespace memories {

enum { kWeights, kX, kStarts, kH, kC, kY, kLastC, kSaved, kYGrad, kLastCGrad };
enum { kWeightsGrad = kLastCGrad + 1, kXGrad, kStartsGrad, kHGrad, kCGrad };
// In the order of `CELLS` in `memories.py`.
enum Cell { kLstm, kGru, kMinGru };

constexpr Size kTileColumns = 24;

// A vector of the weights, or of their gradient. Only a GRU has an `own_bias`, and a minGRU has no
// `own_matrix`.
struct Weights {
  float *bias, *matrix, *own_bias, *own_matrix;
};

// Some neighbouring columns of `[steps, columns, ...]` arrays, each of which is a sequence.
struct Tile {
  Tile(const Task& task, Size first)
      : task(task),
        cell(Cell(task.settings[0])),
        steps(task.settings[1]),
        inputs(task.settings[2]),
        size(task.settings[3]),
        gates((4 - cell) * size),
        first(first),
        rows(smaller(kTileColumns, task.first + task.count - first)) {}

  Weights weights(int array) const {
    float *bias = task.arrays[array].data, *own_bias = bias + (1 + inputs) * gates;
    return {bias, bias + gates, own_bias, own_bias + (cell == kGru) * size};
  }

  // A row of an array that is `width` wide, at step `t`, or null if the array is empty.
  float* row_of(int array, Size width, Size t, Size row = 0) const {
    float* data = task.arrays[array].data;
    return data ? data + (t * task.samples + first + row) * width : nullptr;
  }

  float* saved(Size t, Size row) const {
    return row_of(kSaved, gates + (cell != kMinGru) * size, t, row);
  }

  bool starts(Size t, Size row) const { return *row_of(kStarts, 1, t, row); }

  // The `h` that step `t` begins with, as `[rows, size]`.
  void copy_carry(Size t, float* to) const {
    copy(t ? row_of(kY, size, t - 1) : row_of(kH, size, 0), rows * size, to);
    for (Size row = 0; row < rows; row++) {
      if (starts(t, row)) clear(to + row * size, size);
    }
  }

  const Task& task;
  const Cell cell;
  const Size steps, inputs, size, gates, first, rows;
};

// One step of one sequence, from the `sums` of its gates. For a GRU the carry's part of those is
// apart, as `own`. `saved` may be null.
void step(const Tile& tile, bool starts, const float* sums, const float* own, const float* h,
          float* c, float* y, float* saved) {
  const Size n = tile.size;
  const float* own_bias = tile.weights(kWeights).own_bias;
  const auto save = [=](auto at, auto... values) {
    float* to = saved;
    if (to) ((at(to, values), to += n), ...);
  };
  switch (tile.cell) {
    case kLstm:
      if (starts) clear(c, n);
      return each_vector(n, [=](auto at) {
        const Vector i = sigmoid(at(sums)), f = sigmoid(at(sums + n));
        const Vector g = tanh(at(sums + 2 * n)), o = sigmoid(at(sums + 3 * n));
        const Vector cell = f * at(c) + i * g;
        at(c, cell), at(y, o * tanh(cell)), save(at, i, f, g, o, cell);
      });
    case kGru:
      return each_vector(n, [=](auto at) {
        const Vector reset = sigmoid(at(sums) + at(own));
        const Vector keep = sigmoid(at(sums + n) + at(own + n));
        const Vector past = at(own + 2 * n) + at(own_bias);
        const Vector candidate = tanh(at(sums + 2 * n) + reset * past);
        at(y, keep * at(h) + (1 - keep) * candidate), save(at, reset, keep, candidate, past);
      });
    case kMinGru:
      return each_vector(n, [=](auto at) {
        const Vector gate = sigmoid(at(sums)), candidate = at(sums + n);
        at(y, (1 - gate) * (gate == 1 ? 0 : at(h)) + gate * candidate), save(at, gate, candidate);
      });
  }
}

void forward(const Task& task) {
  for (Size first = task.first; first < task.first + task.count; first += kTileColumns) {
    const Tile tile(task, first);
    const Size rows = tile.rows, n = tile.size, m = tile.gates, inputs = tile.inputs;
    const Weights w = tile.weights(kWeights);
    Scratch<float> sums(rows * m), own(tile.cell == kGru ? rows * m : 0), h(rows * n);
    if (tile.cell == kLstm) copy(tile.row_of(kC, n, 0), rows * n, tile.row_of(kLastC, n, 0));
    for (Size t = 0; t < tile.steps; t++) {
      tile.copy_carry(t, h.data);
      const float* x = tile.row_of(kX, inputs, t);
      multiply({rows, m, inputs, x, inputs, 1, w.matrix, w.bias, 0, sums.data});
      if (tile.cell != kMinGru) {
        float* start = tile.cell == kLstm ? sums.data : nullptr;
        multiply({rows, m, n, h.data, n, 1, w.own_matrix, start, m, start ? start : own.data});
      }
      for (Size row = 0; row < rows; row++) {
        step(tile, tile.starts(t, row), sums.data + row * m, own.data + row * m, h.data + row * n,
             tile.row_of(kLastC, n, 0, row), tile.row_of(kY, n, t, row), tile.saved(t, row));
      }
    }
  }
}

// The gradients of one step's `sums` and `own`, for a row. Those of `h` and `c` go from after the
// step to before it, without what passes through the recurrent matrix.
void step_back(const Tile& tile, Size t, Size row, const float* h, float* h_grad, float* c_grad,
               float* sums, float* own) {
  const Size n = tile.size;
  const float *saved = tile.saved(t, row), *y_grad = tile.row_of(kYGrad, n, t, row);
  switch (tile.cell) {
    case kLstm: {
      const float* c = t ? tile.saved(t - 1, row) + 4 * n : tile.row_of(kC, n, 0, row);
      const bool starts = tile.starts(t, row);
      return each_vector(n, [=](auto at) {
        const Vector i = at(saved), f = at(saved + n), g = at(saved + 2 * n), o = at(saved + 3 * n);
        const Vector out = tanh(at(saved + 4 * n)), of_y = at(y_grad) + at(h_grad);
        const Vector of_cell = at(c_grad) + of_y * o * (1 - out * out), zero = {};
        at(sums, of_cell * g * (i * (1 - i)));
        at(sums + n, of_cell * (starts ? zero : at(c)) * (f * (1 - f)));
        at(sums + 2 * n, of_cell * i * (1 - g * g));
        at(sums + 3 * n, of_y * out * (o * (1 - o)));
        at(h_grad, zero), at(c_grad, starts ? zero : of_cell * f);
      });
    }
    case kGru:
      return each_vector(n, [=](auto at) {
        const Vector reset = at(saved), keep = at(saved + n), candidate = at(saved + 2 * n);
        const Vector of_y = at(y_grad) + at(h_grad);
        const Vector of_candidate = of_y * (1 - keep) * (1 - candidate * candidate);
        const Vector of_reset = of_candidate * at(saved + 3 * n) * (reset * (1 - reset));
        const Vector of_keep = of_y * (at(h) - candidate) * (keep * (1 - keep));
        at(sums, of_reset), at(sums + n, of_keep), at(sums + 2 * n, of_candidate);
        at(own, of_reset), at(own + n, of_keep), at(own + 2 * n, of_candidate * reset);
        at(h_grad, of_y * keep);
      });
    case kMinGru:
      return each_vector(n, [=](auto at) {
        const Vector gate = at(saved), of_y = at(y_grad) + at(h_grad);
        at(sums, of_y * (at(saved + n) - (gate == 1 ? 0 : at(h))) * (gate * (1 - gate)));
        at(sums + n, of_y * gate), at(h_grad, gate == 1 ? 0 : of_y * (1 - gate));
      });
  }
}

// The steps go backward one by one. The weights' gradients are then large products over all steps.
void backward(const Task& task) {
  const Tile any(task, task.first);
  const Cell cell = any.cell;
  const Size n = any.size, m = any.gates, inputs = any.inputs, most = any.steps * any.rows;
  const Weights w = any.weights(kWeights), grad = any.weights(kWeightsGrad);
  const bool wants_x = task.arrays[kXGrad].data;
  Scratch<float> back(wants_x * m * inputs), own_back((cell != kMinGru) * m * n);
  if (wants_x) transpose(w.matrix, inputs, m, back.data);
  if (cell != kMinGru) transpose(w.own_matrix, n, m, own_back.data);
  clear(grad.bias, task.arrays[kWeightsGrad].size);
  Scratch<float> xs(most * inputs), hs(most * n), sums(most * m), of_gru((cell == kGru) * most * m);
  Scratch<float> carry_grads(2 * any.rows * n);
  float *h_grad = carry_grads.data, *c_grad = h_grad + any.rows * n;
  float* own = cell == kGru ? of_gru.data : sums.data;

  for (Size first = task.first; first < task.first + task.count; first += kTileColumns) {
    const Tile tile(task, first);
    const Size rows = tile.rows, all = tile.steps * rows;
    clear(h_grad, rows * n);
    if (cell == kLstm) copy(tile.row_of(kLastCGrad, n, 0), rows * n, c_grad);
    for (Size t = tile.steps - 1; t >= 0; t--) {
      float *h = hs.data + t * rows * n, *of_sums = sums.data + t * rows * m;
      float* of_own = own + t * rows * m;
      tile.copy_carry(t, h);
      copy(tile.row_of(kX, inputs, t), rows * inputs, xs.data + t * rows * inputs);
      for (Size row = 0; row < rows; row++) {
        step_back(tile, t, row, h + row * n, h_grad + row * n, c_grad + row * n, of_sums + row * m,
                  of_own + row * m);
      }
      if (cell != kMinGru) multiply({rows, n, m, of_own, m, 1, own_back.data, h_grad, n, h_grad});
      for (Size row = 0; row < rows; row++) {
        if (tile.starts(t, row)) clear(h_grad + row * n, n);
      }
      if (float* x_grad = tile.row_of(kXGrad, inputs, t)) {
        multiply({rows, inputs, m, of_sums, m, 1, back.data, nullptr, 0, x_grad});
      }
    }
    if (float* to = tile.row_of(kHGrad, n, 0)) copy(h_grad, rows * n, to);
    if (float* to = tile.row_of(kCGrad, n, 0)) copy(c_grad, rows * n, to);
    add_rows(sums.data, all, m, m, grad.bias);
    add_outer_products(xs.data, sums.data, all, inputs, m, grad.matrix);
    if (cell == kGru) add_rows(own + 2 * n, all, n, m, grad.own_bias);
    if (cell != kMinGru) add_outer_products(hs.data, own, all, n, m, grad.own_matrix);
  }
}

}  // namespace memories
}  // namespace
}  // namespace jppo
