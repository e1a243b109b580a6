// The tensors of a checkpoint on disk, each read only if it is what the index says.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <utility>

#include "headrace/checkpoint/index.h"

namespace headrace::checkpoint {

/// A file stays open from its first use, so a later save cannot take it away.
class Stored {
 public:
  Stored(std::filesystem::path folder, Index index)
      : folder(std::move(folder)), index(std::move(index)) {}

  /// Refuses a file that does not hold the record's tensor. Reads only its header.
  const SafetensorsFile& file_of(const Record& record);

  /// `file_of` for the records of every `stride`-th file, which it does not keep open.
  void check_headers(size_t first = 0, size_t stride = 1) const;

  void verify(const Record& record) { file_of(record).verify(record.name, record.checksum); }
  at::Tensor read(const Record& record) {
    return file_of(record).read(record.name, record.checksum);
  }

  const std::filesystem::path folder;
  const Index index;

 private:
  std::map<std::string, SafetensorsFile> files_;
};

}  // namespace headrace::checkpoint
