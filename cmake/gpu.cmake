# Chooses the GPU backend by the card and its toolkit, unless the user's options name one.

foreach(backend CUDA HIP VULKAN SYCL MUSA METAL OPENCL CANN)
    if(DEFINED GGML_${backend})
        list(APPEND stated_backends "GGML_${backend}=${GGML_${backend}}")
    endif()
endforeach()

if(stated_backends)
    list(JOIN stated_backends " " stated_backends)
    announce("building with ${stated_backends}, as asked.")
elseif(APPLE)
    announce("building for Metal.")
else()
    execute_process(COMMAND "${Python_EXECUTABLE}" -P "${CMAKE_CURRENT_LIST_DIR}/../fitcheck/engine/toolkits.py"
        OUTPUT_VARIABLE lines OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    # A compiler's message may hold a semicolon, so the reason cannot be part of a list.
    string(REGEX MATCH "^([^\n]*)\n?(.*)$" _ "${lines}")
    string(REPLACE "\n" ";" lines "${CMAKE_MATCH_2}")
    announce("${CMAKE_MATCH_1}")
    foreach(line IN LISTS lines)
        string(REGEX MATCH "^([^=]+)=(.*)$" _ "${line}")
        set(${CMAKE_MATCH_1} "${CMAKE_MATCH_2}" CACHE STRING "")
    endforeach()
endif()
set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "")
