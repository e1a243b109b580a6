// Finds all that touches a linear layer's logits, forward and backward, and checks that it treats
// each row on its own or sums over rows.
//
//   hidden -> matmul -> cast, cap -> [:, :-1] -> softmax, pick -> a loss for each row
//                                                  |
//   gradients <- matmuls <- cap, cast <- zeros around <- softmax's backward <- the loss's cotangent
#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::compile {

/// A tensor as rows of classes. The dimensions that count its rows are merged where they can be.
struct RowLayout {
  c10::DimVector sizes;
  c10::DimVector strides;
  int64_t class_stride = 0;
  int64_t offset = 0;

  /// `type` broadcast to `space`, whose classes are along `class_dim` unless that is -1.
  static RowLayout of(const graph::TensorType& type, c10::IntArrayRef space, int64_t class_dim);
  [[nodiscard]] int64_t rows() const { return c10::multiply_integers(sizes); }
  bool operator==(const RowLayout&) const = default;
};

struct LogitsRegion {
  enum class Kind : std::uint8_t {
    head,           // the matmul that makes the logits
    pointwise,      // over the classes, or over one number for each row
    along_classes,  // a softmax or a reduction
    placement,      // the backward of a slice of the rows, which changes none of them
    row_matmul,     // gives the hidden rows' gradient
    weight_matmul,  // sums over the rows
    sum,            // over the rows, and perhaps the classes too
  };

  struct Member {
    graph::Node node;
    Kind kind = Kind::pointwise;
    c10::DimVector space;  // to which its operands are broadcast
    int64_t class_dim = -1;
    /// It reads no logits, but feeds a member. The graph keeps it for any other readers.
    bool is_copy = false;

    [[nodiscard]] graph::ValueId result() const { return node.output(); }
  };

  /// A result that has a row, or one number, for each row of the logits.
  struct Rows {
    RowLayout layout;
    bool is_zero_elsewhere = false;  // in the rows that are not selected
  };

  std::vector<Member> members;  // the head first, and each after those that it reads
  std::unordered_map<graph::ValueId, Rows> values;
  int64_t rows = 0;
  int64_t classes = 0;
  /// The rows of the logits that the loss reads, if it leaves some out. Its strides count rows.
  std::optional<RowLayout> selection;
};

/// The results of the matmuls that feed a softmax.
std::vector<graph::ValueId> find_logits(const graph::Graph& graph);

/// Nothing if the logits are needed whole.
std::optional<LogitsRegion> find_region(const graph::Capture& capture, graph::ValueId logits);

}  // namespace headrace::compile
