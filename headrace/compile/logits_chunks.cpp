#include "headrace/compile/logits_chunks.h"

#include <ATen/ceil_div.h>

#include <ATen/OpMathType.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "headrace/compile/launchers.h"
#include "headrace/compile/replacement.h"
#include "headrace/graph/dry_run.h"

namespace headrace::compile {
namespace {

using graph::Argument;
using graph::kBlank;
using graph::Node;
using graph::Ref;
using graph::TensorType;
using graph::ValueId;
using Member = LogitsRegion::Member;
using RegionKind = LogitsRegion::Kind;

// Each chunk reads the weight and adds to its gradient. With fewer rows, that would take longer
// than the arithmetic.
struct ChunkSize {
  int64_t fewest_rows;
  int64_t bytes;
};
constexpr ChunkSize kCpuChunk{.fewest_rows = 256, .bytes = 16U << 20U};
constexpr ChunkSize kGpuChunk{.fewest_rows = 1024, .bytes = 128U << 20U};
// A GPU's matmuls and kernels are quick only on rows that start at multiples of 16 bytes.
constexpr int64_t kRowAlignment = 8;

class Chunker {
 public:
  Chunker(graph::Graph& graph, const LogitsRegion& region, const Chunking& chunking)
      : graph_(graph),
        region_(region),
        nodes_(graph, chunking.model),
        chunking_(chunking),
        logits_(graph.type(region.members[0].result())),
        rows_(region.selection ? region.selection->rows() : region.rows) {}

  void run() {
    const int64_t most = rows_per_chunk(logits_);
    const int64_t chunks = at::ceil_div(rows_, most);
    const int64_t each = std::min(most, at::round_up<int64_t>(at::ceil_div(rows_, chunks), 16));
    for (first_ = 0; first_ < rows_; first_ += each) {
      count_ = std::min(each, rows_ - first_);
      for (const Member& member : region_.members) add(member);
    }
  }

  ChunkResults parts() && { return std::move(parts_); }

  void join(const Member& member, ValueId result) {
    const std::vector<Ref>& pieces = parts_.at(member.result());
    const TensorType type = graph_.type(result);
    Ref joined = pieces.back();
    if (member.kind < RegionKind::weight_matmul) {
      const Argument list{
          .constant = c10::List<at::Tensor>(graph::Tensors(pieces.size(), graph::placeholder())),
          .refs = {pieces.begin(), pieces.end()}};
      joined = nodes_.make(matrix(rows_, joined.type.sizes[1], type.dtype), "aten::cat", "",
                           {list, {.constant = 0}});
    }
    if (joined.type.numel() < type.numel()) {
      scatter(joined, result);
    } else {
      nodes_.copy(result, {joined.value, member.kind == RegionKind::weight_matmul
                                             ? joined.type
                                             : shaped(type.sizes, joined.type.dtype)});
    }
  }

 private:
  [[nodiscard]] TensorType shaped(c10::IntArrayRef sizes, c10::ScalarType dtype) const {
    return TensorType::contiguous(sizes, dtype, logits_.device);
  }
  [[nodiscard]] TensorType matrix(int64_t rows, int64_t columns, c10::ScalarType dtype) const {
    return shaped({rows, columns}, dtype);
  }

  // The selected rows of a matrix that has all of them, in as many dimensions as that takes.
  [[nodiscard]] TensorType selected(TensorType all) const {
    const int64_t stride = all.strides[0];
    all.sizes.erase(all.sizes.begin());
    all.strides.erase(all.strides.begin());
    for (size_t d = region_.selection->sizes.size(); d-- > 0;) {
      all.sizes.insert(all.sizes.begin(), region_.selection->sizes[d]);
      all.strides.insert(all.strides.begin(), region_.selection->strides[d] * stride);
    }
    all.offset += region_.selection->offset * stride;
    return all;
  }

  void scatter(const Ref& rows, ValueId result) {
    const TensorType type = graph_.type(result);
    const TensorType place = selected(matrix(region_.rows, rows.type.sizes[1], type.dtype));
    Argument target = Argument::of({nodes_.filled(type, 0).value, place});
    target.updates = {result};
    nodes_.call(
        result, "aten::copy_", "",
        {target, Argument::of({rows.value, shaped(place.sizes, type.dtype)}), {.constant = false}});
  }

  // An operand from outside. One that is made from nothing is made again, to join the kernel.
  Ref outer(Ref ref) {
    if (const auto found = chunking_.inputs.find(ref.value); found != chunking_.inputs.end())
      ref.value = found->second;
    const Node* producer = graph_.producer(ref.value);
    if (producer == nullptr || producer->name() != "aten::arange" || !producer->inputs().empty())
      return ref;
    const ValueId again = graph_.add_value(TensorType(graph_.type(ref.value)));
    nodes_.call(again, "aten::arange", producer->op.schema().overload_name().c_str(),
                producer->arguments);
    return {again, ref.type};
  }

  // This chunk's rows of a matrix from outside.
  Ref rows_of(const Ref& whole) {
    Ref ref = outer(whole);
    if (ref.type.sizes[0] > rows_ && ref.type.strides[0] != 0) {
      const auto [known, is_new] = gathered_.try_emplace(concat(ref.value, ref.type));
      if (is_new) {
        const TensorType part = selected(ref.type);
        const ValueId copy = graph_.add_value(shaped(part.sizes, part.dtype));
        nodes_.copy(copy, {ref.value, part});
        known->second = {copy, matrix(rows_, ref.type.sizes[1], part.dtype)};
      }
      ref = known->second;
    }
    ref.type.sizes[0] = count_;
    ref.type.offset += first_ * ref.type.strides[0];
    return ref;
  }

  static Ref transposed(Ref ref) {
    std::swap(ref.type.sizes[0], ref.type.sizes[1]);
    std::swap(ref.type.strides[0], ref.type.strides[1]);
    return ref;
  }

  // Broadcast to the chunk, unless it has no dimensions and so promotes in another way.
  Ref operand(const Member& member, const Ref& ref) {
    const int64_t columns = member.class_dim >= 0 ? region_.classes : 1;
    if (ref.value == kBlank) return {.type = matrix(count_, columns, ref.type.dtype)};
    if (const auto inner = chunk_.find(ref.value); inner != chunk_.end()) {
      Ref own = inner->second;
      if (std::exchange(own.type.sizes[1], columns) < columns) own.type.strides[1] = 0;
      return own;
    }
    if (ref.type.dim() == 0) return outer(ref);
    const RowLayout layout = RowLayout::of(ref.type, member.space, member.class_dim);
    Ref whole = ref;
    whole.type.sizes = {layout.rows(), layout.class_stride != 0 ? columns : 1};
    whole.type.strides = {layout.strides.empty() ? 0 : layout.strides[0], layout.class_stride};
    Ref own = rows_of(whole);
    if (std::exchange(own.type.sizes[1], columns) < columns) own.type.strides[1] = 0;
    return own;
  }

  [[nodiscard]] TensorType chunk_type(const Member& member) const {
    const ValueId value = member.result();
    const bool has_classes = region_.values.at(value).layout.class_stride != 0;
    TensorType type = matrix(count_, has_classes ? region_.classes : 1, graph_.type(value).dtype);
    const auto multiplies = [&](const Member& each) {
      return each.node.name() == "aten::mm" &&
             (&each == &member || std::ranges::count(each.node.inputs(), value) > 0);
    };
    if (has_classes && gpu_of(type.device) != nullptr && !member.node.op.schema().is_mutable() &&
        std::ranges::any_of(region_.members, multiplies)) {
      type.strides[0] = at::round_up<int64_t>(region_.classes, kRowAlignment);
    }
    return type;
  }

  void add(const Member& member) {
    const ValueId value = member.result();
    if (member.kind == RegionKind::placement) {
      chunk_[value] = chunk_.at(member.node.operand(0)->value);
    } else if (member.kind == RegionKind::row_matmul) {
      const TensorType type = graph_.type(value);
      parts_[value].push_back(nodes_.make(matrix(count_, type.sizes[1], type.dtype), "aten::mm", "",
                                          {Argument::of(chunk_.at(member.node.operand(0)->value)),
                                           Argument::of(outer(*member.node.operand(1)))}));
    } else if (member.kind == RegionKind::weight_matmul) {
      add_weight_matmul(member);
    } else if (member.kind == RegionKind::sum) {
      add_sum(member);
    } else {
      parts_[value].push_back(chunk_[value] = add_copy(member));
    }
  }

  Ref add_copy(const Member& member) {
    const ValueId result = graph_.add_value(chunk_type(member));
    std::vector<Argument> arguments = member.node.arguments;
    const c10::FunctionSchema& schema = member.node.op.schema();
    for (size_t i = 0; i < arguments.size(); ++i) {
      Argument& argument = arguments[i];
      const std::string& name = schema.arguments()[i].name();
      const bool is_hidden = i == (schema.name() == "aten::mm" ? 0 : 1);
      for (Ref& ref : argument.refs) {
        if (member.kind == RegionKind::head) {
          ref = is_hidden ? rows_of(ref) : outer(ref);
        } else {
          ref = operand(member, ref);
        }
      }
      if (!argument.updates.empty()) argument.updates = {result};
      if (name == "dim")
        argument.constant = argument.constant.isInt() ? c10::IValue(1) : c10::List<int64_t>{1};
      if (name == "keepdim") argument.constant = true;
      if (name == "memory_format") argument.constant = {};
    }
    return nodes_.call(result, schema.name().c_str(), schema.overload_name().c_str(),
                       std::move(arguments));
  }

  void add_weight_matmul(const Member& member) {
    const Ref& left = *member.node.operand(0);
    const Ref& right = *member.node.operand(1);
    const auto rows = [&](const Ref& ref) {
      return chunk_.contains(ref.value) ? chunk_.at(ref.value) : rows_of(ref);
    };
    std::vector<Argument> arguments{Argument::of(transposed(rows(transposed(left)))),
                                    Argument::of(rows(right))};
    TensorType type = graph_.type(member.result());
    type.dtype = at::toOpMathType(type.dtype);
    const ValueId result = graph_.add_value(type);
    std::vector<Ref>& parts = parts_[member.result()];
    if (parts.empty() || !chunking_.outputs.contains(member.result())) {
      parts.push_back(nodes_.call(result, "aten::mm", "", std::move(arguments)));
      return;
    }
    arguments.insert(arguments.begin(), Argument::of(parts.back()))->updates = {result};
    arguments.insert(arguments.end(), 2, {.constant = 1});
    parts.back() = nodes_.call(result, "aten::addmm_", "", std::move(arguments));
  }

  void add_sum(const Member& member) {
    const TensorType own = graph_.type(member.result());
    const c10::ScalarType dtype = at::toOpMathType(own.dtype);
    const bool is_total = own.numel() == 1;
    const TensorType type = is_total ? shaped({}, dtype) : shaped({own.numel()}, dtype);
    Ref sum =
        nodes_.make(type, "aten::sum", "dim_IntList",
                    {Argument::of(operand(member, *member.node.operand(0))),
                     {.constant = is_total ? c10::List<int64_t>{0, 1} : c10::List<int64_t>{0}},
                     {.constant = false},
                     {.constant = dtype}});
    std::vector<Ref>& parts = parts_[member.result()];
    if (parts.empty() || !chunking_.outputs.contains(member.result())) {
      parts.push_back(std::move(sum));
      return;
    }
    parts.back() = nodes_.make(type, "aten::add", "Tensor",
                               {Argument::of(parts.back()), Argument::of(sum), {.constant = 1}});
  }

  graph::Graph& graph_;
  const LogitsRegion& region_;
  Replacement nodes_;
  const Chunking& chunking_;
  TensorType logits_;
  int64_t rows_;       // that are selected
  int64_t first_ = 0;  // of the chunk
  int64_t count_ = 0;
  std::map<ValueId, Ref> chunk_;  // by the member's own result
  ChunkResults parts_;
  std::map<std::string, Ref> gathered_;
};

}  // namespace

int64_t rows_per_chunk(const TensorType& logits) {
  const ChunkSize size =
      logits.device.is_cpu() && !graph::DryRun::is_for_gpu() ? kCpuChunk : kGpuChunk;
  return std::max(size.fewest_rows, size.bytes / (logits.sizes[1] * logits.item_bytes()));
}

ChunkResults add_chunks(graph::Graph& graph, const LogitsRegion& region, const Chunking& chunking) {
  Chunker chunker(graph, region, chunking);
  chunker.run();
  for (const Member& member : region.members) {
    const auto output = chunking.outputs.find(member.result());
    if (output != chunking.outputs.end()) chunker.join(member, output->second);
  }
  return std::move(chunker).parts();
}

}  // namespace headrace::compile
