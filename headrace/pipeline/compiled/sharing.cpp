#include "headrace/pipeline/compiled/sharing.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "headrace/comm/record.h"
#include "headrace/runtime/experts.h"
#include "headrace/shard/move.h"

namespace headrace::pipeline {
namespace {

// The sources behind the outputs and updates, as far as no stage computes those.
std::vector<const graph::Source*> read_by_caller(const Variant& variant) {
  const graph::Capture& capture = variant.capture();
  std::unordered_set<graph::ValueId> seen;
  for (const Variant::Stage& stage : variant.stages()) {
    for (size_t pass = compile::kForward; pass <= compile::kWeightGradient; ++pass) {
      const std::vector<graph::ValueId>& results = stage.program.section(pass).results;
      seen.insert(results.begin(), results.end());
    }
  }
  std::vector<graph::ValueId> open;
  open.reserve(capture.outputs.size());
  open.insert(open.end(), capture.kept.begin(), capture.kept.end());
  for (const graph::Output& output : capture.outputs) open.push_back(output.ref.value);
  for (const graph::Update& update : capture.updates) {
    open.insert(open.end(), {update.ref.value, capture.sources[update.source].value});
  }
  std::vector<const graph::Source*> sources;
  while (!open.empty()) {
    const graph::ValueId value = open.back();
    open.pop_back();
    if (!seen.insert(value).second) continue;
    if (const graph::Node* node = capture.graph.producer(value)) {
      std::ranges::copy(node->inputs(), std::back_inserter(open));
    } else {
      sources.push_back(&capture.source_of(value));
    }
  }
  return sources;
}

}  // namespace

runtime::Facts facts_of(const MicroBatches& microbatches) {
  runtime::Facts facts;
  std::string collectives;
  for (const MicroBatch& microbatch : microbatches) {
    facts.push_back(
        {.about = runtime::Fact::About::operators,
         .subject = "the checksum of micro-batch " + std::to_string(facts.size()) + "'s operators",
         .value = microbatch.variant().checksum()});
    for (const Variant::Stage& stage : microbatch.variant().stages()) {
      for (const std::vector<const graph::Node*>& pass : stage.collectives) {
        for (const graph::Node* node : pass) {
          if (runtime::exchanges_tokens(node->op)) continue;
          collectives += shard::move_of(node->arguments.back().constant).purpose();
          collectives += c10::toString(node->operand(0)->type.dtype);
        }
        if (!pass.empty()) collectives += ';';
      }
    }
  }
  facts.push_back({.about = runtime::Fact::About::shards,
                   .subject = "the checksum of the stage's collectives",
                   .value = std::to_string(std::hash<std::string>()(collectives))});
  return facts;
}

// Where the buckets come among the exchanges must be the same too.
runtime::Fact fact_of_experts(const std::vector<const Variant*>& variants) {
  std::map<const Variant*, std::string> checksums;
  std::string all;
  for (const Variant* variant : variants) {
    if (variant->experts().empty()) continue;
    const auto [known, is_new] = checksums.try_emplace(variant);
    for (size_t i = 0; is_new && i < variant->stages().size(); ++i) {
      const Variant::Stage& stage = variant->stages()[i];
      comm::RecordWriter work;
      for (size_t pass = compile::kForward; pass <= compile::kWeightGradient; ++pass) {
        for (const graph::NodeId id : stage.program.section(pass).nodes) {
          const std::string text =
              runtime::describe_expert_work(variant->capture().graph.nodes[id]);
          if (!text.empty()) work.put(pass).put_text(text);
        }
        for (const Variant::Use& use : stage.uses.at(pass))
          work.put(use.collectives_before).put(use.entry);
      }
      known->second += runtime::checksum(work.take());
    }
    all += known->second;
  }
  return {.about = runtime::Fact::About::replicas,
          .subject =
              "the work that sharded experts get (each replica needs as many micro-batches, "
              "and so at least as many rows as microbatches says)",
          .value = all.empty() ? "none"
                               : concat(counted(variants.size(), "micro-batch"),
                                        " with the checksum ", runtime::checksum(all))};
}

runtime::Facts facts_of(std::span<const compile::Traced> traces) {
  std::string checksums;
  for (const compile::Traced& traced : traces) {
    for (const graph::Source& source : traced.capture().sources) {
      if (source.is_temporary) checksums += runtime::checksum_of(traced.constants[source.index]);
    }
  }
  return {{.about = runtime::Fact::About::operators,
           .subject = "the checksum of the numbers that the model's code has made",
           .value = std::to_string(std::hash<std::string>()(checksums))}};
}

bool runs_only_aten(const MicroBatches& microbatches) {
  std::unordered_set<const Variant*> seen;
  return std::ranges::all_of(microbatches, [&](const MicroBatch& each) {
    return !seen.insert(&each.variant()).second ||
           std::ranges::all_of(each.capture().graph.nodes, dispatch::is_aten, &graph::Node::op);
  });
}

std::vector<runtime::Need> needs_of(const std::vector<std::shared_ptr<const Variant>>& variants,
                                    const Schedule& schedule) {
  std::vector<runtime::Need> needs;
  const auto need = [&](const graph::Source& source, int rank, bool is_staged) {
    if (source.kind == graph::Source::Kind::state) needs.push_back({source.index, rank, is_staged});
  };
  for (const auto& variant : std::set(variants.begin(), variants.end())) {
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      for (size_t pass = compile::kForward; pass <= compile::kWeightGradient; ++pass) {
        for (const size_t source : variant->stages()[stage].program.section(pass).sources)
          need(variant->capture().sources[source], schedule.rank_of(stage),
               variant->capture().sources[source].is_gathered ||
                   std::ranges::count(variant->experts(), source) > 0);
      }
    }
    for (const graph::Source* source : read_by_caller(*variant)) {
      for (int rank = 0; rank < schedule.ranks(); ++rank) need(*source, rank, false);
    }
  }
  return needs;
}

std::vector<runtime::Need> needs_of(
    const shard::Partition& partition,
    const std::vector<std::vector<std::shared_ptr<const Variant>>>& rounds,
    const Schedule& schedule, bool gathers) {
  std::vector<runtime::Need> needs;
  for (const auto& variants : rounds)
    std::ranges::copy(needs_of(variants, schedule), std::back_inserter(needs));
  std::vector<size_t> entries = partition.state;
  const graph::Capture& capture = partition.capture;
  for (const graph::Update& update : capture.updates) {
    const graph::Source& source = capture.sources[update.source];
    if (gathers && source.kind == graph::Source::Kind::state) entries.push_back(source.index);
  }
  for (const size_t entry : entries) {
    for (int rank = 0; rank < schedule.ranks(); ++rank) needs.push_back({entry, rank});
  }
  return needs;
}

std::vector<runtime::Need> needs_with_updates(
    const std::vector<std::shared_ptr<const Variant>>& variants, const Schedule& schedule) {
  std::vector<runtime::Need> needs = needs_of(variants, schedule);
  for (size_t i = 0; i + 1 < variants.size(); ++i) {
    const graph::Capture& capture = variants[i]->capture();
    std::vector<graph::ValueId> left;
    for (const graph::Update& update : capture.updates) {
      if (!update.chained) left.push_back(update.ref.value);
    }
    if (left.empty()) continue;
    const std::vector<bool> is_read = capture.graph.ancestors(left);
    for (const graph::Source& source : capture.sources) {
      if (!source.is_parameter || !is_read[source.value]) continue;
      for (int rank = 0; rank < schedule.ranks(); ++rank) needs.push_back({source.index, rank});
    }
  }
  return needs;
}

std::vector<std::pair<MicroBatch*, graph::ValueId>> results_of(MicroBatches& microbatches,
                                                               const Schedule& schedule, int rank,
                                                               runtime::Passes passes) {
  const size_t last =
      passes == runtime::Passes::forward ? compile::kForward : compile::kWeightGradient;
  std::vector<std::pair<MicroBatch*, graph::ValueId>> results;
  for (MicroBatch& microbatch : microbatches) {
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      const compile::Program& program = microbatch.variant().stages()[stage].program;
      for (size_t pass = 0; pass <= last && schedule.rank_of(stage) == rank; ++pass) {
        for (const graph::ValueId value : program.section(pass).results)
          results.emplace_back(&microbatch, value);
      }
    }
  }
  return results;
}

}  // namespace headrace::pipeline
