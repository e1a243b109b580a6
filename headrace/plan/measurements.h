// What has been measured on this machine: the rates of its devices and links, and operators' times.
// Each is measured once, so that the same inputs give the same plan.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>

#include "headrace/plan/cluster.h"

namespace headrace::comm {
class Communicator;
}

namespace headrace::plan {

/// Calls `measure` unless the key is known, and never two at once, which would slow each other.
double measured(const std::string& key, c10::function_ref<double()> measure);

/// While it lives, what earlier processes have measured is known. At its end, the rest joins that
/// in the cache's folder, if it can be written.
class StoredMeasurements {
 public:
  StoredMeasurements();
  StoredMeasurements(const StoredMeasurements&) = delete;
  StoredMeasurements& operator=(const StoredMeasurements&) = delete;
  ~StoredMeasurements();
};

/// In seconds, the best of a few runs on that device. The first may set a library up.
double best_time(c10::Device device, c10::function_ref<void()> run);

/// What a device achieves, in a second.
struct Throughput {
  double half_flops = 0;
  double float_flops = 0;
  double bytes = 0;
};

/// With this thread's share of the cores.
Throughput measure_throughput(c10::Device device);

/// All of its ranks call it, and none gets quite the same result.
Link measure_link(const comm::Communicator& peers, c10::Device device);

std::optional<Link> find_link(const std::string& key);
void remember_link(const std::string& key, const Link& link);

std::string host_name();

}  // namespace headrace::plan
