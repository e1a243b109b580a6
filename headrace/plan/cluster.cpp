#include "headrace/plan/cluster.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <ostream>
#include <ranges>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/label.h"

namespace headrace {
namespace {

constexpr int kMostClusterRanks = 16'384;

struct GpuKind {
  std::string_view name;
  double memory, flops, float32_flops, bandwidth;
  Link link, network;
};

// Dense rates. The networks are those that such machines usually come with.
constexpr auto kGpuKinds = std::to_array<GpuKind>({
    {"a100", 80e9, 312e12, 19.5e12, 2.04e12, {300e9, 5e-6}, {25e9, 15e-6}},
    {"h100", 80e9, 989e12, 67e12, 3.35e12, {450e9, 5e-6}, {50e9, 15e-6}},
    {"h200", 141e9, 989e12, 67e12, 4.8e12, {450e9, 5e-6}, {50e9, 15e-6}},
    {"b200", 180e9, 2250e12, 75e12, 7.7e12, {900e9, 5e-6}, {50e9, 15e-6}},
    {"l40s", 48e9, 362e12, 91.6e12, 0.864e12, {32e9, 10e-6}, {6.25e9, 20e-6}},
    {"rtx4090", 24e9, 165e12, 82.6e12, 1.008e12, {16e9, 15e-6}, {1.25e9, 50e-6}},
    {"cpu", 0, 0, 0, 0, {4e9, 20e-6}, {1.25e9, 100e-6}},
});

// In lower case, and without spaces.
std::string packed(std::string_view text) {
  std::string result;
  for (const unsigned char each : text) {
    if (std::isspace(each) == 0) result += static_cast<char>(std::tolower(each));
  }
  return result;
}

std::string known_kinds() { return join(kGpuKinds | std::views::transform(&GpuKind::name)); }

Cluster parse_cluster(std::string_view text) {
  const std::string own = packed(text);
  std::string_view rest = own;
  const auto count = [&] {
    int number = 0;
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
    rest.remove_prefix(end - rest.data());
    if (error != std::errc() || !rest.starts_with('x')) {
      fail<ArgumentError>("The cluster is \"", schedule::printable(text, 80), "\". Write ",
                          R"(MACHINESxGPUSxKIND, as in "8x8xh100", with a kind from )",
                          known_kinds(), '.');
    }
    rest.remove_prefix(1);
    return number;
  };
  const int machines = count();
  const int gpus = count();
  return {machines, gpus, rest};
}

}  // namespace

Cluster::Cluster(int machines, int gpus, std::string_view kind)
    : machines(machines), gpus(gpus), kind(packed(kind)) {
  std::erase_if(this->kind, [](char each) { return each == '-' || each == '_'; });
  const auto* found = std::ranges::find(kGpuKinds, this->kind, &GpuKind::name);
  if (found == kGpuKinds.end()) {
    fail<ArgumentError>("The cluster's kind of GPU is \"", schedule::printable(kind, 80),
                        "\". Choose from ", known_kinds(), ", or give a Cluster of the nearest ",
                        "kind your own figures.");
  }
  memory = found->memory;
  flops = found->flops;
  float32_flops = found->float32_flops;
  bandwidth = found->bandwidth;
  link = found->link;
  network = found->network;
  check();
}

Cluster::Cluster(std::string_view text) : Cluster(parse_cluster(text)) {}

void Cluster::check() const {
  if (machines < 1 || gpus < 1 || machines > kMostClusterRanks / gpus) {
    fail<ArgumentError>("The cluster has ", counted(machines, "machine"), " of ",
                        counted(gpus, "GPU"), ". Give each at least 1, and at most ",
                        kMostClusterRanks, " GPUs in all.");
  }
  const bool is_timed = kind == "cpu" && flops == 0;
  const auto expect = [](std::string_view name, double value, bool may_be_zero) {
    if (std::isfinite(value) && (value > 0 || (may_be_zero && value == 0))) return;
    fail<ArgumentError>("The cluster's ", name, " is ", value, ". Pass a positive number.");
  };
  expect("memory", memory, /*may_be_zero=*/true);
  expect("flops", flops, is_timed);
  expect("float32_flops", float32_flops, is_timed);
  expect("bandwidth", bandwidth, is_timed);
  for (const auto& [name, own] : {std::pair("link", link), std::pair("network", network)}) {
    expect(concat(name, "'s bandwidth"), own.bandwidth, /*may_be_zero=*/false);
    expect(concat(name, "'s latency"), own.latency, /*may_be_zero=*/true);
  }
}

std::ostream& operator<<(std::ostream& out, const Cluster& cluster) {
  return out << cluster.machines << 'x' << cluster.gpus << 'x' << cluster.kind;
}

int64_t plan::bytes_in(std::string_view what, const std::variant<double, std::string>& size) {
  using Unit = std::pair<std::string_view, double>;
  constexpr double kMostBytes = 1e18;
  constexpr auto kUnits = std::to_array<Unit>({{"", 1},
                                               {"b", 1},
                                               {"kb", 1e3},
                                               {"mb", 1e6},
                                               {"gb", 1e9},
                                               {"tb", 1e12},
                                               {"kib", 0x1p10},
                                               {"mib", 0x1p20},
                                               {"gib", 0x1p30},
                                               {"tib", 0x1p40}});
  const std::string text = std::visit([](const auto& each) { return concat(each); }, size);
  double bytes = std::holds_alternative<double>(size) ? std::get<double>(size) : 0;
  if (std::holds_alternative<std::string>(size)) {
    const std::string own = packed(text);
    const char* rest = std::from_chars(own.data(), own.data() + own.size(), bytes).ptr;
    const auto* unit = std::ranges::find(kUnits, std::string_view(rest), &Unit::first);
    bytes = unit != kUnits.end() ? bytes * unit->second : 0;
  }
  if (bytes >= 1) return static_cast<int64_t>(std::min(bytes, kMostBytes));
  fail<ArgumentError>(
      what, " is ", schedule::printable(text, 80), ". Pass a positive number of bytes, or a ",
      R"(text such as "70GB" or "70 GiB", in B, kB, MB, GB, TB, KiB, MiB, GiB or TiB.)");
}

}  // namespace headrace
