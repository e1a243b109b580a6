// Gradients gather here, and reach `.grad` only once every rank has finished the step.
#pragma once

#include <c10/util/FunctionRef.h>

#include <map>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/comm/threads.h"
#include "headrace/compile/step.h"
#include "headrace/graph/graph.h"

namespace headrace::runtime {

/// The last step's buffers. One that became a `.grad` is used again once `zero_grad` has let go of
/// it.
struct GradientBuffers {
  using Map = std::map<std::tuple<const void*, int64_t, int>, at::Tensor>;  // by place and stage

  Map all;
  /// Only an accelerator's own allocator knows which streams may still read a `.grad`. So buffers
  /// there are kept only for CUDA graphs, which need fixed addresses, and `.grad` is then a copy.
  bool keeps_accelerators = false;
};

/// The gradients of one backward pass.
class Gradients {
 public:
  /// For terms that come from outside the stages.
  static constexpr int kNoStage = -1;

  explicit Gradients(GradientBuffers& buffers);

  /// Stages that may run at once each have their own, so that the sum does not depend on timing. It
  /// is on `device`, and the stages' sums meet on the tensor's.
  compile::Accumulator* accumulator(const at::Tensor& tensor, int stage, int rank,
                                    c10::Device device);

  /// Memory for sums over the replicas, of which this tensor's is the first.
  at::Tensor bucket_buffer(const at::Tensor& first, const graph::TensorType& type);
  /// The tensor's next accumulator is to use that memory. An undefined one withdraws the offer.
  void offer(const at::Tensor& tensor, at::Tensor memory);

  /// Adds a term of any layout. Ranks may call it at the same time.
  void add(const at::Tensor& tensor, int stage, int rank, const at::Tensor& term);

  /// Carries the gradients of tensors that are no leaves on to their leaves, and keeps their
  /// graphs. Says whether there were any.
  bool carry_to_leaves();

  /// Undefined if no stage has a term for it.
  at::Tensor take(const at::Tensor& tensor);

  /// Those that have a gradient.
  [[nodiscard]] graph::Tensors tensors() const;
  /// As `take`, in the precision and on the device in which it was summed.
  at::Tensor take_sum(const at::Tensor& tensor);
  /// The same, if the sum has the tensor's `accumulator_type`. Otherwise it stays.
  at::Tensor take_dense_sum(const at::Tensor& tensor);
  /// Adds such a sum, which it may keep and write to.
  void give_sum(const at::Tensor& tensor, at::Tensor sum);

  /// Adds each gradient, times `factor`, to its tensor's `.grad`, as `backward()` would.
  void commit(c10::function_ref<void(const comm::ThreadGroup::Job&)> on_ranks, double factor);

 private:
  struct Entry {
    at::Tensor tensor;
    int rank = 0;
    std::map<int, compile::Accumulator> by_stage;

    at::Tensor sum_on(c10::Device device);
    at::Tensor total(double factor, bool copies);
  };

  std::pair<compile::Accumulator*, bool> find(const at::Tensor& tensor, int stage, int rank);
  at::Tensor buffer_for(const GradientBuffers::Map::key_type& key, const graph::TensorType& type);

  std::mutex mutex_;
  GradientBuffers& buffers_;
  GradientBuffers::Map spare_;
  bool keeps_accelerators_;
  std::unordered_map<const void*, at::Tensor> offers_;
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace headrace::runtime
