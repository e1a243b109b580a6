// `headrace info`: what this installation was built for and will use.
#pragma once

#include <string>

namespace headrace::cli {

std::string run_info();

/// The folder of this installation's HeadraceConfig.cmake. Throws `Error` if it has none.
std::string run_cmake_dir();

}  // namespace headrace::cli
