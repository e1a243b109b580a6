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
  fail("Pipeline: ", code, " computes otherwise for each micro-batch, as one does that keeps a ",
       "counter or a result outside its modules, or draws Python's random numbers. So it differs ",
       "from the unsplit model. ", kWayOut);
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
  if (!allows_mixing_) return;
  for (const auto& [storage, entry] : earlier.entries_) {
    if (entry.follows_rows && !earlier.rollback.has_saved(storage))
      earlier_rows_.emplace(storage, entry);
  }
}

bool RowRegistry::has_weight_like(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  return weight_shapes_.contains(tensor.sizes().vec());
}

// Whether their rows might explain it. Otherwise something has changed between them.
bool RowRegistry::may_differ(const Run& first, const Run& run) const {
  return !allows_mixing_ && (first.rows != run.rows || first.selects || run.selects);
}

void RowRegistry::compare_forward(int stage, const Run& run) {
  const std::scoped_lock lock(mutex_);
  const Run& first = first_runs_.try_emplace(stage, run).first->second;
  const bool has_other_calls =
      first.calls != run.calls && !first.selects_nothing && !run.selects_nothing;
  const bool has_other_sizes = follows_other_run_ && !first.selects && !run.selects &&
                               first.rows > 1 && first.sizes != run.sizes;
  const bool carries_rows = run.reads_earlier_rows && first.outputs != run.outputs;
  if (first.numbers == run.numbers && !has_other_calls && !has_other_sizes && !carries_rows) return;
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
