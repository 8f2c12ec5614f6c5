cmake_minimum_required(VERSION 3.25)
project(fitcheck LANGUAGES C CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)

if(APPLE)
    set(ORIGIN "@loader_path")
else()
    set(ORIGIN "$ORIGIN")
endif()
set(CMAKE_INSTALL_RPATH "${ORIGIN}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON) # a GPU toolkit is often outside the loader's path
set(CMAKE_PLATFORM_NO_VERSIONED_SONAME ON) # a wheel would store each symlink as a copy
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-ffile-prefix-map=${CMAKE_BINARY_DIR}/=>")

include(cmake/report.cmake)
include(cmake/llama.cmake)

if(LINUX)
    # The name that a backend from an ordinary build of llama.cpp asks for.
    get_target_property(ggml_major_version ggml-base SOVERSION)
    set_target_properties(ggml-base PROPERTIES SUFFIX .so.${ggml_major_version})
endif()

set(PROGRAMS llama-server llama-bench llama-fit-params)
list(TRANSFORM PROGRAMS APPEND -impl OUTPUT_VARIABLE PROGRAM_LIBRARIES)

if(CMAKE_CROSSCOMPILING)
    set(LIB_DIR fitcheck-windows-x64)
    include(cmake/windows.cmake)
else()
    set(LIB_DIR fitcheck/engine/llama)
    add_subdirectory(bindings)
    install(FILES ${FITCHECK_PATCHES} DESTINATION fitcheck/engine/patches COMPONENT fitcheck)
    install(FILES "${LEFT_OUT_FILE}" DESTINATION fitcheck/engine COMPONENT fitcheck)
    install(DIRECTORY charts/data/ DESTINATION fitcheck/engine/measured COMPONENT fitcheck)
    install(FILES charts/study/study.json DESTINATION fitcheck/engine/study COMPONENT fitcheck)
endif()

add_custom_target(programs ALL DEPENDS ${PROGRAMS})
set_target_properties(llama mtmd ggml PROPERTIES PUBLIC_HEADER "" PRIVATE_HEADER "")
install(TARGETS ${PROGRAMS} ${PROGRAM_LIBRARIES} llama llama-common mtmd ggml ggml-base ${GGML_AVAILABLE_BACKENDS}
    RUNTIME DESTINATION ${LIB_DIR} COMPONENT fitcheck
    LIBRARY DESTINATION ${LIB_DIR} COMPONENT fitcheck)

file(GLOB VENDORED_LICENCES "${LLAMA_DIR}/licenses/*" "${LLAMA_DIR}/vendor/cpp-httplib/LICENSE")
install(FILES "${LLAMA_DIR}/LICENSE" DESTINATION ${LIB_DIR}/licenses RENAME LICENSE-llama.cpp COMPONENT fitcheck)
install(FILES ${VENDORED_LICENCES} DESTINATION ${LIB_DIR}/licenses COMPONENT fitcheck)
