#include "headrace/shard/rank_state.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <ranges>

#include "headrace/comm/spawn.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/layout/propagation.h"
#include "headrace/shard/shard.h"

namespace headrace::shard {
namespace {

constexpr int64_t kNumbers = 128;
constexpr size_t kMostSamples = 256;
constexpr size_t kRecentSamples = 8;

struct Record {
  Identity use = 0;
  double tolerance = 0;
  std::array<float, kNumbers> numbers{};  // the norm, and then sums of the elements
};

// Sums of every `kNumbers - 1`th element, with weights that differ, so that each element counts.
at::Tensor numbers_of(const at::Tensor& tensor) {
  const dispatch::Bypass bypass;
  constexpr int64_t kSums = kNumbers - 1;
  const c10::ScalarType dtype = tensor.is_floating_point() ? c10::kFloat : c10::kDouble;
  const at::Tensor flat =
      (tensor.is_complex() ? tensor.abs() : tensor).reshape(-1).to(dtype).nan_to_num(3, 2, -2);
  const int64_t rows = flat.numel() / kSums;
  const at::Tensor weights = at::arange(rows, flat.options()).mul_(2.4).cos_();
  const at::Tensor sums = flat.narrow(0, 0, rows * kSums).view({rows, kSums}).t().mv(weights);
  sums.narrow(0, 0, flat.numel() % kSums).add_(flat.slice(0, rows * kSums));
  return at::cat({at::linalg_vector_norm(flat).reshape(1), sums}).to(c10::kFloat);
}

// Other processors and a GPU's atomic sums round otherwise.
double tolerance_of(c10::ScalarType dtype) {
  if (c10::isReducedFloatingType(dtype)) return 3e-2;
  return c10::isIntegralType(dtype, true) ? 1e-6 : 1e-3;
}

bool differ(const Record& left, const Record& right) {
  double error = 0;
  for (size_t i = 1; i < left.numbers.size(); ++i) {
    const double one = left.numbers.at(i);
    const double other = right.numbers.at(i);
    if (std::isfinite(one) != std::isfinite(other)) return true;
    if (!std::isfinite(one)) continue;
    error += (one - other) * (one - other);
  }
  const auto [less, more] = std::minmax(left.numbers[0], right.numbers[0]);
  return std::sqrt(error) > left.tolerance * more || more - less > left.tolerance * more;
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

void PlainOperands::forget() {
  const std::scoped_lock lock(mutex_);
  latest_.clear();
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

namespace headrace {
namespace shard {
namespace {

std::atomic<int64_t> registrations;

const std::shared_ptr<RankState>& process_state() {
  static const auto state = std::make_shared<RankState>();
  return state;
}

void check_rule_fits(const std::string& op, const std::string& rule) {
  const size_t dot = op.find('.');
  const c10::OperatorName name(op.substr(0, dot),
                               dot == std::string::npos ? "" : op.substr(dot + 1));
  const std::optional<dispatch::Operator> found = c10::Dispatcher::singleton().findSchema(name);
  if (!found) {
    fail<ArgumentError>("there is no operator \"", op, R"(". Write "namespace::name" or )",
                        R"("namespace::name.overload", once it is defined.)");
  }
  if (!dispatch::has_own_kernel(*found)) {
    fail<ArgumentError>(op, " only calls other operators. Register rules for those.");
  }
  layout::check_rule(rule);
}

}  // namespace

const std::shared_ptr<RankState>& RankState::current() {
  if (!comm::spawned_group()) return process_state();
  thread_local const auto state = std::make_shared<RankState>();
  return state;
}

std::optional<UserRule> RankState::rule_for(const std::string& op) {
  for (RankState* state : {this, process_state().get()}) {
    const std::scoped_lock lock(state->mutex);
    if (const auto found = state->rules.find(op); found != state->rules.end()) return found->second;
  }
  return std::nullopt;
}

int64_t rules_version() { return registrations; }

}  // namespace shard

void register_rule(const std::string& op, const std::string& rule, const std::string& whole) {
  try {
    shard::check_rule_fits(op, rule);
  } catch (const ArgumentError& error) {
    fail<ArgumentError>("register_rule: ", error.what());
  }
  dispatch::intercept_sharded_tensors();
  shard::RankState& state = *shard::RankState::current();
  const std::scoped_lock lock(state.mutex);
  state.rules[op] = {.text = rule, .whole = whole};
  ++shard::registrations;
}

}  // namespace headrace
