# Obtains, patches and adds llama.cpp. Sets LLAMA_DIR to the patched source.

set(LLAMA_DIR "${CMAKE_BINARY_DIR}/llama.cpp")

file(GLOB FITCHECK_PATCHES CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/patches/*.patch")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
    ${FITCHECK_PATCHES} "${PROJECT_SOURCE_DIR}/patches/upstream.txt")
execute_process(
    COMMAND "${Python_EXECUTABLE}" scripts/llama_source.py prepare "${LLAMA_DIR}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMAND_ERROR_IS_FATAL ANY)

# Otherwise llama.cpp reports this repository's commit as its own.
set(ENV{GIT_CEILING_DIRECTORIES} "${CMAKE_BINARY_DIR}")
set(LLAMA_BUILD_NUMBER 0)
set(LLAMA_BUILD_COMMIT f5e6915c2+fitcheck)
set(LLAMA_BUILD_IS_DEV OFF CACHE BOOL "")

# Backends are loaded at run time, so that simulated cards can stand in for real ones.
foreach(name BUILD_SHARED_LIBS GGML_BACKEND_DL LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER)
    set(${name} ON CACHE BOOL "" FORCE)
endforeach()
set(GGML_NATIVE OFF CACHE BOOL "")

include("${CMAKE_CURRENT_LIST_DIR}/gpu.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/web_ui.cmake")

# A loadable CPU backend cannot be GGML_NATIVE, so ask the compiler what this processor has.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT GGML_CPU_ALL_VARIANTS)
    execute_process(COMMAND "${CMAKE_C_COMPILER}" -march=native -dM -E -x c /dev/null OUTPUT_VARIABLE native_macros)
    set(options SSE42  AVX AVX2 BMI2 FMA F16C AVX_VNNI AVX512   AVX512_VBMI AVX512_VNNI AVX512_BF16)
    set(macros  SSE4_2 AVX AVX2 BMI2 FMA F16C AVXVNNI  AVX512BW AVX512VBMI  AVX512VNNI  AVX512BF16)
    foreach(option macro IN ZIP_LISTS options macros)
        if(native_macros MATCHES "__${macro}__")
            set(GGML_${option} ON CACHE BOOL "")
        else()
            set(GGML_${option} OFF CACHE BOOL "")
        endif()
    endforeach()
endif()

add_subdirectory("${LLAMA_DIR}" llama-build EXCLUDE_FROM_ALL)

get_target_property(http_definitions cpp-httplib INTERFACE_COMPILE_DEFINITIONS)
if(NOT CPPHTTPLIB_OPENSSL_SUPPORT IN_LIST http_definitions)
    if(LLAMA_OPENSSL)
        set(remedy "Install OpenSSL 3's headers (libssl-dev or openssl-devel), and ${REINSTALL}.")
    else()
        set(remedy "Drop -DLLAMA_OPENSSL=OFF, and ${REINSTALL}.")
    endif()
    leave_out("TLS, so -hf cannot download" "${remedy}")
endif()
record_left_out()

# No arithmetic happens in these, and -O1 compiles them in about half the time.
foreach(target llama-common cpp-httplib server-context llama-server-impl llama-bench-impl)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()
