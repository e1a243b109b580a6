// Follows the memory that a model reads and writes, so that tensors which alias and change become
// refs to values that do not.
#pragma once

#include <list>
#include <memory_resource>
#include <optional>
#include <unordered_map>
#include <vector>

#include "headrace/dispatch/phantom.h"
#include "headrace/graph/capture.h"

namespace headrace::graph {

class Memory {
 public:
  /// A run of bytes in a storage, and the value that it holds now.
  struct Region {
    int64_t begin = 0;
    TensorType type;
    ValueId value = kBlank;
    std::optional<size_t> source;  // if a write must reach a tensor outside the capture
    ValueId replacement = kBlank;  // what that tensor is to hold instead, after the call
  };

  explicit Memory(Trace& trace) : capture_(trace.capture), constants_(trace.constants) {}

  /// Gives `source` a value, and `tensor` that value.
  void add_source(Source source, const at::Tensor& tensor);
  /// Notes real memory that the model has just made. It is copied when first read.
  void add_allocation(const at::Tensor& tensor, bool has_values);
  /// Notes a view, so that it can be given data should it outlive the capture.
  void add_view(const at::Tensor& tensor);

  /// A new phantom that holds `ref`.
  at::Tensor make(const Ref& ref);
  /// Moves `tensor` to new memory that holds `value`, as a resize does.
  void move(const at::Tensor& tensor, ValueId value);

  /// Makes a tensor from outside the capture a constant, if it has not been met yet.
  void meet(const at::Tensor& tensor);
  Ref read(const at::Tensor& tensor);
  Region& region_of(const at::Tensor& tensor);
  /// `tensor` within its region, whose value is blank for an allocation not read yet.
  Ref peek(const at::Tensor& tensor);
  void write(const at::Tensor& tensor, ValueId value);
  /// Makes a value that has no producer a constant with these contents.
  void add_literal(ValueId value, const at::Tensor& contents);

  /// The sources that have been written to. Call once the model's own tensors are gone.
  std::vector<Update> updates();
  /// The phantoms that are still alive, by their values.
  [[nodiscard]] std::vector<Survivor> survivors() const;

 private:
  struct Block {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps its address from being reused
    std::pmr::list<Region> regions;
    std::pmr::vector<dispatch::WeakTensor> tensors;
    bool is_own = false;  // made during the capture
    bool is_phantom = false;
  };

  Block& block_of(const at::Tensor& tensor);
  ValueId add_value(Source source, const TensorType& type);
  Region& add_constant(const at::Tensor& tensor);

  Capture& capture_;
  Tensors& constants_;
  std::pmr::monotonic_buffer_resource heap_;
  std::pmr::unordered_map<const c10::StorageImpl*, Block> blocks_{&heap_};
  std::unordered_map<size_t, at::Tensor> borrowed_;  // copies of constants over foreign memory
};

}  // namespace headrace::graph
