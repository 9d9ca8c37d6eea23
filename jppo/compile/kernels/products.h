// Matrix products.
#pragma once

#include "vectors.h"

namespace jppo {
namespace {

// A block of a product is kBlockRows x kBlockVectors registers, which leaves a few for its inputs.
constexpr int kBlockRows = 6, kBlockVectors = kRegisters / 8;

// out[i, j] = start[i, j] + the sum over k of a[i, k] * b[k, j]. `b` and `out` are `columns` wide.
// The steps between the elements of `a` make this each of a layer's three products.
struct Product {
  Size rows, columns, terms;
  const float* a;
  Size a_row_step, a_term_step;
  const float* b;
  const float* start;  // null for zeros
  Size start_row_step;
  float* out;
};

template <int Lanes, int Vectors, int Rows>
__attribute__((always_inline)) inline void multiply_block(const Product& p, Size row, Size column) {
  typename Floats<Lanes>::Type sums[Rows][Vectors] = {};
  const float *a = p.a + row * p.a_row_step, *b = p.b + column;
  for (Size k = 0; k < p.terms; k++, a += p.a_term_step, b += p.columns) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; i++) {
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; j++)
        sums[i][j] += a[i * p.a_row_step] * load<Lanes>(b + j * Lanes);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; i++) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; j++) {
      const Size at = column + j * Lanes;
      if (p.start) sums[i][j] += load<Lanes>(p.start + (row + i) * p.start_row_step + at);
      store<Lanes>(p.out + (row + i) * p.columns + at, sums[i][j]);
    }
  }
}

// Rows that don't fill a block go to the next smaller one. Inlined into a layer's loops, this would
// have too few registers for its addresses.
template <int Lanes, int Vectors, int Rows = kBlockRows>
__attribute__((noinline)) void multiply_rows(const Product p, Size row, Size column) {
  for (; row + Rows <= p.rows; row += Rows) multiply_block<Lanes, Vectors, Rows>(p, row, column);
  if constexpr (Rows > 1) multiply_rows<Lanes, Vectors, Rows - (Rows > 2 ? 2 : 1)>(p, row, column);
}

// Columns that don't fill a block go to fewer vectors, and then to narrower ones.
template <int Lanes = kLanes, int Vectors = kBlockVectors>
void multiply(const Product p, Size column = 0) {
  for (; column + Lanes * Vectors <= p.columns; column += Lanes * Vectors) {
    multiply_rows<Lanes, Vectors>(p, 0, column);
  }
  if (column == p.columns) return;
  if constexpr (Vectors > 1) {
    multiply<Lanes, Vectors / 2>(p, column);
  } else if constexpr (Lanes > 1) {
    multiply<(Lanes > 4 ? Lanes / 2 : 1), 1>(p, column);
  }
}

// In squares of 4 x 4, which the compiler turns into shuffles.
inline void transpose(const float* from, Size rows, Size columns, float* to) {
  const Size whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Size strip = 0; strip < whole_rows; strip += 16) {  // a cache line of each row of `to`
    for (Size j = 0; j < whole_columns; j += 4) {
      for (Size i = strip; i < strip + 16 && i < whole_rows; i += 4) {
        const float* at = from + i * columns + j;
        const auto a = load<4>(at), b = load<4>(at + columns);
        const auto c = load<4>(at + 2 * columns), d = load<4>(at + 3 * columns);
        for (int k = 0; k < 4; k++)
          store<4>(to + (j + k) * rows + i, Floats<4>::Type{a[k], b[k], c[k], d[k]});
      }
    }
  }
  for (Size i = 0; i < rows; i++) {
    for (Size j = i < whole_rows ? whole_columns : 0; j < columns; j++)
      to[j * rows + i] = from[i * columns + j];
  }
}

// out[n, m] += a[rows, n].T @ b[rows, m]
inline void add_outer_products(const float* a, const float* b, Size rows, Size n, Size m,
                               float* out) {
  multiply({n, m, rows, a, 1, n, b, out, m, out});
}

// out[columns] += the sum of the rows of `x`, which are `step` apart.
inline void add_rows(const float* x, Size rows, Size columns, Size step, float* out) {
  each_vector(columns, [=](auto at) {
    Vector a = {}, b = {}, c = {}, d = {};  // an addition need not wait for the one before it
    const float *row = x, *end = x + rows * step;
    for (; end - row >= 4 * step; row += 4 * step) {
      a += at(row), b += at(row + step), c += at(row + 2 * step), d += at(row + 3 * step);
    }
    for (; row < end; row += step) a += at(row);
    at(out, at(out) + ((a + b) + (c + d)));
  });
}

}  // namespace
}  // namespace jppo
