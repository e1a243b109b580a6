// Reads and writes safetensors files, one tensor at a time.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "headrace/checkpoint/file.h"

namespace headrace::checkpoint {

/// A dtype and a shape, as a file writes them.
struct StoredType {
  std::string dtype;
  std::vector<int64_t> shape;

  /// Refuses, by `name`, a tensor that the format cannot hold.
  static StoredType of(const at::Tensor& tensor, const std::string& name);

  /// Nothing if PyTorch has no such dtype.
  [[nodiscard]] std::optional<c10::ScalarType> scalar_type() const;
  /// PyTorch's, which count a pair of 4-bit numbers once.
  [[nodiscard]] std::vector<int64_t> sizes() const;

  bool operator==(const StoredType&) const = default;
};

/// `F32 [8, 4]`.
std::ostream& operator<<(std::ostream& out, const StoredType& type);

/// Writes a new file, whose tensors may come in any order.
class SafetensorsWriter {
 public:
  /// It takes only their names and types.
  SafetensorsWriter(const std::filesystem::path& path,
                    const std::map<std::string, at::Tensor>& tensors);

  /// Of any strides and device. Returns the checksum.
  uint32_t write(const std::string& name, const at::Tensor& tensor);
  /// Once all have been written.
  void sync() const { file_.sync(); }

 private:
  File file_;
  std::map<std::string, int64_t> offsets_;
  at::Tensor staging_;
};

/// Keeps the file open, and only its header in memory. Any thread may read.
class SafetensorsFile {
 public:
  struct Slot {
    StoredType type;
    int64_t begin = 0;  // from the start of the file
    int64_t end = 0;
  };

  /// Refuses a file unless its header accounts for each of its bytes once.
  explicit SafetensorsFile(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  [[nodiscard]] const std::map<std::string, Slot>& slots() const { return slots_; }

  /// A new contiguous tensor on the CPU. Refuses bytes that do not have the `expected` checksum.
  [[nodiscard]] at::Tensor read(const std::string& name,
                                std::optional<uint32_t> expected = std::nullopt) const;

  /// These two read through a small buffer.
  [[nodiscard]] uint32_t checksum(const std::string& name) const;
  void verify(const std::string& name, uint32_t expected) const;

 private:
  void check_coverage(int64_t start) const;
  void compare(const std::string& name, uint32_t found, uint32_t expected) const;

  File file_;
  std::map<std::string, Slot> slots_;
};

}  // namespace headrace::checkpoint
