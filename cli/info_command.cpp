// Lists versions, devices, transports and the kernel tool chain, and finds the CMake package.
#include "cli/info_command.h"

#include <filesystem>
#include <system_error>

#include "cli/config_dirs.h"
#include "headrace/base/error.h"
#include "headrace/base/text.h"
#include "headrace/base/version.h"
#include "headrace/codegen/kernels.h"
#include "headrace/schedule/user_file.h"

namespace headrace::cli {

std::string run_info() {
  const std::filesystem::path cache = codegen::cache_directory();
  return concat("Headrace           ", kVersion, '\n',                         //
                "built for PyTorch  ", kTorchVersion, '\n',                    //
                "devices            cpu, and the GPUs of that PyTorch\n",      //
                "transports         ", kTransports, '\n',                      //
                "kernel compiler    ", codegen::compiler_description(), '\n',  //
                "kernel cache       ", cache.string(), '\n');
}

std::string run_cmake_dir() {
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe");
  for (const char* relative : kConfigDirs) {
    const std::filesystem::path folder = program.parent_path() / relative;
    if (std::error_code ignored; exists(folder / "HeadraceConfig.cmake", ignored)) {
      return canonical(folder).string() + '\n';
    }
  }
  fail("info: no HeadraceConfig.cmake is installed with ", schedule::quoted_path(program),
       ". A build tree has none: run `cmake --install BUILD --prefix PREFIX` or `pip install .`, ",
       "and ask the installed command.");
}

}  // namespace headrace::cli
