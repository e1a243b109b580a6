// The machines that a plan is for.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <variant>

namespace headrace {

/// As one GPU has it, in one direction.
struct Link {
  double bandwidth = 0;  // bytes a second
  double latency = 0;    // seconds
};

/// Its rates are those of a data sheet, of which a plan expects a share.
struct Cluster {
  /// `kind` fills in the rest: "a100", "h100", "h200", "b200", "l40s" or "rtx4090". With "cpu" the
  /// ranks share this machine's cores, on which operators are timed. Throws `ArgumentError` for
  /// any other.
  Cluster(int machines, int gpus, std::string_view kind);
  /// MACHINESxGPUSxKIND, as in "8x8xh100".
  // NOLINTBEGIN(misc-explicit-constructor)
  Cluster(std::string_view text);
  Cluster(const char* text) : Cluster(std::string_view(text)) {}
  // NOLINTEND(misc-explicit-constructor)

  [[nodiscard]] int ranks() const { return machines * gpus; }
  /// Throws `ArgumentError` for a number that is out of range.
  void check() const;

  int machines = 1;
  int gpus = 1;  // in each
  std::string kind;
  double memory = 0;         // of each, in bytes. 0 for no limit.
  double flops = 0;          // of matmuls in half precision. 0 has operators timed here.
  double float32_flops = 0;  // with no TF32
  double bandwidth = 0;      // of its memory, in bytes a second
  Link link;                 // within a machine
  Link network;              // between two
};

/// "8x8xh100".
std::ostream& operator<<(std::ostream& out, const Cluster& cluster);

namespace plan {

/// Of a number, or of a text such as "70GB" or "70 GiB". `what` begins the error.
int64_t bytes_in(std::string_view what, const std::variant<double, std::string>& size);

}  // namespace plan
}  // namespace headrace
