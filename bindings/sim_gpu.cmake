# The simulated card, as a backend of ggml.

add_library(ggml-sim MODULE "${CMAKE_CURRENT_LIST_DIR}/sim_gpu.cpp" "${CMAKE_CURRENT_LIST_DIR}/sim_checks.cpp")
target_compile_features(ggml-sim PRIVATE cxx_std_17)
target_compile_definitions(ggml-sim PRIVATE GGML_BACKEND_DL GGML_BACKEND_SHARED GGML_BACKEND_BUILD)
target_include_directories(ggml-sim PRIVATE "${LLAMA_DIR}/ggml/src")
target_link_libraries(ggml-sim PRIVATE ggml)
