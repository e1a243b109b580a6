// The steps that a program is made of, and the machine that they run on.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "headrace/compile/arena.h"
#include "headrace/graph/interpreter.h"
#include "headrace/graph/print.h"

namespace headrace::compile {

/// Where one stage sums a gradient over the micro-batches.
struct Accumulator {
  at::Tensor sum;        // of `accumulator_type`
  bool is_empty = true;  // the first term overwrites, so that nothing has to be zeroed
};

/// Dense, laid out as its tensor where that is dense, and in single precision or better.
graph::TensorType accumulator_type(const graph::TensorType& tensor);

/// One micro-batch's values in one stage, from the start of F to the end of W.
using Frame = std::vector<at::Tensor>;

/// A weight that no frame holds. A step gets it just before it runs, and lets go of it after.
struct GatheredWeight {
  graph::ValueId value = graph::kBlank;
  size_t source = 0;
  graph::TensorType type;                 // of the value
  std::optional<graph::TensorType> view;  // of the source, if the value is a cast of that
};

/// A stage's way to its replicas.
class Replicas {
 public:
  Replicas() = default;
  Replicas(const Replicas&) = delete;
  Replicas& operator=(const Replicas&) = delete;
  virtual ~Replicas() = default;

  virtual at::Tensor gather(const GatheredWeight& weight) = 0;
  /// For a source that has none in the context.
  virtual Accumulator& accumulator(size_t source) = 0;
  /// A term has been added to its gradient.
  virtual void note_term(size_t source) = 0;
};

class Replay;
class WeightCasts;

struct Context {
  uint64_t seed = 0;
  Arena* arena = nullptr;
  WeightCasts* casts = nullptr;
  std::span<Accumulator* const> accumulators;  // by source
  std::span<const int64_t> offsets;            // in the arena by buffer, if there is a plan
  Replay* replay = nullptr;                    // if the steps are to run as CUDA graphs
  Replicas* replicas = nullptr;
};

/// Where a buffer's memory comes from.
enum class Home : std::uint8_t {
  planned,    // the arena, at an offset that a memory plan may fix
  unplanned,  // the arena, wherever there is room
};

class Machine;

class Step {
 public:
  Step() = default;
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  virtual ~Step() = default;

  virtual void run(Machine& machine) const = 0;
  [[nodiscard]] virtual std::string text(const graph::Printer& print) const = 0;

  /// Whether a CUDA graph may stand in for it: it always issues the same kernels, and never waits.
  [[nodiscard]] virtual bool can_be_captured() const { return false; }
  /// Whether it may do more than compute its results: keep an operand, say, or communicate.
  [[nodiscard]] virtual bool may_have_effects() const { return false; }
  /// Whether it reads the value in only one way, and no later step does.
  [[nodiscard]] bool reads_last(graph::ValueId value) const;

  struct Destination {
    Home home = Home::planned;
    std::vector<graph::ValueId> donors;  // whose buffer it could overwrite instead
  };

  std::vector<Destination> destinations;  // for each of `writes`
  int64_t workspace_bytes = 0;            // that it takes from the arena while it runs
  /// If that is ATen's own for this node, and so an estimate until it is measured. It then has a
  /// place in the plan, as this buffer.
  const graph::Node* workspace_of = nullptr;
  int workspace_buffer = -1;
  graph::ValueIds reads;  // once for each way in which it reads them
  graph::ValueIds writes;
  graph::ValueIds frees;                 // those that no later step reads
  std::vector<GatheredWeight> gathered;  // of those that it reads
  std::optional<size_t> term;            // the source to whose gradient it adds
  bool is_collective = false;
};

class Machine final : public graph::Environment {
 public:
  /// `slots` gives each value's place in the frame, and `buffer_of` its place in the offsets.
  Machine(const std::vector<int>& slots, std::span<const int> buffer_of, Frame& frame,
          const Context& context)
      : slots_(slots), buffer_of_(buffer_of), frame_(frame), context_(context) {}

  void run(const Step& step);

  const at::Tensor& get(graph::ValueId value) override { return frame_[slots_[value]]; }
  void set(graph::ValueId value, at::Tensor tensor) override;
  at::Tensor take(graph::ValueId value);
  at::Tensor allocate(graph::ValueId value, const graph::TensorType& type) override;
  at::Tensor writable(graph::ValueId value, graph::ValueId old,
                      const graph::TensorType& type) override;
  /// In the arena, or `Arena::kAnywhere`.
  [[nodiscard]] int64_t offset_of(graph::ValueId value) const;
  [[nodiscard]] int64_t offset_of_buffer(int buffer) const {
    return !context_.offsets.empty() && buffer >= 0 ? context_.offsets[buffer] : Arena::kAnywhere;
  }
  at::Tensor read(const graph::Ref& ref) { return graph::read_as(get(ref.value), ref.type); }
  /// Whether the running step may overwrite the value: nothing else can read it any more.
  bool can_reuse(graph::ValueId value);

  Accumulator& accumulator(size_t source);
  /// A term has been added to that source's gradient.
  void note_term(size_t source);
  /// While a graph is captured nothing has been, so the sources go to that list. Null ends that.
  void hold_terms(std::vector<size_t>* sources) { held_terms_ = sources; }

  /// A collective has started, and this is how to wait for it.
  void await_later(std::function<void()> wait) { wait_ = std::move(wait); }
  /// For that one, unless it has been waited for.
  void await() {
    if (wait_) std::exchange(wait_, nullptr)();
  }

  [[nodiscard]] const Context& context() const { return context_; }

 private:
  const std::vector<int>& slots_;
  std::span<const int> buffer_of_;
  Frame& frame_;
  const Context& context_;
  const Step* running_ = nullptr;
  std::function<void()> wait_;
  std::vector<size_t>* held_terms_ = nullptr;
};

}  // namespace headrace::compile
