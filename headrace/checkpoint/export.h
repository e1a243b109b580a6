// Writes weights as Hugging Face's libraries open them: one safetensors file, or shards and an
// index.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/checkpoint/safetensors.h"

namespace headrace::checkpoint {

inline constexpr const char* kHubFile = "model.safetensors";
inline constexpr const char* kHubIndex = "model.safetensors.index.json";

/// The text of `kHubIndex`, from each tensor's file.
std::string hub_index(const std::map<std::string, std::string>& files, int64_t bytes);

/// Takes one tensor at a time. The weights that the folder held stay until `commit`, and a reader
/// never finds a mix of the two. A refusal is an `ArgumentError` in the name of `caller`.
class ExportWriter {
 public:
  static constexpr int64_t kShardBytes = 5'000'000'000;

  /// It takes only the names and types of `outline`.
  ExportWriter(std::string caller, std::filesystem::path folder, const NamedTensors& outline,
               int64_t shard_bytes = kShardBytes);
  ExportWriter(const ExportWriter&) = delete;
  ExportWriter& operator=(const ExportWriter&) = delete;
  ~ExportWriter();

  void write(const std::string& name, const at::Tensor& tensor);
  void commit();

 private:
  void discard() const;

  std::string caller_;
  std::filesystem::path folder_;
  std::map<std::string, std::string> files_;  // by tensor
  std::map<std::string, StoredType> unwritten_;
  std::map<std::string, SafetensorsWriter> writers_;
  int64_t bytes_ = 0;
};

}  // namespace headrace::checkpoint
