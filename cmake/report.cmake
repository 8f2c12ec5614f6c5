# Tells the user what the build holds. The server and `fitcheck --version` repeat what it left out.

set(LEFT_OUT_FILE "${CMAKE_BINARY_DIR}/left-out.txt")
set(REINSTALL "install fitcheck again with pip's --force-reinstall, or make -B install")

function(announce text)
    message(STATUS "fitcheck: ${text}")
    # pip shows a build's output only if the build fails.
    if(EXISTS /dev/tty)
        execute_process(COMMAND "${CMAKE_COMMAND}" -E echo "fitcheck: ${text}" OUTPUT_FILE /dev/tty ERROR_QUIET)
    endif()
endfunction()

function(leave_out part remedy)
    set(sentence "This build of llama-server lacks ${part}. ${remedy}")
    announce("${sentence}")
    set_property(GLOBAL APPEND_STRING PROPERTY LEFT_OUT "${sentence}\n")
endfunction()

function(record_left_out)
    get_property(text GLOBAL PROPERTY LEFT_OUT)
    file(CONFIGURE OUTPUT "${LEFT_OUT_FILE}" CONTENT "@text@" @ONLY)
    if(text)
        configure_file("${PROJECT_SOURCE_DIR}/cmake/left_out.cpp.in" left_out.cpp @ONLY)
        target_sources(llama-server-impl PRIVATE "${CMAKE_BINARY_DIR}/left_out.cpp")
    endif()
endfunction()
