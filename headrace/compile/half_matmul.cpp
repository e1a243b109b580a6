// On a GPU ATen has an operator for it. On the CPU it has `brgemm`, which multiplies small blocks
// that its caller has packed.
#include "headrace/compile/half_matmul.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/addmm.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <mutex>
#include <tuple>

#include "headrace/linalg/routines.h"

namespace headrace::compile {
namespace {

using Bits = uint16_t;
using Halves = linalg::Strided<const Bits>;
using EightHalves = Bits __attribute__((vector_size(16)));

// A block of the right matrix stays in the first-level cache while a band of the left passes it.
constexpr int64_t kBandRows = 96;
constexpr int64_t kPanelColumns = 64;
constexpr int64_t kBlockDepth = 256;
// All bands pass so much of the right matrix, which stays in the second level.
constexpr int64_t kPackedDepth = 512;
constexpr int64_t kPackedColumns = 768;
// `brgemm` generates code for each size, so depths are filled up with zeros to a multiple of this.
constexpr int64_t kDepthUnit = 32;
constexpr int64_t kLineHalves = 32;
constexpr int64_t kBandStride = kPackedDepth + kLineHalves;  // no power of two

int64_t padded_depth(int64_t depth) { return at::divup(depth, kDepthUnit) * kDepthUnit; }

EightHalves load_eight(const Bits* from) {
  EightHalves x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

void store_eight(Bits* to, EightHalves x) { std::memcpy(to, &x, sizeof x); }

EightHalves zip_fronts(EightHalves x, EightHalves y) {
  return __builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11);
}

EightHalves zip_backs(EightHalves x, EightHalves y) {
  return __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15);
}

// Zipping the two halves of eight vectors three times transposes them.
void transpose_eight(const Bits* from, int64_t from_stride, Bits* to, int64_t to_stride) {
  std::array<EightHalves, 8> rows{};
#pragma GCC unroll 8
  for (int64_t i = 0; i < 8; ++i) rows[i] = load_eight(from + (i * from_stride));
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    rows = {zip_fronts(rows[0], rows[4]), zip_backs(rows[0], rows[4]),
            zip_fronts(rows[1], rows[5]), zip_backs(rows[1], rows[5]),
            zip_fronts(rows[2], rows[6]), zip_backs(rows[2], rows[6]),
            zip_fronts(rows[3], rows[7]), zip_backs(rows[3], rows[7])};
  }
#pragma GCC unroll 8
  for (int64_t i = 0; i < 8; ++i) store_eight(to + (i * to_stride), rows[i]);
}

// A weight's gradient has a left matrix that lies by columns.
void pack_band(Halves from, int64_t rows, int64_t depth, int64_t padded, Bits* to) {
  const int64_t whole_rows = from.row_stride == 1 ? rows / 8 * 8 : 0;
  const int64_t whole_depth = depth / 8 * 8;
  for (int64_t k = 0; k < whole_depth; k += 8) {
    for (int64_t row = 0; row < whole_rows; row += 8) {
      transpose_eight(from.from(row, k).data, from.column_stride, to + (row * kBandStride) + k,
                      kBandStride);
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = row < whole_rows ? whole_depth : 0; k < padded; ++k)
      to[(row * kBandStride) + k] = k < depth ? *from.from(row, k).data : 0;
  }
}

// Such a band's columns are too far apart for the processor to fetch them ahead.
void prefetch_band(Halves from, int64_t rows, int64_t first, int64_t end) {
  for (int64_t k = first; k < end; ++k) {
    for (int64_t row = 0; row < rows; row += kLineHalves)
      __builtin_prefetch(from.from(row, k).data, /*rw=*/0, /*locality=*/2);
  }
}

void prefetch_sums(linalg::Output from, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < kPanelColumns; column += kLineHalves / 2)
      __builtin_prefetch(from.from(row, column).data, /*rw=*/1, /*locality=*/2);
  }
}

// Panel by panel, with each two rows zipped.
void pack_panels(Halves from, int64_t depth, int64_t padded, int64_t columns, Bits* to) {
  for (int64_t k = 0; k < padded; k += 2) {
    const auto place = [&](int64_t column) {
      return to + (column / kPanelColumns * kPanelColumns * padded) + (k * kPanelColumns) +
             (2 * (column % kPanelColumns));
    };
    int64_t column = 0;
    for (; from.column_stride == 1 && k + 1 < depth && column + 8 <= columns; column += 8) {
      const EightHalves even = load_eight(from.from(k, column).data);
      const EightHalves odd = load_eight(from.from(k + 1, column).data);
      store_eight(place(column), zip_fronts(even, odd));
      store_eight(place(column) + 8, zip_backs(even, odd));
    }
    for (; column < columns; ++column) {
      for (const int64_t i : {0, 1})
        place(column)[i] = k + i < depth ? *from.from(k + i, column).data : 0;
    }
  }
}

// `c` += `a` times the packed `panels`, or = unless it `accumulates`.
void multiply_bands(int64_t rows, int64_t columns, int64_t depth, Halves a, const Bits* panels,
                    linalg::Output c, bool accumulates, Bits* band) {
  const int64_t padded = padded_depth(depth);
  const int64_t share = at::divup(depth, at::divup(columns, kPanelColumns));
  for (int64_t top = 0; top < rows; top += kBandRows) {
    const int64_t height = std::min(kBandRows, rows - top);
    const int64_t later = std::min(kBandRows, rows - top - height);
    pack_band(a.from(top, 0), height, depth, padded, band);
    for (int64_t column = 0; column < columns; column += kPanelColumns) {
      const int64_t fetched = column / kPanelColumns * share;
      prefetch_band(a.from(top + height, 0), later, fetched, std::min(fetched + share, depth));
      const bool is_last = column + kPanelColumns >= columns;
      prefetch_sums(is_last ? c.from(top + height, 0) : c.from(top, column + kPanelColumns),
                    is_last ? later : height);
      for (int64_t k = 0; k < padded; k += kBlockDepth) {
        at::native::cpublas::brgemm(
            height, std::min(kPanelColumns, columns - column), std::min(kBlockDepth, padded - k),
            kBandStride, kPanelColumns, c.row_stride, accumulates || k > 0,
            reinterpret_cast<const at::BFloat16*>(band + k),
            reinterpret_cast<const at::BFloat16*>(panels + (column * padded) + (k * kPanelColumns)),
            c.from(top, column).data, /*is_vnni=*/true);
      }
    }
  }
}

void multiply_rows(int64_t rows, int64_t columns, int64_t depth, Halves a, Halves b,
                   linalg::Output c, bool accumulates) {
  constexpr int64_t kPanelHalves = kPackedColumns * kPackedDepth;
  auto* const panels =
      reinterpret_cast<Bits*>(linalg::scratch((kPanelHalves + (kBandRows * kBandStride)) / 2));
  for (int64_t left = 0; left < columns; left += kPackedColumns) {
    const int64_t width = std::min(kPackedColumns, columns - left);
    for (int64_t k = 0; k < depth; k += kPackedDepth) {
      const int64_t taken = std::min(kPackedDepth, depth - k);
      pack_panels(b.from(k, left), taken, padded_depth(taken), width, panels);
      multiply_bands(rows, width, taken, a.from(0, k), panels, c.from(0, left),
                     accumulates || k > 0, panels + kPanelHalves);
    }
  }
  at::native::cpublas::brgemm_release();
}

Halves halves_of(const at::Tensor& matrix) {
  return {static_cast<const Bits*>(matrix.const_data_ptr()), matrix.stride(0), matrix.stride(1)};
}

using Method = void (*)(const at::Tensor&, const at::Tensor&, at::Tensor&, bool);

void by_brgemm(const at::Tensor& left, const at::Tensor& right, at::Tensor& target,
               bool accumulates) {
  const linalg::Output c{target.mutable_data_ptr<float>(), target.stride(0)};
  at::parallel_for(0, at::divup(left.size(0), kBandRows), 1, [&](int64_t begin, int64_t end) {
    const int64_t top = begin * kBandRows;
    multiply_rows(std::min(end * kBandRows, left.size(0)) - top, right.size(1), left.size(1),
                  halves_of(left).from(top, 0), halves_of(right), c.from(top, 0), accumulates);
  });
}

void by_mixed_addmm(const at::Tensor& left, const at::Tensor& right, at::Tensor& target,
                    bool accumulates) {
  at::addmm_out(target, target, left, right, c10::kFloat, /*beta=*/accumulates ? 1 : 0);
}

void by_widening(const at::Tensor& left, const at::Tensor& right, at::Tensor& target,
                 bool accumulates) {
  target.addmm_(left.to(c10::kFloat), right.to(c10::kFloat), /*beta=*/accumulates ? 1 : 0);
}

// Whether it does depends on the processor and on how PyTorch was built, and only a call tells.
bool works(Method method, const at::Tensor& like) {
  static std::mutex mutex;
  static std::map<std::tuple<c10::DeviceType, c10::DeviceIndex, c10::ScalarType>, bool> known;
  const std::scoped_lock lock(mutex);
  const auto [entry, is_new] =
      known.try_emplace({like.device().type(), like.device().index(), like.scalar_type()});
  if (!is_new) return entry->second;
  const at::Tensor operand = like.new_full({16, 16}, 127);
  at::Tensor sum = like.new_full({16, 16}, NAN, like.options().dtype(c10::kFloat));
  try {
    for (const bool accumulates : {false, true}) method(operand.t(), operand, sum, accumulates);
  } catch (const std::exception&) {
    return false;
  }
  return entry->second = sum.eq(2 * 16 * 127 * 127).all().item<bool>();
}

// Without them, a matmul in float32 is quicker.
bool has_bfloat16_instructions() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") && at::globalContext().userEnabledMkldnn();
#else
  return false;
#endif
}

Method method_for(const at::Tensor& left, const at::Tensor& right, const at::Tensor& target) {
  if (left.numel() == 0 || right.numel() == 0) return by_widening;
  if (target.is_cuda() && works(by_mixed_addmm, left)) return by_mixed_addmm;
  const bool suits_brgemm = target.is_cpu() && left.scalar_type() == c10::kBFloat16 &&
                            !left.is_neg() && !right.is_neg() && target.stride(1) == 1 &&
                            target.stride(0) >= target.size(1) && has_bfloat16_instructions();
  return suits_brgemm && works(by_brgemm, left) ? by_brgemm : by_widening;
}

}  // namespace

void multiply_halves(const at::Tensor& left, const at::Tensor& right, at::Tensor& target,
                     bool accumulates) {
  if (target.stride(1) != 1 && target.stride(0) == 1) {
    at::Tensor turned = target.t();
    multiply_halves(right.t(), left.t(), turned, accumulates);
  } else {
    method_for(left, right, target)(left, right, target, accumulates);
  }
}

}  // namespace headrace::compile
