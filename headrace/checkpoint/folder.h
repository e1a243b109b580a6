// A checkpoint's folder: which files are ours, and how a save replaces them.
//
// A save writes files of new names that end in ".pending", and commits by renaming the index. Only
// then do the old files go and the new ones lose their ending. So whoever reads *.safetensors
// without the index never meets a half-written file, or files of two saves.
#pragma once

#include <filesystem>
#include <string>

#include "headrace/checkpoint/file.h"

namespace headrace::checkpoint {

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
class Claim {
 public:
  /// Makes the folder, or removes what a dead save left in it. Refuses one that holds something
  /// other than a checkpoint, or that another save has claimed.
  explicit Claim(const std::filesystem::path& folder);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  /// Removes the files of whichever save the index does not describe.
  ~Claim();

  /// The files that the index names must be on the disk, though their names need not be yet.
  void commit(const std::string& index_text) const;

 private:
  void tidy() const;

  File folder_;
};

}  // namespace headrace::checkpoint
