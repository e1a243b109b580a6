#include "headrace/pipeline/settings.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <span>
#include <string_view>

#include "headrace/base/error.h"
#include "headrace/comm/communicator.h"
#include "headrace/comm/launcher.h"
#include "headrace/comm/streams.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/label.h"

headrace::MeshOption::MeshOption(const char* word) : planned(AxisSizes()) {
  if (std::string_view(word) == "auto") return;
  fail<ArgumentError>("Pipeline: mesh is \"", schedule::printable(word, 80), "\". Pass a Mesh, ",
                      R"("auto", or the sizes of some axes, as in {"tp": 2}.)");
}

namespace headrace::pipeline {
namespace {

constexpr int kMostThreadRanks = 1024;
constexpr int kLongestTimeout = 1'000'000'000;
constexpr int kMostMicrobatches = 65'536;

size_t index_of(std::string_view option, const std::string& value,
                std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, value);
  if (found == choices.end()) {
    fail<ArgumentError>("Pipeline: unknown ", option, " \"", value, "\". Choose from ",
                        join(choices), '.');
  }
  return found - choices.begin();
}

int count_of(std::string_view option, std::optional<int> given, std::optional<int> scheduled,
             int otherwise, int most) {
  const int count = given.value_or(scheduled.value_or(otherwise));
  if (count < 1 || count > most) {
    fail<ArgumentError>("Pipeline: ", option, " is ", count, " but must be from 1 to ", most, '.');
  }
  if (scheduled && count != *scheduled) {
    fail<ArgumentError>("Pipeline: ", option, " is ", count, " but the schedule has ", *scheduled,
                        ". Leave ", option, " out.");
  }
  return count;
}

c10::Device checked(c10::Device device) {
  if (device.is_cpu()) return c10::kCPU;
  std::vector<c10::Device> present = comm::accelerators();
  if (!present.empty() && present[0].type() == device.type() &&
      device.index() < std::ssize(present)) {
    return comm::resolved(device);
  }
  present.insert(present.begin(), c10::kCPU);
  fail<ArgumentError>("Pipeline: devices names ", device, ", but this machine and this build of ",
                      "PyTorch have only ", join(present), ". Choose from those.");
}

// Returns the ranks that the options give, if they do.
std::optional<int> ranks_among(const PipelineOptions& options, std::optional<int> scheduled) {
  if (options.devices.empty()) return options.ranks;
  const auto count = static_cast<int>(options.devices.size());
  if (options.ranks.value_or(count) != count) {
    fail<ArgumentError>("Pipeline: ranks is ", *options.ranks, " but devices names ", count,
                        ". Name one device per rank, and leave ranks out.");
  }
  if (scheduled.value_or(count) != count) {
    fail<ArgumentError>("Pipeline: the schedule has ", counted(*scheduled, "rank"),
                        " but devices names ", count, ". Name one device per rank.");
  }
  return count;
}

Mesh mesh_for(const PipelineOptions& options, const std::optional<Group>& launched) {
  if (options.group && options.mesh) {
    fail<ArgumentError>("Pipeline: both group and mesh are given. Make the mesh over the group, ",
                        "and pass only the mesh.");
  }
  if (!options.mesh) {
    const Group& group = options.group ? *options.group : launched.value();
    return Mesh({group.size()}, {options.fully_shard == true ? "dp" : "pp"}, group);
  }
  const Mesh& mesh = *options.mesh;
  if (!mesh.axis("pp") && !mesh.axis("dp") && mesh.group().size() > 1) {
    fail<ArgumentError>("Pipeline: the mesh's axes are named (", join(mesh.names()), "). Name one ",
                        R"("pp" for stages or "dp" for replicas. Others are for sharded )",
                        "parameters.");
  }
  return mesh;
}

// Nothing if the model stays where it is, as one with sharded parameters does.
std::optional<c10::Device> default_device(const Mesh& mesh, bool is_launched) {
  const auto is_whole = [](const std::string& axis) { return axis == "pp" || axis == "dp"; };
  if (!std::ranges::all_of(mesh.names(), is_whole)) return std::nullopt;
  const auto ranks = mesh.group().communicator();
  if (!ranks->device().is_cpu()) return ranks->device();
  const std::vector<c10::Device> present = comm::accelerators();
  if (!is_launched || present.empty()) return std::nullopt;
  const std::optional<int> local = ranks->share_a_process() ? std::nullopt : comm::local_rank();
  return present[local.value_or(ranks->rank()) % present.size()];
}

std::string schedule_of(const Settings& settings) {
  if (!settings.schedule) return "auto";
  return concat(settings.schedule->name(), " (checksum ",
                runtime::checksum(settings.schedule->csv()), ')');
}

runtime::Facts facts_of(const Settings& settings) {
  runtime::Facts facts;
  const auto add = [&](const char* option, const auto&... value) {
    facts.push_back(
        {.about = runtime::Fact::About::options, .subject = option, .value = concat(value...)});
  };
  const Mesh& mesh = settings.mesh.value();
  add("the mesh", '(', join(mesh.shape()), ") named (", join(mesh.names()), ')');
  add("the device", settings.devices.empty() ? "not given" : concat(settings.devices[0].type()));
  add("microbatches", settings.microbatches);
  add("split", settings.split.empty() ? "auto" : join(settings.split));
  add("schedule", schedule_of(settings));
  add("memory", settings.memory ? concat(*settings.memory) : "not given");
  add("compile", std::boolalpha, settings.compile);
  add("checkpoint", kCheckpointNames.at(static_cast<size_t>(settings.checkpoint)));
  add("reduction", kReductionNames.at(static_cast<size_t>(settings.reduction)));
  add("deferred_batch_norm", std::boolalpha, settings.deferred_batch_norm);
  add("per_microbatch", std::boolalpha, settings.per_microbatch);
  add("static", std::boolalpha, settings.is_static);
  add("fully_shard", std::boolalpha, settings.fully_shard);
  add("memory_limit", settings.memory_limit ? "given" : "not given");
  add("weights", settings.weights ? "given" : "not given");
  return facts;
}

}  // namespace

bool asks_launcher(const PipelineOptions& options) {
  return !options.ranks && (options.devices.empty() || options.mesh.planned) && !options.group &&
         !options.mesh;
}

Settings::Settings(const PipelineOptions& options, const std::optional<Group>& launched)
    : split(options.split),
      memory(options.memory),
      compile(options.compile),
      checkpoint(
          static_cast<Checkpoint>(index_of("checkpoint", options.checkpoint, kCheckpointNames))),
      reduction(static_cast<Reduction>(index_of("reduction", options.reduction, kReductionNames))),
      deferred_batch_norm(options.deferred_batch_norm),
      per_microbatch(options.per_microbatch),
      is_static(options.is_static),
      weights(options.weights),
      timeout(options.timeout) {
  if (const auto* given = std::get_if<Schedule>(&options.schedule)) schedule = *given;
  if (options.group || options.mesh || launched) {
    join_mesh(options, launched);
  } else {
    choose_threads(options);
  }
  const bool has_axis = options.mesh ? options.mesh->axis("dp").has_value()
                                     : !options.ranks && options.devices.size() <= 1;
  if (options.fully_shard == true && !has_replicas() && !has_axis) {
    fail<ArgumentError>(
        R"(Pipeline: fully_shard shards over replicas, and there is no axis "dp". )",
        "Start the ranks with torchrun or spawn, and pass no ranks, or a mesh such "
        R"(as Mesh((2, 4), names=("pp", "dp")).)");
  }
  fully_shard = options.fully_shard == true && has_replicas();
  if (options.memory_limit)
    memory_limit = plan::bytes_in("Pipeline: memory_limit", *options.memory_limit);
  if (memory_limit && !compile) {
    fail<ArgumentError>("Pipeline: nothing predicts the memory of eager stages, so memory_limit ",
                        "cannot be kept. Leave it out, or compile=False.");
  }
  if (weights && devices.empty()) devices.assign(ranks, c10::kCPU);
  if (std::isnan(timeout) || timeout <= 0 || timeout > kLongestTimeout) {
    fail<ArgumentError>("Pipeline: timeout is ", timeout,
                        " but must be a number of seconds, above ", "0 and at most ",
                        kLongestTimeout, '.');
  }
  microbatches = count_of("microbatches", options.microbatches,
                          schedule ? std::optional(schedule->microbatches()) : std::nullopt,
                          fully_shard && ranks == 1 ? 1 : 4 * ranks, kMostMicrobatches);
  if (const auto* name = std::get_if<std::string>(&options.schedule); name && *name != "auto") {
    std::vector<std::string_view> names = schedule::names();
    names.emplace_back("auto");
    index_of("schedule", *name, names);
    schedule = make_schedule(*name, ranks, microbatches);
  }
  may_add_microbatches = !options.microbatches && !schedule;
  if (memory && (schedule || !(*memory > 0))) {
    fail<ArgumentError>("Pipeline: memory is a positive limit for the schedule \"auto\". Leave it ",
                        "out, or use that schedule.");
  }
}

void Settings::choose_threads(const PipelineOptions& options) {
  const auto scheduled = schedule ? std::optional(schedule->ranks()) : std::nullopt;
  const std::optional<int> wanted = ranks_among(options, scheduled);
  if (!wanted && !scheduled) devices = comm::accelerators();
  takes_all_gpus = !devices.empty();
  ranks = count_of("ranks", wanted, scheduled,
                   takes_all_gpus ? static_cast<int>(devices.size()) : 2, kMostThreadRanks);
  for (const c10::Device device : options.devices) devices.push_back(checked(device));
}

void Settings::join_mesh(const PipelineOptions& options, const std::optional<Group>& launched) {
  mesh = mesh_for(options, launched);
  const Group group = mesh->group();
  const std::optional<int> axis = mesh->axis("pp");
  ranks = axis ? mesh->shape()[*axis] : 1;
  if (options.ranks.value_or(ranks) != ranks || (schedule && schedule->ranks() != ranks)) {
    fail<ArgumentError>("Pipeline: the ", options.mesh ? "mesh" : "group", " gives a pipeline ",
                        counted(ranks, "rank"), ", but ranks or the schedule asks for another ",
                        "number. Leave ranks out, and make the schedule for ", ranks, '.');
  }
  const std::vector<c10::Device>& choices = options.devices;
  if (choices.size() > 1 && std::ssize(choices) != group.size()) {
    fail<ArgumentError>("Pipeline: devices names ", choices.size(), " but there are ",
                        counted(group.size(), "rank"), ". Name one for each, or only this rank's.");
  }
  const std::optional<c10::Device> own = choices.empty()
                                             ? default_device(*mesh, launched.has_value())
                                             : choices[group.rank() % choices.size()];
  if (own) devices.assign(ranks, checked(*own));
  if (group.size() == 1) mesh.reset();
}

bool Settings::has_replicas() const {
  const std::optional<int> axis = mesh ? mesh->axis("dp") : std::nullopt;
  return axis && mesh->shape()[*axis] > 1;
}

bool Settings::spans_devices() const {
  return std::ranges::adjacent_find(devices, std::not_equal_to()) != devices.end();
}

bool Settings::mixes_device_types() const {
  return std::ranges::adjacent_find(devices, std::not_equal_to(), &c10::Device::type) !=
         devices.end();
}

plan::Constraints Settings::constraints() const {
  return {.ranks = ranks,
          .microbatches = microbatches,
          .split = split,
          .schedule = schedule,
          .memory = memory,
          .recomputes = checkpoint != Checkpoint::never,
          .origin_of_ranks = takes_all_gpus
                                 ? concat(" There is a rank for each of this machine's GPUs, ",
                                          join(devices), ". To choose others, pass devices.")
                                 : ""};
}

std::vector<std::pair<std::string, int>> Settings::axes() const {
  if (!mesh) return {{"pp", ranks}};
  std::vector<std::pair<std::string, int>> all;
  all.reserve(mesh->shape().size());
  for (size_t i = 0; i < mesh->shape().size(); ++i)
    all.emplace_back(mesh->names().at(i), mesh->shape()[i]);
  return all;
}

runtime::Executor::Options Settings::executor_options() const {
  return {.ranks = ranks,
          .devices = devices,
          .mesh = mesh,
          .timeout = timeout,
          .facts = mesh ? facts_of(*this) : runtime::Facts()};
}

}  // namespace headrace::pipeline
