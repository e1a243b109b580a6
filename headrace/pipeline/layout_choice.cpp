#include "headrace/pipeline/layout_choice.h"

#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <iomanip>
#include <ranges>
#include <utility>

#include "headrace/base/progress.h"
#include "headrace/graph/dry_run.h"
#include "headrace/pipeline/compiled/dry_traces.h"
#include "headrace/pipeline/compiled/prediction.h"
#include "headrace/pipeline/local_cluster.h"
#include "headrace/pipeline/microbatch.h"
#include "headrace/pipeline/replica_rows.h"
#include "headrace/pipeline/sharded.h"
#include "headrace/runtime/records.h"
#include "headrace/schedule/label.h"
#include "headrace/shard/auto_sharding.h"

namespace headrace::pipeline {
namespace {

// The axes whose sizes the options fix.
AxisSizes fixed_axes(const std::string& caller, const PipelineOptions& options) {
  AxisSizes sizes = options.mesh.planned.value_or(AxisSizes());
  if (const std::optional<Mesh>& mesh = options.mesh) {
    sizes = {{"pp", 1}, {"dp", 1}, {"tp", 1}};
    for (size_t i = 0; i < mesh->names().size(); ++i) sizes[mesh->names()[i]] = mesh->shape()[i];
  }
  for (const auto& [name, size] : sizes) {
    if (size >= 1 && (name == "pp" || name == "dp" || name == "tp")) continue;
    fail<ArgumentError>(caller, ": mesh gives the axis \"", schedule::printable(name, 80),
                        "\" the size ", size, R"(. Give "pp", "dp" or "tp" one of 1 or more.)");
  }
  if (options.ranks) sizes.emplace("pp", *options.ranks);
  if (const auto* given = std::get_if<Schedule>(&options.schedule))
    sizes.emplace("pp", given->ranks());
  return sizes;
}

// For one pipeline of that layout, as if its ranks were threads.
Settings settings_for(PipelineOptions options, int ranks, std::optional<int> microbatches) {
  options.ranks = ranks;
  options.microbatches = microbatches;
  options.devices.clear();
  options.group.reset();
  options.mesh = {};
  options.fully_shard.reset();
  return Settings(options);
}

std::string python_for(const plan::Layout& layout, const Call& call,
                       const PipelineOptions& options) {
  const auto text = [](const std::string& own) {
    return concat(std::quoted(schedule::printable(own)));
  };
  std::string code = concat("pipe = hr.Pipeline(model, ", call.has_loss_fn ? "loss_fn, " : "",
                            R"(mesh={"pp": )", layout.mesh.pp, R"(, "dp": )", layout.mesh.dp,
                            R"(, "tp": )", layout.mesh.tp, "}, microbatches=", layout.microbatches);
  if (layout.mesh.dp > 1) code += concat(", fully_shard=", layout.fully_shard ? "True" : "False");
  const auto* name = std::get_if<std::string>(&options.schedule);
  if (name == nullptr || *name != "auto")
    code += ", schedule=" + (name != nullptr ? text(*name) : "schedule");
  if (!options.split.empty())
    code += concat(", split=[", join(options.split | std::views::transform(text)), ']');
  if (options.memory) code += concat(", memory=", *options.memory);
  if (options.checkpoint != "never") code += ", checkpoint=" + text(options.checkpoint);
  if (options.memory_limit)
    code += concat(", memory_limit=", plan::bytes_in("memory_limit", *options.memory_limit));
  if (options.per_microbatch) code += ", per_microbatch=True";
  return code + (options.is_static ? ", static=True)" : ")");
}

// While the result lives, operators run with the cores that each of so many ranks would have.
auto share_cores(int ranks) {
  const int all = at::get_num_threads();
  if (ranks > 1) at::set_num_threads((all + ranks - 1) / ranks);
  return c10::make_scope_exit([=] {
    if (ranks > 1) at::set_num_threads(all);
  });
}

class LayoutPlanner {
 public:
  /// It makes all the traces that depend on no timing, so that each rank's model runs as often.
  LayoutPlanner(const Call& call, graph::Goal goal, const PipelineOptions& options,
                const Cluster& cluster, const AxisSizes& fixed, c10::Device device,
                bool are_processes)
      : goal_(goal),
        are_processes_(are_processes),
        options_(options),
        are_separate_(options.per_microbatch || !call.batches.empty()),
        traces_(call, goal, device, are_separate_),
        problem_{.cluster = cluster} {
    const auto size_of = [&](const char* axis) {
      return fixed.contains(axis) ? fixed.at(axis) : 0;
    };
    const Settings given = settings_for(options, std::max(size_of("pp"), 1), options.microbatches);
    problem_.memory_limit = given.memory_limit.value_or(usable_memory(cluster));
    problem_.rows = traces_.rows();
    problem_.stages = size_of("pp");
    problem_.replicas = size_of("dp");
    problem_.has_single_rows = !call.batches.empty();
    if (options.microbatches || std::holds_alternative<Schedule>(options.schedule))
      problem_.microbatches = given.microbatches;
    problem_.fully_shard = options.fully_shard;
    problem_.shards.clear();
    const int rest = std::max(size_of("pp"), 1) * std::max(size_of("dp"), 1);
    for (int shards = 1; shards <= cluster.ranks(); ++shards) {
      const bool is_left = size_of("pp") > 0 && size_of("dp") > 0;
      const bool must = shards == size_of("tp") || (is_left && shards * rest == cluster.ranks());
      const bool may = size_of("tp") == 0 && !is_left && cluster.gpus % shards == 0;
      if ((must || may) && cluster.ranks() % (shards * rest) == 0 &&
          (size_of("tp") == 0 || shards == size_of("tp")) && traces_.add(shards, must))
        problem_.shards.push_back(shards);
    }
  }

  plan::ChosenLayout choose(bool counts_optimizer) {
    counts_optimizer_ = counts_optimizer;
    problem_.profile = [this](int shards, int64_t rows) { return profile(shards, rows); };
    problem_.plan = [this](const plan::Layout& layout) { return plan_layout(layout); };
    const Call& call = traces_.call();
    plan::ChosenLayout chosen = plan::search_layouts(call.name, problem_);
    const plan::Layout& layout = chosen.layout;
    const auto tokens =
        std::ranges::find_if(call.inputs, &std::optional<int64_t>::has_value, &Input::dim);
    const bool has_tokens = tokens != call.inputs.end() && tokens->tensor.dim() == 2 &&
                            !tokens->tensor.is_floating_point() && call.batches.empty();
    chosen.plan.mesh = {{"pp", layout.mesh.pp}, {"dp", layout.mesh.dp}, {"tp", layout.mesh.tp}};
    chosen.plan.choice = {.cluster = concat(problem_.cluster),
                          .fully_shard = layout.fully_shard,
                          .experts = layout.shards_experts ? experts_ : std::vector<std::string>(),
                          .memory_limit = problem_.memory_limit,
                          .batch = has_tokens ? tokens->tensor.numel() : problem_.rows,
                          .has_tokens = has_tokens,
                          .alternatives = chosen.alternatives,
                          .code = python_for(layout, call, options_)};
    return chosen;
  }

  void verify(const plan::ChosenLayout& chosen) const {
    Progress::note("verifying the ranks' programs");
    const Prepared& prepared = prepared_.at(plan::describe(chosen.layout));
    Predictor(prepared.capture, prepared.circumstances).verify(prepared.trial);
  }

  [[nodiscard]] const DryTraces& traces() const { return traces_; }

 private:
  struct Prepared {
    graph::Capture capture;
    Circumstances circumstances;
    plan::Trial trial;
  };

  [[nodiscard]] Circumstances circumstances_of(const plan::Layout& layout,
                                               const Settings& settings) const {
    Circumstances made{.rates = plan::rates_on(problem_.cluster, layout.mesh),
                       .microbatches = layout.microbatches,
                       .checkpoint = settings.checkpoint,
                       .is_static = settings.is_static,
                       .memory_limit = problem_.memory_limit,
                       .counts_optimizer = counts_optimizer_};
    made.rates.limit_timing(problem_.memory_limit);
    const graph::Subject& subject = traces_.call().subject;
    for (size_t i = 0; i < subject.state.size(); ++i) {
      const auto& [name, tensor] = subject.state[i];
      const bool is_expert = layout.shards_experts && std::ranges::count(experts_, name) > 0;
      if (is_expert) made.experts.push_back(i);
      made.is_gathered.push_back(
          is_expert || (layout.fully_shard && i < subject.parameters && tensor.dim() > 0));
    }
    return made;
  }

  plan::Profile profile(int shards, int64_t rows) {
    int64_t parts = at::ceil_div(problem_.rows, rows);
    int64_t most = problem_.rows;
    graph::Capture capture;
    if (are_separate_) {
      capture = traces_.separate(shards, at::ceil_div(problem_.rows, parts));
    } else {
      const shard::Partition partition = traces_.partition(
          shards, {.microbatches = static_cast<size_t>(parts),
                   .ranks = static_cast<size_t>(problem_.cluster.ranks() / shards)});
      if (std::ssize(partition.owners) < parts) most = parts = std::ssize(partition.owners);
      capture = microbatch_of(partition, goal_);
    }
    Circumstances alone = circumstances_of(
        {.mesh = {.tp = shards}},
        settings_for(options_, std::max(problem_.stages, 1), options_.microbatches));
    alone.checkpoint = Checkpoint::never;
    std::vector<std::string> experts;
    plan::Profile made = Predictor(capture, alone).profile(experts);
    if (shards == 1) experts_ = std::move(experts);
    made.rows = at::ceil_div(problem_.rows, parts);
    made.most_microbatches = most;
    return made;
  }

  plan::Outcome plan_layout(const plan::Layout& layout) {
    const auto [stages, replicas, shards] = layout.mesh;
    const Settings settings = settings_for(options_, stages, layout.microbatches);
    Circumstances circumstances = circumstances_of(layout, settings);
    if (const graph::Trace& trace = traces_.unsharded(); !trace.weight_read.empty()) {
      circumstances.traced_bytes =
          bytes_to_trace(trace.capture, trace.computed_bytes, stages, are_processes_);
    }
    graph::Capture capture;
    PlannedStages planned = [&] {
      if (are_separate_) {
        const auto rows = at::ceil_div<int64_t>(problem_.rows, replicas);
        circumstances.microbatches = static_cast<int>(std::min<int64_t>(layout.microbatches, rows));
        capture = traces_.separate(shards, at::ceil_div<int64_t>(rows, layout.microbatches));
        if (replicas > 1 && !traces_.call().batches.empty())
          check_dealable(traces_.call(), capture);
        return plan_microbatch(capture, settings.constraints(), circumstances);
      }
      const shard::Partition partition =
          traces_.partition(shards, {.microbatches = static_cast<size_t>(layout.microbatches),
                                     .replicas = static_cast<size_t>(replicas),
                                     .ranks = static_cast<size_t>(stages)});
      circumstances.microbatches = static_cast<int>(partition.rounds.back().graph_of.size());
      capture = microbatch_of(partition, goal_);
      return plan_partition(partition, capture, goal_, settings.constraints(), circumstances);
    }();
    prepared_.insert_or_assign(plan::describe(layout),
                               Prepared{std::move(capture), circumstances, planned.made.trial()});
    return {std::move(planned.made.plan), planned.time};
  }

  graph::Goal goal_;
  bool are_processes_;
  const PipelineOptions& options_;
  bool are_separate_;
  DryTraces traces_;
  plan::LayoutProblem problem_;
  bool counts_optimizer_ = true;
  std::vector<std::string> experts_;
  std::map<std::string, Prepared> prepared_;  // by layout
};

void check_plannable(const Call& call, const PipelineOptions& options) {
  if (!options.compile) {
    fail<ArgumentError>(call.name, ": nothing predicts the time and memory of eager stages. Leave ",
                        "compile=False out, or pass a Mesh.");
  }
  if (const graph::NamedTensor* sharded = first_sharded(call)) {
    fail<ArgumentError>(call.name, ": \"", sharded->name, "\" is sharded already, and the planner ",
                        "picks the sharding. Pass the plain model, or the Mesh that it is on.");
  }
}

std::function<void()> sharding_of(const Call& call, const Mesh& mesh,
                                  const std::map<std::string, Placement>& placements,
                                  const std::vector<std::string>& experts) {
  detail::NamedTensors named;
  for (const auto& [name, tensor] : call.subject.state) {
    if (dispatch::is_plain(tensor) && tensor.is_leaf()) named.emplace_back(name, tensor);
  }
  std::map<std::string, Placement> stacks;
  for (const std::string& name : experts) stacks[name] = Shard{0};
  return [=] {
    if (!stacks.empty()) shard_tensors(named, mesh["dp"], shard::as_sharding_plan(stacks));
    if (mesh.axis("tp")) shard_tensors(named, mesh["tp"], shard::as_sharding_plan(placements));
  };
}

AxisSizes axes_of_threads(const std::string& caller, const PipelineOptions& options, int ranks) {
  AxisSizes fixed = fixed_axes(caller, options);
  fixed.merge(AxisSizes{{"pp", ranks}, {"dp", 1}, {"tp", 1}});
  if (fixed.at("dp") * fixed.at("tp") > 1) {
    fail<ArgumentError>(caller, ": mesh asks for replicas or shards, and threads can only be ",
                        "stages. Start the ranks with torchrun or spawn.");
  }
  return fixed;
}

}  // namespace

Settings provisional_settings(PipelineOptions options, const std::optional<Group>& launched) {
  fixed_axes("Pipeline", options);
  if (options.per_microbatch || !options.compile) {
    fail<ArgumentError>("Pipeline: the planner cannot pick the mesh with ",
                        options.compile ? "per_microbatch, under which the result depends on it"
                                        : "compile=False, since nothing predicts eager stages",
                        ". Leave that out, or pass a Mesh.");
  }
  options.mesh = {};
  options.fully_shard.reset();
  const std::optional<Group>& group = options.group ? options.group : launched;
  const auto* given = std::get_if<Schedule>(&options.schedule);
  if (given != nullptr && group && given->ranks() != group->size()) options.schedule = "auto";
  return Settings(options, launched);
}

Decision choose_layout(const Call& call, graph::Goal goal, const PipelineOptions& options,
                       const Settings& provisional, runtime::Coordinator* coordinator) {
  check_plannable(call, options);
  const bool is_first = coordinator == nullptr || coordinator->rank() == 0;
  const Progress progress(is_first ? "planning" : "");
  std::optional<plan::StoredMeasurements> stored;
  if (is_first) stored.emplace();
  const Cluster cluster = coordinator != nullptr ? measure_cluster(call, provisional, *coordinator)
                                                 : local_cluster(call, provisional);
  const c10::Device weights = graph::device_of_weights(call.subject);
  const c10::Device device = provisional.devices.empty() ? weights : provisional.devices[0];
  AxisSizes fixed = coordinator != nullptr ? fixed_axes(call.name, options)
                                           : axes_of_threads(call.name, options, provisional.ranks);
  // A sharded weight stays on its device.
  if (graph::has_weights(call.subject) && weights != device) fixed.emplace("tp", 1);
  const graph::DryRun dry_run;
  std::optional<LayoutPlanner> planner;
  try {
    const auto busy = coordinator != nullptr ? coordinator->pipeline_peers().keep_busy() : nullptr;
    planner.emplace(call, goal, options, cluster, fixed, device, coordinator != nullptr);
  } catch (const CaptureError&) {
    if (coordinator != nullptr &&
        (options.fully_shard == true || !fixed_axes(call.name, options).empty()))
      throw;
    return {provisional};
  }
  using Chosen = std::pair<std::vector<int>, LayoutChoice>;
  const auto choose = [&] {
    const auto cores = share_cores(coordinator == nullptr ? provisional.ranks : 1);
    const auto [layout, plan, alternatives] = planner->choose(/*counts_optimizer=*/true);
    return runtime::encode(Chosen(
        {layout.mesh.pp, layout.mesh.dp, layout.mesh.tp, layout.microbatches}, *plan.choice));
  };
  const auto [sizes, choice] = runtime::decode<Chosen>(
      coordinator != nullptr ? coordinator->decide("choosing the layout", choose) : choose());
  PipelineOptions chosen = options;
  chosen.mesh = {};
  chosen.microbatches = sizes[3];
  chosen.fully_shard = choice.fully_shard;
  if (coordinator == nullptr) {
    chosen.group.reset();
    chosen.ranks = provisional.ranks;
    chosen.devices = provisional.devices;
  } else {
    std::vector<std::string> names{"pp", "dp", "tp"};
    names.resize(sizes[2] > 1 ? 3 : 2);
    chosen.mesh =
        Mesh({sizes.begin(), sizes.begin() + std::ssize(names)}, names, provisional.mesh->group());
    chosen.group.reset();
    chosen.devices.assign(provisional.devices.empty() ? 0 : 1, device);
  }
  Decision decision{Settings(chosen)};
  decision.settings.cluster = cluster;
  decision.settings.choice = choice;
  if (const std::optional<Mesh>& mesh = chosen.mesh)
    decision.shard =
        sharding_of(call, *mesh, planner->traces().placements(sizes[2]), choice.experts);
  return decision;
}

Plan plan_for_cluster(const Call& call, const Cluster& given, const PipelineOptions& options) {
  given.check();
  check_plannable(call, options);
  const c10::AutoGradMode as_in_training(true);
  const Progress progress("planning");
  const bool is_here = given.flops == 0;
  std::optional<plan::StoredMeasurements> stored;
  if (is_here) stored.emplace();
  const bool has_usual_link = given.link.bandwidth == Cluster("1x1xcpu").link.bandwidth;
  const Cluster cluster = is_here && has_usual_link ? with_measured_link(given) : given;
  const auto cores = share_cores(is_here ? cluster.gpus : 1);
  const graph::DryRun dry_run(/*is_for_gpu=*/cluster.kind != "cpu");
  LayoutPlanner planner(call, graph::Goal::loss, options, cluster, fixed_axes(call.name, options),
                        c10::kCPU, /*are_processes=*/true);
  const bool has_mesh = options.mesh || options.ranks == cluster.ranks();
  plan::ChosenLayout chosen =
      planner.choose(!has_mesh || (cluster.memory > 0 && !options.memory_limit));
  planner.verify(chosen);
  std::vector<int64_t> peaks;
  peaks.reserve(chosen.plan.memory.size());
  for (const MemoryUse& use : chosen.plan.memory) peaks.push_back(use.total());
  chosen.plan.set_peaks(peaks);
  return std::move(chosen.plan);
}

}  // namespace headrace::pipeline
