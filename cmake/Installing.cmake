# What `cmake --install` and a wheel contain. A wheel's prefix is the Python package's folder.

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR "${SKBUILD_SCRIPTS_DIR}")
  set(CMAKE_INSTALL_LIBDIR lib)
  set_target_properties(headrace PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
  set_target_properties(headrace_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
  install(TARGETS headrace_python DESTINATION .)
else()
  set_target_properties(headrace PROPERTIES
    INSTALL_RPATH "${LibTorch_LIBRARY_DIR}" BUILD_WITH_INSTALL_RPATH ON)
endif()

install(TARGETS headrace EXPORT HeadraceTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY headrace TYPE INCLUDE FILES_MATCHING PATTERN "*.h")
install(DIRECTORY "${PROJECT_BINARY_DIR}/generated/headrace" TYPE INCLUDE)
if(TARGET headrace_cli)
  install(TARGETS headrace_cli)
endif()

set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/Headrace")
configure_file(cmake/HeadraceConfig.cmake.in package/HeadraceConfig.cmake @ONLY)
write_basic_package_version_file(package/HeadraceConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT HeadraceTargets NAMESPACE Headrace:: DESTINATION "${config_dir}")
set(transports "threads, c10d (Gloo, NCCL)")
if(TARGET headrace_mpi)
  string(APPEND transports ", MPI")
  get_target_property(rpath headrace INSTALL_RPATH)
  set_target_properties(headrace_mpi PROPERTIES
    INSTALL_RPATH "$ORIGIN;${rpath}" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS headrace_mpi EXPORT HeadraceMpiTargets)
  install(EXPORT HeadraceMpiTargets NAMESPACE Headrace:: DESTINATION "${config_dir}")
endif()
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${config_dir}")
install(FILES cmake/FindLibTorch.cmake DESTINATION "${config_dir}")

# `headrace info --cmake-dir` looks from the command's own folder, so an install may be moved.
set(config_dirs "")
if(NOT SKBUILD)
  file(RELATIVE_PATH config_dirs
    "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}/cmake/Headrace")
endif()
if(HEADRACE_PYTHON)
  # pip puts the command in bin/, and the package in one of these. The last is for --target.
  get_directory_property(python_version DIRECTORY python/bindings DEFINITION Python_VERSION)
  string(REGEX MATCH "^[0-9]+[.][0-9]+" python_version "${python_version}")
  set(python "python${python_version}")
  foreach(site lib/${python}/site-packages lib64/${python}/site-packages lib/${python}/dist-packages .)
    list(APPEND config_dirs "../${site}/headrace/lib/cmake/Headrace")
  endforeach()
endif()
list(JOIN config_dirs "\", \"" config_dirs)
configure_file(cli/config_dirs.h.in generated/cli/config_dirs.h @ONLY)
