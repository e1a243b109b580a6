#include "headrace/comm/launcher.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <initializer_list>
#include <string>

#include "headrace/comm/world.h"

namespace headrace::comm {
namespace {

struct Setting {
  std::string variable;
  std::string value;
};

std::optional<Setting> first_set(std::initializer_list<const char*> variables) {
  for (const char* variable : variables) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return Setting{variable, value};
  }
  return std::nullopt;
}

std::filesystem::path mpi_library() {
  Dl_info own{};
  dladdr(reinterpret_cast<void*>(&mpi_library), &own);
  return std::filesystem::path(own.dli_fname).replace_filename("libheadrace_mpi.so");
}

Group join_mpi() {
  if (!has_mpi()) {
    fail("mpirun or srun started this process, but Headrace was built without MPI. Install MPI ",
         "(libopenmpi-dev on Debian) and build Headrace again, or launch with torchrun.");
  }
  // MPI's own plug-ins look for its symbols among the global ones.
  void* library = dlopen(mpi_library().c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = library != nullptr ? dlsym(library, "headrace_mpi_world") : nullptr;
  if (entry == nullptr)
    fail("mpirun or srun started this process, but MPI does not load: ", dlerror());
  return *reinterpret_cast<const Group* (*)()>(entry)();
}

}  // namespace

bool has_mpi() {
  std::error_code ignored;
  return std::filesystem::exists(mpi_library(), ignored);
}

std::optional<int> local_rank() {
  const auto rank =
      first_set({"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"});
  if (!rank) return std::nullopt;
  if (rank->value.size() > 6 || rank->value.find_first_not_of("0123456789") != std::string::npos)
    fail(rank->variable, " is \"", rank->value, "\", which is no rank. Set a number, or unset it.");
  return std::stoi(rank->value);
}

std::optional<Group> launched_group() {
  if (const auto size = first_set({"WORLD_SIZE"}); size && first_set({"RANK"})) {
    if (size->value == "1") return lone_group();
    fail("RANK and WORLD_SIZE=", size->value, " are set, as by torchrun, which C++ cannot join on ",
         "its own. Pass a group from c10d_group, or launch with mpirun.");
  }
  const auto size = first_set({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
  // One task of srun's is how a cluster runs any program.
  if (size && size->value == "1" && size->variable != "OMPI_COMM_WORLD_SIZE") return std::nullopt;
  if (!first_set({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"})) {
    if (!size) return std::nullopt;
    fail("srun started ", size->value, " tasks without MPI, so they cannot find each other. Pass ",
         "it --mpi=pmix, or initialise torch.distributed first.");
  }
  Group group = join_mpi();
  if (size && size->value != std::to_string(group.size())) {
    fail(size->variable, " is ", size->value, ", but MPI's world has ",
         counted(group.size(), "rank"),
         ". Launch with the mpirun of the MPI that Headrace was built with.");
  }
  return group;
}

}  // namespace headrace::comm
