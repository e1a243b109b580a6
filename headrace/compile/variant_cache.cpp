#include "headrace/compile/variant_cache.h"

#include <unordered_map>
#include <utility>

#include "headrace/compile/gathering_evaluator.h"
#include "headrace/dispatch/modes.h"

namespace headrace::compile {
namespace {

constexpr size_t kMostVariants = 64;
constexpr int kCapturingCallsToWarn = 6;

void append_number(std::string& key, int64_t number) {
  key.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void append_type(std::string& key, const at::Tensor& tensor, c10::Device device) {
  if (!dispatch::is_plain(tensor)) return;
  append_number(key, tensor.dim());
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    append_number(key, tensor.size(d));
    append_number(key, tensor.size(d) > 1 ? tensor.stride(d) : 0);
  }
  key += {static_cast<char>(tensor.scalar_type()), static_cast<char>(device.type()),
          static_cast<char>(device.index()),       static_cast<char>(tensor.requires_grad()),
          static_cast<char>(tensor.is_conj()),     static_cast<char>(tensor.is_neg())};
}

std::string types_of(const graph::Tensors& tensors) {
  std::string key;
  for (const at::Tensor& tensor : tensors) append_type(key, tensor, tensor.device());
  return key;
}

// Names, types, and which tensors share memory.
std::string describe_state(const std::vector<graph::NamedTensor>& state, bool places) {
  std::string key;
  std::unordered_map<const void*, size_t> first_user;
  for (size_t i = 0; i < state.size(); ++i) {
    const at::Tensor& tensor = state[i].tensor;
    key += state[i].name;
    key += static_cast<char>(tensor.is_leaf());
    append_type(key, tensor, places ? c10::kCPU : tensor.device());
    if (!dispatch::is_plain(tensor)) continue;
    const auto first = first_user.try_emplace(tensor.storage().unsafeGetStorageImpl(), i).first;
    append_number(key, static_cast<int64_t>(first->second));
    append_number(key, tensor.storage_offset() - state[first->second].tensor.storage_offset());
  }
  return key;
}

// Each of these says what differs, or returns nothing.

std::string_view difference(const CallKey& left, const CallKey& right) {
  if (left.modes != right.modes) return "grad mode, autocast or the kind of call changes";
  if (left.arguments != right.arguments) return "an argument that is not a tensor changes";
  if (left.attributes != right.attributes) return "a flag or number on a module changes";
  if (left.state != right.state) return "a parameter's or buffer's shape or requires_grad changes";
  return {};
}

std::string_view changed_constant(const graph::Capture& capture) {
  for (const graph::Source& source : capture.sources) {
    if (source.constant.defined() &&
        (source.constant.requires_grad() != source.requires_grad ||
         !capture.graph.type(source.value).describes(source.constant))) {
      return "a tensor outside the model changes its shape or requires_grad";
    }
  }
  return {};
}

std::string failed_guard(const graph::Capture& capture,
                         const std::vector<graph::NamedTensor>& state,
                         const graph::Tensors& arguments, uint64_t seed) {
  if (capture.guards.empty()) return {};
  const dispatch::Bypass bypass;
  const auto input = [&](graph::ValueId value) {
    return graph::tensor_of(capture.source_of(value), state, arguments);
  };
  GatheringEvaluator evaluator(capture.graph, input, seed);
  for (const graph::Guard& guard : capture.guards) {
    bool holds = false;
    try {
      const at::Tensor actual = evaluator.evaluate(guard.ref);
      holds = !guard.expected.defined() || actual.equal(guard.expected);
    } catch (const graph::ShapeChanged&) {
      holds = false;
    }
    if (!holds) return guard.reason + " depends on values that change";
  }
  return {};
}

}  // namespace

CallKey::CallKey(const std::vector<graph::NamedTensor>& state, std::string arguments,
                 std::string attributes, graph::Goal goal, bool places)
    : modes(dispatch::describe_modes() + static_cast<char>(goal)),
      arguments(std::move(arguments)),
      attributes(std::move(attributes)),
      state(describe_state(state, places)) {}

void VariantCache::begin_call() {
  if (!std::exchange(captured_in_call_, false)) capturing_calls_ = 0;
  why_missed_.clear();
  if (entries_.remove_if([](const Entry& entry) { return !entry.variant->capture().repeatable; }) >
      0) {
    why_missed_ = "its forward pass changes an attribute or draws Python's random numbers";
  }
}

std::shared_ptr<const Variant> VariantCache::find_any(const CallKey& key,
                                                      const std::vector<graph::NamedTensor>& state,
                                                      const graph::Tensors& arguments,
                                                      uint64_t seed) {
  const std::string types = types_of(arguments);
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    const graph::Capture& capture = entry->variant->capture();
    std::string why(entry->types != types ? "the arguments' shapes change"
                                          : difference(entry->key, key));
    if (why.empty()) why = changed_constant(capture);
    if (why.empty()) why = failed_guard(capture, state, arguments, seed);
    if (why.empty()) {
      entries_.splice(entries_.begin(), entries_, entry);
      return entry->variant;
    }
    if (why_missed_.empty()) why_missed_ = std::move(why);
  }
  return nullptr;
}

void VariantCache::add(const CallKey& key, const graph::Tensors& arguments,
                       std::shared_ptr<const Variant> variant) {
  entries_.push_front({.key = key, .types = types_of(arguments), .variant = std::move(variant)});
  if (entries_.size() > kMostVariants) entries_.pop_back();
  if (std::exchange(captured_in_call_, true) || ++capturing_calls_ < kCapturingCallsToWarn ||
      std::exchange(warned_, true)) {
    return;
  }
  warn(concat(caller_, ": the model was captured again in each of the last ", capturing_calls_,
              " calls, because ", why_missed_, ". That is correct but slow. Pad to a few shapes, ",
              "and keep what changes in tensors."));
}

}  // namespace headrace::compile
