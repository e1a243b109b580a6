#include "headrace/pipeline/eager/arguments.h"

#include <c10/core/InferenceMode.h>

#include "headrace/base/error.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"

namespace headrace::pipeline {
namespace {

// The parts of one tensor share a version, so that a write to one would spoil the others for
// autograd. They are passed under versions of their own, and as copies if they have a history.
at::Tensor stage_argument(const at::Tensor& origin, int rank, const Settings& settings,
                          Copies& copies) {
  const c10::Device device = settings.devices.empty() ? origin.device() : settings.devices[rank];
  if (origin.requires_grad())
    return origin.to(origin.options().device(device), /*non_blocking=*/false, /*copy=*/true);
  if (origin.is_inference() && (settings.spans_devices() || settings.mesh))
    return dispatch::copy_to(origin, device);
  return copies.on(device, origin).variable_data();
}

}  // namespace

StageArguments::StageArguments(const std::vector<Chunk>& chunks, const std::vector<size_t>& targets,
                               const Plan& plan, const Settings& settings, bool are_dense)
    : chunks_(chunks), spans_processes_(settings.mesh.has_value()) {
  const std::vector<int>& ranks = plan.schedule.placement();
  Copies copies;
  for (const Chunk& chunk : chunks) {
    graph::Tensors& passed = passed_.emplace_back();
    for (const at::Tensor& origin : chunk.views) {
      const bool is_target = passed.size() + targets[passed_.size() - 1] >= chunk.views.size();
      const at::Tensor& given = are_dense ? chunk.arguments[passed.size()] : origin;
      passed.push_back(
          stage_argument(given, is_target ? ranks.back() : ranks[0], settings, copies));
      if (dispatch::is_plain(origin) && !origin.is_alias_of(passed.back()))
        is_read_.try_emplace(origin.storage().unsafeGetStorageImpl());
    }
  }
}

void StageArguments::note_reads(const dispatch::Stack& operands) {
  const auto note = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage()) return;
    const auto found = is_read_.find(tensor.storage().unsafeGetStorageImpl());
    if (found != is_read_.end()) found->second = true;
  };
  for (size_t i = 0; i < operands.size() && !is_read_.empty(); ++i)
    graph::for_each_tensor(operands[i], note);
}

std::vector<std::pair<size_t, size_t>> StageArguments::take_back() const {
  std::vector<std::pair<size_t, size_t>> written;
  for (size_t i = 0; i < passed_.size(); ++i) {
    for (size_t j = 0; j < passed_[i].size(); ++j) {
      if (passed_[i][j].is_inference() || passed_[i][j]._version() == 0) continue;
      write_back(i, j);
      if (!chunks_[i].views[j].requires_grad()) written.emplace_back(i, j);
    }
  }
  return written;
}

void StageArguments::write_back(size_t microbatch, size_t argument) const {
  const graph::Tensors& origins = chunks_[microbatch].views;
  const graph::Tensors& passed = passed_[microbatch];
  const at::Tensor& origin = origins[argument];
  const auto is_copy = [&](size_t i) { return !origins[i].is_alias_of(passed[i]); };
  if (!origin.requires_grad()) {
    if (!origin.is_inference()) dispatch::mark_written(origin);
    if (passed_.size() > 1 && chunks_[0].call == nullptr &&
        chunks_[0].views[argument].is_same(chunks_[1].views[argument])) {
      fail("Pipeline: a layer writes in place to an argument that all micro-batches share. Have ",
           "the layer write to a clone().");
    }
  }
  for (size_t i = 0; i < origins.size(); ++i) {
    if (i == argument || !dispatch::overlap(origin, origins[i])) continue;
    if (!spans_processes_ && !is_copy(argument) && !is_copy(i)) continue;
    fail("Pipeline: a layer writes in place to an argument that shares memory with another, and ",
         "a stage has only a copy of one of them. Pass a clone().");
  }
  if (!dispatch::is_plain(origin) || !is_copy(argument)) return;
  if (is_read_.at(origin.storage().unsafeGetStorageImpl())) {
    fail(
        "Pipeline: a layer writes in place to an argument, and one also reads that tensor through ",
        "a closure or an attribute, where the write does not show. Write to a clone().");
  }
  if (origin.requires_grad()) return;
  const c10::InferenceMode any_tensor;
  origin.copy_(passed[argument]);
}

}  // namespace headrace::pipeline
