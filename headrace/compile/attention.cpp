#include "headrace/compile/attention.h"

#include <ATen/Parallel.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/sum.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "headrace/compile/matmul.h"
#include "headrace/compile/operator_step.h"

namespace headrace::compile {
namespace {

using graph::TensorType;

constexpr std::string_view kAttention = "aten::_scaled_dot_product_flash_attention_for_cpu";
constexpr std::string_view kAttentionBackward =
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward";
// Each strip of queries reads all of a head's keys.
constexpr int64_t kMostKeyElements = 65'536;
// Tiles are at least so wide.
constexpr int64_t kLeastWidth = 16;

// Of a tensor whose dimensions are batch, head and position, and then perhaps width. With fewer
// heads than the queries have, neighbours share one.
linalg::Output head_of(const at::Tensor& tensor, int64_t heads, int64_t index) {
  const int64_t head = index % heads / (heads / tensor.size(1));
  return {static_cast<float*>(const_cast<void*>(tensor.const_data_ptr())) +
              (index / heads * tensor.stride(0)) + (head * tensor.stride(1)),
          tensor.stride(2)};
}

// ATen is quicker on bfloat16 only with matrix instructions, for which it packs.
bool has_heads(TensorType type) {
  if (type.dtype == c10::kBFloat16 && !at::native::cpublas::could_pack(type.dtype))
    type.dtype = c10::kFloat;
  return has_routines(type) && (type.dim() == 3 || (type.dim() == 4 && type.strides[3] == 1));
}

bool is_mask_for(const TensorType& mask, int64_t keys) {
  return c10::isFloatingType(mask.dtype) && !mask.negative &&
         (mask.dim() == 2 || mask.dim() == 4) && mask.sizes.back() == keys &&
         mask.strides.back() == 1;
}

// In float32 and with four dimensions, none of which is broadcast unless its size is 1.
at::Tensor compact_mask(at::Tensor mask, Arena& arena) {
  while (mask.dim() < 4) mask = mask.unsqueeze(0);
  for (int64_t dim = 0; dim < 3; ++dim) {
    if (mask.stride(dim) == 0) mask = mask.narrow(dim, 0, 1);
  }
  if (mask.scalar_type() == c10::kFloat) return mask;
  return arena.allocate(TensorType::contiguous(mask.sizes(), c10::kFloat, c10::kCPU)).copy_(mask);
}

linalg::Input mask_of(const at::Tensor& mask, int64_t row, int64_t head) {
  const auto step = [&](int64_t dim) { return mask.size(dim) > 1 ? mask.stride(dim) : 0; };
  return {mask.const_data_ptr<float>() + (row * step(0)) + (head * step(1)), step(2)};
}

bool suits_heads(const graph::Graph& graph, const graph::Node& node) {
  const graph::Argument* mask = node.argument("attn_mask");
  for (const graph::Argument& argument : node.arguments) {
    if (&argument != mask && !std::ranges::all_of(argument.refs, has_heads, &graph::Ref::type))
      return false;
  }
  for (const graph::ValueId result : node.results) {
    if (result == graph::kBlank || !has_heads(graph.type(result))) return false;
  }
  const c10::DimVector& query = node.operand_named("query").type.sizes;
  const c10::DimVector& key = node.operand_named("key").type.sizes;
  return (mask->refs.empty() || is_mask_for(mask->refs[0].type, key[2])) &&
         node.argument("dropout_p")->constant.toDouble() == 0 && query[0] == key[0] &&
         query[1] % key[1] == 0 && key == node.operand_named("value").type.sizes &&
         key[3] >= kLeastWidth && key[2] * key[3] <= kMostKeyElements;
}

class AttentionStep final : public OperatorStep {
 public:
  AttentionStep(const graph::Graph& graph, const graph::Node& node)
      : OperatorStep(graph, node), is_backward_(node.name() == kAttentionBackward) {
    for (const std::string_view name : {"query", "key", "value", "out", "logsumexp", "grad_out"}) {
      if (node.argument(name) != nullptr) operands_.push_back(&node.operand_named(name));
    }
    if (!node.argument("attn_mask")->refs.empty()) mask_ = &node.operand_named("attn_mask");
    const c10::DimVector& query = operands_[0]->type.sizes;
    const double scale = node.argument("scale")->constant.toOptional<double>().value_or(
        1 / std::sqrt(static_cast<double>(query[3])));
    heads_ = query[0] * query[1];
    shape_ = {.queries = query[2],
              .keys = operands_[1]->type.sizes[2],
              .width = query[3],
              .scale = static_cast<float>(scale),
              .is_causal = node.argument("is_causal")->constant.toBool()};
    for (const graph::Ref* ref : operands_) {
      if (ref->type.dtype != c10::kFloat)
        workspace_bytes += in_float(ref->type, ref->type.sizes[1]).extent_bytes();
    }
    for (size_t i = 0; i < writes.size(); ++i) {
      destinations[i].home = Home::planned;
      const TensorType& type = graph.type(writes[i]);
      if (const TensorType wide = in_float(type, query_heads()); wide != type)
        workspace_bytes += wide.extent_bytes();
    }
  }

  void run(Machine& machine) const override {
    if (heads_ < at::get_num_threads()) {
      OperatorStep::run(machine);  // which divides the queries too
      return;
    }
    Arena& arena = *machine.context().arena;
    Tensors tensors;
    for (const graph::Ref* ref : operands_) {
      const at::Tensor& own = tensors.emplace_back(machine.read(*ref));
      if (own.scalar_type() != c10::kFloat)
        tensors.back() = arena.allocate(in_float(ref->type, own.size(1))).copy_(own);
    }
    for (const graph::ValueId value : writes)
      tensors.push_back(allocate(machine, value, in_float(graph_.type(value), query_heads())));
    const at::Tensor mask =
        mask_ != nullptr ? compact_mask(machine.read(*mask_), arena) : at::Tensor();
    at::parallel_for(0, heads_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) run_head(tensors, mask, index);
    });
    for (size_t i = 0; i < writes.size(); ++i)
      machine.set(writes[i], finish(machine, writes[i], std::move(tensors[operands_.size() + i])));
  }

 private:
  using Tensors = c10::SmallVector<at::Tensor, 9>;  // the operands, and then the results

  [[nodiscard]] int64_t query_heads() const { return operands_[0]->type.sizes[1]; }

  // As the routines take it.
  static TensorType in_float(TensorType type, int64_t heads) {
    const bool keeps_layout = std::exchange(type.sizes[1], heads) == heads && type.is_dense();
    type.dtype = c10::kFloat;
    return keeps_layout ? type.at_offset(0)
                        : TensorType::contiguous(type.sizes, type.dtype, type.device);
  }

  // The value's own memory if it has that type, and otherwise a workspace.
  at::Tensor allocate(Machine& machine, graph::ValueId value, const TensorType& type) const {
    return type == graph_.type(value) ? machine.allocate(value, type)
                                      : machine.context().arena->allocate(type);
  }

  // A key's gradient is the sum of those from the heads that share it.
  at::Tensor finish(Machine& machine, graph::ValueId value, at::Tensor result) const {
    const TensorType& type = graph_.type(value);
    if (result.size(1) != type.sizes[1]) {
      at::Tensor sum = allocate(machine, value, in_float(type, type.sizes[1]));
      result = at::sum_out(sum, result.unflatten(1, {type.sizes[1], -1}), 2);
    }
    return type.describes(result) ? result : machine.allocate(value, type).copy_(result);
  }

  void run_head(const Tensors& tensors, const at::Tensor& mask, int64_t index) const {
    const auto in = [&](size_t i) -> linalg::Input {
      const linalg::Output head = head_of(tensors[i], query_heads(), index);
      return {head.data, head.row_stride};
    };
    const auto out = [&](size_t i) {
      return head_of(tensors[operands_.size() + i], query_heads(), index);
    };
    linalg::Attention head = shape_;
    head.query = in(0);
    head.key = in(1);
    head.value = in(2);
    if (mask.defined()) head.mask = mask_of(mask, index / query_heads(), index % query_heads());
    if (is_backward_) {
      linalg::routines()->attend_backward(head, {in(3), in(4), in(5), out(0), out(1), out(2)});
    } else {
      linalg::routines()->attend(head, {out(0), out(1)});
    }
  }

  bool is_backward_;
  std::vector<const graph::Ref*> operands_;
  const graph::Ref* mask_ = nullptr;
  int64_t heads_ = 0;
  linalg::Attention shape_;
};

}  // namespace

std::unique_ptr<Step> make_attention(const graph::Graph& graph, const graph::Node& node) {
  const bool is_attention = node.name() == kAttention || node.name() == kAttentionBackward;
  if (!is_attention || !suits_heads(graph, node)) return nullptr;
  return std::make_unique<AttentionStep>(graph, node);
}

}  // namespace headrace::compile
