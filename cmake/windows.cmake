# What the Windows build needs besides llama.cpp, so that it compiles with Debian's MinGW and runs by itself.

# MinGW-w64 10 declares these only for processes, where their layout and values are the same.
include(CheckSymbolExists)
check_symbol_exists(THREAD_POWER_THROTTLING_CURRENT_VERSION windows.h HAS_THREAD_THROTTLING)
if(NOT HAS_THREAD_THROTTLING)
    foreach(name STATE CURRENT_VERSION EXECUTION_SPEED)
        set_property(SOURCE "${LLAMA_DIR}/ggml/src/ggml-cpu/ggml-cpu.c" TARGET_DIRECTORY ggml-base APPEND
            PROPERTY COMPILE_DEFINITIONS THREAD_POWER_THROTTLING_${name}=PROCESS_POWER_THROTTLING_${name})
    endforeach()
endif()

# GCC 12's AMX intrinsics assume a 64-bit long. llama.cpp's builds with MSVC do without AMX too.
if(TARGET ggml-cpu-sapphirerapids)
    target_compile_options(ggml-cpu-sapphirerapids PRIVATE -mno-amx-tile -mno-amx-int8)
endif()

# The server stops a thread from a static destructor. In a DLL that runs after Windows has killed the thread, and MinGW's
# threads then wait for it for ever, even after --help. So the server's code goes into the program itself.
get_target_property(own_libraries llama-server LINK_LIBRARIES) # with the manifest that asks for UTF-8
get_target_property(server_libraries llama-server-impl LINK_LIBRARIES)
list(REMOVE_ITEM own_libraries llama-server-impl)
set_target_properties(llama-server PROPERTIES LINK_LIBRARIES "${own_libraries};${server_libraries}")
target_sources(llama-server PRIVATE $<TARGET_OBJECTS:llama-server-impl>)
list(REMOVE_ITEM PROGRAM_LIBRARIES llama-server-impl)

# For `make test-windows`, and not in the zip.
include("${PROJECT_SOURCE_DIR}/bindings/sim_gpu.cmake")
set_target_properties(ggml-sim PROPERTIES EXCLUDE_FROM_ALL ON LIBRARY_OUTPUT_DIRECTORY bin)

foreach(name libstdc++-6.dll libgcc_s_seh-1.dll libwinpthread-1.dll)
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -print-file-name=${name}
        OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    install(FILES "${path}" DESTINATION ${LIB_DIR} COMPONENT fitcheck)
endforeach()

install(FILES
    "${OPENSSL_ROOT_DIR}/bin/libssl-3-x64.dll"
    "${OPENSSL_ROOT_DIR}/bin/libcrypto-3-x64.dll"
    "${OPENSSL_ROOT_DIR}/bin/vcruntime140.dll"
    DESTINATION ${LIB_DIR} COMPONENT fitcheck)

# A conda package's licence stays where the package was unpacked.
foreach(package openssl vc14_runtime)
    file(GLOB record "${OPENSSL_ROOT_DIR}/../conda-meta/${package}-*.json")
    file(READ "${record}" record)
    string(JSON unpacked GET "${record}" extracted_package_dir)
    install(DIRECTORY "${unpacked}/info/licenses/" DESTINATION ${LIB_DIR}/licenses/${package} COMPONENT fitcheck)
endforeach()
foreach(package gcc-mingw-w64-base mingw-w64-common)
    install(FILES /usr/share/doc/${package}/copyright DESTINATION ${LIB_DIR}/licenses/${package} COMPONENT fitcheck OPTIONAL)
endforeach()
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION ${LIB_DIR}/licenses RENAME LICENSE-fitcheck COMPONENT fitcheck)
