#include "headrace/shard/plain_operands.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <ranges>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/interceptor.h"

namespace headrace::shard {
namespace {

constexpr int64_t kNumbers = 128;
constexpr size_t kMostSamples = 256;
constexpr size_t kRecentSamples = 8;

struct Record {
  Identity use = 0;
  double tolerance = 0;
  std::array<float, kNumbers> numbers{};  // the norm, and then some elements
};

at::Tensor numbers_of(const at::Tensor& tensor) {
  const dispatch::Bypass bypass;
  const at::Tensor flat = (tensor.is_complex() ? tensor.abs() : tensor).reshape(-1);
  const int64_t step =
      flat.numel() / (kNumbers - 1) / 2 * 2 + 1;  // odd, so as not to stay in one column
  const at::Tensor some = flat.slice(0, 0, step * (kNumbers - 1), step).to(c10::kFloat);
  const at::Tensor norm = at::linalg_vector_norm(flat.to(c10::kFloat).nan_to_num(0, 0, 0));
  return at::cat({norm.reshape(1), some});
}

// Other processors and a GPU's atomic sums round otherwise.
double tolerance_of(c10::ScalarType dtype) {
  if (c10::isReducedFloatingType(dtype)) return 3e-2;
  return c10::isIntegralType(dtype, true) ? 1e-6 : 1e-3;
}

bool differ(const Record& left, const Record& right) {
  double error = 0;
  double size = 0;
  for (size_t i = 1; i < left.numbers.size(); ++i) {
    const double one = left.numbers.at(i);
    const double other = right.numbers.at(i);
    if (std::isfinite(one) != std::isfinite(other)) return true;
    if (!std::isfinite(one)) continue;
    error += (one - other) * (one - other);
    size += (one * one) + (other * other);
  }
  const auto [less, more] = std::minmax(left.numbers[0], right.numbers[0]);
  return std::sqrt(error) > left.tolerance * std::sqrt(size) || more - less > left.tolerance * more;
}

}  // namespace

void PlainOperands::note(const at::Tensor& tensor, Identity use, std::string_view reader) {
  if (!dispatch::is_plain(tensor) || tensor.is_meta() || tensor.numel() == 0 ||
      dispatch::current_handler() != nullptr) {
    return;
  }
  const int64_t version = dispatch::version_of(tensor);
  const std::scoped_lock lock(mutex_);
  for (const Sample& each : latest_ | std::views::reverse | std::views::take(kRecentSamples)) {
    if (each.version == version && each.tensor.lock().is_same(tensor)) return;
  }
  latest_.push_back({.tensor = dispatch::WeakTensor(tensor),
                     .version = version,
                     .use = use,
                     .reader = std::string(reader),
                     .tolerance = tolerance_of(tensor.scalar_type()),
                     .numbers = numbers_of(tensor)});
  ++count_;
  if (latest_.size() > kMostSamples) latest_.pop_front();
}

PlainOperands::Batch PlainOperands::take_for(const void* group) {
  const std::scoped_lock lock(mutex_);
  const size_t fresh = std::min(count_ - std::exchange(taken_[group], count_), latest_.size());
  const dispatch::Bypass bypass;
  Batch batch;
  for (const Sample& sample : latest_ | std::views::drop(latest_.size() - fresh)) {
    Record record{.use = sample.use, .tolerance = sample.tolerance};
    const at::Tensor numbers = sample.numbers.cpu();
    std::copy_n(numbers.const_data_ptr<float>(), numbers.numel(), record.numbers.begin());
    batch.bytes.append(reinterpret_cast<const char*>(&record), sizeof record);
    batch.readers.push_back(sample.reader);
  }
  return batch;
}

// From the end, since one rank may have done more on its own before.
std::optional<size_t> PlainOperands::find_difference(std::string_view left,
                                                     std::string_view right) {
  std::optional<size_t> found;
  for (size_t age = 0; std::min(left.size(), right.size()) >= sizeof(Record); ++age) {
    const auto take_last = [](std::string_view& bytes) {
      Record record;
      bytes.remove_suffix(sizeof record);
      std::memcpy(&record, bytes.data() + bytes.size(), sizeof record);
      return record;
    };
    const Record one = take_last(left);
    const Record other = take_last(right);
    if (one.use != other.use) break;
    if (differ(one, other)) found = age;
  }
  return found;
}

}  // namespace headrace::shard
