// Reads and writes the files that a user names. Both throw `ArgumentError` in the name of `call`.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace headrace::schedule {

/// The path in quotes, safe to put in a message.
std::string quoted_path(const std::filesystem::path& path);

/// Refuses a file of more than `most` bytes without reading it, and a pipe once it has given more.
std::string read_user_file(std::string_view call, const std::filesystem::path& path, size_t most);

/// A file that is there is replaced whole, keeping its mode and the symbolic links to it, or else
/// left as it was. A device or a pipe is written directly.
void write_user_file(std::string_view call, const std::filesystem::path& path,
                     std::string_view bytes);

}  // namespace headrace::schedule
