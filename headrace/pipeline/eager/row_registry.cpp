#include "headrace/pipeline/eager/row_registry.h"

#include <algorithm>

#include "headrace/base/error.h"
#include "headrace/dispatch/phantom.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::pipeline {
namespace {

using dispatch::memory_of;

constexpr std::string_view kPreface = "Pipeline: in the model's layers, ";
constexpr std::string_view kVerdict = ", so eager stages cannot split the batch. ";
constexpr std::string_view kWayOut =
    "Pass per_microbatch=True to make each micro-batch a batch of its own, or use compile=True.";

// What has changed may be beyond taking back, so the batch must not run again.
[[noreturn]] void fail_to_repeat(std::string_view code) {
  fail("Pipeline: ", code, " computes otherwise for each micro-batch, as one does that draws ",
       "Python's random numbers, or keeps a counter, a flag or a result outside its modules' ",
       "buffers and attributes. So it differs from the unsplit model. ", kWayOut);
}

}  // namespace

void refuse_mixing(const std::string& cause) { fail(kPreface, cause, kVerdict, kWayOut); }

std::optional<std::string> mixing_in(const std::exception& error) {
  const std::string_view text = error.what();
  const size_t begin = text.find(kPreface);
  const size_t end = text.find(kVerdict);
  if (begin == std::string_view::npos || end == std::string_view::npos) return std::nullopt;
  return std::string(text.substr(begin + kPreface.size(), end - begin - kPreface.size()));
}

void RowRegistry::check_reads(const at::Tensor& tensor) {
  if (!tensor.defined() || !dispatch::is_plain(tensor)) return;
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(memory_of(tensor));
  if (found != entries_.end() && found->second.follows_rows)
    refuse_mixing(std::string(kForeignRead));
}

RowRegistry::RowRegistry(const detail::Chain& chain, bool allows_mixing)
    : allows_mixing_(allows_mixing) {
  for (const detail::Layer& layer : chain.layers) {
    for (const auto& [name, tensor] : layer.parameters) {
      if (dispatch::is_plain(tensor)) parameters_.insert(memory_of(tensor));
      state_.insert(tensor.unsafeGetTensorImpl());
    }
    for (const auto& [name, tensor] : layer.buffers ? layer.buffers() : detail::NamedTensors())
      state_.insert(tensor.unsafeGetTensorImpl());
  }
}

bool RowRegistry::may_count_rows() const {
  return std::ranges::any_of(first_runs_, [](const auto& run) { return run.second.may_count; });
}

bool RowRegistry::keeps_rows() const {
  const auto is_alive = [](const auto& storage) { return !storage.expired(); };
  return std::ranges::any_of(received_, is_alive) ||
         std::ranges::any_of(entries_, [&](const auto& entry) {
           return entry.second.follows_rows && is_alive(entry.second.storage);
         });
}

void RowRegistry::expect_runs_of(const RowRegistry& earlier) {
  first_runs_ = earlier.first_runs_;
  backward_runs_ = earlier.backward_runs_;
  state_ = earlier.state_;
  follows_other_run_ = true;
  left_gradients_ = earlier.left_gradients_;
  for (const auto& [storage, entry] : earlier.entries_) {
    if (entry.storage.expired() || earlier.rollback.has_saved(storage)) continue;
    earlier_run_.emplace(storage, entry);
    // A cache counts by the numbers that it was made from, whichever run has filled it.
    if (!entry.follows_rows) entries_.emplace(storage, entry);
  }
}

void RowRegistry::keep_results(int stage, Pass pass, const RowRegistry& backward) {
  const std::scoped_lock lock(mutex_);
  Entries& left = left_gradients_[{stage, pass}];
  std::erase_if(left, [](const auto& each) { return each.second.storage.expired(); });
  for (const auto& [storage, entry] : backward.entries_) {
    if (entry.storage.expired() || rollback.has_saved(storage)) continue;
    if (entry.follows_rows) left.emplace(storage, entry);
    if (!entry.follows_rows && entry.digest != 0) entries_.emplace(storage, entry);
  }
}

bool RowRegistry::has_weight_like(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  return weight_shapes_.contains(tensor.sizes().vec());
}

bool RowRegistry::has_weight_of_size(int64_t elements) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(weight_shapes_, [&](const std::vector<int64_t>& sizes) {
    return c10::multiply_integers(sizes) == elements;
  });
}

// Whether their rows might explain it. Otherwise something has changed between them.
bool RowRegistry::may_differ(const Run& first, const Run& run) const {
  return first.rows != run.rows || (!allows_mixing_ && (first.selects || run.selects));
}

void RowRegistry::compare_forward(int stage, const Run& run) {
  const std::scoped_lock lock(mutex_);
  const Run& first = first_runs_.try_emplace(stage, run).first->second;
  const bool has_other_calls =
      first.calls != run.calls && !first.selects_nothing && !run.selects_nothing;
  const bool has_other_sizes = follows_other_run_ && !first.selects && !run.selects &&
                               first.rows > 1 && first.sizes != run.sizes;
  const bool carries_state =
      first.writes != run.writes ||
      (run.reads_earlier_run && first.rows == run.rows && first.outputs != run.outputs);
  if (first.numbers == run.numbers && !has_other_calls && !has_other_sizes && !carries_state)
    return;
  if (!may_differ(first, run)) fail_to_repeat("a layer");
  refuse_mixing(first.numbers != run.numbers
                    ? "a number depends on the micro-batch"
                    : "a branch or an index depends on the number of rows");
}

void RowRegistry::compare_backward(int stage, Pass pass, const Run& run) {
  if (run.selects_nothing) return;
  const std::scoped_lock lock(mutex_);
  const Run& first = backward_runs_.try_emplace({stage, pass}, run).first->second;
  if (first.numbers == run.numbers) return;
  if (!may_differ(first, run)) fail_to_repeat("a hook or a custom backward function");
  refuse_mixing("what the backward pass computes depends on the number of rows");
}

}  // namespace headrace::pipeline
