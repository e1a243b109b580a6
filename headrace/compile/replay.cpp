#include "headrace/compile/replay.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/comm/errors.h"
#include "headrace/dispatch/random.h"

namespace headrace::compile {
namespace {

using graph::TensorType;
using graph::ValueId;

constexpr const char* kFailedCapture =
    "This was while a CUDA graph was captured, so such steps will run without. Call again, or "
    "start with HEADRACE_CUDA_GRAPHS=0.";

// Holding the tensor itself would keep later captures from using its memory.
at::Tensor without_owning(const at::Tensor& tensor) {
  const TensorType type = TensorType::of(tensor).at_offset(0);
  c10::DataPtr memory(const_cast<void*>(tensor.const_data_ptr()), tensor.device());
  return dispatch::tensor_over(
      c10::Storage(c10::Storage::use_byte_size_t(), type.extent_bytes(), std::move(memory)), type);
}

// In deterministic mode `at::empty` would fill it, in each replay and after the copy.
at::Tensor untouched_like(const at::Tensor& tensor) {
  const TensorType type = TensorType::of(tensor).at_offset(0);
  return dispatch::tensor_over(c10::Storage(c10::Storage::use_byte_size_t(), type.extent_bytes(),
                                            c10::GetAllocator(type.device.type()), true),
                               type);
}

void copy_bytes(const at::Tensor& to, const at::Tensor& from) {
  dispatch::bytes_of(to).copy_(dispatch::bytes_of(from));
}

void add_terms(std::span<const size_t> sources, Machine& machine) {
  for (const size_t source : sources) machine.context().accumulators[source]->is_empty = false;
  for (const size_t source : sources) machine.note_term(source);
}

}  // namespace

bool Replay::begin_call(Conditions conditions) {
  position_ = next_ = 0;
  const bool repeats = conditions_ == conditions;
  if (repeats && is_complete_) {
    pool_.credit = std::min(pool_.credit + 1, GraphPool::kFreeCaptures * GraphPool::kCaptureCost);
    return true;
  }
  conditions_ = std::move(conditions);
  forget();
  if (!repeats || pool_.has_failed || pool_.credit < GraphPool::kCaptureCost) return false;
  pool_.credit -= GraphPool::kCaptureCost;
  // A capture can neither use nor release what the allocator has cached. This waits for the device,
  // and so must come before any communication is under way.
  const auto turn = dispatch::lock_seeding();
  comm::release_cached_memory(device_);
  return true;
}

void Replay::forget() {
  captured_.clear();
  pooled_.clear();
  is_complete_ = false;
}

// A number or a tensor on the CPU would be part of the graph.
bool Replay::can_capture(const graph::Graph& graph, const Step& step) const {
  const auto is_on_device = [&](ValueId value) {
    return graph.type(value).device == device_ && !graph.type(value).is_number &&
           graph.type(value).numel() > 0;
  };
  return step.can_be_captured() && std::ranges::all_of(step.reads, is_on_device) &&
         std::ranges::all_of(step.writes, is_on_device);
}

void Replay::run(const graph::Graph& graph, std::span<const std::unique_ptr<Step>> steps,
                 Machine& machine) {
  while (!steps.empty()) {
    size_t count = 0;
    if (!is_complete_) {
      while (count < steps.size() && can_capture(graph, *steps[count])) ++count;
      if (count > 0) capture(steps.first(count), machine);
    } else if (next_ < captured_.size() && captured_[next_].position == position_) {
      count = captured_[next_].steps;
      replay(captured_[next_++], machine);
    }
    if (count == 0) run_uncaptured(*steps[count++], machine);
    position_ += count;
    steps = steps.subspan(count);
  }
}

// A replay's tensors cannot be overwritten, so neither may those of its capture be. Nor can they be
// kept.
void Replay::run_uncaptured(const Step& step, Machine& machine) const {
  c10::SmallVector<Place, 8> held;
  for (const ValueId value : step.reads) held.push_back({value, machine.get(value)});
  for (const auto& [value, tensor] : held) {
    if (step.may_have_effects() && pooled_.contains(tensor.const_data_ptr()))
      machine.set(value, dispatch::snapshot(tensor));
  }
  machine.run(step);
  for (auto& [value, tensor] : held) {
    if (machine.get(value).defined()) machine.set(value, std::move(tensor));
  }
}

void Replay::capture(std::span<const std::unique_ptr<Step>> steps, Machine& machine) {
  Captured captured{.position = position_, .steps = steps.size(), .graph = make_()};
  graph::Tensors originals;
  if (!pool_.stream) pool_.stream = comm::stream_for_captures(device_);
  try {
    const auto turn = dispatch::lock_seeding();  // a capture takes over the default generator
    const c10::StreamGuard on_side(*pool_.stream);
    captured.graph->begin_capture(pool_.first.get());
    std::exception_ptr error;
    try {
      record(captured, steps, machine, originals);
    } catch (...) {
      error = std::current_exception();
    }
    try {
      captured.graph->end_capture();
    } catch (...) {
      if (!error) throw;
    }
    if (error) std::rethrow_exception(error);
  } catch (c10::Error& error) {  // which the caller may tell apart, as running out of memory
    pool_.has_failed = true;
    error.add_context(kFailedCapture);
    throw;
  } catch (...) {
    pool_.has_failed = true;
    fail(comm::describe(std::current_exception()), '\n', kFailedCapture);
  }
  if (!pool_.first) pool_.first = captured.graph;
  for (size_t i = 0; i < originals.size(); ++i) copy_bytes(captured.copied[i].tensor, originals[i]);
  captured.graph->replay();
  add_terms(captured_.emplace_back(std::move(captured)).terms, machine);
}

void Replay::record(Captured& captured, std::span<const std::unique_ptr<Step>> steps,
                    Machine& machine, graph::Tensors& originals) {
  std::set<ValueId> inputs;
  std::set<ValueId> live;  // that it writes
  for (const auto& step : steps) {
    std::ranges::copy_if(step->reads, std::inserter(inputs, inputs.end()),
                         [&](ValueId value) { return !live.contains(value); });
    live.insert(step->writes.begin(), step->writes.end());
    for (const ValueId value : step->frees) {
      if (live.erase(value) == 0) captured.freed.push_back(value);
    }
  }
  for (const ValueId value : inputs) {
    const void* address = machine.get(value).const_data_ptr();
    if (conditions_.value().weights.contains(address) || pooled_.contains(address)) {
      captured.read.push_back({value, without_owning(machine.get(value))});
      continue;
    }
    machine.set(value, untouched_like(originals.emplace_back(machine.get(value))));
    captured.copied.push_back({value, without_owning(machine.get(value))});
    pooled_.insert(machine.get(value).const_data_ptr());
  }
  machine.hold_terms(&captured.terms);
  const auto stop_holding = c10::make_scope_exit([&] { machine.hold_terms(nullptr); });
  for (const auto& step : steps) machine.run(*step);
  for (const ValueId value : live) {
    captured.written.push_back({value, without_owning(machine.get(value))});
    pooled_.insert(machine.get(value).const_data_ptr());
  }
}

void Replay::replay(const Captured& captured, Machine& machine) {
  for (const auto& [value, tensor] : captured.read) {
    if (machine.get(value).const_data_ptr() == tensor.const_data_ptr()) continue;
    fail("A tensor that a CUDA graph reads has moved. Please report it, and meanwhile set ",
         "HEADRACE_CUDA_GRAPHS=0.");
  }
  for (const auto& [value, tensor] : captured.copied) {
    copy_bytes(tensor, machine.get(value));
    machine.set(value, tensor);
  }
  captured.graph->replay();
  for (const ValueId value : captured.freed) machine.take(value);
  for (const auto& [value, tensor] : captured.written) machine.set(value, tensor);
  add_terms(captured.terms, machine);
}

}  // namespace headrace::compile
