add_executable(train_gpt train_gpt.cpp)
target_link_libraries(train_gpt PRIVATE Headrace::headrace)
