file(GLOB sources CONFIGURE_DEPENDS *.cpp)
find_package(CLI11 QUIET)
if(NOT CLI11_FOUND)
  message(FATAL_ERROR "The headrace command needs CLI11: libcli11-dev on Debian and Ubuntu. "
                      "To build without the command, set HEADRACE_CLI=OFF.")
endif()

add_executable(headrace_cli ${sources})
target_link_libraries(headrace_cli PRIVATE headrace_core CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(headrace_cli PROPERTIES OUTPUT_NAME headrace)
