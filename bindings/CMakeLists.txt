find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(sim_gpu.cmake)
install(TARGETS ggml-sim DESTINATION ${LIB_DIR} COMPONENT fitcheck)

add_library(sim-backends OBJECT backends.cpp)
target_link_libraries(sim-backends PUBLIC ggml ${CMAKE_DL_LIBS})

foreach(tool server llama-bench fit-params)
    string(REGEX REPLACE "^(llama-)?(.+)" "llama-\\2" program ${tool})
    add_executable(sim-${program} sim_launcher.cpp "${LLAMA_DIR}/tools/${tool}/main.cpp")
    target_link_libraries(sim-${program} PRIVATE sim-backends ${program}-impl)
    set_target_properties(sim-${program} PROPERTIES OUTPUT_NAME ${program} INSTALL_RPATH "${ORIGIN}/..")
    install(TARGETS sim-${program} DESTINATION ${LIB_DIR}/simulated COMPONENT fitcheck)
endforeach()

# Makes one mistake on a simulated card, to show that the card notices.
add_executable(sim-mistake sim_mistake.cpp)
target_include_directories(sim-mistake PRIVATE "${LLAMA_DIR}/ggml/src")
target_link_libraries(sim-mistake PRIVATE sim-backends)
install(TARGETS sim-mistake DESTINATION ${LIB_DIR} COMPONENT fitcheck)

# Upstream's generator of a tiny model for every architecture, for `fitcheck verify`.
add_executable(test-llama-archs "${LLAMA_DIR}/tests/test-llama-archs.cpp")
target_link_libraries(test-llama-archs PRIVATE llama-common)
install(TARGETS test-llama-archs DESTINATION ${LIB_DIR} COMPONENT fitcheck)

pybind11_add_module(_core NO_EXTRAS module.cpp checkpoint.cpp header.cpp loaded.cpp loads.cpp noise.cpp patterns.cpp quant_types.cpp session.cpp setup.cpp stock_fit.cpp trace.cpp)
target_include_directories(_core PRIVATE "${LLAMA_DIR}" "${LLAMA_DIR}/src" "${LLAMA_DIR}/ggml/src")
target_link_libraries(_core PRIVATE sim-backends llama-common mtmd)
set_target_properties(_core PROPERTIES INSTALL_RPATH "${ORIGIN}/llama")
install(TARGETS _core DESTINATION fitcheck/engine COMPONENT fitcheck)

foreach(target _core test-llama-archs)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
