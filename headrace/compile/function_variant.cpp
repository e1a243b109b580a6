#include "headrace/compile/function_variant.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "headrace/compile/binding.h"
#include "headrace/compile/decompose.h"
#include "headrace/compile/kernel_step.h"
#include "headrace/compile/passes.h"
#include "headrace/dispatch/compiled_node.h"
#include "headrace/dispatch/copies.h"
#include "headrace/graph/passes.h"

namespace headrace::compile {

Sections backward_sections(const graph::Capture& capture) {
  const graph::Graph& graph = capture.graph;
  Section section;
  for (const graph::Term& term : capture.gradients) section.results.push_back(term.ref.value);
  std::set<ValueId> needed(section.results.begin(), section.results.end());
  for (auto id = static_cast<NodeId>(graph.nodes.size()); id-- > 0;) {
    const graph::Node& node = graph.nodes[id];
    if (!node.backward) continue;
    bool is_needed = node.has_effect;
    for (const ValueId output : node.outputs()) is_needed |= needed.erase(output) > 0;
    if (!is_needed) continue;
    section.nodes.push_back(id);
    for (const ValueId input : node.inputs()) needed.insert(input);
  }
  std::ranges::reverse(section.nodes);
  section.receives.push_back({.values = {needed.begin(), needed.end()}});
  return {std::move(section)};
}

Sections forward_sections(const graph::Capture& capture, const std::vector<ValueId>& saved) {
  Section section = std::move(partition(capture, {})[0][kForward]);
  std::set<ValueId> results(section.results.begin(), section.results.end());
  for (const ValueId value : saved) {
    const NodeId producer = capture.graph.values[value].producer;
    if (std::ranges::binary_search(section.nodes, producer)) results.insert(value);
  }
  section.results.assign(results.begin(), results.end());
  return {std::move(section)};
}

graph::Tensors run_routine(const Program& program, graph::Tensors inputs, const Context& context) {
  const dispatch::Bypass bypass;
  Frame frame;
  return program.run(kForward, frame, std::move(inputs), context);
}

PassReport report_steps(const Program& program, const graph::Printer& print) {
  PassReport report;
  for (const auto& step : program.steps(kForward)) {
    report.steps.push_back(step->text(print));
    if (dynamic_cast<const KernelStep*>(step.get()) != nullptr) {
      report.kernels.push_back(report.steps.back());
    }
  }
  return report;
}

namespace {

using graph::Tensors;
using SourceKind = graph::Source::Kind;

const std::vector<ValueId>& received_by(const Program& backward) {
  return only_section(backward).receives[0].values;
}

// Autograd may keep a gradient as `.grad` and add to it in place, unless someone else holds the
// same tensor. So two gradients are one tensor or do not overlap, and none is a constant's memory.
Tensors gradients_from(const graph::Capture& capture, const Tensors& buffers) {
  Tensors gradients;
  std::unordered_multimap<ValueId, size_t> earlier;
  for (const graph::Term& term : capture.gradients) {
    const ValueId value = term.ref.value;
    at::Tensor gradient = graph::read_as(buffers[gradients.size()], term.ref.type);
    const graph::Node* producer = capture.graph.producer(value);
    bool is_shared = producer != nullptr ? !producer->backward
                                         : capture.source_of(value).kind != SourceKind::cotangent;
    for (auto [other, end] = earlier.equal_range(value); other != end; ++other) {
      const at::Tensor& sibling = gradients[other->second];
      is_shared |= !gradient.is_same(sibling) && dispatch::overlap(gradient, sibling);
    }
    earlier.emplace(value, gradients.size());
    gradients.push_back(is_shared ? gradient.clone() : std::move(gradient));
  }
  return gradients;
}

}  // namespace

FunctionVariant::FunctionVariant(graph::Capture capture, const Aliases& aliases,
                                 const CompileOptions& options)
    : Variant(std::move(capture)), written_(aliases.written) {
  check_updates();
  find_homes();
  optimize_function(capture_);
  decompose(capture_.graph);
  if (options.partition == "min-cut") {
    recompute_in_backward(capture_, {.budget = options.memory_budget.value_or(1)});
  }
  Sections backward = backward_sections(capture_);
  saved_ = backward[0].receives[0].values;
  std::erase_if(saved_, [&](ValueId value) { return is_cotangent(value); });
  programs_ = Program::compile(capture_, {forward_sections(capture_, saved_), std::move(backward)});
}

const graph::Source* FunctionVariant::source_behind(ValueId value) const {
  return capture_.graph.producer(value) == nullptr ? &capture_.source_of(value) : nullptr;
}

bool FunctionVariant::is_cotangent(ValueId value) const {
  const graph::Source* source = source_behind(value);
  return source != nullptr && source->kind == SourceKind::cotangent;
}

bool FunctionVariant::is_written_by_autograd(const graph::Update& update) const {
  const graph::Source& source = capture_.sources[update.source];
  return source.kind == SourceKind::argument && written_[source.index];
}

void FunctionVariant::check_updates() const {
  std::vector<ValueId> cotangents;
  for (const graph::Source& source : capture_.sources) {
    if (source.kind == SourceKind::cotangent) cotangents.push_back(source.value);
  }
  const std::vector<bool> is_late = capture_.graph.descendants(cotangents);
  for (const ValueId value : capture_.kept) {
    const graph::Node* producer = capture_.graph.producer(value);
    if (!is_late[value] && (producer == nullptr || !producer->backward)) continue;
    fail<CaptureError>(
        "its backward pass keeps a tensor, as retain_grad() and a hook that logs do. ",
        "Do that outside the compiled function.");
  }
  for (const graph::Update& update : capture_.updates) {
    if (!is_late[update.ref.value]) continue;
    fail<CaptureError>("its backward pass writes to \"", capture_.sources[update.source].name,
                       "\". Do that in a hook outside the compiled function.");
  }
}

// A constant that only the graph holds, or the old contents of a buffer that was replaced.
bool FunctionVariant::must_copy(const graph::Source& source) const {
  return source.is_temporary ||
         std::ranges::any_of(capture_.updates, [&](const graph::Update& update) {
           return &capture_.sources[update.source] == &source;
         });
}

void FunctionVariant::find_homes() {
  for (const graph::Output& output : capture_.outputs) {
    const graph::Source* source = source_behind(output.ref.value);
    is_copied_.push_back(source != nullptr && must_copy(*source));
    std::optional<size_t>& home = homes_.emplace_back();
    if (std::ranges::count(written_, std::optional(homes_.size() - 1)) > 0) continue;
    for (const graph::Update& update : capture_.updates) {
      if (update.ref.value == output.ref.value) home = update.source;
    }
  }
}

Tensors FunctionVariant::call(const graph::Inputs& given, const Aliases& aliases,
                              const std::vector<graph::Survivor>& survivors, uint64_t seed,
                              const std::shared_ptr<Arena>& arena) const {
  Binding binding(capture_, given, seed);
  const Section& section = only_section(programs_[0]);
  Tensors inputs;
  inputs.reserve(section.sources.size());
  for (const size_t source : section.sources) inputs.push_back(binding.sources()[source]);
  Tensors results = run_routine(programs_[0], std::move(inputs), {.seed = seed, .arena = &*arena});
  for (size_t i = 0; i < results.size(); ++i) {
    binding.values().set(section.results[i], std::move(results[i]));
  }
  const Tensors outputs = make_outputs(binding);
  attach(binding, outputs, seed, arena);
  for (const graph::Survivor& survivor : survivors)
    survivor.fill(binding.evaluate(capture_.graph.ref(survivor.value)));
  write(binding, outputs);
  return aliases.restore(given.arguments, given.state, outputs);
}

// Each is a tensor of its own, since a saved buffer that led to the node would keep both alive.
Tensors FunctionVariant::make_outputs(Binding& binding) const {
  Tensors outputs;
  outputs.reserve(capture_.outputs.size());
  for (size_t i = 0; i < capture_.outputs.size(); ++i) {
    const graph::Ref& ref = capture_.outputs[i].ref;
    const std::optional<size_t>& home = homes_[i];
    at::Tensor buffer =
        home ? binding.origins()[*home] : binding.evaluate(capture_.graph.ref(ref.value));
    if (is_copied_[i]) buffer = dispatch::snapshot(buffer);
    dispatch::share_version(outputs.emplace_back(dispatch::view_of(buffer, ref.type)), buffer);
  }
  return outputs;
}

void FunctionVariant::attach(Binding& binding, const Tensors& outputs, uint64_t seed,
                             const std::shared_ptr<Arena>& arena) const {
  Tensors differentiable;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (capture_.outputs[i].requires_grad) differentiable.push_back(outputs[i]);
  }
  if (differentiable.empty()) return;
  Tensors inputs;
  for (const graph::Term& term : capture_.gradients) {
    inputs.push_back(binding.origins()[term.source]);
  }
  Tensors saved;
  for (const ValueId value : saved_) saved.push_back(binding.evaluate(capture_.graph.ref(value)));
  for (const graph::Update& update : capture_.updates) {
    const auto old = std::ranges::find(saved_, capture_.sources[update.source].value);
    if (old == saved_.end()) continue;
    at::Tensor& overwritten = saved[old - saved_.begin()];
    overwritten = dispatch::snapshot(overwritten);
  }
  dispatch::attach_saving_backward(
      "CompiledBackward", inputs, differentiable, saved,
      [self = shared_from_this(), seed, arena](const Tensors& cotangents, Tensors unpacked) {
        return self->backward(cotangents, std::move(unpacked), {.seed = seed, .arena = &*arena});
      });
}

// Autograd's own writes go first, since it may refuse them.
void FunctionVariant::write(Binding& binding, const Tensors& outputs) const {
  std::vector<Write> writes;
  for (const graph::Update& update : capture_.updates) {
    if (is_written_by_autograd(update)) continue;
    writes.push_back(
        {.target = binding.origins()[update.source], .contents = binding.evaluate(update.ref)});
  }
  for (size_t i = 0; i < written_.size(); ++i) {  // the first sources are the arguments
    if (const auto& output = written_[i]) binding.origins()[i].copy_(outputs[*output]);
  }
  apply_updates(writes);
}

const FunctionVariant::Narrowed* FunctionVariant::narrowed_for(const Tensors& cotangents) const {
  std::vector<bool> unused(cotangents.size());
  for (size_t i = 0; i < unused.size(); ++i) {
    unused[i] = capture_.outputs[i].requires_grad && !cotangents[i].defined();
  }
  if (std::ranges::count(unused, true) == 0) return nullptr;
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<const Narrowed>& known = narrowed_[unused];
  if (!known) {
    auto narrowed = std::make_unique<Narrowed>(Narrowed{.capture = capture_});
    graph::Capture& capture = narrowed->capture;
    graph::drop_cotangents(capture, unused);
    narrowed->program.emplace(
        std::move(Program::compile(capture, {backward_sections(capture)})[0]));
    known = std::move(narrowed);
  }
  return known.get();
}

Tensors FunctionVariant::backward(const Tensors& given, Tensors saved,
                                  const Context& context) const {
  const dispatch::Bypass bypass;
  Tensors cotangents;  // by output
  auto next = given.begin();
  for (const graph::Output& output : capture_.outputs) {
    cotangents.push_back(output.requires_grad ? *next++ : at::Tensor());
  }
  const Narrowed* narrowed = narrowed_for(cotangents);
  const graph::Capture& capture = narrowed != nullptr ? narrowed->capture : capture_;
  const Program& program = narrowed != nullptr ? narrowed->program.value() : programs_[1];

  // The program overwrites what only it holds, so the caller's own tensors stay held here.
  Tensors inputs;
  for (const ValueId value : received_by(program)) {
    const graph::Source* source = source_behind(value);
    at::Tensor& tensor = is_cotangent(value)
                             ? cotangents[source->index]
                             : saved[std::ranges::lower_bound(saved_, value) - saved_.begin()];
    inputs.push_back(laid_out_as(tensor, capture.graph.type(value), context.arena));
    if (source == nullptr) tensor.reset();
  }
  Tensors computed = gradients_from(capture, run_routine(program, std::move(inputs), context));

  Tensors gradients(capture_.gradients.size());
  for (size_t i = 0, found = 0; found < computed.size(); ++i) {
    if (capture_.gradients[i].source != capture.gradients[found].source) continue;
    gradients[i] = std::move(computed[found++]);
  }
  return gradients;
}

CompileReport FunctionVariant::report() const {
  const graph::Printer print(capture_);
  const auto text = [&](const graph::Ref& ref) {
    const bool is_whole = ref.type == capture_.graph.type(ref.value);
    return is_whole ? print.values({ref.value}) : print.ref(ref);
  };
  CompileReport report{.forward = report_steps(programs_[0], print),
                       .backward = report_steps(programs_[1], print)};
  for (const graph::Output& output : capture_.outputs) {
    report.forward.outputs.push_back(text(output.ref));
  }
  for (const ValueId value : saved_) {
    report.forward.outputs.push_back(print.values({value}));
    report.backward.inputs.push_back(print.values({value}));
    const graph::Source* source = source_behind(value);
    if (source != nullptr && outlives_call(*source)) continue;
    report.saved_bytes += bytes_held(capture_.graph.type(value));
  }
  const std::vector<size_t>& read = only_section(programs_[0]).sources;
  for (size_t i = 0; i < capture_.sources.size(); ++i) {
    const graph::Source& source = capture_.sources[i];
    if (source.kind == SourceKind::cotangent) {
      report.backward.inputs.push_back(print.values({source.value}));
    } else if (source.kind == SourceKind::argument || std::ranges::count(read, i) > 0) {
      report.forward.inputs.push_back(print.values({source.value}));
    }
  }
  for (const graph::Term& term : capture_.gradients) {
    report.backward.outputs.push_back(text(term.ref));
  }
  return report;
}

}  // namespace headrace::compile
