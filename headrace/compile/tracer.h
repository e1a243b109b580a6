// Runs a model's code for each call, and finds what has been compiled for the same trace.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::compile {

/// A capture that serves all calls with its operators, whatever their constants hold.
struct Known {
  std::shared_ptr<const graph::Capture> capture;
  std::shared_ptr<void> compiled;  // the caller's own, and null at first
};

/// One call. The rest is as in `graph::Trace`.
struct Traced {
  std::shared_ptr<Known> known;
  graph::Tensors constants;
  std::shared_ptr<const void> structure;
  std::vector<graph::Survivor> survivors;
  std::string weight_read;
  int64_t computed_bytes = 0;
  std::vector<graph::Guard> guards;  // with what they expect

  [[nodiscard]] const graph::Capture& capture() const { return *known->capture; }
};

/// Whether what the code has read is the same for these tensors.
bool guards_hold(const Traced& traced, const std::vector<graph::NamedTensor>& state,
                 const graph::Tensors& arguments, uint64_t seed);

class Tracer {
 public:
  struct Request {
    const std::vector<graph::NamedTensor>& state;  // both as the graph reads them
    const graph::Tensors& arguments;
    graph::Tracing tracing;
    c10::function_ref<graph::Trace(const graph::Tracing&)> trace;
    /// Only if the code is static: what tells calls apart, besides their tensors and modes.
    std::string_view key;
  };

  /// If `is_static`, the code runs only for a call unlike the earlier ones.
  explicit Tracer(bool is_static) : is_static_(is_static) {}

  Traced trace(Request request);

  void clear();
  /// Whether a number has become an input, which ranks must decide alike.
  [[nodiscard]] bool has_varying_numbers() const;

 private:
  struct Entry {
    std::string forward;  // signatures. This one is empty if the backward pass may vary.
    std::string computation;
    std::string effects;
    std::vector<double> numbers;  // of the latest trace
    std::vector<bool> varies;     // for each of those
    std::shared_ptr<const graph::Capture> traced;
    graph::Tensors backward_constants;
    std::shared_ptr<Known> known;
    bool has_recurred = false;
  };
  struct StaticEntry {
    std::string key;
    Traced traced;
  };

  Traced run(Request& request, std::string static_key);
  void admit(Entry fresh);
  void evict();

  bool is_static_;
  std::list<Entry> entries_;  // both with the most recently used first
  std::list<StaticEntry> static_entries_;
  std::deque<size_t> evicted_;  // hashes of their computations
};

}  // namespace headrace::compile
