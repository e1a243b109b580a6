// A checkpoint's index: what it holds, and in which files. docs/checkpoints.md gives the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>

#include "headrace/checkpoint/folder.h"
#include "headrace/checkpoint/json.h"
#include "headrace/checkpoint/safetensors.h"

namespace headrace::checkpoint {

inline constexpr int64_t kFormatVersion = 1;

struct Record {
  std::string name;
  StoredType type;
  std::string file;  // relative to the folder
  uint32_t checksum = 0;
};

using Records = std::map<std::string, Record>;

/// How one parameter is optimized, in the terms of fields.h.
struct Optimized {
  std::string kind;
  Json options;
  Json state;
};

struct Index {
  int64_t steps = 0;
  int64_t ranks = 1;
  Records model;
  Records training;                            // every tensor that is not the model's
  std::map<std::string, Optimized> optimizer;  // by a parameter's first name

  /// Refuses a newer version, and text that does not have its own checksum.
  static Index parse(const std::string& text, const std::filesystem::path& file);
  /// Refuses a folder that has none.
  static Index read(const std::filesystem::path& folder);

  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::set<std::string> files() const;
};

/// Among the training tensors, the state of a rank's default generator.
inline std::string generator_name(int64_t rank) { return concat("generator/", rank); }

}  // namespace headrace::checkpoint
