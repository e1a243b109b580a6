// What ranks must agree on, and the error for when they do not.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/graph/subject.h"

namespace headrace::runtime {

struct Fact {
  /// Replicas may differ in the batch and the operators, and ranks that share a stage in the
  /// operators. The last two bind a rank only to its counterparts along that axis.
  enum class About : std::uint8_t { call, options, model, batch, operators, replicas, shards };

  About about = About::call;
  std::string subject;
  std::string value;

  [[nodiscard]] bool binds_replicas() const {
    return about < About::batch || about == About::replicas;
  }
  [[nodiscard]] bool binds_shards() const { return about < About::operators; }
};

using Facts = std::vector<Fact>;

Fact fact_of(const graph::NamedTensor& state);

/// Its dtype, sizes and strides, and whether it requires grad.
std::string kind_of(const at::Tensor& tensor);

std::string checksum(std::string_view bytes);
/// Of all of it, or of a sample of about that many elements.
std::string checksum_of(const at::Tensor& tensor, int64_t elements = 0);

/// Eight bytes.
std::string digest_of(const Facts& facts);

/// Words the first difference between two ranks' facts.
std::string word_difference(int rank, const Facts& facts, int other_rank, const Facts& others);

}  // namespace headrace::runtime
