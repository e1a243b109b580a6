#include "headrace/compile/tracer.h"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <utility>

#include "headrace/compile/binding.h"
#include "headrace/dispatch/modes.h"
#include "headrace/graph/signature.h"

namespace headrace::compile {
namespace {

constexpr size_t kMostEntries = 64;
// Batches of ever new lengths must not fill the memory, so a trace earns its place by recurring.
// A node and what is compiled from it take about 4 kB, so those get half the size of the weights.
constexpr size_t kMostNodesSeenOnce = 8'000;
constexpr size_t kWeightBytesPerNode = 8'000;
constexpr size_t kMostEvicted = 256;

bool is_same_number(double left, double right) {
  return std::bit_cast<uint64_t>(left) == std::bit_cast<uint64_t>(right);
}

void add_type(graph::Signature& key, const at::Tensor& tensor, bool with_device) {
  if (!dispatch::is_plain(tensor)) return;
  graph::TensorType type = graph::TensorType::of(tensor).at_offset(0);
  if (!with_device) type.device = c10::kCPU;
  key.add(type);
  key.add(tensor.requires_grad());
  key.add(tensor.is_leaf());
}

std::string static_key_of(const Tracer::Request& request) {
  graph::Signature key;
  key.add_text(request.key);
  key.add_text(dispatch::describe_modes());
  key.add(request.tracing.goal);
  for (const at::Tensor& argument : request.arguments)
    add_type(key, argument.is_leaf() ? argument : argument.detach().requires_grad_(), true);
  const std::vector<graph::NamedTensor>& state = request.state;
  std::unordered_map<const void*, size_t> first_user;
  for (size_t i = 0; i < state.size(); ++i) {
    const at::Tensor& tensor = state[i].tensor;
    key.add_text(state[i].name);
    add_type(key, tensor, !request.tracing.device);
    if (!dispatch::is_plain(tensor)) continue;
    const auto first = first_user.try_emplace(tensor.storage().unsafeGetStorageImpl(), i).first;
    key.add(first->second);
    key.add(tensor.storage_offset() - state[first->second].tensor.storage_offset());
  }
  return std::move(key).take();
}

bool still_holds(const Traced& traced, const Tracer::Request& request) {
  const graph::Capture& capture = traced.capture();
  const auto has_changed = [&](const graph::Source& source) {
    if (source.kind != graph::Source::Kind::constant) return false;
    const at::Tensor& tensor = traced.constants[source.index];
    return tensor.requires_grad() != source.requires_grad ||
           !capture.graph.type(source.value).describes(tensor);
  };
  return std::ranges::none_of(capture.sources, has_changed) &&
         (traced.weight_read.empty() || request.tracing.has_weights) &&
         guards_hold(traced, request.state, request.arguments, request.tracing.seed);
}

}  // namespace

bool guards_hold(const Traced& traced, const std::vector<graph::NamedTensor>& state,
                 const graph::Tensors& arguments, uint64_t seed) {
  if (traced.guards.empty()) return true;
  const graph::Capture& capture = traced.capture();
  const graph::Inputs inputs{.state = state, .arguments = arguments, .constants = traced.constants};
  const dispatch::Bypass bypass;
  GatheringEvaluator evaluator(
      capture.graph, [&](graph::ValueId value) { return inputs[capture.source_of(value)]; }, seed);
  evaluator.evict_activations();
  try {
    return std::ranges::all_of(traced.guards, [&](const graph::Guard& guard) {
      const at::Tensor actual = evaluator.evaluate(guard.ref);
      return !guard.expected.defined() || actual.equal(guard.expected);
    });
  } catch (const graph::ShapeChanged&) {
    return false;
  }
}

Traced Tracer::trace(Request request) {
  if (!is_static_) return run(request, {});
  std::string key = static_key_of(request);
  for (auto entry = static_entries_.begin(); entry != static_entries_.end(); ++entry) {
    if (entry->key != key || !still_holds(entry->traced, request)) continue;
    static_entries_.splice(static_entries_.begin(), static_entries_, entry);
    return entry->traced;
  }
  return run(request, std::move(key));
}

Traced Tracer::run(Request& request, std::string static_key) {
  Entry fresh;
  const Entry* base = nullptr;  // with the same forward pass, and so the same backward one
  size_t forward_constants = 0;
  request.tracing.earlier = entries_.empty() ? nullptr : &entries_.front().traced->graph;
  request.tracing.knows_backward = [&](const graph::Capture& forward) {
    fresh.forward = graph::computation_signature(forward);
    forward_constants =
        std::ranges::count(forward.sources, graph::Source::Kind::constant, &graph::Source::kind);
    const std::vector<double> numbers = graph::numbers_of(forward.graph);
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.forward == fresh.forward &&
             std::equal(numbers.begin(), numbers.end(), entry.numbers.begin(), is_same_number);
    });
    base = found != entries_.end() ? &*found : nullptr;
    return base != nullptr;
  };
  graph::Trace trace = request.trace(request.tracing);
  std::vector<graph::Guard> guards = trace.capture.guards;
  for (graph::Guard& guard : trace.capture.guards) guard.expected.reset();
  fresh.effects = graph::effect_signature(trace.capture);
  if (base != nullptr && base->effects == fresh.effects) {
    const auto is_base = [&](const Entry& entry) { return &entry == base; };
    entries_.splice(entries_.begin(), entries_, std::ranges::find_if(entries_, is_base));
    entries_.front().has_recurred = true;
  } else if (base != nullptr) {
    auto capture = std::make_shared<graph::Capture>(*base->traced);
    capture->updates = trace.capture.updates;
    capture->kept = trace.capture.kept;
    fresh.computation = base->computation;
    fresh.numbers = base->numbers;
    fresh.backward_constants = base->backward_constants;
    fresh.traced = std::move(capture);
    admit(std::move(fresh));
  } else {
    if (trace.backward_varies) fresh.forward.clear();
    if (!fresh.forward.empty()) {
      fresh.backward_constants.assign(trace.constants.begin() + forward_constants,
                                      trace.constants.end());
    }
    fresh.computation = graph::computation_signature(trace.capture);
    fresh.numbers = graph::numbers_of(trace.capture.graph);
    fresh.traced = std::make_shared<const graph::Capture>(std::move(trace.capture));
    admit(std::move(fresh));
  }
  const Entry& entry = entries_.front();
  Traced traced{.known = entry.known,
                .constants = std::move(trace.constants),
                .structure = std::move(trace.structure),
                .weight_read = std::move(trace.weight_read),
                .computed_bytes = trace.computed_bytes,
                .guards = std::move(guards)};
  if (base != nullptr)
    std::ranges::copy(entry.backward_constants, std::back_inserter(traced.constants));
  for (size_t i = 0; i < entry.numbers.size(); ++i) {
    if (entry.varies[i]) traced.constants.push_back(graph::number_tensor(entry.numbers[i]));
  }
  if (is_static_ && !trace.drew_numbers) {
    static_entries_.push_front({std::move(static_key), traced});
    if (static_entries_.size() > kMostEntries) static_entries_.pop_back();
  }
  traced.survivors = std::move(trace.survivors);
  return traced;
}

// It takes the place of an entry that differs only in its numbers, and what that has compiled.
void Tracer::admit(Entry fresh) {
  fresh.varies.assign(fresh.numbers.size(), false);
  const auto alike = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.computation == fresh.computation && entry.effects == fresh.effects;
  });
  if (alike != entries_.end()) {
    for (size_t i = 0; i < fresh.numbers.size(); ++i)
      fresh.varies[i] = alike->varies[i] || !is_same_number(alike->numbers[i], fresh.numbers[i]);
    if (fresh.varies == alike->varies) fresh.known = alike->known;
    fresh.has_recurred = true;
    entries_.erase(alike);
  } else {
    fresh.has_recurred = std::erase(evicted_, std::hash<std::string>()(fresh.computation)) > 0;
  }
  if (!fresh.known) {
    fresh.known = std::make_shared<Known>(fresh.traced);
    if (std::ranges::count(fresh.varies, true) > 0) {
      auto capture = std::make_shared<graph::Capture>(*fresh.traced);
      graph::make_numbers_inputs(*capture, fresh.varies);
      fresh.known->capture = std::move(capture);
    }
  }
  entries_.push_front(std::move(fresh));
  evict();
}

// The latest two always stay, so that training and evaluation may take turns at any size.
void Tracer::evict() {
  const auto bytes = static_cast<size_t>(entries_.front().traced->parameter_bytes());
  const size_t most_recurring = std::max(kMostNodesSeenOnce, bytes / kWeightBytesPerNode);
  size_t count = 0;
  size_t nodes = 0;
  size_t nodes_seen_once = 0;
  entries_.remove_if([&](const Entry& entry) {
    size_t& total = entry.has_recurred ? nodes : nodes_seen_once;
    total += entry.traced->graph.nodes.size();
    const size_t most = entry.has_recurred ? most_recurring : kMostNodesSeenOnce;
    ++count;
    if (count <= 2 || (count <= kMostEntries && total <= most)) return false;
    evicted_.push_back(std::hash<std::string>()(entry.computation));
    return true;
  });
  while (evicted_.size() > kMostEvicted) evicted_.pop_front();
}

void Tracer::clear() {
  entries_.clear();
  static_entries_.clear();
}

bool Tracer::has_varying_numbers() const {
  return std::ranges::any_of(
      entries_, [](const Entry& entry) { return std::ranges::count(entry.varies, true) > 0; });
}

}  // namespace headrace::compile
