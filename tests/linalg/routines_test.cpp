#include "headrace/linalg/routines.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "headrace/linalg/instruction_set.h"

namespace headrace::linalg {
namespace {

// AVX-512's tiles in whatever instructions the tests are built for, so any machine checks them.
struct Wide {
  using Floats = float __attribute__((vector_size(64)));
  using Bits = unsigned __attribute__((vector_size(64)));
  static constexpr int64_t kVectors = 4;
};

constexpr float kUntouched = std::numeric_limits<float>::quiet_NaN();

// NaN lies between its rows or columns, and its allocation ends with its last element.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns, bool by_rows, std::mt19937& dice)
      : rows_(rows), columns_(columns) {
    const auto gap = static_cast<int64_t>(dice() % 3);
    strides_ = by_rows ? Output{nullptr, columns + gap, 1} : Output{nullptr, 1, rows + gap};
    data_.assign(index(rows - 1, columns - 1) + 1, kUntouched);
    for (int64_t i = 0; i < rows * columns; ++i)
      at(i / columns, i % columns) = std::uniform_real_distribution<float>(-1, 1)(dice);
  }

  float& at(int64_t row, int64_t column) { return data_[index(row, column)]; }
  Output out() { return {data_.data(), strides_.row_stride, strides_.column_stride}; }
  Input in() { return {data_.data(), strides_.row_stride, strides_.column_stride}; }

  void expect(auto expected, double tolerance) {
    for (int64_t i = 0; i < rows_ * columns_; ++i) {
      ASSERT_NEAR(at(i / columns_, i % columns_), expected(i / columns_, i % columns_), tolerance)
          << "row " << i / columns_ << ", column " << i % columns_;
    }
    EXPECT_EQ(std::ranges::count_if(data_, [](float x) { return !std::isnan(x); }),
              rows_ * columns_);
  }

 private:
  [[nodiscard]] int64_t index(int64_t row, int64_t column) const {
    return (row * strides_.row_stride) + (column * strides_.column_stride);
  }

  int64_t rows_;
  int64_t columns_;
  Output strides_;
  std::vector<float> data_;
};

double sum_over(int64_t count, auto term) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += term(i);
  return sum;
}

class Linalg : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (!GetParam() && routines() == nullptr) GTEST_SKIP() << "this processor has no routines";
    routines_ = GetParam() ? routines_for<Wide>() : *routines();
  }

  int64_t up_to(int64_t most) { return 1 + static_cast<int64_t>(dice_() % most); }
  Matrix matrix(int64_t rows, int64_t columns, bool by_rows = true) {
    return {rows, columns, by_rows, dice_};
  }

  Routines routines_{};
  std::mt19937 dice_{8};  // NOLINT(*-msc51-cpp, *-msc32-c, *-random-generator-seed)
};

TEST_P(Linalg, MultipliesInEveryLayoutAndAcrossBlocks) {
  constexpr std::array<std::array<int64_t, 3>, 4> kMost{
      {{14, 70, 20}, {110, 20, 30}, {8, 20, 600}, {3, 300, 300}}};
  for (int trial = 0; trial < 96; ++trial) {
    const auto [most_rows, most_columns, most_depth] = kMost.at(trial / 8 % 4);
    const int64_t rows = up_to(most_rows);
    const int64_t columns = up_to(most_columns);
    const int64_t depth = up_to(most_depth);
    SCOPED_TRACE(testing::Message() << trial << ": " << rows << ' ' << columns << ' ' << depth);
    const bool accumulates = trial % 8 >= 4;
    Matrix a = matrix(rows, depth, trial % 2 != 0);
    Matrix b = matrix(depth, columns, trial % 4 >= 2);
    Matrix c = matrix(rows, columns);
    Matrix before = c;
    if (!accumulates) c.at(rows - 1, columns - 1) = kUntouched;
    routines_.multiply({rows, columns, depth, a.in(), b.in(), c.out(), accumulates});
    c.expect(
        [&](int64_t i, int64_t j) {
          return (accumulates ? before.at(i, j) : 0) +
                 sum_over(depth, [&](int64_t k) { return double{a.at(i, k)} * b.at(k, j); });
        },
        2e-5);
  }
}

TEST_P(Linalg, MultipliesAFewRowsByALargeWeight) {
  for (const auto [rows, columns, depth] : {std::array{16, 67, 70}, {64, 541, 259}}) {
    Matrix a = matrix(rows, depth);
    Matrix b = matrix(depth, columns, /*by_rows=*/false);
    Matrix c = matrix(rows, columns);
    routines_.multiply({rows, columns, depth, a.in(), b.in(), c.out()});
    c.expect(
        [&](int64_t i, int64_t j) {
          return sum_over(depth, [&](int64_t k) { return double{a.at(i, k)} * b.at(k, j); });
        },
        2e-5);
  }
}

TEST_P(Linalg, SumsRows) {
  for (int trial = 0; trial < 20; ++trial) {
    const int64_t rows = up_to(50);
    const int64_t columns = up_to(50);
    const bool accumulates = trial % 2 != 0;
    Matrix terms = matrix(rows, columns);
    Matrix sums = matrix(1, columns);
    Matrix before = sums;
    routines_.sum_rows(terms.in(), rows, columns, sums.out().data, accumulates);
    sums.expect(
        [&](int64_t /*row*/, int64_t j) {
          return (accumulates ? before.at(0, j) : 0) +
                 sum_over(rows, [&](int64_t i) { return terms.at(i, j); });
        },
        5e-6);
  }
}

TEST_P(Linalg, AttendsAndDifferentiatesAsTheDefinitionDoes) {
  for (int trial = 0; trial < 24; ++trial) {
    const int64_t queries = up_to(trial < 12 ? 20 : 150);
    const int64_t keys = trial % 4 < 2 ? queries : up_to(100);
    const int64_t width = up_to(trial < 12 ? 70 : 20);
    SCOPED_TRACE(testing::Message() << trial << ": " << queries << ' ' << keys << ' ' << width);
    Matrix q = matrix(queries, width);
    Matrix k = matrix(keys, width);
    Matrix v = matrix(keys, width);
    Matrix cotangent = matrix(queries, width);
    Matrix output = matrix(queries, width);
    Matrix log_sums = matrix(queries, 1);
    Matrix dq = q;
    Matrix dk = k;
    Matrix dv = v;
    const Attention head{queries, keys, width, 0.75F, trial % 2 == 0, q.in(), k.in(), v.in()};
    routines_.attend(head, {output.out(), log_sums.out()});
    routines_.attend_backward(
        head, {output.in(), log_sums.in(), cotangent.in(), dq.out(), dk.out(), dv.out()});

    std::vector<double> sums(queries);
    std::vector weights(queries, std::vector<double>(keys));
    std::vector slopes = weights;
    for (int64_t i = 0; i < queries; ++i) {
      for (int64_t j = 0; j < keys && (!head.is_causal || j <= i); ++j) {
        const double score = sum_over(width, [&](int64_t d) { return q.at(i, d) * k.at(j, d); });
        sums[i] += weights[i][j] = std::exp(head.scale * score);
        slopes[i][j] = sum_over(width, [&](int64_t d) { return cotangent.at(i, d) * v.at(j, d); });
      }
      for (double& weight : weights[i]) weight /= sums[i];
      const double mean = sum_over(keys, [&](int64_t j) { return weights[i][j] * slopes[i][j]; });
      for (int64_t j = 0; j < keys; ++j)
        slopes[i][j] = head.scale * weights[i][j] * (slopes[i][j] - mean);
    }
    const auto times = [&](const auto& left, Matrix& right) {
      return [&](int64_t i, int64_t d) {
        return sum_over(keys, [&](int64_t j) { return left[i][j] * right.at(j, d); });
      };
    };
    const auto turned_times = [&](const auto& left, Matrix& right) {
      return [&](int64_t j, int64_t d) {
        return sum_over(queries, [&](int64_t i) { return left[i][j] * right.at(i, d); });
      };
    };
    log_sums.expect([&](int64_t i, int64_t /*column*/) { return std::log(sums[i]); }, 1e-5);
    output.expect(times(weights, v), 1e-5);
    dq.expect(times(slopes, k), 1e-5);
    dk.expect(turned_times(slopes, q), 1e-5);
    dv.expect(turned_times(weights, cotangent), 1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(Tiles, Linalg, testing::Bool(),
                         [](const auto& info) { return info.param ? "Wide" : "OfThisProcessor"; });

}  // namespace
}  // namespace headrace::linalg
