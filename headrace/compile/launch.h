// One call of a generated kernel, and how it is put together from instructions and index maps.
#pragma once

#include <array>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "headrace/compile/loop_nest.h"

namespace headrace::compile {

/// Where a value is. A column sum has a part for each block of its terms, `block_bytes` apart.
struct Buffer {
  graph::ValueId value = graph::kBlank;
  char* data = nullptr;
  int64_t block_bytes = 0;
};

using Addresses = c10::SmallVector<void*, 16>;

using Numbers = c10::SmallVector<double, 8>;

struct Launch {
  codegen::Loop loop;
  c10::DimVector sizes;
  std::vector<Walk> operands;  // the inputs and then the outputs
  std::vector<Scalar> scalars;

  [[nodiscard]] int64_t row_size() const;
  /// Each operand's in turn.
  [[nodiscard]] std::vector<int64_t> strides() const;
  /// With those that are values read from their buffers, or 0 if there are no buffers.
  [[nodiscard]] Numbers numbers(std::span<const Buffer> buffers) const;
  /// Of each operand's first element.
  [[nodiscard]] Addresses addresses(std::span<const Buffer> buffers, int64_t block,
                                    const int32_t* positions) const;
};

/// Makes equal instructions one, and returns their indices.
class LaunchBuilder {
 public:
  explicit LaunchBuilder(c10::DimVector sizes) : sizes_(std::move(sizes)) {}

  [[nodiscard]] const c10::DimVector& sizes() const { return sizes_; }

  int load(const Walk& walk, codegen::Type type);
  int scalar(Scalar value, codegen::Type type);
  int add(const codegen::Instruction& instruction);
  void store(const Walk& walk, int value, bool accumulates);

  /// Orders the loops by role, and merges those that every operand steps through evenly.
  Launch finish(const LoopNest& nest) &&;

 private:
  void add_loop(size_t loop, bool may_merge, std::vector<Walk>& operands);

  c10::DimVector sizes_;
  Launch launch_;
  std::vector<Walk> stores_;
  std::map<std::array<int, 5>, int> known_;
};

}  // namespace headrace::compile
