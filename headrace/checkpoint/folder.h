// A checkpoint's folder: which files are ours, and how a save replaces them.
//
// A save writes files of new names that end in ".pending", and commits by renaming the index. Only
// then do the old files go and the new ones lose their ending. So whoever reads *.safetensors
// without the index never meets a half-written file, or files of two saves.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "headrace/checkpoint/file.h"
#include "headrace/checkpoint/json.h"
#include "headrace/checkpoint/safetensors.h"

namespace headrace::checkpoint {

// A checkpoint's index: what it holds, and in which files. docs/reference-checkpoints.md gives the
// format.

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

/// Among them too, one of a rank's `Extras`.
inline std::string extra_name(int64_t rank, const std::string& name) {
  return concat("extra/", rank, '/', name);
}

inline constexpr const char* kIndexName = "headrace.index.json";
inline constexpr const char* kPending = ".pending";

/// Random, and drawn from none of PyTorch's generators.
std::string new_save_id();

std::string model_file(const std::string& save_id, int rank);
std::string training_file(const std::string& save_id, int rank);

/// Whether it exists, though another machine may have made it a moment ago. NFS remembers that a
/// name was missing until the folder above it is opened again.
bool exists_by_now(const std::filesystem::path& path);

/// Where the file that an index calls `name` is now.
std::filesystem::path locate(const std::filesystem::path& folder, const std::string& name);

/// The right to save in a folder, which one rank holds.
class FolderLock {
 public:
  /// Makes the folder, or removes what a dead save left in it. Refuses one that holds something
  /// other than a checkpoint, or that another save has claimed.
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  /// Removes the files of whichever save the index does not describe.
  ~FolderLock();

  /// The files that the index names must be on the disk, though their names need not be yet.
  void commit(const std::string& index_text) const;

 private:
  void tidy() const;

  File folder_;
};

// The tensors of a checkpoint on disk, each read only if it is what the index says.

/// A file stays open from its first use, so a later save cannot take it away.
class Stored {
 public:
  Stored(std::filesystem::path folder, Index index)
      : folder(std::move(folder)), index(std::move(index)) {}

  /// Refuses a file that does not hold the record's tensor. Reads only its header.
  const SafetensorsFile& file_of(const Record& record);

  /// `file_of` for the records of every `stride`-th file, which it does not keep open.
  void check_headers(size_t first = 0, size_t stride = 1, bool of_model_alone = false) const;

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
