#include "headrace/plan/measurements.h"

#include <ATen/Parallel.h>
#include <ATen/ops/mm.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <limits>
#include <mutex>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "headrace/base/version.h"
#include "headrace/codegen/kernels.h"
#include "headrace/comm/communicator.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/tensor_type.h"
#include "headrace/schedule/user_file.h"

namespace headrace::plan {
namespace {

constexpr size_t kMostMeasurements = 65'536;

struct Measurements {
  std::recursive_mutex mutex;
  std::unordered_map<std::string, double> values;  // by the digests of their keys
  bool has_new = false;
};

Measurements& measurements() {
  static Measurements all;
  return all;
}

// Machines may share the folder.
std::filesystem::path measurements_file() {
  const std::string machine = concat(host_name(), ' ', kVersion, ' ', TORCH_VERSION);
  return codegen::cache_directory() / concat("rates-", codegen::digest(machine), ".json");
}

at::Tensor zeros_on(c10::Device device, c10::IntArrayRef sizes, c10::ScalarType dtype) {
  return dispatch::allocate(dispatch::TensorType::contiguous(sizes, dtype, device)).zero_();
}

double time_once(c10::Device place, c10::function_ref<void()> run) {
  const c10::impl::VirtualGuardImpl device(place.type());
  const auto now = [&] {
    if (!place.is_cpu()) device.synchronizeStream(device.getStream(place));
    return std::chrono::steady_clock::now();
  };
  const auto start = now();
  run();
  return std::chrono::duration<double>(now() - start).count();
}

}  // namespace

double measured(const std::string& key, c10::function_ref<double()> measure) {
  Measurements& all = measurements();
  const std::scoped_lock lock(all.mutex);
  std::string name = codegen::digest(key);
  if (const auto found = all.values.find(name); found != all.values.end()) return found->second;
  const double value = measure();
  if (all.values.size() >= kMostMeasurements) all.values.clear();
  all.has_new = true;
  return all.values[std::move(name)] = value;
}

StoredMeasurements::StoredMeasurements() {
  const auto stored = nlohmann::json::parse(codegen::read_file(measurements_file()), nullptr,
                                            /*allow_exceptions=*/false);
  if (!stored.is_object()) return;
  const std::scoped_lock lock(measurements().mutex);
  for (const auto& [name, value] : stored.items()) {
    if (value.is_number() && value >= 0) measurements().values[name] = value;
  }
}

StoredMeasurements::~StoredMeasurements() {
  Measurements& all = measurements();
  const std::scoped_lock lock(all.mutex);
  if (!std::exchange(all.has_new, false) || codegen::cache_directory().empty()) return;
  try {
    codegen::make_private_folders(codegen::cache_directory());
    schedule::write_user_file("", measurements_file(), nlohmann::json(all.values).dump());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): they are measured again
  }
}

double best_time(c10::Device device, c10::function_ref<void()> run) {
  constexpr int kMostRuns = 8;
  constexpr double kMostSeconds = 0.05;
  double best = std::numeric_limits<double>::infinity();
  for (int done = 0; done < kMostRuns && (done < 2 || done * best < kMostSeconds); ++done)
    best = std::min(best, time_once(device, run));
  return best;
}

Throughput measure_throughput(c10::Device device) {
  const dispatch::Bypass bypass;
  const std::string where = concat(device.type(), " with ", at::get_num_threads());
  const int64_t size = device.is_cpu() ? 512 : 4096;
  const auto flops = [&](c10::ScalarType dtype) {
    return measured(concat("flops of ", dtype, " on ", where), [&] {
      const at::Tensor matrix = zeros_on(device, {size, size}, dtype);
      return 2 * std::pow(size, 3) / best_time(device, [&] { at::mm(matrix, matrix); });
    });
  };
  const double bytes = measured("bandwidth on " + where, [&] {
    const at::Tensor rows = zeros_on(device, {2, 4096 * size}, c10::kFloat);
    return static_cast<double>(rows.nbytes()) / best_time(device, [&] { rows[0].copy_(rows[1]); });
  });
  return {.half_flops = flops(c10::kBFloat16), .float_flops = flops(c10::kFloat), .bytes = bytes};
}

// As `Rates` has it, an all-reduce passes each byte on twice, in twice as many steps as a tree has
// levels.
Link measure_link(const comm::Communicator& peers, c10::Device device) {
  const dispatch::Bypass bypass;
  const auto median_time = [&](int64_t bytes, size_t runs) {
    const at::Tensor numbers = zeros_on(device, {bytes / 4}, c10::kFloat);
    std::vector<double> times(runs);
    for (double& time : times) {
      time = time_once(device, [&] {
        peers.wait(peers.all_reduce(numbers));
        peers.synchronize();
      });
    }
    std::ranges::sort(times);
    return times[runs / 2];
  };
  const int64_t bytes = device.is_cpu() ? 4'000'000 : 64'000'000;
  const double ranks = peers.ranks();
  Link link;
  peers.or_abandon([&] {
    link.latency = median_time(1024, 21) / (2 * std::ceil(std::log2(ranks)));
    link.bandwidth = 2 * (ranks - 1) / ranks * static_cast<double>(bytes) / median_time(bytes, 9);
  });
  return link;
}

std::optional<Link> find_link(const std::string& key) {
  const std::scoped_lock lock(measurements().mutex);
  const auto& values = measurements().values;
  const auto bandwidth = values.find(codegen::digest("bandwidth of " + key));
  const auto latency = values.find(codegen::digest("latency of " + key));
  if (bandwidth == values.end() || latency == values.end() || bandwidth->second == 0)
    return std::nullopt;
  return Link{bandwidth->second, latency->second};
}

void remember_link(const std::string& key, const Link& link) {
  measured("bandwidth of " + key, [&] { return link.bandwidth; });
  measured("latency of " + key, [&] { return link.latency; });
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace headrace::plan
