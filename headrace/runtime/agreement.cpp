#include "headrace/runtime/agreement.h"

#include <algorithm>
#include <limits>

#include "headrace/comm/record.h"

namespace headrace::runtime {
namespace {

schedule::Step read_step(comm::RecordReader& record) {
  schedule::Step step{.microbatches = record.get<int>(),
                      .has_forward = record.get<bool>(),
                      .has_backward = record.get<bool>()};
  for (auto left = record.get<size_t>(); left > 0; --left)
    step.routes.push_back(route_of(record.get<comm::Tag>()));
  return step;
}

std::vector<schedule::Use> read_uses(comm::RecordReader& record) {
  std::vector<schedule::Use> uses;
  while (!record.rest().empty()) {
    uses.push_back({.action = {record.get<int>(), record.get<Pass>(), record.get<int>()},
                    .payload = {record.get<schedule::Collective::Kind>(), record.get<int>(),
                                record.get<int>(), record.get<int>(), record.get<int64_t>()},
                    .is_recomputed = record.get<bool>(),
                    .collectives_before = record.get<int>()});
  }
  return uses;
}

}  // namespace

std::string describe_step(const schedule::Step& step, const Buckets& buckets) {
  comm::RecordWriter record;
  record.put(buckets.spare_bytes()).put(step.microbatches);
  record.put(step.has_forward).put(step.has_backward).put(step.routes.size());
  for (const schedule::Route& route : step.routes) record.put(tag_of(route));
  for (const auto& [action, payload, is_recomputed, collectives_before] : buckets.own_uses()) {
    record.put(action.stage).put(action.pass).put(action.microbatch);
    record.put(payload.kind).put(payload.entry).put(payload.dtype).put(payload.device_type);
    record.put(payload.bytes).put(is_recomputed).put(collectives_before);
  }
  return record.take();
}

schedule::Step join_steps(const Messages& descriptions, const Schedule& schedule, int rank,
                          Buckets& buckets) {
  int64_t spare_bytes = std::numeric_limits<int64_t>::max();
  std::vector<schedule::Step> steps;
  std::vector<std::vector<schedule::Use>> uses;
  for (const comm::Message& description : descriptions) {
    comm::RecordReader record(description.text);
    spare_bytes = std::min(spare_bytes, record.get<int64_t>());
    steps.push_back(read_step(record));
    uses.push_back(read_uses(record));
  }
  schedule::Step joint = schedule::joint_step(steps);
  buckets.plan_for(schedule::merge_uses(repeated_runs(schedule, rank, joint), uses), spare_bytes);
  return joint;
}

void add_collectives(schedule::Step& joint, const Schedule& schedule, int rank, const Tasks& tasks,
                     std::span<const schedule::Bucket> buckets,
                     std::span<const schedule::Use> uses) {
  int next = 0;
  const auto add_buckets = [&](const Action& action, size_t collectives_before) {
    for (; next < std::ssize(buckets); ++next) {
      const schedule::Bucket& bucket = buckets[next];
      const schedule::Use& use = uses[bucket.due];
      if (use.action != action || std::cmp_greater(use.collectives_before, collectives_before))
        return;
      joint.collectives.push_back(
          {.action = action, .kind = bucket.payloads[0].kind, .bucket = next});
    }
  };
  for (const Action& action : repeated_runs(schedule, rank, joint)) {
    const auto own = action.microbatch < std::ssize(tasks)
                         ? tasks[action.microbatch][action.stage]->collectives(action)
                         : std::vector<schedule::Collective>();
    for (size_t i = 0; i < own.size(); ++i) {
      add_buckets(action, i);
      joint.collectives.push_back(own[i]);
    }
    add_buckets(action, std::numeric_limits<size_t>::max());
  }
}

}  // namespace headrace::runtime
