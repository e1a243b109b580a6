// Runs a rank's steps as CUDA graphs, once the same ones come again.
//
// Each unbroken run of steps that can be captured is one graph. The others run between those, as
// they always do: communication, random operators, and whatever may wait for the device. All graphs
// of a rank share one pool of memory, which is safe since they replay in the order of their capture
// and nothing in that pool outlives a call.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "headrace/comm/device_graph.h"
#include "headrace/comm/streams.h"
#include "headrace/compile/step.h"

namespace headrace::compile {

/// What all of a rank's graphs share.
struct GraphPool {
  /// A capture costs so many calls that are replayed, and that many captures need none. So shapes
  /// or addresses that keep changing cost nothing in the end.
  static constexpr int kCaptureCost = 4;
  static constexpr int kFreeCaptures = 8;

  std::shared_ptr<comm::DeviceGraph> first;  // which keeps its memory alive
  std::optional<c10::Stream> stream;         // for captures. Each stream has memory of its own.
  int credit = kFreeCaptures * kCaptureCost;
  bool has_failed = false;
};

/// For one order of one set of programs. One thread uses it at a time.
class Replay {
 public:
  /// All that a graph takes for granted, besides its steps.
  struct Conditions {
    std::unordered_set<const void*> weights;  // which it reads where they lie
    std::string rest;                         // which weight is which, accumulators and settings

    bool operator==(const Conditions&) const = default;
  };

  /// Refers to `pool`.
  Replay(c10::Device device, comm::GraphMaker make, GraphPool& pool)
      : device_(device), make_(std::move(make)), pool_(pool) {}

  /// Returns whether this call is to `run` its steps here: only under the last call's conditions.
  bool begin_call(Conditions conditions);
  /// Its results may lie in the pool, so copy those that leave the rank's programs.
  void run(const graph::Graph& graph, std::span<const std::unique_ptr<Step>> steps,
           Machine& machine);
  /// After a call in which nothing has failed.
  void end_call() { is_complete_ = true; }
  /// Lets go of its graphs.
  void forget();

 private:
  struct Place {
    graph::ValueId value = graph::kBlank;
    at::Tensor tensor;  // which does not own its memory
  };

  struct Captured {
    size_t position = 0;  // of its first step, among all of the call
    size_t steps = 0;
    std::shared_ptr<comm::DeviceGraph> graph;
    std::vector<Place> read;    // where they lie
    std::vector<Place> copied;  // to there, before each replay
    std::vector<graph::ValueId> freed;
    std::vector<Place> written;
    std::vector<size_t> terms;
  };

  [[nodiscard]] bool can_capture(const graph::Graph& graph, const Step& step) const;
  void capture(std::span<const std::unique_ptr<Step>> steps, Machine& machine);
  void record(Captured& captured, std::span<const std::unique_ptr<Step>> steps, Machine& machine,
              graph::Tensors& originals);
  void run_uncaptured(const Step& step, Machine& machine) const;
  static void replay(const Captured& captured, Machine& machine);

  c10::Device device_;
  comm::GraphMaker make_;
  GraphPool& pool_;
  std::optional<Conditions> conditions_;
  std::vector<Captured> captured_;
  std::unordered_set<const void*> pooled_;  // addresses that the captures so far have used
  bool is_complete_ = false;
  size_t position_ = 0;
  size_t next_ = 0;  // among `captured_`
};

}  // namespace headrace::compile
