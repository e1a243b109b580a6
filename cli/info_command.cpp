// Lists versions, transports and the kernel tool chain.
#include "cli/info_command.h"

#include <filesystem>

#include "headrace/base/text.h"
#include "headrace/base/version.h"
#include "headrace/codegen/kernels.h"

namespace headrace::cli {

std::string run_info() {
  const std::filesystem::path cache = codegen::cache_directory();
  return concat("Headrace           ", kVersion, '\n',                         //
                "built for PyTorch  ", kTorchVersion, '\n',                    //
                "transports         threads\n",                                //
                "kernel compiler    ", codegen::compiler_description(), '\n',  //
                "kernel cache       ", cache.string(), '\n');
}

}  // namespace headrace::cli
