#include "headrace/compile/attention.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "headrace/compile/call.h"
#include "headrace/compile/matrices.h"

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

const graph::Ref& tensor_named(const graph::Node& node, std::string_view name) {
  return node.argument(name)->refs.at(0);
}

// Of a tensor whose dimensions are batch, head and position, and then perhaps width.
template <class Element>
linalg::Strided<Element> head_of(Element* data, const TensorType& type, int64_t index) {
  const int64_t heads = type.sizes[1];
  return {data + (index / heads * type.strides[0]) + (index % heads * type.strides[1]),
          type.strides[2]};
}

bool has_heads(const TensorType& type) {
  return has_routines(type) && (type.dim() == 3 || (type.dim() == 4 && type.strides[3] == 1));
}

bool suits_heads(const graph::Graph& graph, const graph::Node& node) {
  for (const graph::Argument& argument : node.arguments) {
    if (!std::ranges::all_of(argument.refs, has_heads, &graph::Ref::type)) return false;
  }
  for (const graph::ValueId result : node.results) {
    if (result == graph::kBlank || !has_heads(graph.type(result))) return false;
  }
  const c10::DimVector& query = tensor_named(node, "query").type.sizes;
  const c10::DimVector& key = tensor_named(node, "key").type.sizes;
  return node.argument("attn_mask")->refs.empty() &&
         node.argument("dropout_p")->constant.toDouble() == 0 && query[0] == key[0] &&
         query[1] == key[1] && key == tensor_named(node, "value").type.sizes &&
         key[3] >= kLeastWidth && key[2] * key[3] <= kMostKeyElements;
}

class AttentionStep final : public Call {
 public:
  AttentionStep(const graph::Graph& graph, const graph::Node& node)
      : Call(graph, node), is_backward_(node.name() == kAttentionBackward) {
    for (const std::string_view name : {"query", "key", "value", "out", "logsumexp", "grad_out"}) {
      if (node.argument(name) != nullptr) operands_.push_back(&tensor_named(node, name));
    }
    const c10::DimVector& query = operands_[0]->type.sizes;
    const double scale = node.argument("scale")->constant.toOptional<double>().value_or(
        1 / std::sqrt(static_cast<double>(query[3])));
    heads_ = query[0] * query[1];
    shape_ = {.queries = query[2],
              .keys = operands_[1]->type.sizes[2],
              .width = query[3],
              .scale = static_cast<float>(scale),
              .is_causal = node.argument("is_causal")->constant.toBool()};
  }

  void run(Machine& machine) const override {
    if (heads_ < at::get_num_threads()) {
      Call::run(machine);  // which divides the queries too
      return;
    }
    Addresses addresses;
    for (const graph::Ref* ref : operands_)
      addresses.inputs.push_back(first_element(machine, *ref));
    for (const graph::ValueId value : writes) {
      machine.set(value, machine.context().pool->allocate(graph_.type(value)));
      addresses.outputs.push_back(first_element(machine.get(value)));
    }
    at::parallel_for(0, heads_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) run_head(addresses, index);
    });
  }

 private:
  struct Addresses {
    c10::SmallVector<const float*, 6> inputs;
    c10::SmallVector<float*, 3> outputs;
  };

  void run_head(const Addresses& addresses, int64_t index) const {
    const auto in = [&](size_t i) {
      return head_of(addresses.inputs[i], operands_[i]->type, index);
    };
    const auto out = [&](size_t i) {
      return head_of(addresses.outputs[i], graph_.type(writes[i]), index);
    };
    linalg::Attention head = shape_;
    head.query = in(0);
    head.key = in(1);
    head.value = in(2);
    if (is_backward_) {
      linalg::routines()->attend_backward(head, {in(3), in(4), in(5), out(0), out(1), out(2)});
    } else {
      linalg::routines()->attend(head, {out(0), out(1)});
    }
  }

  bool is_backward_;
  std::vector<const graph::Ref*> operands_;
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
