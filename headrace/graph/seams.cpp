#include "headrace/graph/seams.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/tape.h"

namespace headrace::graph {
namespace {

// The size of `crossings` if it is not among them.
size_t place_among(const std::vector<Seams::Crossing>& crossings, const Seams::Crossing& wanted) {
  const auto is_same = [&](const Seams::Crossing& each) {
    return each.identity == wanted.identity && each.ref.value == wanted.ref.value;
  };
  return std::ranges::find_if(crossings, is_same) - crossings.begin();
}

at::Tensor base_history_of(const at::Tensor& tensor) {
  if (!tensor.is_view()) return {};
  const at::Tensor base(tensor._base());
  const bool is_all_of_it = base.is_contiguous() && base.storage_offset() == 0 &&
                            base.dtype() == tensor.dtype() &&
                            TensorType::of(tensor).covers(TensorType::of(base));
  return is_all_of_it ? dispatch::history_of(base) : at::Tensor();
}

}  // namespace

Seams::Seams(Recorder& recorder, const Subject& subject, int focus, Tensors given)
    : recorder_(recorder), focus_(focus), given_(std::move(given)) {
  for (const NamedTensor& entry : subject.state) {
    if (!dispatch::is_plain(entry.tensor) || !entry.tensor.is_leaf()) continue;
    state_storages_.insert(entry.tensor.storage().unsafeGetStorageImpl());
  }
  recorder_.set_onlooker(this);
}

Seams::~Seams() { recorder_.set_onlooker(nullptr); }

// Only the operators that the model itself calls count, not those that they decompose into.
void Seams::observe(const Stack& stack, dispatch::Proceed proceed) {
  if (std::exchange(is_in_operator_, true)) {
    proceed();
    return;
  }
  const auto leave = c10::make_scope_exit([this] { is_in_operator_ = false; });
  begin_operator();
  for (const at::Tensor& operand : operands_of(stack)) note_operand(operand);
  proceed();
  for (const at::Tensor& result : operands_of(stack)) {
    births_.insert_or_assign(result.unsafeGetTensorImpl(),
                             Birth{.tensor = dispatch::WeakTensor(result), .stage = current()});
  }
}

void Seams::read(const at::Tensor& tensor) {
  if (is_in_operator_) return;
  begin_operator();
  note_operand(tensor);
}

void Seams::mark(const std::string& name) {
  if (!name.empty()) {
    marks_.insert(name);
  } else if (has_operator_) {
    stages_.back().marks.merge(std::exchange(marks_, {}));
    is_at_marker_ = true;
  }
}

std::vector<Seams::Stage> Seams::finish(const Tensors& outputs) {
  recorder_.set_onlooker(nullptr);
  stages_.back().marks.merge(marks_);
  for (const at::Tensor& output : outputs) {
    if (std::optional<Crossing> crossing = locate(output)) hand_over(*crossing, output);
  }
  return std::move(stages_);
}

bool Seams::is_followed(const at::Tensor& tensor) const {
  return dispatch::is_plain(tensor) &&
         (dispatch::is_phantom(tensor) ||
          state_storages_.contains(tensor.storage().unsafeGetStorageImpl()));
}

void Seams::begin_operator() {
  if (std::exchange(is_at_marker_, false)) {
    stages_.push_back({.first_node = static_cast<NodeId>(recorder_.graph().nodes.size()),
                       .first_guard = recorder_.capture().guards.size()});
  }
  has_operator_ = true;
  stages_.back().marks.merge(std::exchange(marks_, {}));
}

void Seams::note_operand(const at::Tensor& tensor) {
  if (!is_followed(tensor)) return;
  if (const std::optional<size_t> index = recorder_.memory().region_of(tensor).source) {
    const Source& source = recorder_.capture().sources[*index];
    if (source.kind == Source::Kind::state) stages_.back().state.insert(source.name);
  }
  std::vector<Crossing>& inputs = stages_.back().inputs;
  std::optional<Crossing> crossing = locate(tensor);
  if (!crossing || crossing->stage == current() || place_among(inputs, *crossing) < inputs.size()) {
    return;
  }
  if (current() == focus_ && inputs.size() < given_.size() && !tensor.requires_grad() &&
      given_[inputs.size()].requires_grad() && c10::isFloatingType(tensor.scalar_type())) {
    dispatch::attach_backward("StageInput", {}, {tensor}, [](const Tensors&) { return Tensors(); });
  }
  hand_over(*crossing, tensor);
  inputs.push_back(std::move(*crossing));
}

// A tensor belongs to the last stage that made it, as a view too, or wrote to its memory. Nothing
// for the model's state and for constants, which every stage can read.
std::optional<Seams::Crossing> Seams::locate(const at::Tensor& tensor) {
  if (!is_followed(tensor)) return std::nullopt;
  Crossing crossing{.identity = tensor.unsafeGetTensorImpl(),
                    .ref = recorder_.memory().read(tensor)};
  if (const NodeId node = recorder_.graph().values[crossing.ref.value].producer; node != kNoNode) {
    const auto next = std::ranges::upper_bound(stages_, node, {}, &Stage::first_node);
    crossing.stage = static_cast<int>(next - stages_.begin()) - 1;
  } else {
    const Source& source = recorder_.capture().source_of(crossing.ref.value);
    if (source.kind != Source::Kind::argument) return std::nullopt;
    crossing.index = source.index;
  }
  const Birth unseen{.tensor = dispatch::WeakTensor(tensor)};
  const Birth& birth = births_.try_emplace(crossing.identity, unseen).first->second;
  crossing.stage = std::max(crossing.stage, birth.stage);
  return crossing;
}

void Seams::hand_over(Crossing& crossing, const at::Tensor& tensor) {
  crossing.history = dispatch::history_of(tensor);
  crossing.base_history = base_history_of(tensor);
  if (crossing.stage == kCaller) return;
  std::vector<Crossing>& outputs = stages_[crossing.stage].outputs;
  crossing.index = place_among(outputs, crossing);
  if (crossing.index == outputs.size()) outputs.push_back(crossing);
}

}  // namespace headrace::graph
