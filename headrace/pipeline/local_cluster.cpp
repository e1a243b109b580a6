#include "headrace/pipeline/local_cluster.h"

#include <algorithm>
#include <cstdlib>

#include "headrace/comm/device_graph.h"
#include "headrace/pipeline/placement.h"
#include "headrace/plan/measurements.h"

namespace headrace::pipeline {
namespace {

std::string link_key(const Cluster& cluster, bool share_a_process) {
  const char* shares_memory = std::getenv("HEADRACE_SHARED_MEMORY");
  return concat("a link among ", cluster.gpus, ' ', cluster.kind,
                share_a_process ? " threads " : " processes ", shares_memory ? shares_memory : "");
}

// Ranks that do not come in equal blocks count as if each had a machine to itself.
int ranks_per_machine(const std::vector<std::string>& hosts) {
  const auto count = static_cast<size_t>(std::ranges::count(hosts, hosts[0]));
  for (size_t rank = 0; rank < hosts.size(); ++rank) {
    if (hosts[rank] != hosts[rank / count * count] || hosts.size() % count != 0) return 1;
  }
  return static_cast<int>(count);
}

}  // namespace

Cluster local_cluster(const Call& call, const Settings& settings) {
  if (settings.cluster) return *settings.cluster;
  Cluster cluster(1, 1, "cpu");
  cluster.gpus = settings.mesh ? settings.mesh->group().size() : settings.ranks;
  const std::vector<c10::Device> gpus = accelerators_of(call, settings);
  if (gpus.empty()) return with_measured_link(cluster);
  cluster.kind = c10::DeviceTypeName(gpus[0].type(), /*lower_case=*/true);
  cluster.link = {100e9, 10e-6};
  cluster.network = {12.5e9, 20e-6};
  const size_t sharing = settings.mesh ? 1 : (settings.ranks + gpus.size() - 1) / gpus.size();
  cluster.memory = static_cast<double>(
                       comm::memory_of_device(std::ranges::min(gpus, {}, comm::memory_of_device))) /
                   static_cast<double>(sharing);
  return with_measured_link(cluster);
}

Cluster measure_cluster(const Call& call, const Settings& settings,
                        runtime::Coordinator& coordinator) {
  const comm::Communicator& all = coordinator.pipeline_peers();
  const std::vector<std::string> hosts = coordinator.tell_all("naming machines", plan::host_name());
  Cluster cluster = local_cluster(call, settings);
  cluster.gpus = ranks_per_machine(hosts);
  cluster.machines = all.ranks() / cluster.gpus;
  const c10::Device device = settings.devices.empty() ? c10::kCPU : settings.devices[0];
  const auto measure = [&](Link& link, const std::string& key, int count, int stride) {
    if (count == 1) return;
    const auto is_known = [&] { return std::string(plan::find_link(key) ? "known" : ""); };
    if (coordinator.decide("measuring links", is_known).empty()) {
      std::vector<int> ranks(count);
      const int first = all.rank() - (all.rank() / stride % count * stride);
      for (int i = 0; i < count; ++i) ranks[i] = first + (i * stride);
      const Link measured = plan::measure_link(*all.among(ranks), device);
      if (all.rank() == 0) plan::remember_link(key, measured);
    }
    link = plan::find_link(key).value_or(link);
  };
  measure(cluster.link, link_key(cluster, all.share_a_process()), cluster.gpus, 1);
  measure(cluster.network, concat("a network of ", cluster.kind, join(hosts)), cluster.machines,
          cluster.gpus);
  return cluster;
}

Cluster with_measured_link(Cluster cluster) {
  cluster.link = plan::find_link(link_key(cluster, false)).value_or(cluster.link);
  return cluster;
}

}  // namespace headrace::pipeline
