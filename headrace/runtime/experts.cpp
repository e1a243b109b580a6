#include "headrace/runtime/experts.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "headrace/compile/binding.h"
#include "headrace/dispatch/copies.h"
#include "headrace/runtime/loop.h"
#include "headrace/shard/move.h"

namespace headrace::runtime {
namespace {

using graph::TensorType;
using Counts = std::vector<int64_t>;

// Where one dispatch has taken the tokens.
struct Routing {
  Counts sent;  // rows, by replica
  Counts received;
  at::Tensor order;    // takes them from that order to that of the experts
  at::Tensor offsets;  // of this replica's experts
};

struct ExpertRows {
  at::Tensor rows;
  std::shared_ptr<const Routing> routing;
};

void delete_rows(void* rows) {
  const std::unique_ptr<ExpertRows> owned(static_cast<ExpertRows*>(rows));
}

at::Tensor stand_in_for(ExpertRows rows, const TensorType& type) {
  void* const data = rows.rows.data_ptr();
  c10::DataPtr owner(data, std::make_unique<ExpertRows>(std::move(rows)).release(), &delete_rows,
                     type.device);
  return dispatch::tensor_over(
      c10::Storage(c10::Storage::use_byte_size_t(), type.extent_bytes(), std::move(owner)), type);
}

// Null for an ordinary tensor.
const ExpertRows* rows_behind(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<ExpertRows>(&delete_rows);
}

template <class Number>
at::Tensor tensor_of(std::vector<Number> numbers, c10::Device device) {
  const at::Tensor view =
      at::from_blob(numbers.data(), {std::ssize(numbers)}, c10::CppTypeToScalarType<Number>::value);
  return view.to(device, view.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
}

class TokenExchange final : public torch::CustomClassHolder {
 public:
  TokenExchange(std::shared_ptr<comm::Communicator> replicas, int64_t experts)
      : replicas_(std::move(replicas)), experts_(experts), rank_(shard::RankState::current()) {}

  [[nodiscard]] at::Tensor dispatch(const at::Tensor& rows, const at::Tensor& offsets) const {
    replicas_->synchronize();
    const at::Tensor ends = offsets.to(c10::kCPU, c10::kLong).clamp(0, rows.size(0));
    const at::Tensor counts = tell(ends.diff(1, 0, at::zeros({1}, c10::kLong)).clamp_min(0));
    const auto routing = std::make_shared<Routing>(route(counts, rows.device()));
    const at::Tensor arrived = all_to_all(rows, routing->sent, routing->received, 0);
    return stand_in_for({arrived.index_select(0, routing->order), routing},
                        TensorType::contiguous(rows.sizes(), rows.scalar_type(), rows.device()));
  }

  // Rows past the last expert's are zeros.
  [[nodiscard]] at::Tensor combine(const at::Tensor& stand_in) const {
    const auto& [rows, routing] = *rows_behind(stand_in);
    const at::Tensor unsorted = rows.new_empty(rows.sizes()).index_copy_(0, routing->order, rows);
    std::ignore = tell(at::zeros({experts_}, c10::kLong));
    return all_to_all(unsorted, routing->received, routing->sent, stand_in.size(0));
  }

  /// Returns each replica's counts. A negative one says that it has failed.
  [[nodiscard]] at::Tensor gather_counts(const at::Tensor& own) const {
    shard::AgreedCollectives::count();
    const at::Tensor all = at::empty({replicas_->ranks(), experts_}, c10::kLong);
    replicas_->or_abandon([&] {
      replicas_->wait(replicas_->all_gather(dispatch::bytes_of(all), dispatch::bytes_of(own),
                                            comm::Traffic::records));
      replicas_->synchronize();
    });
    return all;
  }

  [[nodiscard]] int64_t experts() const { return experts_; }

 private:
  [[nodiscard]] at::Tensor tell(const at::Tensor& own) const {
    at::Tensor all = gather_counts(own);
    if (all.lt(0).any().item<bool>()) throw Stopped();
    return all;
  }

  [[nodiscard]] Routing route(const at::Tensor& all, c10::Device device) const {
    const auto counts = all.accessor<int64_t, 2>();
    const int ranks = replicas_->ranks();
    const int self = replicas_->rank();
    const auto each = at::ceil_div<int64_t>(experts_, ranks);
    const int64_t first = std::min(self * each, experts_);
    const int64_t end = std::min(first + each, experts_);
    Routing routing{.sent = Counts(ranks), .received = Counts(ranks)};
    for (int64_t expert = 0; expert < experts_; ++expert)
      routing.sent[expert / each] += counts[self][expert];
    Counts next(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      for (int64_t expert = first; expert < end; ++expert)
        routing.received[rank] += counts[rank][expert];
      if (rank + 1 < ranks) next[rank + 1] = next[rank] + routing.received[rank];
    }
    Counts order;
    std::vector<int32_t> offsets;
    for (int64_t expert = first; expert < end; ++expert) {
      for (int rank = 0; rank < ranks; ++rank) {
        for (int64_t left = counts[rank][expert]; left > 0; --left) order.push_back(next[rank]++);
      }
      offsets.push_back(static_cast<int32_t>(order.size()));
    }
    routing.order = tensor_of(std::move(order), device);
    routing.offsets = tensor_of(std::move(offsets), device);
    return routing;
  }

  [[nodiscard]] at::Tensor all_to_all(const at::Tensor& rows, Counts sent, Counts received,
                                      int64_t least_rows) const {
    at::Tensor result;
    replicas_->or_abandon([&] {
      const int64_t count = std::reduce(received.begin(), received.end());
      const at::Tensor own = rows.narrow(0, 0, std::reduce(sent.begin(), sent.end())).contiguous();
      result = rows.new_empty({std::max(count, least_rows), rows.size(1)});
      result.slice(0, count).zero_();
      for (Counts* side : {&sent, &received}) {
        for (int64_t& size : *side) size *= rows.size(1) * rows.element_size();
      }
      rank_->count(shard::Traffic::all_to_all);
      replicas_->wait(replicas_->all_to_all(dispatch::bytes_of(result.narrow(0, 0, count)),
                                            dispatch::bytes_of(own), received, sent));
    });
    return result;
  }

  std::shared_ptr<comm::Communicator> replicas_;
  int64_t experts_;
  std::shared_ptr<shard::RankState> rank_;
};

class ExpertCall final : public torch::CustomClassHolder {
 public:
  ExpertCall(graph::Node node, TensorType result)
      : node_(std::move(node)), result_(std::move(result)) {}

  [[nodiscard]] bool is_offsets(size_t argument) const {
    return node_.op.schema().arguments()[argument].name() == "offs";
  }

  [[nodiscard]] at::Tensor run(const std::vector<at::Tensor>& operands) const {
    const ExpertRows& first = *rows_behind(operands[0]);
    TensorType type = result_;
    if (type.dim() == 2) type.sizes[0] = first.rows.size(0);
    at::Tensor result = first.rows.size(0) > 0 ? compute(operands, *first.routing) : at::Tensor();
    result = compile::laid_out_as(result, type);
    return type.dim() == 2 ? stand_in_for({result, first.routing}, result_) : result;
  }

  [[nodiscard]] std::string text() const {
    std::string text(node_.name());
    for (const graph::Argument& argument : node_.arguments) {
      const c10::IValue& constant = argument.constant;
      if (argument.refs.empty() && !constant.isDevice()) text += concat(' ', constant);
    }
    return text;
  }

 private:
  // A matmul for a weight's gradient has its rows last in its first operand.
  [[nodiscard]] at::Tensor compute(const std::vector<at::Tensor>& operands,
                                   const Routing& routing) const {
    graph::Stack stack;
    size_t next = 0;
    const auto real = [&](const at::Tensor& tensor) {
      if (!tensor.is_same(graph::placeholder())) return tensor;
      const at::Tensor& operand = operands.at(next++);
      const ExpertRows* behind = rows_behind(operand);
      if (behind == nullptr) return operand;
      TensorType view = TensorType::of(operand);
      view.sizes[next == 1 && result_.dim() == 3 ? 1 : 0] = behind->rows.size(0);
      return dispatch::view_of(behind->rows, view);
    };
    for (const graph::Argument& argument : node_.arguments) {
      stack.push_back(is_offsets(stack.size()) ? c10::IValue(routing.offsets)
                                               : graph::map_tensors(argument.constant, real));
    }
    node_.op.callBoxed(stack);
    return stack[0].toTensor();
  }

  graph::Node node_;
  TensorType result_;
};

template <class Held>
const Held& held_by(const c10::IValue& capsule) {
  return dynamic_cast<const Held&>(*capsule.toCapsule());
}

void expert_kernel(const graph::Operator& op, graph::Stack* stack) {
  const dispatch::Bypass bypass;
  const graph::Stack arguments = std::exchange(*stack, {});
  const std::string& name = op.schema().name();
  if (name.ends_with("run")) {
    stack->emplace_back(held_by<ExpertCall>(arguments[1]).run(arguments[0].toTensorVector()));
    return;
  }
  const auto& exchange = held_by<TokenExchange>(arguments.back());
  stack->emplace_back(name.ends_with("combine")
                          ? exchange.combine(arguments[0].toTensor())
                          : exchange.dispatch(arguments[0].toTensor(), arguments[1].toTensor()));
}

TORCH_LIBRARY(headrace_experts, library) {
  library.def("dispatch(Tensor rows, Tensor offsets, Capsule exchange) -> Tensor");
  library.def("combine(Tensor rows, Capsule exchange) -> Tensor");
  library.def("run(Tensor[] operands, Capsule call) -> Tensor");
  for (const char* name : {"dispatch", "combine", "run"}) {
    library.impl(name, c10::DispatchKey::CompositeExplicitAutograd,
                 torch::CppFunction::makeFromBoxedFunction<&expert_kernel>());
  }
}

template <class Held, class... Arguments>
graph::Argument capsule_of(const Arguments&... arguments) {
  return {.constant = c10::IValue::make_capsule(c10::make_intrusive<Held>(arguments...))};
}

}  // namespace

graph::Node ExpertNodes::dispatch(const graph::Ref& rows, const graph::Ref& offsets) const {
  return {.op = graph::find_operator("headrace_experts::dispatch"),
          .arguments = {graph::Argument::of(rows), graph::Argument::of(offsets),
                        capsule_of<TokenExchange>(replicas_, experts_)},
          .has_effect = true};
}

graph::Node ExpertNodes::combine(const graph::Ref& rows) const {
  return {.op = graph::find_operator("headrace_experts::combine"),
          .arguments = {graph::Argument::of(rows), capsule_of<TokenExchange>(replicas_, experts_)},
          .has_effect = true};
}

graph::Node on_experts(const graph::Node& node, const graph::TensorType& result) {
  graph::Argument call = capsule_of<ExpertCall>(node, result);
  graph::Argument operands;
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    if (!held_by<ExpertCall>(call.constant).is_offsets(i))
      std::ranges::copy(node.arguments[i].refs, std::back_inserter(operands.refs));
  }
  operands.constant = graph::Tensors(operands.refs.size(), graph::placeholder());
  graph::Node wrapped = node;
  wrapped.op = graph::find_operator("headrace_experts::run");
  wrapped.arguments = {std::move(operands), std::move(call)};
  return wrapped;
}

bool exchanges_tokens(const graph::Operator& op) {
  const std::string& name = op.schema().name();
  return name == "headrace_experts::dispatch" || name == "headrace_experts::combine";
}

bool stays_with_experts(const graph::Graph& graph, graph::ValueId value) {
  const graph::Node* node = graph.producer(value);
  return node != nullptr &&
         (node->name() == "headrace_experts::dispatch" ||
          (node->name() == "headrace_experts::run" && graph.type(value).dim() == 2));
}

void skip_exchange(const graph::Node& node) {
  const auto& exchange = held_by<TokenExchange>(node.arguments.back().constant);
  std::ignore = exchange.gather_counts(at::zeros({exchange.experts()}, c10::kLong).fill_(-1));
}

std::string describe_expert_work(const graph::Node& node) {
  if (node.name() == "headrace_experts::run")
    return held_by<ExpertCall>(node.arguments.back().constant).text();
  if (!exchanges_tokens(node.op)) return {};
  const TensorType& rows = node.operand(0)->type;
  return concat(node.name(), rows.sizes[1], rows.dtype);
}

}  // namespace headrace::runtime
