file(GLOB sources CONFIGURE_DEPENDS *.cpp)
find_package(CLI11 REQUIRED)

add_executable(headrace_cli ${sources})
target_link_libraries(headrace_cli PRIVATE headrace_core CLI11::CLI11 nlohmann_json::nlohmann_json)
set_target_properties(headrace_cli PROPERTIES OUTPUT_NAME headrace)
