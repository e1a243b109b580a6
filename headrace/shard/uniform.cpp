#include "headrace/shard/uniform.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>
#include <limits>

#include "headrace/graph/graph.h"
#include "headrace/layout/propagation.h"

namespace headrace::shard {
namespace {

constexpr const char* kUniformLike = "headrace::uniform_like";
// A range is its dimension, its start and its length.
constexpr size_t kRangeNumbers = 3;

at::Tensor high_bits(const at::Tensor& words, unsigned count) {
  return words.bitwise_right_shift(64 - count)
      .bitwise_and_(std::bit_cast<int64_t>((uint64_t{1} << count) - 1));
}

// SplitMix64's finalizer, in place, and without the last shift, which changes only low bits.
at::Tensor scrambled(const at::Tensor& words) {
  words.bitwise_xor_(high_bits(words, 34)).mul_(std::bit_cast<int64_t>(0xbf58476d1ce4e5b9));
  return words.bitwise_xor_(high_bits(words, 37)).mul_(std::bit_cast<int64_t>(0x94d049bb133111eb));
}

// A random word for each index that the shard has along that dimension.
at::Tensor words_along(int64_t dim, int64_t size, c10::IntArrayRef ranges, const at::Tensor& seed) {
  std::vector<at::Tensor> indices;
  for (size_t i = 0; i < ranges.size(); i += kRangeNumbers) {
    if (ranges[i] == dim)
      indices.push_back(at::arange(ranges[i + 1], ranges[i + 1] + ranges[i + 2], seed.options()));
  }
  // A trace finds the result's type at other sizes.
  const at::Tensor all = indices.empty() ? at::Tensor() : at::cat(indices);
  const at::Tensor own =
      all.defined() && all.numel() == size ? all : at::arange(size, seed.options());
  return scrambled(
      scrambled(seed.add(dim)).add(own.mul(std::bit_cast<int64_t>(0x9e3779b97f4a7c15))));
}

// An element's word is the scrambled sum of those of its indices. The sums over the last dimensions
// are made once, and those of the others go through them in blocks that suit a cache.
at::Tensor draw_uniform(const at::Tensor& like, c10::IntArrayRef ranges, c10::ScalarType dtype,
                        std::optional<at::Generator> generator) {
  const dispatch::Bypass bypass;
  const int64_t block = like.is_cpu() ? 32 * 1024 : 16 * 1024 * 1024;
  const at::Tensor seed =
      at::empty({}, like.options().dtype(c10::kLong)).random_(std::move(generator));
  at::Tensor outer = seed.new_zeros({1});
  at::Tensor inner = outer;
  for (int64_t dim = like.dim() - 1; dim >= 0; --dim) {
    const bool is_inner = outer.numel() == 1 && inner.numel() * like.size(dim) <= block;
    at::Tensor& sums = is_inner ? inner : outer;
    sums = words_along(dim, like.size(dim), ranges, seed).unsqueeze(1).add(sums).view(-1);
  }
  const at::Tensor result = like.new_empty(like.sizes(), dtype);
  const at::Tensor rows = result.view({outer.numel(), inner.numel()});
  const unsigned digits = dtype == c10::kDouble ? std::numeric_limits<double>::digits
                                                : std::numeric_limits<float>::digits;
  const int64_t step = block / std::max<int64_t>(inner.numel(), 1);
  for (int64_t row = 0; row < outer.numel(); row += step) {
    const at::Tensor words = scrambled(outer.slice(0, row, row + step).unsqueeze(1).add(inner));
    rows.slice(0, row, row + step)
        .copy_(high_bits(words, digits))
        .div_(static_cast<double>(uint64_t{1} << digits));
  }
  return result;
}

TORCH_LIBRARY_FRAGMENT(headrace, library) {
  library.def(
      "uniform_like(Tensor like, int[] ranges, ScalarType dtype, Generator? generator) -> Tensor");
  library.impl("uniform_like", c10::DispatchKey::CompositeExplicitAutograd, draw_uniform);
}

}  // namespace

at::Tensor uniform_shard(const at::Tensor& local_shard, const layout::Layout& layout,
                         const layout::Coordinate& coordinate, c10::ScalarType dtype,
                         const std::optional<at::Generator>& generator) {
  static const dispatch::Operator op = graph::find_operator(kUniformLike);
  std::vector<int64_t> ranges;
  for (int64_t dim = 0; dim < std::ssize(layout.dims); ++dim) {
    if (!layout::is_divided(layout.dims[dim])) continue;
    ranges.insert(ranges.end(), {dim, 0, 0});  // also for a rank that has none
    for (const auto [start, length] : layout::ranges_of(layout.dims[dim], coordinate))
      ranges.insert(ranges.end(), {dim, start, length});
  }
  dispatch::Stack stack{local_shard, ranges, dtype, generator};
  op.callBoxed(stack);
  return std::move(stack[0]).toTensor();
}

std::optional<std::string> uniform_rule(const dispatch::Operator& op,
                                        const dispatch::Stack& arguments) {
  if (op.schema().name() != kUniformLike) return std::nullopt;
  layout::Labels labels = layout::numbered_labels(arguments[0].toTensor().dim());
  const std::vector<int64_t> ranges = arguments[1].toIntVector();
  for (size_t i = 0; i < ranges.size(); i += kRangeNumbers) labels.at(ranges[i]) = layout::kWhole;
  return labels + "->" + labels;
}

}  // namespace headrace::shard
