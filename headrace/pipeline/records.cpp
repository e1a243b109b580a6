// The records that a pipeline's processes tell each other.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "headrace/graph/cut.h"
#include "headrace/pipeline/eager/message.h"
#include "headrace/pipeline/local/stage.h"
#include "headrace/pipeline/loss.h"
#include "headrace/plan/plan.h"
#include "headrace/runtime/record_json.h"
#include "headrace/schedule/simulate.h"

template <class Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
  static void to_json(json& out, const std::optional<Value>& value) {
    out = value ? json(*value) : json();
  }
  static void from_json(const json& in, std::optional<Value>& value) {
    value = in.is_null() ? std::nullopt : std::optional(in.get<Value>());
  }
};

// NOLINTBEGIN(misc-use-internal-linkage): found through their arguments' namespaces
namespace headrace {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Action, stage, pass, microbatch)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StagePlan, rank, parameters, share, saved_bytes, memory_budget)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MemoryUse, weights, gradients, optimizer, activations)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LayoutChoice, cluster, fully_shard, experts, memory_limit, batch,
                                   has_tokens, alternatives, code)
namespace schedule {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StageCost, forward, input_gradient, weight_gradient, memory)
}  // namespace schedule
namespace graph {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Cut, stages, marks, parameters)
}  // namespace graph
namespace pipeline {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(StageSource, stage, takes_all, outputs, arguments)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Declaration, sources, microbatches, names, has_replicas)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossShare, rows, count)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RowNote, kind, dim, inner, count)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Header::Extent, storage, begin, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Header::Item, requires_grad, rows, extent)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Header::Underway, skip, destination, extent)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Header, items, value, structure, skips, underway, next_stream,
                                   is_postponed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(EagerReport, is_random, uses_half_precision, may_count_rows,
                                   may_count_in_backward, has_threshold, keeps_rows, written,
                                   divisor, shares, outputs, barrier, sync_points)
}  // namespace pipeline
}  // namespace headrace
// NOLINTEND(misc-use-internal-linkage)

template <>
struct nlohmann::adl_serializer<headrace::Plan> {
  static void to_json(json& out, const headrace::Plan& plan) {
    out = json::array({plan.stages, plan.schedule.rows(), plan.schedule.name(), plan.bubble,
                       plan.memory, plan.seconds, plan.costs.stages, plan.costs.latency});
  }
  static headrace::Plan from_json(const json& in) {
    using Rows = std::vector<std::vector<headrace::Action>>;
    return {.stages = in.at(0).get<std::vector<headrace::StagePlan>>(),
            .schedule = headrace::Schedule(in.at(1).get<Rows>(), in.at(2).get<std::string>()),
            .bubble = in.at(3).get<double>(),
            .memory = in.at(4).get<std::vector<headrace::MemoryUse>>(),
            .seconds = in.at(5).get<double>(),
            .costs = {in.at(6).get<std::vector<headrace::schedule::StageCost>>(),
                      in.at(7).get<double>()}};
  }
};

// Each step sends one for every action, so they go as one string of bytes.
template <>
struct nlohmann::adl_serializer<std::vector<headrace::schedule::Interval>> {
  using Interval = headrace::schedule::Interval;

  static void to_json(json& out, const std::vector<Interval>& intervals) {
    const auto* first = reinterpret_cast<const uint8_t*>(intervals.data());
    out = json::binary(std::vector(first, first + (intervals.size() * sizeof(Interval))));
  }
  static void from_json(const json& in, std::vector<Interval>& intervals) {
    intervals.resize(in.get_binary().size() / sizeof(Interval));
    std::copy_n(in.get_binary().data(), intervals.size() * sizeof(Interval),
                reinterpret_cast<uint8_t*>(intervals.data()));
  }
};

namespace headrace::runtime {

HEADRACE_RECORD(std::pair<std::vector<schedule::Interval>, std::string>)
HEADRACE_RECORD(std::pair<Plan, std::pair<graph::Cut, int64_t>>)
HEADRACE_RECORD(std::pair<std::vector<int>, LayoutChoice>)
HEADRACE_RECORD(std::pair<Plan, std::vector<size_t>>)
HEADRACE_RECORD(std::vector<pipeline::LossShare>)
HEADRACE_RECORD(pipeline::Declaration)
HEADRACE_RECORD(pipeline::Header)
HEADRACE_RECORD(pipeline::EagerReport)

}  // namespace headrace::runtime
